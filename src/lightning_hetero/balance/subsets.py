"""Estimates of whether steps would be faster without some ranks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from lightning_hetero.balance.plan import apportion
from lightning_hetero.balance.planner import Cost, best_split, slowest_seconds

MIN_GAIN = 0.025
_MAX_EXHAUSTIVE_COUNT = 8  # For larger groups of ranks to leave out, only powers of two and the maximum are tried.
_HIDDEN_EXCHANGE = 0.1  # This fraction of a step may be communication that is timed as work, such as packing.
_EXCHANGE_SECONDS = 0.001  # The seconds of Python for communication that may be timed as work.
_PYTHON_SECONDS = 0.02  # This much of a step may be Python and kernel launches, which a larger batch does not add to.
_MAX_FIXED_FRACTION = 0.9


class SubsetEstimate(NamedTuple):
    """Ranks to leave out, and the estimated seconds of a step with and without them."""

    ranks: tuple[int, ...]
    with_them: float
    without: float
    best_case: float
    """The seconds without them if all of the prediction's errors favour that."""

    @property
    def is_gain(self) -> bool:
        return self.without < self.with_them * (1 - MIN_GAIN)


@dataclass(frozen=True)
class StepCosts:
    """A model of the step time of any subset of the ranks, including communication.

    Args:
        sizes: The current split.
        pinned: Whether the ranks that stay would keep their proportions.
        exchanging: The seconds of a step in which even the slowest rank waits.
        islands: For each rank, a label that it shares with the ranks that it all-reduces with at almost no cost.
        links: For each rank, how slow its link is, in any unit.
        idles: Whether a rank with no share skips forward and backward.
        overheads: The step time of each rank that has been timed with no share, such as its optimizer's time.
        measured: The seconds of a step as timed. They exceed the model's by the time that noise makes ranks wait.
    """

    costs: Sequence[Cost]
    sizes: Sequence[int]
    minimum: int
    pinned: bool
    exchanging: float
    islands: Sequence[int]
    links: Sequence[float]
    idles: bool = False
    overheads: Mapping[int, float] = field(default_factory=dict)
    measured: float = 0.0

    def seconds(self, ranks: Sequence[int]) -> float:
        """Return the time of a step with only ``ranks``. An all-reduce runs at the speed of the slowest link."""
        slowest = max(self.links[rank] for rank in ranks) / max(self.links)
        waiting = self._noise_seconds * (len(ranks) > 1)
        return self._working_seconds(ranks) + self._needs_all_reduce(ranks) * self.exchanging * slowest + waiting

    @cached_property
    def _noise_seconds(self) -> float:
        planned = slowest_seconds(self.costs, self.sizes, self.minimum, self.idles)
        return max(self.measured - self.exchanging - max([planned, *self.overheads.values()]), 0.0)

    def best_subset(self, optional: Collection[int], fewest: int) -> SubsetEstimate | None:
        """Return the group of ``optional`` ranks that is most worth leaving out, with at least ``fewest`` staying.

        That is the smallest group with the best predicted gain. If none has one, it is the group with the best gain
        that the prediction's errors would allow, if any.
        """
        everyone = range(len(self.sizes))
        groups = sorted(set(self._candidates(optional, len(everyone) - fewest)), key=lambda each: (len(each), each))
        with_them = self.seconds(everyone)
        estimates = [self._estimate(group, with_them) for group in groups]
        for measure in ("without", "best_case"):
            best, to_beat = None, with_them
            for estimate in estimates:
                if (seconds := getattr(estimate, measure)) < to_beat * (1 - MIN_GAIN):
                    best, to_beat = estimate, seconds
            if best:
                return best
        return None

    def _estimate(self, group: tuple[int, ...], with_them: float) -> SubsetEstimate:
        staying = [rank for rank in range(len(self.sizes)) if rank not in group]
        without = self.seconds(staying)
        now = max(self.costs[rank].seconds(max(self.sizes[rank], self.minimum)) for rank in staying)
        # Beyond the sizes that were timed, a curve takes time to be proportional to the batch, which is the worst case.
        fixed = min(_PYTHON_SECONDS / now, _MAX_FIXED_FRACTION)
        uncertainty = fixed * max(self._working_seconds(staying) - now, 0.0) if without < float("inf") else 0.0
        if not self._needs_all_reduce(staying):
            step = min(with_them, without)
            uncertainty += min(_HIDDEN_EXCHANGE * step + _EXCHANGE_SECONDS, step / 3)
        return SubsetEstimate(group, with_them, without, without - uncertainty)

    def _working_seconds(self, ranks: Sequence[int]) -> float:
        costs, shares = [self.costs[rank] for rank in ranks], [self.sizes[rank] for rank in ranks]
        total, pinned = sum(self.sizes), self.pinned and any(shares)
        sizes = apportion(total, shares, self.minimum) if pinned else best_split(costs, total, self.minimum, self.idles)
        idling = (self.overheads.get(rank, 0.0) for rank in ranks)
        return max(slowest_seconds(costs, sizes, self.minimum, self.idles), *idling)

    def _needs_all_reduce(self, ranks: Sequence[int]) -> bool:
        return len({self.islands[rank] for rank in ranks}) > 1 or (len(ranks) > 1 and len(set(self.islands)) == 1)

    def _candidates(self, optional: Collection[int], most: int) -> Iterator[tuple[int, ...]]:
        """Yield groups of the worst ranks by several measures. Leaving out just one of two slow ranks gains nothing."""
        total = sum(self.sizes)
        measures = (
            lambda rank: self.costs[rank].seconds(self.minimum),
            lambda rank: self.costs[rank].seconds(max(self.sizes[rank], self.minimum)) * total / (self.sizes[rank] + 1),
            lambda rank: self.overheads.get(rank, 0.0),
            lambda rank: (self.links[rank], -self.sizes[rank]),
        )
        most = min(most, len(optional))
        counts = [n for n in range(1, most + 1) if n <= _MAX_EXHAUSTIVE_COUNT or n.bit_count() == 1 or n == most]
        for measure in measures:
            worst = sorted(sorted(optional, reverse=True), key=measure, reverse=True)
            yield from (tuple(sorted(worst[:count])) for count in counts)
