"""Estimates of whether steps would be faster without some ranks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_hetero.balance.plan import apportion
from lightning_hetero.balance.planner import Cost, best_split, slowest_seconds

_MIN_GAIN = 0.025
_MAX_EXHAUSTIVE_COUNT = 8  # For larger groups of ranks to drop, only powers of two and the maximum are tried.


class DropEstimate(NamedTuple):
    """Ranks to drop, and the estimated seconds of a step with and without them."""

    ranks: tuple[int, ...]
    with_them: float
    without: float


@dataclass(frozen=True)
class StepCosts:
    """A model of the step time of any subset of the ranks, including communication.

    Args:
        sizes: The current split.
        pinned: Whether the ranks that stay would keep their proportions.
        exchanging: The seconds of a step in which even the slowest rank waits.
        islands: For each rank, a label that it shares with the ranks that it all-reduces with at almost no cost.
        links: For each rank, how slow its link is, in any unit.
        idles: Whether a rank with no share does nothing.
        overheads: The step time of each rank that has been timed with no share, such as its optimizer's time.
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

    def seconds(self, ranks: Sequence[int]) -> float:
        """Return the time of a step with only ``ranks``. An all-reduce runs at the speed of the slowest link."""
        costs, shares, total = (
            [self.costs[rank] for rank in ranks],
            [self.sizes[rank] for rank in ranks],
            sum(self.sizes),
        )
        pinned = self.pinned and any(shares)
        sizes = apportion(total, shares, self.minimum) if pinned else best_split(costs, total, self.minimum, self.idles)
        communicates = len({self.islands[rank] for rank in ranks}) > 1 or (
            len(ranks) > 1 and len(set(self.islands)) == 1
        )
        slowest = max(self.links[rank] for rank in ranks) / max(self.links)
        idling = (self.overheads.get(rank, 0.0) for rank in ranks)
        return (
            max(slowest_seconds(costs, sizes, self.minimum, self.idles), *idling)
            + communicates * self.exchanging * slowest
        )

    def best_drop(self, droppable: Collection[int], fewest: int) -> DropEstimate | None:
        """Return the smallest group of ``droppable`` that is worth dropping and leaves ``fewest`` ranks, if any."""
        ranks = range(len(self.sizes))
        with_them = to_beat = self.seconds(ranks)
        best = None
        for dropped in sorted(
            set(self._candidates(droppable, len(ranks) - fewest)), key=lambda each: (len(each), each)
        ):
            without = self.seconds([rank for rank in ranks if rank not in dropped])
            if without < to_beat * (1 - _MIN_GAIN):
                best, to_beat = DropEstimate(dropped, with_them, without), without
        return best

    def _candidates(self, droppable: Collection[int], most: int) -> Iterator[tuple[int, ...]]:
        """Yield groups of the worst ranks by several measures. Dropping just one of two slow ranks gains nothing."""
        total = sum(self.sizes)
        measures = (
            lambda rank: self.costs[rank].seconds(self.minimum),
            lambda rank: self.costs[rank].seconds(max(self.sizes[rank], self.minimum)) * total / (self.sizes[rank] + 1),
            lambda rank: self.overheads.get(rank, 0.0),
            lambda rank: (self.links[rank], -self.sizes[rank]),
        )
        most = min(most, len(droppable))
        counts = [n for n in range(1, most + 1) if n <= _MAX_EXHAUSTIVE_COUNT or n.bit_count() == 1 or n == most]
        for measure in measures:
            worst = sorted(droppable, key=measure, reverse=True)
            yield from (tuple(sorted(worst[:count])) for count in counts)
