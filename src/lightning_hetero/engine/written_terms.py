"""Pools a scalar's terms from the way in which they are written, for a loop whose step cannot be run on other sizes.

The whole batch's divisor is the sum of the slices' divisors. That is right for a count, and for a constant it gives a
summed term the scale that it has under "ddp". So the two need to be told apart only if some rank has no slice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.engine.pooling import BatchTotals, Pooling, SliceTerms, TermKey, TermValue, agree
from lightning_hetero.engine.terms import Node, Terms
from lightning_hetero.engine.trace import DIVISIONS, Labels

_EPSILON = 2e-3  # A smaller addend only keeps a division finite.
_SAME = 1e-6
_MINIMA = ("clamp", "clamp_min", "clip", "max", "maximum")
_FILLS = ("ones_like", "full_like", "new_ones", "new_full", "new_tensor")


class WrittenTerm(NamedTuple):
    value: TermValue
    fixed_divisor: float
    """The product of the divisors that are not computed from an array. It may be a batch size."""
    is_sum: bool
    """Whether the term is a sum that is divided by nothing else."""
    is_counted: bool
    """Whether it is divided by a count of the items that are not masked or ignored."""


class RankTerms(NamedTuple):
    samples: int
    terms: Sequence[WrittenTerm]


def read_terms(terms: Terms) -> list[WrittenTerm] | None:
    """Return the terms' values, or ``None`` if one has a divisor that does not add up over slices. May block."""
    found = []
    for term, value in zip(terms, terms.read(), strict=True):
        counts, reduction = [each for each in term.divisors if each.reduces], term.reduction
        is_sum = reduction is not None and reduction.name != "mean" and reduction.elements == 1
        count = _count(counts[0]) if counts else None
        if counts and (count is None or len(counts) > 1 or not is_sum):
            return None
        # A count of 0 may have been raised, but no other.
        if count and abs(count - float(counts[0].value)) > _EPSILON + _rounding(counts[0]) * count:
            return None
        value = value._replace(is_clamped=count == 0, pooling=value.written_as)
        fixed = math.prod(float(each.value) for each in term.divisors if not each.reduces)
        is_counted = bool(counts) or (reduction is not None and isinstance(reduction.elements, Labels))
        found.append(WrittenTerm(value, fixed, is_sum and not counts, is_counted))
    return found


class TermPooler:
    """Combines the ranks' terms of each step. All ranks give it the same values."""

    def __init__(self) -> None:
        self._poolings: dict[TermKey, Pooling] = {}
        """What steps in which all ranks had samples have shown about the terms that are sums."""

    def pool(self, everyone: Sequence[RankTerms]) -> tuple[BatchTotals, list[SliceTerms]] | None:
        """Return the totals and each rank's slice, or ``None`` if the ranks' terms do not fit together."""
        everyone, by_key = _with_common_keys(everyone), dict[TermKey, list[tuple[int, WrittenTerm]]]()
        for samples, terms in everyone:
            for term in terms if samples else ():
                by_key.setdefault(term.value.key, []).append((samples, term))
        is_complete = all(each.samples for each in everyone)
        for key, found in by_key.items():
            is_sum, is_fixed = found[0][1].is_sum, agree([term.fixed_divisor for _, term in found], _SAME)
            if not (is_fixed or (is_sum and agree([term.fixed_divisor / size for size, term in found], _SAME))):
                return None
            if is_sum and is_complete and len(found) == len(everyone):
                if agree([term.value.total for _, term in found], _SAME):
                    self._poolings[key] = Pooling.CONSTANT
                elif len({size for size, _ in found}) > 1:
                    self._poolings[key] = Pooling.SUM if is_fixed else Pooling.MEAN
                elif self._poolings.get(key) is Pooling.CONSTANT:
                    del self._poolings[key]
        known = {} if is_complete else self._poolings
        slices = [
            SliceTerms(samples, [e.value._replace(pooling=known.get(e.value.key, e.value.pooling)) for e in terms])
            for samples, terms in everyone
        ]
        totals = BatchTotals([each for each in slices if each.samples], len(everyone))
        return (totals, slices) if totals.is_consistent() else None


def _with_common_keys(everyone: Sequence[RankTerms]) -> list[RankTerms]:
    """Give rank 0's keys to a rank that has as many terms and none of those keys. Its line numbers may differ."""
    first, relabelled = [each.value.key for each in everyone[0].terms], []
    for samples, terms in everyone:
        if len(terms) == len(first) and not any(each.value.key in first for each in terms):
            terms = [each._replace(value=each.value._replace(key=key)) for each, key in zip(terms, first, strict=True)]
        relabelled.append(RankTerms(samples, terms))
    return relabelled


def _count(node: Node) -> float | None:
    """Return a divisor's value without its minimum or epsilon, or ``None`` if it is not linear in sums over arrays."""
    if node.elements is not None:
        return float(node.value) if node.name == "sum" else None
    counts = [_count(each) for each in node.operands if each.reduces and each.name not in _FILLS]
    if not counts or None in counts:
        return None
    total, name = sum(filter(None, counts)), node.name.strip("_")
    if name in ("add", "radd") or (len(counts) == 1 and name in ("copy", *_MINIMA)):
        return total
    if len(counts) == 1 and len(node.operands) == 2:
        first, second = node.operands
        if name in ("mul", "rmul"):
            return total * float((second if first.reduces else first).value)
        if name in DIVISIONS and first.reduces:
            return total / float(second.value)
    return None


def _rounding(node: Node) -> float:
    """Return the relative error with which a divisor holds its count."""
    return 1e-2 if getattr(node.value, "itemsize", 4) < 4 else _SAME
