"""What kind of loader a user gave, and the loader that one process would use in its place."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from operator import itemgetter
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

T = TypeVar("T")

_SOURCE = "_hetero_source"


class LoaderKind(Enum):
    INDEXED = "a map-style dataset"
    BATCH_SAMPLER = "a batch sampler"
    SHARED = "a shared stream"
    SHARDED = "a sharded stream"
    UNSLICED = "a loader that is left alone"


@dataclass(frozen=True)
class LoaderSpec:
    """How a loader is to be divided."""

    original: Any
    kind: LoaderKind
    batch_size: int = 0
    """What the user asked for on one rank."""
    total: int = 0
    """The global batch. Where a batch sampler varies it, a typical one."""
    steps: int | None = None
    """A batch sampler's length on rank 0. It may depend on a random draw, or on the passes made so far."""
    is_unbatched: bool = False
    """Whether each item is a ready-made loader batch, as with ``batch_size=None``. It counts as one sample."""


class FixedLength:
    """A loader or a sampler under a length that all ranks agree on, or under none."""

    def __init__(self, loader: Any, length: int | None) -> None:
        self._loader, self._length = loader, length

    @property
    def original(self) -> Any:
        return self._loader

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The number of steps is not known in advance.")
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._loader, name, value)


class BatchStream(IterableDataset[Any]):
    """A loader's batches, as a stream."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader

    def __len__(self) -> int:
        return len(self.loader)


def as_stream_of_batches(loader: Any) -> Any:
    """A loader that joins other loaders, as scvi-tools' do, ignores its sampler. Its batches are dealt out whole."""
    if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, DataLoader)):
        return loader
    held = [each for value in vars(loader).values() for each in (value if isinstance(value, list | tuple) else [value])]
    if any(why_unsliced(each, True) for each in held if isinstance(each, DataLoader)):
        return FixedLength(loader, length_of(loader))
    return DataLoader(BatchStream(loader), batch_size=1, collate_fn=itemgetter(0))


def altered(original: T, **attributes: Any) -> T:
    """A copy with other attributes. No constructor runs, so any subclass works."""
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def source_of(loader: Any) -> LoaderSpec:
    return getattr(loader, _SOURCE, None) or LoaderSpec(loader, LoaderKind.UNSLICED)


def with_source(loader: T, source: LoaderSpec) -> T:
    vars(loader)[_SOURCE] = source
    return loader


def seeds_are_ours(loader: DataLoader[Any]) -> bool:
    """Whether the user has left the workers' seeding to torch or Lightning."""
    function = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    return function is None or getattr(function, "__name__", "") == "pl_worker_init_function"


def samplers_of(loader: DataLoader[Any]) -> tuple[Any, Any]:
    """The one that the loader iterates, and the one inside that, if there is one."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return outer, getattr(outer, "sampler", None)


def why_unsliced(loader: Any, use_distributed_sampler: bool) -> str | None:
    """The reason to leave ``loader`` alone, if there is one."""
    if not use_distributed_sampler:
        return "use_distributed_sampler=False"
    if not isinstance(loader, DataLoader):
        is_ours = isinstance(loader, FixedLength)
        return "its inner loaders divide the data" if is_ours else f"a {type(loader).__name__} is not a DataLoader"
    if loader.batch_sampler is None and isinstance(loader.dataset, IterableDataset):
        return "the loader has a stream and batch_size=None"
    outer, inner = samplers_of(loader)
    ours_to_undo = type(inner if type(loader.batch_sampler) is BatchSampler else loader.sampler) is DistributedSampler
    for sampler in () if ours_to_undo else (outer, inner):
        if isinstance(sampler, DistributedSampler) or getattr(sampler, "num_replicas", 1) not in (1, None):
            return f"its {type(sampler).__name__} divides the data between ranks itself"
    return None


def kind_of(loader: DataLoader[Any], stream: str) -> LoaderKind:
    if isinstance(loader.dataset, IterableDataset):
        return LoaderKind.SHARED if stream == "shared" else LoaderKind.SHARDED
    return (
        LoaderKind.INDEXED
        if loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
        else LoaderKind.BATCH_SAMPLER
    )


def global_loader(source: LoaderSpec, shuffle_seed: int, keep_last: bool) -> Any:
    """A copy of the user's loader that yields whole global batches. The loops read slices of these."""
    loader = source.original
    if source.kind is LoaderKind.BATCH_SAMPLER:
        return with_source(
            altered(loader, _iterator=None, batch_sampler=FixedLength(loader.batch_sampler, source.steps)), source
        )
    if source.kind is LoaderKind.SHARDED:
        return with_source(FixedLength(loader, None), source)
    if source.is_unbatched:
        items = BatchSampler(_global_sampler(loader.sampler, shuffle_seed), source.total, drop_last=False)
        prepared = FixedLength(loader, length_of(items))
        vars(prepared).update(sampler=items.sampler, batch_sampler=items)
        return with_source(prepared, source)
    sampler = _global_sampler(loader.batch_sampler.sampler, shuffle_seed)
    drop_last = loader.batch_sampler.drop_last and not keep_last
    # A stream's length comes from `batch_size`. Elsewhere that keeps the meaning it has under "ddp".
    batch_size = source.total if source.kind is LoaderKind.SHARED else loader.batch_size
    changes = {"sampler": sampler, "batch_size": batch_size, "drop_last": drop_last, "_iterator": None}
    return with_source(altered(loader, batch_sampler=BatchSampler(sampler, source.total, drop_last), **changes), source)


def _global_sampler(sampler: Any, shuffle_seed: int) -> Any:
    if type(sampler) is DistributedSampler:
        return DistributedSampler(sampler.dataset, 1, 0, shuffle=sampler.shuffle, seed=sampler.seed)
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return DistributedSampler(sampler.data_source, 1, 0, seed=shuffle_seed)  # type: ignore[arg-type]
    return sampler
