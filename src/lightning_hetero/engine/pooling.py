"""Combine the terms from several slices of a batch into the terms of the whole batch, which is called pooling.

A term is ``scale * total / weight``, where ``total`` sums the elements of an array. If the samples do not depend on
each other, the slices' totals add up to the whole batch's. How the weights combine decides the kind of the term.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

_SAME_COUNT = 1e-6
_SAME_ON_ANY_DEVICE = 0.03  # Ranks may compute one value in bf16 and in float32.
_NEGLIGIBLE = 1e-7
_EPSILON = 2e-3  # A smaller count is 0 plus an epsilon that keeps a division finite.


class Pooling(Enum):
    """The way in which a term's values on the slices combine."""

    MEAN = "the weights add up"
    SUM = "the weight is a constant"
    CONSTANT = "the term does not depend on the slice, as a penalty on the parameters does not"
    SAMPLES = "the slices' values are averaged by their samples"


class TermKey(NamedTuple):
    """Identifies a term by its place in the code, and by its number among the terms from that place."""

    site: Hashable
    occurrence: int | None
    """``None`` stands for all the terms of a loop over the samples."""


class TermValue(NamedTuple):
    """The value of one term on one slice."""

    key: TermKey
    total: float
    weight: float
    scale: float = 1.0
    written_as: Pooling = Pooling.SUM
    """This is the pooling that the term's form suggests. It is used if no dry run has seen the term."""
    hidden_count: float | None = None
    """This is the term's divisor, if that is derived from a count, as ``max(1, count)`` is."""
    is_clamped: bool = False
    """Whether that divisor is a 1 that stands for a count of 0, or, until `CountingPass` checks, may be raised."""
    pooling: Pooling | None = None

    @property
    def may_be_clamped(self) -> bool:
        return self.hidden_count is not None

    @property
    def value(self) -> float:
        return self.scale * self.total / self.weight if self.weight else math.nan


class SliceTerms(NamedTuple):
    """The terms of one scalar on one slice."""

    samples: int
    term_values: Sequence[TermValue]


class PoolingRule(NamedTuple):
    """What dry runs have shown about how one term pools."""

    label: TermKey
    """The label names the term to the other ranks, whose libraries may have other line numbers."""
    pooling: Pooling
    is_sure: bool = True
    least_weight: float = 0.0
    """A smaller weight has not been seen to add up, and may come from ``max(10, count)``."""


class NotPoolable(Exception):
    """Raised if slices do not add up, because of a term's form (``is_nonlinear``) or because samples interact."""

    def __init__(self, is_nonlinear: bool) -> None:
        super().__init__()
        self.is_nonlinear = is_nonlinear


def learn(splits: Sequence[Sequence[SliceTerms]], tolerance: float) -> dict[TermKey, PoolingRule]:
    """Return each term's rule, given two or more ways of splitting the same samples, or raise `NotPoolable`."""
    slices = [each for split in splits for each in split]
    keys = list(dict.fromkeys(term.key for each in slices for term in each.term_values))
    rules = {}
    for site in dict.fromkeys(key.site for key in keys):
        own = [key for key in keys if key.site == site]
        repeats = {sum(term.key in own for term in each.term_values) for each in slices} - {0}
        if len(repeats) > 1:
            rules[TermKey(site, None)] = PoolingRule(TermKey(site, None), _learn_loop(splits, own, tolerance))
        for key in own if len(repeats) == 1 else ():
            found = [[one for each in split for one in each.term_values if one.key == key] for split in splits]
            pooling, is_sure = _learn_term(found, len(slices), tolerance)
            weights = [(one.weight, each.samples) for each in slices for one in each.term_values if one.key == key]
            counts = pooling is Pooling.MEAN and not agree([weight / size for weight, size in weights], _SAME_COUNT)
            rules[key] = PoolingRule(key, pooling, is_sure, min(weights)[0] if counts else 0.0)
    return rules


def _learn_term(splits: list[list[TermValue]], slices: int, tolerance: float) -> tuple[Pooling, bool]:
    """Return a term's pooling and whether that is certain, given its values in each split and the number of slices."""
    term_values = [each for split in splits for each in split]
    first = term_values[0]
    if not agree([each.scale for each in term_values], tolerance):
        raise NotPoolable(is_nonlinear=True)
    is_sure = any(each.total and math.isfinite(each.total) for each in term_values)
    constant = agree([each.weight for each in term_values], _SAME_COUNT)
    if is_sure and constant and len(term_values) == slices and agree([each.total for each in term_values], _SAME_COUNT):
        return Pooling.CONSTANT, True
    size = sum(abs(each.total) for each in term_values) / len(splits)
    if not agree([sum(each.total for each in split) for split in splits], tolerance, size):
        raise NotPoolable(is_nonlinear=first.written_as is Pooling.CONSTANT)
    # These samples say nothing about a count that they have left at 0, or about a term that too few parts have.
    is_uncounted = not first.may_be_clamped and (not is_sure or first.weight < _EPSILON)
    is_rare = len(term_values) < slices and len(set(map(len, splits))) == 1
    if constant and (is_uncounted or is_rare):
        return first.written_as, False
    if constant and first.weight and not any(each.is_clamped for each in term_values):
        return Pooling.SUM, is_sure
    # A clamped count is really 0 or 1, so the whole batch's count lies between these bounds.
    least = max(sum(each.weight for each in split if not each.is_clamped) for split in splits)
    most = min(sum(each.weight for each in split) for split in splits)
    if least > most and not agree([least, most], tolerance):
        raise NotPoolable(is_nonlinear=True)
    return Pooling.MEAN, is_sure and not constant


def _learn_loop(splits: Sequence[Sequence[SliceTerms]], keys: list[TermKey], tolerance: float) -> Pooling:
    """Return the pooling of the terms from a loop over the samples, whose number varies with the slice."""
    values = [
        [(each.samples, sum(one.value for one in each.term_values if one.key in keys)) for each in split]
        for split in splits
    ]
    if agree([sum(samples * value for samples, value in split) for split in values], tolerance):
        return Pooling.SAMPLES
    if agree([sum(value for _, value in split) for split in values], tolerance):
        return Pooling.SUM
    raise NotPoolable(is_nonlinear=True)


def labelled(term_values: Iterable[TermValue], rules: Mapping[TermKey, PoolingRule]) -> list[TermValue]:
    """Return the terms with the labels and poolings of ``rules``. A term with no rule is pooled as it is written."""
    result = []
    for each in term_values:
        if rule := rules.get(each.key) or rules.get(TermKey(each.key.site, None)):
            is_clamped = each.is_clamped or (each.may_be_clamped and 0 < each.weight < rule.least_weight)
            result.append(each._replace(key=rule.label, is_clamped=is_clamped, pooling=rule.pooling))
        else:
            result.append(each._replace(pooling=each.written_as))
    return result


class BatchTotals:
    """Combines the terms of all slices of one batch.

    Args:
        loader_batches: The batch's number of loader batches. A summed term is averaged over them, as under "ddp".
    """

    def __init__(self, slices: Sequence[SliceTerms], loader_batches: float) -> None:
        self._slices, self._loader_batches = slices, loader_batches
        self.samples = sum(each.samples for each in slices)
        self._terms: defaultdict[TermKey, list[tuple[int, TermValue]]] = defaultdict(list)
        for each in slices:
            for term in each.term_values:
                self._terms[term.key].append((each.samples, term))

    def divisors(self, own: SliceTerms) -> list[float]:
        """Return the divisor for each term's total on one slice, such that the slices sum to the batch's value."""
        return [self._divisor(own.samples, term) for term in own.term_values]

    def value(self) -> float:
        return sum(
            term.scale * term.total / divisor if divisor else math.nan
            for each in self._slices
            for term, divisor in zip(each.term_values, self.divisors(each), strict=True)
        )

    def is_sample_weighted(self) -> bool:
        """Return whether weighting each slice's whole value by its sample count gives the same result."""
        for found in self._terms.values():
            pooling = found[0][1].pooling
            if pooling is Pooling.SUM or (pooling is not Pooling.SAMPLES and len(found) < len(self._slices)):
                return False
            if pooling is Pooling.MEAN and (
                any(each.is_clamped or not each.weight for _, each in found)
                or not agree([each.weight / samples for samples, each in found], _SAME_COUNT)
            ):
                return False
        return True

    def may_be_clamped(self) -> bool:
        """Return whether some mean divides by a derived count that is not proportional to the sample count."""
        return any(
            found[0][1].pooling is Pooling.MEAN
            and found[0][1].may_be_clamped
            and not agree([each.weight / samples for samples, each in found], _SAME_COUNT)
            for found in self._terms.values()
        )

    def is_consistent(self, tolerance: float = _SAME_ON_ANY_DEVICE) -> bool:
        """Return whether the slices agree on every scale, constant weight and constant term."""
        for key, found in self._terms.items():
            term_values = [each for _, each in found if key.occurrence is not None]
            # Of several terms from one place in the code, it cannot be told which one a slice lacks.
            if key.occurrence and len(found) != len(self._terms.get(TermKey(key.site, 0), ())):
                return False
            if len({each.pooling for _, each in found}) > 1:
                return False
            equal = [[each.scale for each in term_values]]
            equal += [[each.weight for each in term_values if each.pooling in (Pooling.SUM, Pooling.CONSTANT)]]
            equal += [[each.total for each in term_values if each.pooling is Pooling.CONSTANT]]
            if not all(agree(values, tolerance) for values in equal):
                return False
        return True

    def _divisor(self, samples: int, term: TermValue) -> float:
        found = self._terms.get(term.key) or [(samples, term)]
        if term.pooling is Pooling.MEAN:
            return sum(each.weight for _, each in found if not each.is_clamped) or max(each.weight for _, each in found)
        if term.pooling is Pooling.SUM:
            return term.weight * self._loader_batches
        among = self.samples if term.pooling is Pooling.SAMPLES else sum(samples for samples, _ in found)
        return term.weight * among / samples


def agree(values: Sequence[float], tolerance: float, size: float = 0.0) -> bool:
    """Return whether ``values`` are equal within a relative tolerance. Non-finite ones, as after divergence, pass."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return True
    low, high = min(values), max(values)
    return high - low <= tolerance * max(size, abs(low), abs(high)) + _NEGLIGIBLE
