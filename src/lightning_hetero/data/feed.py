"""What all feeds have in common. A feed turns one loader into this rank's pieces of global batches."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_hetero.data.fetched import Cursor, FetchedBatch
from lightning_hetero.data.loaders import altered, seeds_are_ours, source_of
from lightning_hetero.data.samples import IndexedSamples, counted
from lightning_hetero.devices.rng import derive_seed, seed_host


class Feed(ABC):
    """Iterated by all ranks together, each getting as many pieces. A step may block for the others.

    Args:
        number: Among all of the loop's loaders.
        slot: Among those that share the cursor.
    """

    def __init__(self, loader: Any, cursor: Cursor, number: int, slot: int) -> None:
        self.loader, self.source, self.cursor = loader, source_of(loader), cursor
        self.passes = 0
        self._number, self._slot = number, slot
        self._rank = cursor.channel.rank
        self._inner: DataLoader[Any] | None = None
        self._as_prepared = dict(getattr(loader, "__dict__", {}))

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[FetchedBatch]:
        # A short loader beside a long one is passed over several times an epoch.
        self.passes += 1
        return self._pieces(derive_seed(self.cursor.seed, self._number, self.passes))

    @abstractmethod
    def _pieces(self, seed: int) -> Iterator[FetchedBatch]:
        """One pass. ``seed`` is the same on every rank."""

    def close(self) -> None:
        """Stop persistent workers."""
        if self._inner is not None and (iterator := self._inner._iterator) is not None:
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()
            self._inner._iterator = None

    def _prefetched(
        self, jobs: Callable[[], Iterator[tuple[FetchedBatch, IndexedSamples, list[range], int]]], seed: int
    ) -> Iterator[FetchedBatch]:
        """Have the loader make the batches that each job names by their rows. A job also has a seed for the workers."""
        asked: deque[tuple[FetchedBatch, range, bool]] = deque()
        loader = self._current()
        # A fixed seed of the user's may be there to give every validation the same samples.
        reseeding = loader.num_workers and (not self.cursor.evaluates or seeds_are_ours(loader))

        def requests() -> Iterator[Any]:
            for piece, samples, wanted, own_seed in jobs():
                for number, rows in enumerate(wanted):
                    asked.append((piece, rows, number == len(wanted) - 1))
                    request = samples.request(rows)
                    yield (
                        SeededIndices(request, derive_seed(own_seed, number) if number else own_seed)
                        if reseeding
                        else request
                    )

        for batch in self._load(requests, seed):
            if not asked:
                raise foreign_iteration(self.loader)
            piece, rows, is_last = asked.popleft()
            piece.ready[rows] = counted(batch, len(rows), loader.collate_fn)
            if is_last:
                yield piece

    def _load(
        self, requests: Callable[[], Iterator[Any]], seed: int, *, plain: bool = False, **changes: Any
    ) -> Iterator[Any]:
        """Iterate a copy of the loader that takes ``requests`` in place of its batch sampler's indices.

        Args:
            plain: Whether to leave out what a DataLoader subclass adds.
            changes: Other attributes for the copy.
        """
        sampler = "sampler" if self.source.original.batch_sampler is None else "batch_sampler"
        if not self._workers_persist():
            # Its own generator keeps the loader from drawing on the model's random numbers.
            self._inner = altered(self._current(), _iterator=None, in_order=True, generator=torch.Generator())
            vars(self._inner).update(changes, **{sampler: RequestSampler(getattr(self.source.original, sampler))})
            if plain:
                self._inner.__class__ = DataLoader
        inner: Any = self._inner
        getattr(inner, sampler).start = requests
        inner.generator.manual_seed(seed)
        batches: Iterator[Any] = iter(inner)
        return batches

    def _workers_persist(self) -> bool:
        return self._inner is not None and self._inner._iterator is not None

    def _current(self) -> Any:
        """The user's loader, with whatever has been set since on the one that the Trainer holds."""
        held = vars(self.loader) if isinstance(self.loader, DataLoader) else {}
        changes = {name: value for name, value in held.items() if value is not self._as_prepared.get(name)}
        return altered(self.source.original, **{"worker_init_fn": self.loader.worker_init_fn, **changes})


class RequestSampler:
    """A batch sampler whose source can change from pass to pass, under workers that persist."""

    start: Callable[[], Iterator[Any]]

    def __init__(self, replaced: Any) -> None:
        self._replaced = replaced

    def __iter__(self) -> Iterator[Any]:
        yield from self.start()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._replaced, name)


class SeededIndices(list[Any]):
    """Indices that seed the worker which unpickles them, so that a resumed run augments them alike."""

    def __init__(self, request: Any, seed: int) -> None:
        super().__init__(request if isinstance(request, list) else [request])
        self._request, self._seed = request, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self._request, self._seed)


def _seed_worker(request: Any, seed: int) -> Any:
    if get_worker_info() is not None:
        seed_host(seed)
    return request


def prefetch_depth(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


def foreign_iteration(loader: Any) -> RuntimeError:
    return RuntimeError(
        f"{type(loader).__name__} does not yield one batch for each list of indices from its batch sampler, so "
        "it cannot be divided between ranks. Use a plain DataLoader, or pass "
        "Trainer(use_distributed_sampler=False) and give each rank its own data."
    )
