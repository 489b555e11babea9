"""A step's samples, from which the user's collate function can make a batch of any of them."""

import copy
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

from lightning_hetero.data.batches import surviving
from lightning_hetero.data.loaders import altered
from lightning_hetero.data.sampling import read_aside


class LoadedBatch(NamedTuple):
    batch: Any
    kept: int
    """The samples that the collate function did not drop."""


class Samples(Protocol):
    def load(self, rows: Sequence[int]) -> LoadedBatch:
        """Collate these rows now, in this process. Those past the end are filled in with other samples."""

    def held(self, rows: Sequence[int]) -> "Samples":
        """The same, where each of these rows is read once, so that its random augmentation is the same in any batch."""


def counted(batch: Any, loaded: int, collate: Callable[..., Any]) -> LoadedBatch:
    return LoadedBatch(batch, loaded if collate is default_collate else surviving(batch, loaded))


class IndexedSamples:
    """Samples of a map-style dataset.

    Args:
        loader: Gives the user's loader.
        filler: The epoch's first indices, with which "ddp" fills up a short batch.
    """

    def __init__(
        self, loader: Callable[[], Any], indices: list[Any], filler: Sequence[Any] = (), is_unbatched: bool = False
    ) -> None:
        self._loader, self._indices, self._filler = loader, indices, filler or indices
        self.is_unbatched = is_unbatched

    def indices(self, rows: Sequence[int]) -> list[Any]:
        own, filler = self._indices, self._filler
        return [own[row] if row < len(own) else filler[(row - len(own)) % len(filler)] for row in rows]

    def request(self, rows: Sequence[int]) -> Any:
        """What the loader's sampler would give for a batch of these rows."""
        if self.is_unbatched and len(rows) > 1:
            raise ValueError(
                "The loader has batch_size=None, and the step needs one batch on each rank, so the number of ranks "
                "cannot change. Resume on as many as the checkpoint was saved with."
            )
        return self.indices(rows)[0] if self.is_unbatched else self.indices(rows)

    def load(self, rows: Sequence[int]) -> LoadedBatch:
        loader = self._loader()
        settings: dict[str, Any] = {"num_workers": 0, "timeout": 0, "_iterator": None, "generator": torch.Generator()}
        settings["sampler" if self.is_unbatched else "batch_sampler"] = [self.request(rows)]
        settings["dataset"] = loader.dataset if isinstance(loader.dataset, _SampleCopies) else _SampleCopies(loader, [])
        return counted(next(iter(altered(loader, pin_memory=False, **settings))), len(rows), loader.collate_fn)

    def held(self, rows: Sequence[int]) -> "IndexedSamples":
        if self.is_unbatched:
            return self
        loader = self._loader()
        loader = altered(loader, dataset=_SampleCopies(loader, self.indices(rows)))
        return IndexedSamples(lambda: loader, self._indices, self._filler)


class _SampleCopies:
    """Stands in for a loader's dataset. It gives copies of the items at ``indices``, and reads any others anew."""

    def __init__(self, loader: Any, indices: list[Any]) -> None:
        self._loader = loader
        items = read_aside(loader, partial(_items, indices)) if indices else []
        # A dataset that makes whole batches itself has no single items to keep.
        is_list = isinstance(items, list) and len(items) == len(indices)
        self._items = dict(zip(map(repr, indices), items, strict=True)) if is_list else {}

    def __getitems__(self, indices: list[Any]) -> Any:
        if not self._items:
            return read_aside(self._loader, partial(_items, indices))
        return [copied(self._items[repr(each)]) for each in indices]

    def __getitem__(self, index: Any) -> Any:
        return read_aside(self._loader, itemgetter(index))

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader.dataset, name)


def _items(indices: list[Any], dataset: Any) -> Any:
    read_several = getattr(dataset, "__getitems__", None)
    return read_several(indices) if read_several else [dataset[each] for each in indices]


class StreamedSamples:
    """Samples that a stream has given.

    Args:
        samples: A list of them, or a pickle of that list.
    """

    def __init__(self, collate: Callable[[list[Any]], LoadedBatch], samples: Any) -> None:
        self._collate, self._samples = collate, samples

    def load(self, rows: Sequence[int]) -> LoadedBatch:
        if isinstance(self._samples, bytes):
            self._samples = pickle.loads(self._samples)
        return self._collate([copied(self._samples[row % len(self._samples)]) for row in rows])

    def held(self, rows: Sequence[int]) -> "StreamedSamples":
        return self


def copied(value: Any) -> Any:
    """A copy for code that may change it. ``deepcopy`` would copy the whole tensor that a row is a view of."""
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), value)
