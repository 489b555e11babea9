"""The base class of feeds. A feed wraps one loader, and yields this rank's part of each global batch."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_hetero.data.fetched import Cursor, FetchedBatch
from lightning_hetero.data.loaders import copy_with, has_default_seeding, spec_of
from lightning_hetero.data.samples import IndexedSamples, with_sample_count
from lightning_hetero.devices.rng import derive_seed, seed_host


class Feed(ABC):
    """An iterable over one loader. All ranks iterate it together and get equally many items, and ``next`` may block.

    Args:
        number: The loader's index among all loaders of the loop.
        group_index: The loader's index among those that share the cursor.
    """

    def __init__(self, loader: Any, cursor: Cursor, number: int, group_index: int) -> None:
        self.loader, self.source, self.cursor = loader, spec_of(loader), cursor
        self.passes = 0
        self._number, self._group_index = number, group_index
        self._rank = cursor.channel.rank
        self._inner: DataLoader[Any] | None = None
        self._as_prepared = dict(getattr(loader, "__dict__", {}))

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[FetchedBatch]:
        # A short loader beside a long one is iterated several times in one epoch.
        self.passes += 1
        return self._fetch(derive_seed(self.cursor.seed, self._number, self.passes))

    @abstractmethod
    def _fetch(self, seed: int) -> Iterator[FetchedBatch]:
        """Yield the batches of one pass over the loader. ``seed`` is the same on every rank."""

    def close(self) -> None:
        """Stop persistent workers."""
        if self._inner is not None and (iterator := self._inner._iterator) is not None:
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()
            self._inner._iterator = None

    def _prefetch(
        self, jobs: Callable[[], Iterator[tuple[FetchedBatch, IndexedSamples, list[range], int]]], seed: int
    ) -> Iterator[FetchedBatch]:
        """Yield each job's `FetchedBatch` once the loader has collated the rows that the job lists.

        A job holds the batch to fill, its samples, the rows of each batch to collate, and a seed for loader workers.
        """
        pending: deque[tuple[FetchedBatch, range, bool]] = deque()
        loader = self._current_loader()
        # The user may seed the workers on purpose, to give every validation the same samples.
        reseeding = loader.num_workers and (not self.cursor.evaluates or has_default_seeding(loader))

        def requests() -> Iterator[Any]:
            for fetched, samples, wanted, own_seed in jobs():
                for number, rows in enumerate(wanted):
                    pending.append((fetched, rows, number == len(wanted) - 1))
                    request = samples.request(rows)
                    yield (
                        SeededIndices(request, derive_seed(own_seed, number) if number else own_seed)
                        if reseeding
                        else request
                    )

        for batch in self._load(requests, seed):
            if not pending:
                raise custom_iteration_error(self.loader)
            fetched, rows, is_last = pending.popleft()
            fetched.ready[rows] = with_sample_count(batch, len(rows), loader.collate_fn)
            if is_last:
                yield fetched

    def _load(
        self, requests: Callable[[], Iterator[Any]], seed: int, *, plain: bool = False, **changes: Any
    ) -> Iterator[Any]:
        """Iterate a copy of the loader that takes ``requests`` in place of its batch sampler's indices.

        Args:
            plain: Whether to iterate as a plain DataLoader, bypassing a subclass's overrides.
            changes: Other attributes to set on the copy.
        """
        sampler = "sampler" if self.source.original.batch_sampler is None else "batch_sampler"
        if not self._workers_persist():
            # A separate generator keeps the loader from consuming the model's random numbers.
            self._inner = copy_with(self._current_loader(), _iterator=None, in_order=True, generator=torch.Generator())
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

    def _current_loader(self) -> Any:
        """Return a copy of the user's loader, with the attributes that were set later on the Trainer's loader."""
        held = vars(self.loader) if isinstance(self.loader, DataLoader) else {}
        changes = {name: value for name, value in held.items() if value is not self._as_prepared.get(name)}
        return copy_with(self.source.original, **{"worker_init_fn": self.loader.worker_init_fn, **changes})


class RequestSampler:
    """A batch sampler that yields from ``start()``, which can be replaced between passes while workers persist."""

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
    """Indices that seed the loader worker which unpickles them, so that a resumed run repeats the augmentations."""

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


def custom_iteration_error(loader: Any) -> RuntimeError:
    return RuntimeError(
        f"{type(loader).__name__} does not yield one batch for each list of indices from its batch sampler, so "
        "it cannot be divided between ranks. Use a plain DataLoader, or pass "
        "Trainer(use_distributed_sampler=False) and give each rank its own data."
    )
