"""Reading a few samples directly from a loader's dataset, without changing what the loader will yield."""

import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_hetero.base.generators import GeneratorState, is_generator
from lightning_hetero.base.serialization import dumps
from lightning_hetero.data.loaders import has_default_seeding

T = TypeVar("T")

_MAX_DEPTH, _MAX_CHILDREN = 5, 64


def peek_dataset(loader: Any, read: Callable[[Any], T]) -> T:
    """Return ``read(loader.dataset)``, leaving the dataset as it was.

    A file that this process opened would be shared by all workers forked later, along with its position. So if the
    loader forks, or has its own ``worker_init_fn``, a loader worker does the reading. Otherwise this process does: a
    spawned worker takes seconds to start, and inherits nothing but the dataset's attributes.
    """
    if loader.num_workers:
        context = loader.multiprocessing_context or multiprocessing
        if context.get_start_method() == "fork" or not has_default_seeding(loader):
            return _read_in_worker(loader, read)
    with _restoring(loader):
        return read(loader.dataset)


class _PeekDataset(Dataset[bytes], Generic[T]):
    def __init__(self, loader: Any, read: Callable[[Any], T]) -> None:
        self._dataset, self._init_worker, self._read = loader.dataset, loader.worker_init_fn, read

    def init_worker(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init_worker is not None:
            self._init_worker(worker)

    def __getitem__(self, _: int) -> bytes:
        return dumps(self._read(self._dataset))


def _read_in_worker(loader: Any, read: Callable[[Any], T]) -> T:
    job = _PeekDataset(loader, read)
    settings = {"worker_init_fn": job.init_worker, "multiprocessing_context": loader.multiprocessing_context}
    seeded = torch.Generator().manual_seed(torch.initial_seed())
    (answer,) = DataLoader(job, None, sampler=[0], num_workers=1, timeout=loader.timeout, generator=seeded, **settings)
    result: T = pickle.loads(answer)
    return result


@contextmanager
def _restoring(loader: Any) -> Iterator[None]:
    """Restore the dataset's generators on exit. With workers, restore its attributes too: open files do not pickle."""
    datasets = nested_datasets(loader.dataset)
    holders = [vars(each) for each in datasets] if loader.num_workers else []
    holders += [value for each in holders for value in each.values() if isinstance(value, dict) and not value]
    saved = [(each, dict(each)) for each in holders]
    generators = [(each, GeneratorState.of(each)) for each in _generators_in(datasets, _MAX_DEPTH, set())]
    try:
        yield
    finally:
        for holder, before in saved:
            for key in holder.keys() - before.keys():
                del holder[key]
            holder.update(before)
        for generator, state in generators:
            state.put_into(generator)


def _generators_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Yield the random generators of a dataset and its transforms. A long list is taken for samples, and skipped."""
    if is_generator(value):
        yield value
    elif depth and id(value) not in seen and not isinstance(value, type | ModuleType | torch.nn.Module):
        seen.add(id(value))
        parts = value if isinstance(value, list | tuple) else list(getattr(value, "__dict__", {}).values())
        for each in parts if len(parts) <= _MAX_CHILDREN else ():
            yield from _generators_in(each, depth - 1, seen)


def nested_datasets(dataset: Any) -> list[Any]:
    """Return ``dataset`` and all datasets that it wraps or concatenates."""

    def is_dataset(value: Any) -> bool:
        is_foreign = type(value).__module__.partition(".")[0] in ("torch", "pandas", "collections", "anndata", "scipy")
        is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__") and not is_foreign
        return hasattr(value, "__dict__") and (isinstance(value, Dataset) or is_indexed)

    found = {id(dataset): dataset} if is_dataset(dataset) else {}
    waiting = list(found.values())
    for holder in waiting:
        for value in vars(holder).values():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            # Only the first item is checked, so that a long list of samples costs nothing.
            if any(isinstance(each, Dataset) or each is value for each in islice(items, 1)):
                new = [each for each in items if is_dataset(each) and id(each) not in found]
                found |= {id(each): each for each in new}
                waiting += new
    return list(found.values())
