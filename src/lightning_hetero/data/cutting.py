"""Cutting a collated batch into micro-batches, and joining what the steps on them return."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Cut = Callable[[int, int], Any]
"""Gives the part of a batch from one unit up to another."""

_Path = tuple[object, ...]


class Uncuttable(Exception):
    """Where one sample ends and the next begins cannot be told."""

    def __init__(self, why: str, lasting: bool = True) -> None:
        super().__init__(why)
        self.lasting = lasting
        """False if it is only that this batch's size makes it ambiguous."""


class Cutter:
    """Cuts batches in which every array has a row for each sample, and every list an item for each or for each field.

    A batch of 3 images with 3 channels could be read either way, so earlier batches settle such cases.
    """

    def __init__(self) -> None:
        self._holds_samples: dict[_Path, bool] = {}
        self._samples_first = False

    def look(self, batch: Any, counts: Sequence[int], stock_collate: bool) -> Cut:
        """Prepare to cut ``batch`` into ``gcd(counts)`` units. ``counts`` has each loader's samples."""
        self._counts, self._units, self._stock = counts, math.gcd(*counts), stock_collate
        self._square: list[bool] = []
        cut = self._cutter(batch, ())
        self._samples_first |= stock_collate or not self._square or not all(self._square)
        if not self._samples_first:
            raise Uncuttable("the batch is as long as it is wide, so its samples may be rows or columns", False)
        return cut

    def _cutter(self, value: Any, path: _Path) -> Cut:
        if value is None or isinstance(value, str | bytes | bool):
            return lambda *_: value
        if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided):
            if not value.ndim or len(value) not in self._counts:
                raise Uncuttable(f"{_name(path)} has the shape {tuple(value.shape)}, and not a row for each sample")
            if value.ndim > 1:
                self._square.append(value.shape[1] == len(value))
            return self._rows(_private(value))
        if (fields := _fields(value)) is None:
            raise Uncuttable(f"{_name(path)} is a {type(value).__name__}")
        listed = type(value) in (list, tuple)
        if listed and len(value) in self._counts and self._is_list_of_samples(value, path):
            return self._rows(value)
        if (
            listed
            and value
            and isinstance(value[0], str | bytes)
            and all(type(each) is type(value[0]) for each in value)
        ):
            raise Uncuttable(f"{_name(path)} has {len(value)} texts, and not one for each sample")
        cuts = {key: self._cutter(field, (*path, key)) for key, field in fields.items()}
        if listed and len(value) not in self._counts:
            self._holds_samples[path] = False
        return lambda start, stop: _rebuilt(value, {key: cut(start, stop) for key, cut in cuts.items()})

    def _is_list_of_samples(self, items: Sequence[Any], path: _Path) -> bool:
        if all(isinstance(item, str | bytes) for item in items):
            return True
        if self._stock:
            return False
        arrays = [item for item in items if isinstance(item, Tensor | np.ndarray)]
        alike = len(set(map(_kind, items))) == 1
        if not alike:
            return False
        if not all(array.ndim and len(array) in self._counts for array in arrays) or np.isscalar(items[0]):
            self._holds_samples[path] = True
        if path not in self._holds_samples and not arrays:
            # Records of single samples, unless they are themselves batches.
            try:
                for index, item in enumerate(items):
                    self._cutter(item, (*path, index))
            except Uncuttable:
                self._holds_samples[path] = True
        if path not in self._holds_samples:
            raise Uncuttable(f"{_name(path)} may hold {len(items)} samples or {len(items)} fields", False)
        return self._holds_samples[path]

    def _rows(self, value: Any) -> Cut:
        each = len(value) // self._units
        return lambda start, stop: _private(value[start * each : stop * each])


def join(outputs: Sequence[Any], sizes: Sequence[int], predicting: bool = False, path: _Path = ()) -> Any:
    """What one step on the whole batch would have returned, as far as that can be told.

    Rows are concatenated. Single floats are averaged over the samples, and single integers summed.
    """
    present = [(output, size) for output, size in zip(outputs, sizes, strict=True) if output is not None]
    if len(present) <= 1:
        return present[0][0] if present else None
    present = _unsqueezed(present, predicting)
    outputs, sizes = zip(*present, strict=True)
    first = outputs[0]
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if all(each.shape == (size, *first.shape[1:]) for each, size in present):
            return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
    elif isinstance(first, bool | str) and len(set(outputs)) == 1:
        return first
    elif isinstance(first, Tensor | np.number | int | float):
        if isinstance(first, float | np.floating) or (isinstance(first, Tensor) and first.is_floating_point()):
            return sum(each * (size / sum(sizes)) for each, size in present)
        return sum(outputs)
    elif type(first) in (list, tuple) and _are_samples(present):
        return type(first)(item for each in outputs for item in each)
    elif (fields := _fields(first)) is not None:
        records = [_fields(each) or {} for each in outputs]
        if all(record.keys() == fields.keys() for record in records):
            return _rebuilt(
                first, {key: join([each[key] for each in records], sizes, predicting, (*path, key)) for key in fields}
            )
    warnings.warn(
        f"hetero: {_name(path, 'output')} of a step has no row for each sample, so under micro-batches it is a "
        "list with an item for each of them.",
        stacklevel=1,
    )
    return list(outputs)


def _unsqueezed(parts: list[tuple[Any, int]], predicting: bool) -> list[tuple[Any, int]]:
    """Give back the dimension that ``squeeze()`` took from a micro-batch of one sample."""
    if not all(isinstance(each, Tensor) for each, _ in parts):
        return parts
    ndim = max(each.ndim for each, _ in parts) or int(predicting and all(size == 1 for _, size in parts))
    return [(each[None] if size == 1 and each.ndim < ndim else each, size) for each, size in parts]


def _private(value: Any) -> Any:
    """Keep a failed step from altering the batch unseen. Changes show in a version, but inference tensors have none."""
    if not isinstance(value, Tensor) or value.requires_grad:
        return value
    return value.clone() if value.is_inference() else value.detach()


def _kind(item: Any) -> tuple[object, ...]:
    inner = type(item[0]) if isinstance(item, list | tuple) and item else None
    return type(item), getattr(item, "ndim", 0), getattr(item, "dtype", None), inner


def _are_samples(lists: Sequence[tuple[Any, int]]) -> bool:
    if any(len(items) != size or len(set(map(_kind, items))) > 1 for items, size in lists):
        return False
    # A pair of batched tensors from micro-batches of two samples is not a list of samples.
    fields = all(getattr(item, "shape", ())[:1] == (size,) for items, size in lists for item in items)
    return not fields or len({size for _, size in lists}) > 1


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def _rebuilt(original: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(original, list | tuple):
        return original._make(fields.values()) if hasattr(original, "_make") else type(original)(fields.values())
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return fields
    duplicate: Any = copy.copy(original)
    for key, value in fields.items():
        if isinstance(original, Mapping):
            duplicate[key] = value
        else:
            object.__setattr__(duplicate, key, value)
    return duplicate


def _name(path: _Path, root: str = "batch") -> str:
    return root + "".join(f"[{key!r}]" for key in path)
