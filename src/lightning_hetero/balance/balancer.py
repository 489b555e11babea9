"""When the plan changes, and from which step."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median
from typing import Any

from lightning_hetero.balance.caps import CappedCost, passes, within
from lightning_hetero.balance.cost import CostModel
from lightning_hetero.balance.curve import Curve
from lightning_hetero.balance.plan import apportion
from lightning_hetero.balance.planner import Cost, best_split, finish

_LEAST_GAIN = 0.02
_LEAST_TIMINGS = 2
_CLEARLY = 0.15  # The part of a step for which a rank must wait, before its cap is blamed.
_NEXT_TO_NONE = 1e-9  # A share that gets samples only if no other can.
_ONCE_MEMORY = 16  # Steps.
_DOUBT = 1.5  # Standard errors by which the slowest rank may be faster than it looks.
_SHIFT = 4.5  # Standard errors that mark a new speed. It is tested at every step, so it must be rare by chance.
_LEAST_JOLT = 0.2  # As a logarithm. A smaller change of speed is not acted on after one step.
_REST = 150  # An idle rank is tried again after so many times the length of its smallest share, so at a cost of 2%.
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
        idles: Whether a rank with no share does nothing. Otherwise it runs ``minimum`` borrowed samples.
        floor: A share below this makes all ranks share BatchNorm's statistics, which takes time.
        slowness: For each rank, a guess at how many times slower its kind of device is than the fastest present.
    """

    def __init__(
        self,
        total: int,
        shares: Sequence[float],
        *,
        pinned: bool = False,
        minimum: int = 1,
        unit: int = 1,
        idles: bool = False,
        floor: int = 1,
        slowness: Sequence[float] = (),
    ) -> None:
        self._slowness = slowness
        self.slow = [rank for rank, factor in enumerate(slowness) if factor > 1]
        """The ranks on a slower kind of device than some other."""
        self.memory_limits: list[int | None] = [None] * len(shares)
        """The largest share that each rank's free memory allows."""
        self._is_trial = False
        self.total, self.unit = total, unit
        self.minimum, self.idles, self._floor = minimum, idles, min(floor, total)
        self._rested = [0.0] * len(shares)
        """The seconds for which each rank has been idle."""
        self._stalls: dict[bool, float] = {}
        """How long all ranks wait in a step, with and without shared statistics."""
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

    def split(self, step: int, total: int, minimum: int = 1, idle: frozenset[int] = frozenset()) -> tuple[int, ...]:
        """Split a batch of any size at a step that may lie ahead, among all but the ``idle``. The answer is final."""
        with self._lock:
            self._frontier = max(self._frontier, step + 1)
            sizes = self._coming[1] if self._coming and step >= self._coming[0] else self._sizes
        if idle:
            shares = [0 if rank in idle else size + _NEXT_TO_NONE for rank, size in enumerate(sizes)]
            return self._allowed(apportion(total, shares, minimum))
        return sizes if total == self.total else self._allowed(apportion(total, self._pinned or sizes, minimum))

    def minimize_untimed_shares(self, with_trial: bool) -> None:
        """Take the shares of the slow ranks that have never been timed, and give them to the others.

        Args:
            with_trial: Whether to leave each the smallest share, to time it. If ranks may idle, that share drops to
                zero after three steps. It is scheduled now, since a later plan must wait for prefetched batches.
        """
        if self._pinned or not (untimed := self.untimed):
            return
        shares = [0 if rank in untimed else size or _NEXT_TO_NONE for rank, size in enumerate(self._sizes)]
        self._sizes = without = apportion(self.total, shares, self.minimum)
        if with_trial and self.total >= self.minimum * len(shares):
            rest = apportion(self.total - self.minimum * len(untimed), shares, self.minimum)
            self._sizes = tuple(self.minimum if rank in untimed else size for rank, size in enumerate(rest))
            if self.idles and self._allowed(without) == without:
                self._coming, self._is_trial = (self.step + 1 + _LEAST_TIMINGS, without), True

    @property
    def untimed(self) -> list[int]:
        """The slow ranks whose cost is only a guess."""
        return [rank for rank in self.slow if self._models[rank].is_empty]

    def held_back(self) -> list[int]:
        """The ranks that have time for a larger share than their cap or their free memory allows."""
        if self._pinned or self._timed < _LEAST_TIMINGS or {*self._caps, *self.memory_limits} == {None}:
            return []
        seconds = {rank: self._step_seconds(rank) for rank in self._working()}
        early = (1 - _CLEARLY) * max(seconds.values())
        full = [rank for rank, size in enumerate(self._sizes) if self._max_share(rank) <= size < self.total]
        return [rank for rank in full if not self._sizes[rank] or seconds[rank] < early]

    def start_within_caps(self) -> None:
        self._sizes = self._allowed(self._sizes)

    def set_caps(self, caps: Sequence[int | None], can_split: bool) -> None:
        """Take the most samples that each rank holds at once, and whether it can run a larger share in parts.

        A rank with a cap of 0 gets no share.
        """
        self._caps = [cap and max(1, cap // self.unit) for cap in caps]
        room = sum(self.total if cap is None else cap for cap in self._caps)
        self._can_split = can_split or room < self.total
        self._caps = [cap or None for cap in self._caps] if self._can_split else self._caps

    def restart(self) -> None:
        """Note that batches fetched ahead were thrown away, so that a waiting plan can start now."""
        self._frontier = self.step
        if self._coming and not self._is_trial:
            self._adopt(self._coming[1])

    @contextmanager
    def frontier(self) -> Iterator[int]:
        """Give the first step that this rank has not split, and keep prefetching threads short of it."""
        with self._lock:
            yield self._frontier

    def advance(
        self, seconds: Sequence[float] | None, frontier: int, once: Sequence[float] = (), stall: float = 0.0
    ) -> None:
        """End a step.

        Args:
            seconds: Each rank's working time, or ``None`` if the step says nothing about the plan.
            frontier: The furthest frontier of any rank. No plan can start before it.
            once: The part of each working time that micro-batches do not repeat.
            stall: How long even the last rank waited.
        """
        self.step += 1
        if seconds is not None:
            self._rested = [
                0.0 if size else rest + max(seconds) for rest, size in zip(self._rested, self._sizes, strict=True)
            ]
            if self._timed >= 0:
                before = self._stalls.get(shared := self._shares_statistics(self._sizes), stall)
                self._stalls[shared] = before + (stall - before) / min(self._timed + 1, _ONCE_MEMORY)
            self._pool(seconds, once or [0.0] * len(seconds))
            if not (self._pinned or self._coming) and (sizes := self._better_sizes()) and sizes != self._sizes:
                self._coming = (max(frontier, self.step), sizes)
        if self._coming and self._coming[0] <= self.step:
            self._adopt(self._coming[1])

    def costs(self) -> list[Cost] | None:
        """Each rank's, once the plan in force has been timed."""
        guessed = [rank for rank in self.untimed if rank not in self._working()]
        if self._timed < 1 or not all(model.timings or rank in guessed for rank, model in enumerate(self._models)):
            return None
        usual = self._usual_noise()
        return [
            self._guess(rank) if rank in guessed else self._cost(rank, max(model.noise, usual), 1.0)
            for rank, model in enumerate(self._models)
        ]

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
        self._is_trial = False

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
        usual, deviations = self._usual_noise(), math.hypot(_SHIFT, self._luck)
        points = []
        for size, cap, spent, fixed in zip(self._sizes, self._caps, seconds, once, strict=True):
            count = passes(size := max(size, self.minimum), cap or None)
            points.append((size / count, fixed + (spent - fixed) / count))
        self._timed += 1
        jolts = self._jolts(points, usual, deviations)
        self._was_jolted = any(jolts)
        self._timed = max(self._timed, _LEAST_TIMINGS) if self._was_jolted else self._timed
        # A plan's first step pays for kernel selection, compilation and new allocations.
        for rank in self._working() if self._timed > 0 else ():
            model = self._models[rank]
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
        if self._was_jolted or self._timed > _LEAST_TIMINGS or self._models[self._working()[0]].knows_noise:
            for rank in self._working():
                model, point = self._models[rank], points[rank]
                if not model.timings:
                    continue
                noise = max(model.noise, usual)
                surprise = model.surprise(*point, noise) if self._was_jolted else model.least_surprise(*point)
                if abs(surprise) > max(deviations * noise, _LEAST_JOLT):
                    jolts[rank] = model.surprise(*point, noise)
        return jolts if min(jolts) < 0 else [0.0] * len(points)

    def _step_seconds(self, rank: int) -> float:
        one = self._models[rank].seconds
        return one + (passes(self._sizes[rank], self._caps[rank] or None) - 1) * max(one - self._once[rank], 0.0)

    def _cost(self, rank: int, noise: float, scale: float) -> Cost:
        model, cap = self._models[rank], self._caps[rank]
        curve = model.curve(noise, model.seconds * scale)
        if cap is None and self.memory_limits[rank] is None:
            return curve
        return CappedCost(
            curve, self.total if cap is None else cap or 1, self._once[rank] * scale, self._max_share(rank)
        )

    def _max_share(self, rank: int) -> int:
        """The largest share that a rank may get. A memory limit only stops a share from growing."""
        cap, limit = self._caps[rank], self.memory_limits[rank]
        most = self.total if cap is None or self._can_split else cap
        return most if limit is None else min(most, max(limit, self._sizes[rank]))

    def _guess(self, rank: int) -> Curve:
        """The cost of a slow rank that has never been timed, from that of the rank with the largest share."""
        other = max(self._working(), key=lambda each: self._sizes[each])
        factor = max(1.0, self._slowness[rank] / self._slowness[other])
        return Curve([(0.0, 0.0), (self._sizes[other], factor * self._step_seconds(other))])

    def _working(self) -> list[int]:
        """The ranks whose steps are being timed."""
        return [rank for rank, size in enumerate(self._sizes) if size or not self.idles]

    def _usual_noise(self) -> float:
        return median(self._models[rank].noise for rank in self._working())

    def _shares_statistics(self, sizes: Sequence[int]) -> bool:
        return any(0 < size < self._floor for size in sizes)

    def _sharing_seconds(self, sizes: Sequence[int]) -> float:
        """It is taken to be free until it has been tried."""
        return max(0.0, self._stalls.get(True, 0.0) - self._stalls.get(False, 0.0)) * self._shares_statistics(sizes)

    def _idle_cost(self, rank: int, noise: float, common: float) -> Cost:
        """A rank that has rested for long may have become faster, and is offered the smallest share again."""
        model, least = self._models[rank], self.minimum
        if model.timings and self._rested[rank] < _REST * (cost := self._cost(rank, noise, 1.0)).seconds(least):
            return cost
        most = least if self._max_share(rank) else 0
        if rank in self.untimed and self._rested[rank] < _REST * (guess := self._guess(rank)).seconds(least):
            return CappedCost(guess, least, 0.0, most)
        return CappedCost(Curve([(0.0, 0.0), (self.total, common)]), least, 0.0, most)

    def _better_sizes(self) -> tuple[int, ...] | None:
        if self._timed < _LEAST_TIMINGS or not self._is_news:
            return None
        models, working, usual = self._models, self._working(), self._usual_noise()
        noises = [max(model.noise, usual) for model in models]
        errors = {rank: noises[rank] / math.sqrt(models[rank].timings) for rank in working}
        seconds = {rank: self._step_seconds(rank) for rank in working}
        surely = max(seconds[rank] * math.exp(-(_DOUBT + self._luck) * errors[rank]) for rank in working)
        sharing = self._sharing_seconds(self._sizes)
        to_beat = (surely + sharing) * (1 - _LEAST_GAIN)
        if min(seconds.values()) >= to_beat and not (any(self._caps) or sharing or len(working) < len(models)):
            return None
        common = sum(self._sizes[rank] * seconds[rank] for rank in working) / self.total
        costs = [
            self._cost(rank, noise, _drawn_towards(common, seconds[rank], self._luck * errors[rank]) / seconds[rank])
            if rank in seconds
            else self._idle_cost(rank, noise, common)
            for rank, noise in enumerate(noises)
        ]
        choices = [
            best_split(costs, self.total, least, self.idles)
            for least in sorted({self.minimum, max(self.minimum, self._floor)})
        ]
        finishes = {
            sizes: finish(costs, sizes, self.minimum, self.idles) + self._sharing_seconds(sizes)
            for sizes in reversed(choices)
        }
        sizes = min(finishes, key=finishes.__getitem__)
        return sizes if finishes[sizes] < to_beat else None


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
