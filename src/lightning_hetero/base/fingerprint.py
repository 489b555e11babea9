"""Short summaries of users' attributes, by which ranks compare them."""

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
_SAME_NUMBER, _SAME_ARRAY = 1e-5, 1e-3  # Different devices round differently.
_DEEPEST = 8
_SAMPLED = 8  # Elements of an array that ranks compare, besides its sum.


def leaves(value: Any) -> Iterator[Any]:
    """Yield at most `MOST_LEAVES`."""

    return islice(tree.leaves(value, lambda each: isinstance(each, (*COLLECTIONS, dict)), _DEEPEST), MOST_LEAVES)


def fingerprint(value: Any) -> list[Any]:
    """Enough of a value to tell it from another rank's. It is far stricter than a sample's sketch, since sums that
    differ by a little are each a rank's own.
    """
    found: list[Any] = [len(value)] if isinstance(value, COLLECTIONS) else []
    for each in leaves(value):
        if isinstance(each, np.ndarray) and each.dtype.kind in "biuf":
            each = torch.from_numpy(each.astype(np.float64))
        if is_readable(each) and each.numel() == 1 and not each.is_complex():
            found.append(each.item())
        elif is_readable(each):
            flat = (each.detach() if each.is_complex() else each.detach().float()).reshape(-1).abs()
            found += [tuple(each.shape), _Elements([flat.sum().item(), *flat[:: 1 + len(flat) // _SAMPLED].tolist()])]
        else:
            found.append(each if attributes.is_atom(each) else type(each).__name__)
    return found


def differing_paths(everyone: Sequence[dict[Path, Any]]) -> set[Path]:
    """Given each rank's fingerprints."""
    paths = {path for each in everyone for path in each}
    return {path for path in paths if not all(are_close(everyone[0].get(path), each.get(path)) for each in everyone)}


class _Elements(list[float]):
    """The sum of an array's magnitudes, and some of them."""


def are_close(own: list[Any] | None, other: list[Any] | None) -> bool:
    """Whether two fingerprints are of one value."""

    def agree(first: Any, second: Any, tolerance: float = _SAME_NUMBER, least: float = 0.0) -> bool:
        if isinstance(first, _Elements) and isinstance(second, _Elements) and len(first) == len(second):
            least = _SAME_ARRAY * max(first[1:], default=0.0)
            return all(agree(*pair, _SAME_ARRAY, least) for pair in zip(first, second, strict=True))
        if isinstance(first, float | np.floating) and isinstance(second, float | np.floating):
            both_nan = math.isnan(first) and math.isnan(second)
            return both_nan or math.isclose(
                first, second, rel_tol=tolerance, abs_tol=0.0 if math.isnan(least) else least
            )
        return bool(first == second)

    return own is not None and other is not None and len(own) == len(other) and all(map(agree, own, other))


def is_readable(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
