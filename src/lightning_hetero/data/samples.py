"""A step's uncollated samples, from which the user's collate function can make a batch of any rows."""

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

from lightning_hetero.data.batches import count_kept
from lightning_hetero.data.loaders import copy_with
from lightning_hetero.data.peek import peek_dataset


class LoadedBatch(NamedTuple):
    batch: Any
    kept: int
    """The number of samples that the collate function did not drop."""


class Samples(Protocol):
    def load(self, rows: Sequence[int]) -> LoadedBatch:
        """Collate ``rows`` in this process. Rows past the end are padded with other samples."""

    def held(self, rows: Sequence[int]) -> "Samples":
        """Return samples that read each of ``rows`` only once, so that its augmentation is the same in any batch."""


def with_sample_count(batch: Any, loaded: int, collate: Callable[..., Any]) -> LoadedBatch:
    return LoadedBatch(batch, loaded if collate is default_collate else count_kept(batch, loaded))


class IndexedSamples:
    """The samples of one global batch from a map-style dataset, which are read on demand.

    Args:
        loader: Returns the user's loader.
        padding: The epoch's first indices, with which "ddp" pads a short batch.
    """

    def __init__(
        self, loader: Callable[[], Any], indices: list[Any], padding: Sequence[Any] = (), is_unbatched: bool = False
    ) -> None:
        self._loader, self._indices, self._padding = loader, indices, padding or indices
        self.is_unbatched = is_unbatched

    def indices(self, rows: Sequence[int]) -> list[Any]:
        own, padding = self._indices, self._padding
        return [own[row] if row < len(own) else padding[(row - len(own)) % len(padding)] for row in rows]

    def request(self, rows: Sequence[int]) -> Any:
        """Return what the loader's sampler would yield for a batch of ``rows``."""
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
        settings["dataset"] = (
            loader.dataset if isinstance(loader.dataset, _CachedDataset) else _CachedDataset(loader, [])
        )
        return with_sample_count(
            next(iter(copy_with(loader, pin_memory=False, **settings))), len(rows), loader.collate_fn
        )

    def held(self, rows: Sequence[int]) -> "IndexedSamples":
        if self.is_unbatched:
            return self
        loader = self._loader()
        loader = copy_with(loader, dataset=_CachedDataset(loader, self.indices(rows)))
        return IndexedSamples(lambda: loader, self._indices, self._padding)


class _CachedDataset:
    """A proxy for a loader's dataset. It caches the items at ``indices`` and returns copies, or reads anew if none."""

    def __init__(self, loader: Any, indices: list[Any]) -> None:
        self._loader = loader
        items = peek_dataset(loader, partial(_read_items, indices)) if indices else []
        # A dataset that makes whole batches itself has no single items to keep.
        is_list = isinstance(items, list) and len(items) == len(indices)
        self._items = dict(zip(map(repr, indices), items, strict=True)) if is_list else {}

    def __getitems__(self, indices: list[Any]) -> Any:
        if not self._items:
            return peek_dataset(self._loader, partial(_read_items, indices))
        return [copy_samples(self._items[repr(each)]) for each in indices]

    def __getitem__(self, index: Any) -> Any:
        return peek_dataset(self._loader, itemgetter(index))

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader.dataset, name)


def _read_items(indices: list[Any], dataset: Any) -> Any:
    read_several = getattr(dataset, "__getitems__", None)
    return read_several(indices) if read_several else [dataset[each] for each in indices]


class StreamedSamples:
    """The samples of one batch that has been read from a stream.

    Args:
        samples: A list of the samples, or a pickle of that list.
    """

    def __init__(self, collate: Callable[[list[Any]], LoadedBatch], samples: Any) -> None:
        self._collate, self._samples = collate, samples

    def load(self, rows: Sequence[int]) -> LoadedBatch:
        if isinstance(self._samples, bytes):
            self._samples = pickle.loads(self._samples)
        return self._collate([copy_samples(self._samples[row % len(self._samples)]) for row in rows])

    def held(self, rows: Sequence[int]) -> "StreamedSamples":
        return self


def copy_samples(value: Any) -> Any:
    """Return a copy that is safe to modify. ``deepcopy`` would copy the whole tensor that a row is a view of."""
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), value)
