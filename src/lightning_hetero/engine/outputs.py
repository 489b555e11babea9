"""Join what a step returns for the micro-batches of one batch."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Path = tuple[object, ...]


def join(outputs: Sequence[Any], sizes: Sequence[int], predicting: bool = False, path: _Path = ()) -> Any:
    """Return what one call of the step on the whole batch would have returned, as far as that can be inferred.

    Rows are concatenated. Scalar floats are averaged over the samples, and scalar integers are summed.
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
        f"hetero: {_name(path)} of a step has no row for each sample, so under micro-batches it is a "
        "list with an item for each of them.",
        stacklevel=1,
    )
    return list(outputs)


def _unsqueezed(parts: list[tuple[Any, int]], predicting: bool) -> list[tuple[Any, int]]:
    """Restore the dimension that ``squeeze()`` removed from a micro-batch of one sample."""
    if not all(isinstance(each, Tensor) for each, _ in parts):
        return parts
    ndim = max(each.ndim for each, _ in parts) or int(predicting and all(size == 1 for _, size in parts))
    return [(each[None] if size == 1 and each.ndim < ndim else each, size) for each, size in parts]


def _kind(item: Any) -> tuple[object, ...]:
    inner = type(item[0]) if isinstance(item, list | tuple) and item else None
    return type(item), getattr(item, "ndim", 0), getattr(item, "dtype", None), inner


def _are_samples(lists: Sequence[tuple[Any, int]]) -> bool:
    """Return whether each list has one item for each sample of its micro-batch, all of one kind."""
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


def _name(path: _Path) -> str:
    return "output" + "".join(f"[{key!r}]" for key in path)
