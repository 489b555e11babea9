"""Combines the ranks' terms into the global batch's loss from the traced operations alone, with no further runs.

A term is a total over a divisor, and the ranks' divisors are summed. That is right for a count, and for a constant it
gives a summed term the scale that it has under "ddp". The two need different handling only if a rank has no samples.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from lightning_hetero.engine.pooling import BatchTotals, Pooling, SliceTerms, TermKey, TermValue, agree
from lightning_hetero.engine.terms import Node, Terms
from lightning_hetero.engine.trace import DIVISIONS, Labels

_EPSILON = 2e-3  # A smaller addend only keeps a division finite.
_SAME = 1e-6
_MINIMA = ("clamp", "clamp_min", "clip", "max", "maximum")
_FILLS = ("ones_like", "full_like", "new_ones", "new_full", "new_tensor")


class TracedTerm(NamedTuple):
    value: TermValue
    scalar_divisor: float
    """The product of the divisors that are not computed from an array. It may be a batch size."""
    is_sum: bool
    """Whether the term is a sum that is divided by nothing else."""
    is_counted: bool
    """Whether it is divided by a count of the items that are not masked or ignored."""
    learned: Pooling | None = None
    """How the term pools, if a step function has just shown that on batches of several sizes."""


_Sized = tuple[int, TracedTerm]
"""A slice's number of samples, and a term's value on it."""


class RankTerms(NamedTuple):
    samples: int
    terms: Sequence[TracedTerm]


def read_terms(terms: Terms) -> list[TracedTerm] | None:
    """Return the terms' values, or ``None`` if one has a divisor that does not add up over slices. May block."""
    found = []
    for term, value in zip(terms, terms.read(), strict=True):
        counts, reduction = [each for each in term.divisors if each.reduces], term.reduction
        is_sum = reduction is not None and reduction.name != "mean" and reduction.elements == 1
        count = _count(counts[0]) if counts else None
        if counts and (count is None or len(counts) > 1 or not is_sum):
            return None
        # A minimum or an epsilon may change a count of 0, which adds nothing to the batch's, but no other count.
        if count and abs(count - float(counts[0].value)) > _EPSILON + _rounding(counts[0]) * count:
            return None
        value = value._replace(is_clamped=count == 0, pooling=value.written_as)
        fixed = math.prod(float(each.value) for each in term.divisors if not each.reduces)
        is_counted = bool(counts) or (reduction is not None and isinstance(reduction.elements, Labels))
        found.append(TracedTerm(value, fixed, is_sum and not counts, is_counted))
    return found


class PooledTerms(NamedTuple):
    totals: BatchTotals
    divisors: list[list[float]]
    """For each rank and term, the divisor that makes the slices sum to the whole batch's value."""
    is_sample_weighted: bool


class TermPooler:
    """Combines the ranks' terms of each step. All ranks give it the same values.

    Args:
        loader_batches: The loader batches in a global batch, if there need not be one for each rank.
    """

    def __init__(self, loader_batches: int | None = None) -> None:
        self._loader_batches, self._learned = loader_batches, dict[TermKey, Pooling]()
        self._earlier: dict[TermKey, Sequence[_Sized]] = {}
        self._constants: set[TermKey] = set()
        """The sums that are equal on all ranks, as a penalty on the weights is."""

    def pool(self, everyone: Sequence[RankTerms]) -> PooledTerms | None:
        """Return ``None`` if the ranks' terms do not fit together."""
        if (relabelled := _with_common_keys(everyone)) is None:
            return None
        by_key: dict[TermKey, dict[int, _Sized]] = {}
        for rank, (samples, terms) in enumerate(relabelled):
            for term in terms if samples else ():
                by_key.setdefault(term.value.key, {})[rank] = (samples, term)
        count, sizes = self._loader_batches or len(everyone), [each.samples for each in everyone if each.samples]
        lacks_ranks, average = len(sizes) != count, sum(sizes) / count
        values: dict[tuple[int, TermKey], TermValue] = {}
        for key, by_rank in by_key.items():
            if (own := self._on_slices(key, list(by_rank.values()), average, lacks_ranks)) is None:
                return None
            values |= {(rank, key): each for rank, each in zip(by_rank, own, strict=True)}
        written = [[each.value for each in terms] if samples else [] for samples, terms in relabelled]
        slices = [
            SliceTerms(everyone[rank].samples, [values[rank, e.key] for e in own]) for rank, own in enumerate(written)
        ]
        totals = BatchTotals([each for each in slices if each.samples], count)
        if not totals.is_consistent():
            return None
        # A rank rebuilds its loss with its own scales.
        divisors = [
            [
                divisor * (old.scale / new.scale if new.scale else 1)
                for divisor, old, new in zip(totals.divisors(each), own, each.term_values, strict=True)
            ]
            for each, own in zip(slices, written, strict=True)
        ]
        is_unchanged = all(list(each.term_values) == own for each, own in zip(slices, written, strict=True))
        return PooledTerms(totals, divisors, is_unchanged and totals.is_sample_weighted())

    def _on_slices(
        self, key: TermKey, found: Sequence[_Sized], average: float, lacks_ranks: bool
    ) -> list[TermValue] | None:
        """Return a term's value on each slice. Where a factor is the slice's size, ``average`` replaces it."""
        (size, first), earlier = found[0], self._earlier.get(key, ())
        if len(found) > 1:
            is_constant = first.is_sum and agree([term.value.total for _, term in found], _SAME)
            (self._constants.add if is_constant else self._constants.discard)(key)
        if not lacks_ranks:
            self._earlier[key] = found
        if _power_of_size(found, attrgetter("scalar_divisor")) is None:
            return None
        # Slices of one size do not show which factors are sizes, but an earlier step's may.
        evidence = found if any(each != size for each, _ in found) else [*found, *earlier]
        above, below = (_power_of_size(evidence, attrgetter(name)) or 0 for name in ("value.scale", "scalar_divisor"))
        pooling = first.value.pooling
        if learned := next(filter(None, (term.learned for _, term in found)), None):
            self._learned[key] = learned
        if first.is_sum and key in self._learned:
            return [term.value._replace(pooling=self._learned[key]) for _, term in found]
        if first.is_sum and below == 1:
            below = 0  # A sum over the size is a mean, whose divisors add up as they are.
        elif first.is_sum and lacks_ranks and any(each != size for each, _ in evidence):
            pooling = Pooling.SUM
        elif first.is_sum and lacks_ranks and self._loader_batches:
            return None  # The step can run again in whole loader batches, so there is no need to guess.
        pooling = Pooling.CONSTANT if lacks_ranks and key in self._constants else pooling
        return [
            value._replace(
                scale=value.scale * (average / own) ** above,
                weight=value.weight * (average / own) ** below,
                pooling=pooling,
            )
            for own, (value, *_) in found
        ]


def _power_of_size(found: Sequence[_Sized], factor: Callable[[TracedTerm], float]) -> int | None:
    """Return 0, 1 or -1 if ``factor`` is proportional to that power of the slices' sizes."""
    return next((n for n in (0, 1, -1) if agree([factor(term) / size**n for size, term in found], _SAME)), None)


def _with_common_keys(everyone: Sequence[RankTerms]) -> list[RankTerms] | None:
    """Give equal terms one key on all ranks, or return ``None`` if they cannot be matched.

    A key holds line numbers, which a hook on one rank or another release of a library changes. A rank may also lack a
    term, but then it has no key of its own.
    """
    fullest, relabelled = [each.value.key for each in max((e.terms for e in everyone), key=len)], []
    for samples, terms in everyone:
        keys = [each.value.key for each in terms]
        if not set(keys) <= set(fullest):
            if list(map(_operation, keys)) != list(map(_operation, fullest)):
                return None
            terms = [
                each._replace(value=each.value._replace(key=key)) for each, key in zip(terms, fullest, strict=True)
            ]
        relabelled.append(RankTerms(samples, terms))
    return relabelled


def _operation(key: TermKey) -> object:
    assert isinstance(key.site, tuple)
    return key.site[0]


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
