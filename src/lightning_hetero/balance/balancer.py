"""When the plan changes, and from which step."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median
from typing import Any

from lightning_hetero.balance.caps import Capped, passes, within
from lightning_hetero.balance.cost import CostModel
from lightning_hetero.balance.plan import apportion
from lightning_hetero.balance.planner import Cost, best_split, finish

_LEAST_GAIN = 0.02
_LEAST_TIMINGS = 2
_ONCE_MEMORY = 16  # Steps.
_DOUBT = 1.5  # Standard errors by which the slowest rank may be faster than it looks.
_SHIFT = 4.5  # Standard errors that mark a new speed. It is tested at every step, so it must be rare by chance.
_LEAST_JOLT = 0.2  # As a logarithm. A smaller change of speed is not acted on after one step.
# Learning takes time too, so short steps are pooled into timings of at least so many seconds.
_POOL, _POOL_PER_RANK = 0.016, 0.002


class Balancer:
    """Turns the ranks' timings into plans.

    Every rank keeps one and gives it the same timings, so all of them hold the same plans with no
    further exchange.

    Args:
        total: The size of a full global batch.
        shares: The relative shares to start from, one a rank.
        pinned: Whether to keep those shares for good.
        minimum: The smallest batch that a rank can run.
        unit: The samples in each of the units that those sizes count.
    """

    def __init__(
        self, total: int, shares: Sequence[float], *, pinned: bool = False, minimum: int = 1, unit: int = 1
    ) -> None:
        self.total, self.unit = total, unit
        self.minimum = minimum
        self.step = 0
        self._pinned = tuple(shares) if pinned else None
        self._sizes = apportion(total, shares, minimum)
        self._coming: tuple[int, tuple[int, ...]] | None = None
        self._models = [CostModel() for _ in shares]
        self._caps: list[int | None] = [None] * len(shares)
        self._can_split = True
        self._once = [0.0] * len(shares)
        # Among many ranks one always looks slow by chance: by about this many standard errors.
        self._luck = math.sqrt(2 * math.log(len(shares)))
        self._timed = -1
        self._pooled: list[tuple[Sequence[float], Sequence[float]]] = []
        self._is_news = self._was_jolted = False
        self._frontier = 0
        self._lock = threading.RLock()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The split of a full global batch at the current step."""
        return self._sizes

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    @property
    def is_changing(self) -> bool:
        """Whether a new plan waits for the batches that were fetched ahead to be used up."""
        return self._coming is not None

    def split(self, step: int, total: int, minimum: int = 1) -> tuple[int, ...]:
        """Split a batch of any size at a step that may lie ahead. The answer is final."""
        with self._lock:
            self._frontier = max(self._frontier, step + 1)
            sizes = self._coming[1] if self._coming and step >= self._coming[0] else self._sizes
        return sizes if total == self.total else self._allowed(apportion(total, self._pinned or sizes, minimum))

    def start_within(self, caps: Sequence[int | None], can_split: bool) -> None:
        self.set_caps(caps, can_split)
        self._sizes = self._allowed(self._sizes)

    def set_caps(self, caps: Sequence[int | None], can_split: bool) -> None:
        """Take the most samples that each rank holds at once, and whether it can run a larger share in parts."""
        self._caps = [None if cap is None else max(1, cap // self.unit) for cap in caps]
        self._can_split = can_split or sum(cap or self.total for cap in self._caps) < self.total

    def restart(self) -> None:
        """Note that batches fetched ahead were thrown away, so that a waiting plan can start now."""
        self._frontier = self.step
        if self._coming:
            self._adopt(self._coming[1])

    @contextmanager
    def frontier(self) -> Iterator[int]:
        """Give the first step that this rank has not split, and keep prefetching threads short of it."""
        with self._lock:
            yield self._frontier

    def advance(self, seconds: Sequence[float] | None, frontier: int, once: Sequence[float] = ()) -> None:
        """End a step.

        Args:
            seconds: Each rank's working time, or ``None`` if the step says nothing about the plan.
            frontier: The furthest frontier of any rank. No plan can start before it.
            once: The part of each working time that micro-batches do not repeat.
        """
        self.step += 1
        if seconds is not None:
            self._pool(seconds, once or [0.0] * len(seconds))
            if not (self._pinned or self._coming) and (sizes := self._better_sizes()) and sizes != self._sizes:
                self._coming = (max(frontier, self.step), sizes)
        if self._coming and self._coming[0] <= self.step:
            self._adopt(self._coming[1])

    def costs(self) -> list[Cost] | None:
        """Each rank's, once the plan in force has been timed."""
        if self._timed < 1:
            return None
        usual = median(model.noise for model in self._models)
        return [self._cost(rank, max(model.noise, usual), 1.0) for rank, model in enumerate(self._models)]

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": list(self._sizes), "costs": [model.state_dict() for model in self._models]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Start from what an earlier run learned, if it had as many ranks and the same global batch."""
        sizes = state["sizes"]
        if self._pinned or len(sizes) != len(self._sizes) or sum(sizes) != self.total:
            return
        self._sizes = apportion(self.total, sizes, self.minimum)
        for model, cost in zip(self._models, state["costs"], strict=True):
            model.load_state_dict(cost)

    def _adopt(self, sizes: tuple[int, ...]) -> None:
        self._sizes, self._coming, self._timed, self._pooled = sizes, None, -1, []

    def _allowed(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if self._can_split:
            return sizes
        # A loader beside others is split in samples, and its part of a unit is not known here.
        return within(sizes, self._caps) if self.unit == 1 or sum(sizes) == self.total else sizes

    def _pool(self, seconds: Sequence[float], once: Sequence[float]) -> None:
        self._pooled.append((seconds, once))
        is_enough = len(self._pooled) * max(seconds) >= _POOL + _POOL_PER_RANK * len(seconds)
        self._is_news = is_enough or self._timed < _LEAST_TIMINGS
        if self._is_news:
            pooled, self._pooled = self._pooled, []
            self._observe(*(list(map(fmean, zip(*steps, strict=True))) for steps in zip(*pooled, strict=True)))

    def _observe(self, seconds: Sequence[float], once: Sequence[float]) -> None:
        """Each model learns the cost of a step of one micro-batch."""
        usual, deviations = median(model.noise for model in self._models), math.hypot(_SHIFT, self._luck)
        points = []
        for size, cap, spent, fixed in zip(self._sizes, self._caps, seconds, once, strict=True):
            count = passes(size := max(size, self.minimum), cap)
            points.append((size / count, fixed + (spent - fixed) / count))
        self._timed += 1
        jolts = self._jolts(points, usual, deviations)
        self._was_jolted = any(jolts)
        self._timed = max(self._timed, _LEAST_TIMINGS) if self._was_jolted else self._timed
        # A plan's first step pays for kernel selection, compilation and new allocations.
        for rank, model in enumerate(self._models) if self._timed > 0 else ():
            self._once[rank] += (once[rank] - self._once[rank]) / min(self._timed, _ONCE_MEMORY)
            if jolts[rank]:
                model.jump(*points[rank], jolts[rank])
            else:
                model.observe(*points[rank], usual, deviations)

    def _jolts(self, points: list[tuple[float, float]], usual: float, deviations: float) -> list[float]:
        """Each rank's change of speed, as a logarithm, where this one step is enough to show it.

        A disturbance only adds time. So a rank that is far faster than expected has really changed, and
        another that is far slower in the same step has most likely been given its load. Such a step may have
        seen only a part of the change, so the next is read against the curve. Any other step at a new size must be
        beyond every curve, or a wrong slope would pass for a new speed.
        """
        jolts = [0.0] * len(points)
        if self._was_jolted or self._timed > _LEAST_TIMINGS or self._models[0].knows_noise:
            for rank, (model, point) in enumerate(zip(self._models, points, strict=True)):
                noise = max(model.noise, usual)
                surprise = model.surprise(*point, noise) if self._was_jolted else model.least_surprise(*point)
                if abs(surprise) > max(deviations * noise, _LEAST_JOLT):
                    jolts[rank] = model.surprise(*point, noise)
        return jolts if min(jolts) < 0 else [0.0] * len(points)

    def _step_seconds(self, rank: int) -> float:
        one = self._models[rank].seconds
        return one + (passes(self._sizes[rank], self._caps[rank]) - 1) * max(one - self._once[rank], 0.0)

    def _cost(self, rank: int, noise: float, scale: float) -> Cost:
        model, cap = self._models[rank], self._caps[rank]
        curve = model.curve(noise, model.seconds * scale)
        if cap is None:
            return curve
        return Capped(curve, cap, self._once[rank] * scale, self.total if self._can_split else cap)

    def _better_sizes(self) -> tuple[int, ...] | None:
        if self._timed < _LEAST_TIMINGS or not self._is_news:
            return None
        models, ranks = self._models, range(len(self._models))
        usual = median(model.noise for model in models)
        noises = [max(model.noise, usual) for model in models]
        errors = [noise / math.sqrt(model.timings) for model, noise in zip(models, noises, strict=True)]
        seconds = [self._step_seconds(rank) for rank in ranks]
        surely = max(seconds[rank] * math.exp(-(_DOUBT + self._luck) * errors[rank]) for rank in ranks)
        to_beat = surely * (1 - _LEAST_GAIN)
        if min(seconds) >= to_beat and not any(self._caps):
            return None
        common = sum(self._sizes[rank] * seconds[rank] for rank in ranks) / self.total
        drawn = [_drawn_towards(common, seconds[rank], self._luck * errors[rank]) for rank in ranks]
        costs = [self._cost(rank, noises[rank], drawn[rank] / seconds[rank]) for rank in ranks]
        sizes = best_split(costs, self.total, self.minimum)
        return sizes if finish(costs, sizes, self.minimum) < to_beat else None


def state_for(state: dict[str, Any], ranks: Sequence[int | None]) -> dict[str, Any]:
    """A balancer's state for other ranks, given what each was before. A new one starts with the smallest share."""
    least = min(size for size in state["sizes"] if size)
    shares = [least if rank is None else state["sizes"][rank] for rank in ranks]
    return {
        "sizes": list(apportion(sum(state["sizes"]), shares if any(shares) else [1] * len(shares))),
        "costs": [CostModel().state_dict() if rank is None else state["costs"][rank] for rank in ranks],
    }


def _drawn_towards(common: float, seconds: float, chance: float) -> float:
    """Discount the part of a rank's gap that ``chance`` explains, so that a plan does not build in noise."""
    gap = math.log(seconds / common)
    return common * math.exp(gap - chance**2 / gap) if abs(gap) > chance else common
