"""Fingerprints: short summaries of users' attributes that ranks exchange to compare their values."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_hetero.base import attributes, tree
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.tree import COLLECTIONS

MOST_LEAVES = 1000
_SCALAR_RTOL, _ARRAY_RTOL = 1e-5, 1e-3  # Different devices round differently.
_MAX_DEPTH = 8
_SAMPLED = 8  # Elements of an array that ranks compare, besides its sum.


def leaves(value: Any) -> Iterator[Any]:
    """Yield the first `MOST_LEAVES` values inside nested collections and dicts."""
    return islice(tree.leaves(value, lambda each: isinstance(each, (*COLLECTIONS, dict)), _MAX_DEPTH), MOST_LEAVES)


def fingerprint(value: Any) -> list[Any]:
    """Return a summary of ``value`` that is enough to tell it from another rank's.

    It is far stricter than a sample's sketch, because two running sums that differ only slightly are still per-rank.
    """
    found: list[Any] = [len(value)] if isinstance(value, COLLECTIONS) else []
    for each in leaves(value):
        if isinstance(each, np.ndarray) and each.dtype.kind in "biuf":
            each = torch.from_numpy(each.astype(np.float64))
        if is_readable(each) and each.numel() == 1 and not each.is_complex():
            found.append(each.item())
        elif is_readable(each):
            flat = (each.detach() if each.is_complex() else each.detach().float()).reshape(-1).abs()
            found += [tuple(each.shape), _Summary([flat.sum().item(), *flat[:: 1 + len(flat) // _SAMPLED].tolist()])]
        else:
            found.append(each if attributes.is_atom(each) else type(each).__name__)
    return found


def differing_paths(by_rank: Sequence[dict[Path, Any]]) -> set[Path]:
    """Return the paths at which the ranks' values differ, given each rank's fingerprints by path."""
    paths = {path for each in by_rank for path in each}
    return {path for path in paths if not all(are_close(by_rank[0].get(path), each.get(path)) for each in by_rank)}


class _Summary(list[float]):
    """The sum of an array's absolute values, followed by a few of those values."""


def are_close(own: list[Any] | None, other: list[Any] | None) -> bool:
    """Return whether two fingerprints are equal up to rounding. ``None`` equals nothing."""

    def agree(first: Any, second: Any, rtol: float = _SCALAR_RTOL, atol: float = 0.0) -> bool:
        if isinstance(first, _Summary) and isinstance(second, _Summary) and len(first) == len(second):
            atol = _ARRAY_RTOL * max(first[1:], default=0.0)
            return all(agree(*pair, _ARRAY_RTOL, atol) for pair in zip(first, second, strict=True))
        if isinstance(first, float | np.floating) and isinstance(second, float | np.floating):
            both_nan = math.isnan(first) and math.isnan(second)
            return both_nan or math.isclose(first, second, rel_tol=rtol, abs_tol=0.0 if math.isnan(atol) else atol)
        return bool(first == second)

    return own is not None and other is not None and len(own) == len(other) and all(map(agree, own, other))


def is_readable(value: Any) -> bool:
    """Return whether ``value`` is an ordinary dense tensor whose elements can be read."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
