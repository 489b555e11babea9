"""Classifying the user's loader, and building the loader of global batches that a single process would use."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from operator import itemgetter
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

T = TypeVar("T")

_SPEC_ATTRIBUTE = "_hetero_source"


class LoaderKind(Enum):
    INDEXED = "a map-style dataset"
    BATCH_SAMPLER = "a batch sampler"
    SHARED = "a shared stream"
    SHARDED = "a sharded stream"
    UNSLICED = "a loader that is not split"
    SOURCE = "a source of global batches"


@dataclass(frozen=True)
class LoaderSpec:
    """The user's original loader, and how its batches are split between the ranks."""

    original: Any
    kind: LoaderKind
    batch_size: int = 0
    """The batch size that the user set for one rank."""
    total: int = 0
    """The global batch size, or a typical one if a batch sampler varies it."""
    steps: int | None = None
    """A batch sampler's length on rank 0. It may depend on a random draw, or on the passes made so far."""
    is_unbatched: bool = False
    """Whether each item is a ready-made loader batch, as with ``batch_size=None``. It counts as one sample."""


class FixedLength:
    """A proxy for a loader or a sampler that reports the length that all ranks agreed on, or no length."""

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
    """An IterableDataset whose samples are a loader's batches."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader

    def __len__(self) -> int:
        return len(self.loader)


def as_stream_of_batches(loader: Any) -> Any:
    """Wrap a loader of loaders, such as scvi-tools', to assign its batches whole, since it ignores its sampler."""
    if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, DataLoader)):
        return loader
    held = [each for value in vars(loader).values() for each in (value if isinstance(value, list | tuple) else [value])]
    if any(why_unsliced(each, True) for each in held if isinstance(each, DataLoader)):
        return FixedLength(loader, length_of(loader))
    return DataLoader(BatchStream(loader), batch_size=1, collate_fn=itemgetter(0))


def copy_with(original: T, **attributes: Any) -> T:
    """Return a shallow copy with ``attributes`` replaced. No constructor runs, so any subclass works."""
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def spec_of(loader: Any) -> LoaderSpec:
    return getattr(loader, _SPEC_ATTRIBUTE, None) or LoaderSpec(loader, LoaderKind.UNSLICED)


def with_spec(loader: T, spec: LoaderSpec) -> T:
    vars(loader)[_SPEC_ATTRIBUTE] = spec
    return loader


def has_default_seeding(loader: DataLoader[Any]) -> bool:
    """Return whether the user has left the seeding of loader workers to torch or Lightning."""
    function = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    return function is None or getattr(function, "__name__", "") == "pl_worker_init_function"


def samplers_of(loader: DataLoader[Any]) -> tuple[Any, Any]:
    """Return the sampler that the loader iterates, and the sampler inside that one or ``None``."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return outer, getattr(outer, "sampler", None)


def why_unsliced(loader: Any, use_distributed_sampler: bool) -> str | None:
    """Return the reason why each rank must read ``loader`` as it is, or ``None`` if it can be split."""
    if not use_distributed_sampler:
        return "use_distributed_sampler=False"
    if not isinstance(loader, DataLoader):
        is_wrapped = isinstance(loader, FixedLength)
        return "its inner loaders divide the data" if is_wrapped else f"a {type(loader).__name__} is not a DataLoader"
    if loader.batch_sampler is None and isinstance(loader.dataset, IterableDataset):
        return "the loader has a stream and batch_size=None"
    outer, inner = samplers_of(loader)
    is_replaceable = type(inner if type(loader.batch_sampler) is BatchSampler else loader.sampler) is DistributedSampler
    for sampler in () if is_replaceable else (outer, inner):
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


def global_loader(spec: LoaderSpec, shuffle_seed: int, keep_last: bool) -> Any:
    """Return a copy of the user's loader that yields whole global batches. The loops read slices of these."""
    loader = spec.original
    if spec.kind is LoaderKind.BATCH_SAMPLER:
        return with_spec(
            copy_with(loader, _iterator=None, batch_sampler=FixedLength(loader.batch_sampler, spec.steps)), spec
        )
    if spec.kind is LoaderKind.SHARDED:
        return with_spec(FixedLength(loader, None), spec)
    if spec.is_unbatched:
        items = BatchSampler(_global_sampler(loader.sampler, shuffle_seed), spec.total, drop_last=False)
        prepared = FixedLength(loader, length_of(items))
        vars(prepared).update(sampler=items.sampler, batch_sampler=items)
        return with_spec(prepared, spec)
    sampler = _global_sampler(loader.batch_sampler.sampler, shuffle_seed)
    drop_last = loader.batch_sampler.drop_last and not keep_last
    # A stream's length comes from `batch_size`. For other loaders it keeps the meaning that it has under "ddp".
    batch_size = spec.total if spec.kind is LoaderKind.SHARED else loader.batch_size
    changes = {"sampler": sampler, "batch_size": batch_size, "drop_last": drop_last, "_iterator": None}
    return with_spec(copy_with(loader, batch_sampler=BatchSampler(sampler, spec.total, drop_last), **changes), spec)


def _global_sampler(sampler: Any, shuffle_seed: int) -> Any:
    """Return the sampler for a single process. A plain shuffle becomes a ``DistributedSampler`` with one replica."""
    if type(sampler) is DistributedSampler:
        return DistributedSampler(sampler.dataset, 1, 0, shuffle=sampler.shuffle, seed=sampler.seed)
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return DistributedSampler(sampler.data_source, 1, 0, seed=shuffle_seed)  # type: ignore[arg-type]
    return sampler
