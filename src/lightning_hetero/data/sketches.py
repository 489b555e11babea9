"""Summaries of samples that ranks can compare, either exactly or allowing for decoders that round differently."""

import inspect
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from enum import Enum
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_hetero.base import tree

_MAX_ELEMENTS, _MAX_LEAVES, _MAX_DEPTH = 256, 64, 8
_SMALL = 32  # An array with fewer elements has no meaningful spread.
_SIZE_RTOL, _SPREAD_RTOL = 0.01, 0.1  # Relative to a small array's largest element, and to the spread.
_EPSILON = 1e-5
_MEDIA_DTYPES = (np.uint8, np.int16)  # These hold pixels and audio. Other integer types hold labels or tokens.
_MAX_LEVEL_GAP = 2


class ArraySummary(NamedTuple):
    shape: tuple[int, ...]
    elements: np.ndarray[Any, Any]
    """Evenly spaced elements of the flattened array."""


Sketch = dict[str, Any]
"""A summary of a sample, which maps the path of each leaf to an `ArraySummary`, a number or a string."""


def sketch(sample: Any, elements: int = _MAX_ELEMENTS) -> Sketch:
    return dict(islice(_leaves(sample, "", elements, _MAX_DEPTH, set()), _MAX_LEAVES))


def digest(sample: Any) -> int:
    """Return a cheap checksum of ``sample``, which is equal on all ranks that hold exactly the same sample."""
    return checksum(sketch(sample))


def checksum(summary: Sketch) -> int:
    result = 0
    for leaf in summary.values():
        result = zlib.crc32(
            repr((leaf.shape, leaf.elements.tolist()) if type(leaf) is ArraySummary else leaf).encode(), result
        )
    return result


def differences(own: Sequence[Sketch], other: Sequence[Sketch]) -> list[tuple[int, str]]:
    """Return the sample number and the path of each leaf where two ranks' sketches differ by more than rounding."""
    return [
        (number, path)
        for number, (first, second) in enumerate(zip(own, other, strict=False))
        for path in first | second
        if not _is_near(first.get(path, ...), second.get(path, ...), [each.get(path) for each in own])
    ]


def describe(leaf: Any) -> str:
    if type(leaf) is not ArraySummary:
        return "nothing" if leaf is ... else repr(leaf)[:60]
    shown = ", ".join(f"{each:.4g}" for each in leaf.elements[:4].tolist()) + ", ..." * (len(leaf.elements) > 4)
    return f"[{shown}] of shape {leaf.shape}" if leaf.shape else shown


def _leaves(value: Any, path: str, elements: int, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        value = value.detach()
        dense = value if value.layout == torch.strided else value.to_sparse().coalesce().values()
        yield path, _summarize_array(dense, elements)
    elif isinstance(value, str | PurePath):
        # Each node may keep the data in a different directory.
        text = str(value)
        yield path, os.path.basename(text) if os.sep in text and os.path.exists(text) else _shortened(text)
    elif value is None or isinstance(value, bytes | Number | np.generic | date | Enum):
        yield path, _shortened(value) if isinstance(value, bytes) else value
    elif hasattr(type(value), "__array_interface__") and (array := np.asarray(value)).dtype.kind in "biufc":
        yield path, _summarize_array(array, elements)
    elif depth and id(value) not in seen and (parts := _children(value)) is not None:
        for name, part in parts:
            yield from _leaves(part, path + name, elements, depth - 1, seen | {id(value)})
    else:
        yield path, type(value).__name__


def _children(value: Any) -> list[tuple[str, Any]] | None:
    """Return the labelled children of a container, a graph or any other object, or ``None`` if it is opaque."""
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        return tree.labelled_children(list(value.flat) if isinstance(value, np.ndarray) else value)
    is_code = inspect.isroutine(value) or isinstance(value, type | ModuleType | torch.nn.Module)
    return None if is_code else tree.labelled_children(value) or None


def _summarize_array(array: Any, elements: int) -> ArraySummary:
    flat = array.reshape(-1)
    flat = flat[:: 1 + len(flat) // elements]
    if isinstance(flat, torch.Tensor):
        flat = (flat.float() if flat.is_floating_point() and flat.element_size() < 4 else flat).numpy(force=True)
    return ArraySummary(tuple(array.shape), flat.copy())


def _shortened(text: str | bytes) -> str | bytes:
    if len(text) <= _MAX_ELEMENTS:
        return text
    return f"{text[:_SMALL]!r}... ({zlib.crc32(text.encode(errors='replace') if isinstance(text, str) else text)})"


def _is_near(first: Any, second: Any, peers: list[Any]) -> bool:
    """Return whether two leaves differ only by rounding. ``peers`` holds the leaves at that path in all samples."""
    if isinstance(first, float | np.floating) and isinstance(second, float | np.floating):
        first, second = (ArraySummary((), np.array([each])) for each in (first, second))
    if type(first) is not ArraySummary or type(second) is not ArraySummary:
        return type(first) is not ArraySummary and type(second) is not ArraySummary and bool(first == second)
    own, other = first.elements, second.elements
    if first.shape != second.shape or own.shape != other.shape:
        return False
    is_decoded = own.dtype.kind in "fc" or (own.dtype in _MEDIA_DTYPES and len(own) >= _SMALL)
    if not is_decoded or not len(own):
        return bool(np.array_equal(own, other))
    own, other = _finite(own), _finite(other)
    gaps, size = np.abs(own - other), np.abs(own).max()
    if len(own) < _SMALL:
        return bool(gaps.max() <= _SIZE_RTOL * size + _EPSILON)
    everything = np.concatenate([_finite(each.elements) for each in peers if type(each) is ArraySummary])
    is_within_levels = first.elements.dtype in _MEDIA_DTYPES and size > _SMALL and gaps.max() <= _MAX_LEVEL_GAP
    spread = np.abs(everything - np.median(everything)).mean()
    return bool(is_within_levels or gaps.mean() <= _SPREAD_RTOL * spread or gaps.max() <= _EPSILON * size)


def _finite(elements: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    real = np.abs(elements) if elements.dtype.kind == "c" else elements
    finite: np.ndarray[Any, Any] = np.nan_to_num(real.astype(np.float64), posinf=0.0, neginf=0.0)
    return finite
