"""What a sample holds, in a form that ranks can compare: exactly, or allowing for decoders that round differently."""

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

_ELEMENTS, _LEAVES, _DEPTH = 256, 64, 8
_SMALL = 32  # Elements. Fewer have no spread to speak of.
_OF_SIZE, _OF_SPREAD = 0.01, 0.1  # What rounding may change of a small array's largest element, and of a spread.
_LEAST = 1e-5
_DECODED = (np.uint8, np.int16)  # Pixels and audio. Other integers are labels or tokens.
_LEVELS = 2


class ArraySummary(NamedTuple):
    shape: tuple[int, ...]
    elements: np.ndarray[Any, Any]
    """Evenly spaced ones."""


Sketch = dict[str, Any]
"""By its place in a sample, each `ArraySummary`, number or text."""


def sketch(sample: Any, elements: int = _ELEMENTS) -> Sketch:
    return dict(islice(_leaves(sample, "", elements, _DEPTH, set()), _LEAVES))


def digest(sample: Any) -> int:
    """A cheap checksum, the same on every rank that holds the very same sample."""
    return checksum(sketch(sample))


def checksum(of: Sketch) -> int:
    result = 0
    for leaf in of.values():
        result = zlib.crc32(
            repr((leaf.shape, leaf.elements.tolist()) if type(leaf) is ArraySummary else leaf).encode(), result
        )
    return result


def differences(own: Sequence[Sketch], other: Sequence[Sketch]) -> list[tuple[int, str]]:
    """The number of the sample and the place in it, wherever two ranks' differ by more than rounding."""
    return [
        (number, place)
        for number, (first, second) in enumerate(zip(own, other, strict=False))
        for place in first | second
        if not _is_near(first.get(place, ...), second.get(place, ...), [each.get(place) for each in own])
    ]


def describe(leaf: Any) -> str:
    if type(leaf) is not ArraySummary:
        return "nothing" if leaf is ... else repr(leaf)[:60]
    shown = ", ".join(f"{each:.4g}" for each in leaf.elements[:4].tolist()) + ", ..." * (len(leaf.elements) > 4)
    return f"[{shown}] of shape {leaf.shape}" if leaf.shape else shown


def _leaves(value: Any, place: str, elements: int, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        value = value.detach()
        yield place, _array(value if value.layout == torch.strided else value.to_sparse().coalesce().values(), elements)
    elif isinstance(value, str | PurePath):
        # Each machine keeps the data where it likes.
        text = str(value)
        yield place, os.path.basename(text) if os.sep in text and os.path.exists(text) else _shortened(text)
    elif value is None or isinstance(value, bytes | Number | np.generic | date | Enum):
        yield place, _shortened(value) if isinstance(value, bytes) else value
    elif hasattr(type(value), "__array_interface__") and (array := np.asarray(value)).dtype.kind in "biufc":
        yield place, _array(array, elements)
    elif depth and id(value) not in seen and (parts := _parts(value)) is not None:
        for name, part in parts:
            yield from _leaves(part, place + name, elements, depth - 1, seen | {id(value)})
    else:
        yield place, type(value).__name__


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    """Return the labelled children of a container, a graph or any other object, or ``None`` if it is opaque."""
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        return tree.labelled_children(list(value.flat) if isinstance(value, np.ndarray) else value)
    is_code = inspect.isroutine(value) or isinstance(value, type | ModuleType | torch.nn.Module)
    return None if is_code else tree.labelled_children(value) or None


def _array(array: Any, elements: int) -> ArraySummary:
    flat = array.reshape(-1)
    flat = flat[:: 1 + len(flat) // elements]
    if isinstance(flat, torch.Tensor):
        flat = (flat.float() if flat.is_floating_point() and flat.element_size() < 4 else flat).numpy(force=True)
    return ArraySummary(tuple(array.shape), flat.copy())


def _shortened(text: str | bytes) -> str | bytes:
    if len(text) <= _ELEMENTS:
        return text
    return f"{text[:_SMALL]!r}... ({zlib.crc32(text.encode(errors='replace') if isinstance(text, str) else text)})"


def _is_near(first: Any, second: Any, peers: list[Any]) -> bool:
    """``peers`` are the values at the same place in all samples."""
    if isinstance(first, float | np.floating) and isinstance(second, float | np.floating):
        first, second = (ArraySummary((), np.array([each])) for each in (first, second))
    if type(first) is not ArraySummary or type(second) is not ArraySummary:
        return type(first) is not ArraySummary and type(second) is not ArraySummary and bool(first == second)
    own, other = first.elements, second.elements
    if first.shape != second.shape or own.shape != other.shape:
        return False
    is_decoded = own.dtype.kind in "fc" or (own.dtype in _DECODED and len(own) >= _SMALL)
    if not is_decoded or not len(own):
        return bool(np.array_equal(own, other))
    own, other = _finite(own), _finite(other)
    gaps, size = np.abs(own - other), np.abs(own).max()
    if len(own) < _SMALL:
        return bool(gaps.max() <= _OF_SIZE * size + _LEAST)
    everything = np.concatenate([_finite(each.elements) for each in peers if type(each) is ArraySummary])
    is_levels = first.elements.dtype in _DECODED and size > _SMALL and gaps.max() <= _LEVELS
    spread = np.abs(everything - np.median(everything)).mean()
    return bool(is_levels or gaps.mean() <= _OF_SPREAD * spread or gaps.max() <= _LEAST * size)


def _finite(elements: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    real = np.abs(elements) if elements.dtype.kind == "c" else elements
    finite: np.ndarray[Any, Any] = np.nan_to_num(real.astype(np.float64), posinf=0.0, neginf=0.0)
    return finite
