"""Putting the terms from several slices of a batch together into the terms of the whole batch.

A term is ``scale * total / weight``, where ``total`` sums the elements of an array. If the samples do not depend on
each other, the slices' totals add up to the whole batch's. What the weights do says which kind of term it is.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

_SAME_COUNT = 1e-6
_SAME_ON_ANY_DEVICE = 0.03  # Ranks may compute one value in bf16 and in float32.
_NEGLIGIBLE = 1e-7
_EPSILON = 2e-3  # A smaller count is 0 with something added, to keep a division finite.


class Pooling(Enum):
    MEAN = "the weights add up"
    SUM = "the weight is a constant"
    CONSTANT = "the term does not depend on the slice, as a penalty on the parameters does not"
    SAMPLES = "the slices' values are averaged by their samples"


class TermKey(NamedTuple):
    """Identifies a term."""

    site: Hashable
    occurrence: int | None
    """``None`` stands for all the terms of a loop over the samples."""


class TermValue(NamedTuple):
    """One term on one slice."""

    key: TermKey
    total: float
    weight: float
    scale: float = 1.0
    written_as: Pooling = Pooling.SUM
    """What its form suggests, for a term that no rehearsal has seen."""
    hidden_count: float | None = None
    """The number that it divides by, if that is worked out from a count as ``max(1, count)`` is."""
    is_clamped: bool = False
    """Whether that number is 1 and stands for a count of 0. Until `Counting` has checked, whether it may be raised."""
    pooling: Pooling | None = None

    @property
    def may_be_clamped(self) -> bool:
        return self.hidden_count is not None

    @property
    def value(self) -> float:
        return self.scale * self.total / self.weight if self.weight else math.nan


class SliceTerms(NamedTuple):
    samples: int
    readings: Sequence[TermValue]


class PoolingRule(NamedTuple):
    label: TermKey
    """Names the term to the other ranks, whose libraries may have other line numbers."""
    pooling: Pooling
    is_sure: bool = True
    least_weight: float = 0.0
    """A smaller weight has not been seen to add up, and may come from ``max(10, count)``."""


class NotPoolable(Exception):
    """Raised with whether the trouble is the form of a term, and not that samples depend on each other."""

    def __init__(self, is_nonlinear: bool) -> None:
        super().__init__()
        self.is_nonlinear = is_nonlinear


def learn(splits: Sequence[Sequence[SliceTerms]], tolerance: float) -> dict[TermKey, PoolingRule]:
    """Find how each term pools, given two or more ways of splitting the same samples. Raises `NotPoolable`."""
    slices = [each for split in splits for each in split]
    keys = list(dict.fromkeys(reading.key for each in slices for reading in each.readings))
    rules = {}
    for site in dict.fromkeys(key.site for key in keys):
        own = [key for key in keys if key.site == site]
        repeats = {sum(reading.key in own for reading in each.readings) for each in slices} - {0}
        if len(repeats) > 1:
            rules[TermKey(site, None)] = PoolingRule(TermKey(site, None), _learn_loop(splits, own, tolerance))
        for key in own if len(repeats) == 1 else ():
            found = [[one for each in split for one in each.readings if one.key == key] for split in splits]
            pooling, is_sure = _learn_term(found, len(slices), tolerance)
            weights = [(one.weight, each.samples) for each in slices for one in each.readings if one.key == key]
            counts = pooling is Pooling.MEAN and not agree([weight / size for weight, size in weights], _SAME_COUNT)
            rules[key] = PoolingRule(key, pooling, is_sure, min(weights)[0] if counts else 0.0)
    return rules


def _learn_term(splits: list[list[TermValue]], slices: int, tolerance: float) -> tuple[Pooling, bool]:
    """Given the term's readings in each split, and how many slices could have had one. Also says whether it is sure."""
    readings = [each for split in splits for each in split]
    first = readings[0]
    if not agree([each.scale for each in readings], tolerance):
        raise NotPoolable(is_nonlinear=True)
    is_sure = any(each.total and math.isfinite(each.total) for each in readings)
    constant = agree([each.weight for each in readings], _SAME_COUNT)
    if is_sure and constant and len(readings) == slices and agree([each.total for each in readings], _SAME_COUNT):
        return Pooling.CONSTANT, True
    size = sum(abs(each.total) for each in readings) / len(splits)
    if not agree([sum(each.total for each in split) for split in splits], tolerance, size):
        raise NotPoolable(is_nonlinear=first.written_as is Pooling.CONSTANT)
    # These samples say nothing about a count that they have left at 0, or about a term that too few parts have.
    is_uncounted = not first.may_be_clamped and (not is_sure or first.weight < _EPSILON)
    is_rare = len(readings) < slices and len(set(map(len, splits))) == 1
    if constant and (is_uncounted or is_rare):
        return first.written_as, False
    if constant and first.weight and not any(each.is_clamped for each in readings):
        return Pooling.SUM, is_sure
    # A clamped count is one of 0 or 1, so the whole's count lies between these.
    least = max(sum(each.weight for each in split if not each.is_clamped) for split in splits)
    most = min(sum(each.weight for each in split) for split in splits)
    if least > most and not agree([least, most], tolerance):
        raise NotPoolable(is_nonlinear=True)
    return Pooling.MEAN, is_sure and not constant


def _learn_loop(splits: Sequence[Sequence[SliceTerms]], keys: list[TermKey], tolerance: float) -> Pooling:
    values = [
        [(each.samples, sum(one.value for one in each.readings if one.key in keys)) for each in split]
        for split in splits
    ]
    if agree([sum(samples * value for samples, value in split) for split in values], tolerance):
        return Pooling.SAMPLES
    if agree([sum(value for _, value in split) for split in values], tolerance):
        return Pooling.SUM
    raise NotPoolable(is_nonlinear=True)


def labelled(readings: Iterable[TermValue], rules: Mapping[TermKey, PoolingRule]) -> list[TermValue]:
    """The readings as the other ranks get them. A term that has no rule is pooled as it is written."""
    result = []
    for each in readings:
        if rule := rules.get(each.key) or rules.get(TermKey(each.key.site, None)):
            is_clamped = each.is_clamped or (each.may_be_clamped and 0 < each.weight < rule.least_weight)
            result.append(each._replace(key=rule.label, is_clamped=is_clamped, pooling=rule.pooling))
        else:
            result.append(each._replace(pooling=each.written_as))
    return result


class BatchTotals:
    """What all slices of one batch add up to.

    Args:
        loader_batches: How many the batch holds. A summed term is averaged over them, as under "ddp".
    """

    def __init__(self, slices: Sequence[SliceTerms], loader_batches: int) -> None:
        self._slices, self._loader_batches = slices, loader_batches
        self.samples = sum(each.samples for each in slices)
        self._terms: defaultdict[TermKey, list[tuple[int, TermValue]]] = defaultdict(list)
        for each in slices:
            for reading in each.readings:
                self._terms[reading.key].append((each.samples, reading))

    def divisors(self, own: SliceTerms) -> list[float]:
        """For each term of one slice, what to divide its total by, so that the slices' results sum to the whole's."""
        return [self._divisor(own.samples, reading) for reading in own.readings]

    def value(self) -> float:
        return sum(
            reading.scale * reading.total / divisor if divisor else math.nan
            for each in self._slices
            for reading, divisor in zip(each.readings, self.divisors(each), strict=True)
        )

    def follows_samples(self) -> bool:
        """Whether weighting each slice's whole value by its samples gives the same result."""
        for found in self._terms.values():
            pooling = found[0][1].pooling
            if pooling is Pooling.SUM or (pooling is not Pooling.SAMPLES and len(found) < len(self._slices)):
                return False
            if pooling is Pooling.MEAN and (
                any(each.is_clamped for _, each in found)
                or not agree([each.weight / samples for samples, each in found], _SAME_COUNT)
            ):
                return False
        return True

    def may_be_clamped(self) -> bool:
        """Whether some count that is not one of samples goes through a step that cannot be seen."""
        return any(
            found[0][1].pooling is Pooling.MEAN
            and found[0][1].may_be_clamped
            and not agree([each.weight / samples for samples, each in found], _SAME_COUNT)
            for found in self._terms.values()
        )

    def is_consistent(self, tolerance: float = _SAME_ON_ANY_DEVICE) -> bool:
        """Whether all that should be equal on every slice is."""
        for key, found in self._terms.items():
            readings = [each for _, each in found if key.occurrence is not None]
            # Of several terms from one place in the code, it cannot be told which one a slice lacks.
            if key.occurrence and len(found) != len(self._terms.get(TermKey(key.site, 0), ())):
                return False
            if len({each.pooling for _, each in found}) > 1:
                return False
            equal = [[each.scale for each in readings]]
            equal += [[each.weight for each in readings if each.pooling in (Pooling.SUM, Pooling.CONSTANT)]]
            equal += [[each.total for each in readings if each.pooling is Pooling.CONSTANT]]
            if not all(agree(values, tolerance) for values in equal):
                return False
        return True

    def _divisor(self, samples: int, reading: TermValue) -> float:
        found = self._terms.get(reading.key) or [(samples, reading)]
        if reading.pooling is Pooling.MEAN:
            return sum(each.weight for _, each in found if not each.is_clamped) or max(each.weight for _, each in found)
        if reading.pooling is Pooling.SUM:
            return reading.weight * self._loader_batches
        among = self.samples if reading.pooling is Pooling.SAMPLES else sum(samples for samples, _ in found)
        return reading.weight * among / samples


def agree(values: Sequence[float], tolerance: float, size: float = 0.0) -> bool:
    """Whether ``values`` are equal to within a fraction of their size. Those of a diverged model always are."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return True
    low, high = min(values), max(values)
    return high - low <= tolerance * max(size, abs(low), abs(high)) + _NEGLIGIBLE
