"""Inspecting a collated batch of unknown structure, to find its leaves and count its samples."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_hetero.base import tree


def leaves(batch: Any) -> Iterator[Any]:
    """Yield what a batch holds in mappings, lists, tuples and dataclasses."""
    return tree.leaves(batch, _is_container)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )


def leading_size(batch: Any) -> int | None:
    """Return the first dimension of the batch's first array, the length of a list of strings, or else ``None``."""
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            return len(leaf) if leaf.ndim else 1
    if isinstance(batch, list) and all(isinstance(item, str) for item in batch):
        return len(batch)
    return None


def count_kept(batch: Any, loaded: int) -> int:
    """Return how many of the ``loaded`` samples are in a batch whose collate function may have dropped some.

    Fewer rows count as dropped samples only where nothing else explains them.
    """
    if batch is None:
        return 0
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    fields = fields if isinstance(fields, list | tuple) else [fields]
    if not fields or not all(isinstance(field, torch.Tensor) and field.ndim for field in fields):
        return loaded
    rows = len(fields[0])
    if rows >= loaded or any(len(field) != rows for field in fields):
        return loaded
    time_major = all(field.shape[1:2] == (loaded,) for field in fields)
    one_field_per_sample = len(fields) == loaded and len({field.ndim for field in fields}) == 1
    packed = rows == 1 and all(field.ndim > 1 for field in fields)
    return loaded if time_major or one_field_per_sample or packed else rows
