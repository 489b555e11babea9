"""The balancer, which decides from the ranks' timings when the plan changes, and from which step."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median
from typing import Any

from lightning_hetero.balance.caps import CappedCost, fit_to_caps, num_micro_batches
from lightning_hetero.balance.cost import CostModel
from lightning_hetero.balance.curve import Curve
from lightning_hetero.balance.plan import apportion
from lightning_hetero.balance.planner import Cost, best_split, slowest_seconds

_MIN_GAIN = 0.02
_MIN_TIMINGS = 2
_TIMINGS_BEFORE_TRYING = 8
_MIN_WAIT_FRACTION = 0.15  # A rank that waits for less than this part of a step counts as fully used.
_TINY_SHARE = 1e-9  # A share that gets samples only if no other can.
_AVERAGED_STEPS = 16  # The length of the running means of stalls and of time that micro-batches do not repeat.
_MARGIN_Z = 1.5  # Standard errors by which the slowest rank may be faster than it looks.
_SHIFT_Z = 4.5  # Standard errors that mark a new speed. It is tested at every step, so it must be rare by chance.
_MIN_SUDDEN_SHIFT = 0.2  # As a logarithm. A smaller change of speed is not acted on after one step.
_IDLE_RETRY_FACTOR = 150  # An idle rank is retried after this many times its smallest share's time, which costs 2%.
# Updating the cost models takes time too, so short steps are pooled into timings of at least this length.
_POOL_SECONDS, _POOL_SECONDS_PER_RANK = 0.016, 0.002


class Balancer:
    """Turns the ranks' timings into plans.

    Every rank keeps a balancer and gives it the same timings, so all ranks hold the same plans. No method communicates.

    Args:
        total: The size of a full global batch.
        shares: The relative shares to start from, one for each rank.
        pinned: Whether to keep those shares whatever the timings say.
        minimum: The smallest batch that a rank can run.
        unit: The number of samples in one unit. ``total``, ``minimum``, ``floor`` and all splits count units.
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
        self._idle_seconds = [0.0] * len(shares)
        """The seconds for which each rank has been idle."""
        self._stalls: dict[bool, float] = {}
        """The mean seconds that all ranks wait in a step, by whether they share BatchNorm's statistics."""
        self.step = 0
        self._pinned = tuple(shares) if pinned else None
        self._sizes = apportion(total, shares, minimum)
        self._pending: tuple[int, tuple[int, ...]] | None = None
        """The step at which the next plan starts, and its split."""
        self._models = [CostModel() for _ in shares]
        self._caps: list[int | None] = [None] * len(shares)
        self._can_split = True
        self._once = [0.0] * len(shares)
        # Among many ranks one always looks slow by chance: by about this many standard errors.
        self._max_z = math.sqrt(2 * math.log(len(shares)))
        self._timed = -1
        """The number of timings under the current plan, not counting the first, which is warm-up."""
        self._pooled: list[tuple[Sequence[float], Sequence[float]]] = []
        self._has_new_timing = self._had_sudden_shift = False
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
        """Whether a new plan is waiting for the prefetched batches to be used up."""
        return self._pending is not None

    def split(self, step: int, total: int, minimum: int = 1, idle: frozenset[int] = frozenset()) -> tuple[int, ...]:
        """Split ``total`` among the ranks not in ``idle``, at this or a later ``step``, whose plan is then final."""
        with self._lock:
            self._frontier = max(self._frontier, step + 1)
            sizes = self._pending[1] if self._pending and step >= self._pending[0] else self._sizes
        if idle:
            shares = [0 if rank in idle else size + _TINY_SHARE for rank, size in enumerate(sizes)]
            return self._within_caps(apportion(total, shares, minimum))
        return sizes if total == self.total else self._within_caps(apportion(total, self._pinned or sizes, minimum))

    def minimize_untimed_shares(self, with_trial: bool) -> None:
        """Give the shares of the slow ranks that have never been timed to the other ranks.

        Args:
            with_trial: Whether to leave each the smallest share, to time it. If ranks may idle, that share drops to
                zero after three steps. The drop is scheduled here, since a later plan must wait for prefetched batches.
        """
        if self._pinned or not (untimed := self.untimed):
            return
        shares = [0 if rank in untimed else size or _TINY_SHARE for rank, size in enumerate(self._sizes)]
        self._sizes = without = apportion(self.total, shares, self.minimum)
        if with_trial and self.total >= self.minimum * len(shares):
            others = apportion(self.total - self.minimum * len(untimed), shares, self.minimum)
            self._sizes = tuple(self.minimum if rank in untimed else size for rank, size in enumerate(others))
            if self.idles and self._within_caps(without) == without:
                self._pending, self._is_trial = (self.step + 1 + _MIN_TIMINGS, without), True

    @property
    def untimed(self) -> list[int]:
        """The slow ranks whose cost is only a guess."""
        return [rank for rank in self.slow if self._models[rank].is_empty]

    def memory_bound_ranks(self) -> list[int]:
        """Return the ranks that have time for a larger share than their cap or their free memory allows."""
        if self._pinned or self._timed < _MIN_TIMINGS or {*self._caps, *self.memory_limits} == {None}:
            return []
        seconds = {rank: self._step_seconds(rank) for rank in self._active_ranks()}
        early = (1 - _MIN_WAIT_FRACTION) * max(seconds.values())
        full = [rank for rank, size in enumerate(self._sizes) if self._max_share(rank) <= size < self.total]
        return [rank for rank in full if not self._sizes[rank] or seconds[rank] < early]

    def start_within_caps(self) -> None:
        """Fit the starting split to the caps, unless larger shares can run as micro-batches."""
        self._sizes = self._within_caps(self._sizes)

    def set_caps(self, caps: Sequence[int | None], can_split: bool) -> None:
        """Set the most samples that each rank holds at once, and whether larger shares can run as micro-batches.

        A rank with a cap of 0 gets no share.
        """
        self._caps = [cap and max(1, cap // self.unit) for cap in caps]
        room = sum(self.total if cap is None else cap for cap in self._caps)
        self._can_split = can_split or room < self.total
        self._caps = [cap or None for cap in self._caps] if self._can_split else self._caps

    def restart(self) -> None:
        """Record that the prefetched batches were discarded, so that a pending plan can start at once."""
        self._frontier = self.step
        if self._pending and not self._is_trial:
            self._adopt(self._pending[1])

    @contextmanager
    def frontier(self) -> Iterator[int]:
        """Yield the first step that this rank has not split yet, and block prefetching threads in `split` meanwhile."""
        with self._lock:
            yield self._frontier

    def advance(
        self,
        seconds: Sequence[float] | None,
        frontier: int,
        once: Sequence[float] = (),
        stall: float = 0.0,
        replans: bool = True,
    ) -> None:
        """End a step: update the cost models, and schedule or adopt a better plan. All ranks pass the same values.

        Args:
            seconds: Each rank's working time, or ``None`` if the step says nothing about the plan.
            frontier: The largest `frontier` of any rank. No plan can start before it.
            once: The part of each working time that micro-batches do not repeat.
            stall: The seconds for which every rank waited, even the last to finish.
            replans: Whether to look for a better plan. If the timings of later steps are at hand, that can wait.
        """
        self.step += 1
        if seconds is not None:
            self._idle_seconds = [
                0.0 if size else idle_for + max(seconds)
                for idle_for, size in zip(self._idle_seconds, self._sizes, strict=True)
            ]
            if self._timed >= 0:
                before = self._stalls.get(shared := self._shares_statistics(self._sizes), stall)
                self._stalls[shared] = before + (stall - before) / min(self._timed + 1, _AVERAGED_STEPS)
            self._pool(seconds, once or [0.0] * len(seconds))
            if (
                replans
                and not (self._pinned or self._pending)
                and (sizes := self._better_sizes())
                and sizes != self._sizes
            ):
                self._pending = (max(frontier, self.step), sizes)
        if self._pending and self._pending[0] <= self.step:
            self._adopt(self._pending[1])

    def costs(self) -> list[Cost] | None:
        """Return each rank's cost curve, or ``None`` until the current plan has been timed."""
        guessed = [rank for rank in self.untimed if rank not in self._active_ranks()]
        if self._timed < 1 or not all(model.timings or rank in guessed for rank, model in enumerate(self._models)):
            return None
        median_noise = self._median_noise()
        return [
            self._guessed_cost(rank) if rank in guessed else self._cost(rank, max(model.noise, median_noise), 1.0)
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
        self._sizes, self._pending, self._timed, self._pooled = sizes, None, -1, []
        self._is_trial = False

    def _within_caps(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if self._can_split:
            return sizes
        # A loader beside others is split in samples, and its part of a unit is not known here.
        return fit_to_caps(sizes, self._caps) if self.unit == 1 or sum(sizes) == self.total else sizes

    def _pool(self, seconds: Sequence[float], once: Sequence[float]) -> None:
        """Collect a step's timings, and pass their mean to `_observe` once the collected steps are long enough."""
        self._pooled.append((seconds, once))
        is_enough = len(self._pooled) * max(seconds) >= _POOL_SECONDS + _POOL_SECONDS_PER_RANK * len(seconds)
        self._has_new_timing = is_enough or self._timed < _MIN_TIMINGS
        if self._has_new_timing:
            pooled, self._pooled = self._pooled, []
            self._observe(*(list(map(fmean, zip(*steps, strict=True))) for steps in zip(*pooled, strict=True)))

    def _observe(self, seconds: Sequence[float], once: Sequence[float]) -> None:
        """Give each active rank's model its timing, converted to that of a step with one micro-batch."""
        median_noise, deviations = self._median_noise(), math.hypot(_SHIFT_Z, self._max_z)
        points = []
        for size, cap, spent, fixed in zip(self._sizes, self._caps, seconds, once, strict=True):
            count = num_micro_batches(size := max(size, self.minimum), cap or None)
            points.append((size / count, fixed + (spent - fixed) / count))
        self._timed += 1
        shifts = self._sudden_shifts(points, median_noise, deviations)
        self._had_sudden_shift = any(shifts)
        self._timed = max(self._timed, _MIN_TIMINGS) if self._had_sudden_shift else self._timed
        # A plan's first step is skipped: it includes kernel selection, compilation and new allocations.
        for rank in self._active_ranks() if self._timed > 0 else ():
            model = self._models[rank]
            self._once[rank] += (once[rank] - self._once[rank]) / min(self._timed, _AVERAGED_STEPS)
            if shifts[rank]:
                model.observe_shift(*points[rank], shifts[rank])
            else:
                model.observe(*points[rank], median_noise, deviations)

    def _sudden_shifts(self, points: list[tuple[float, float]], median_noise: float, deviations: float) -> list[float]:
        """Return the logarithm of each rank's change in step time if this one step is enough to show it, or else 0.

        A disturbance only adds time. So a rank that is far faster than expected has really changed, and
        another that is far slower in the same step has most likely been given its load. Such a step may have
        seen only a part of the change, so the next is read against the curve. Any other step at a new size must be
        beyond every curve, or a wrong slope would pass for a new speed.
        """
        shifts = [0.0] * len(points)
        if self._had_sudden_shift or self._timed > _MIN_TIMINGS or self._models[self._active_ranks()[0]].knows_noise:
            for rank in self._active_ranks():
                model, point = self._models[rank], points[rank]
                if not model.timings:
                    continue
                noise = max(model.noise, median_noise)
                residual = model.residual(*point, noise) if self._had_sudden_shift else model.min_residual(*point)
                if abs(residual) > max(deviations * noise, _MIN_SUDDEN_SHIFT):
                    shifts[rank] = model.residual(*point, noise)
        return shifts if min(shifts) < 0 else [0.0] * len(points)

    def _step_seconds(self, rank: int) -> float:
        """Return the estimated time of a rank's current share, over all of its micro-batches."""
        one = self._models[rank].seconds
        return one + (num_micro_batches(self._sizes[rank], self._caps[rank] or None) - 1) * max(
            one - self._once[rank], 0.0
        )

    def _cost(self, rank: int, noise: float, scale: float) -> Cost:
        """Return a rank's cost curve with its times multiplied by ``scale``, under its cap and its memory limit."""
        model, cap = self._models[rank], self._caps[rank]
        curve = model.curve(noise, model.seconds * scale)
        if cap is None and self.memory_limits[rank] is None:
            return curve
        return CappedCost(
            curve, self.total if cap is None else cap or 1, self._once[rank] * scale, self._max_share(rank)
        )

    def _max_share(self, rank: int) -> int:
        """Return the largest share that a rank may get. A memory limit only stops a share from growing."""
        cap, limit = self._caps[rank], self.memory_limits[rank]
        most = self.total if cap is None or self._can_split else cap
        return most if limit is None else min(most, max(limit, self._sizes[rank]))

    def _guessed_cost(self, rank: int) -> Curve:
        """Guess the cost of a slow rank that has never been timed, from that of the rank with the largest share."""
        other = max(self._active_ranks(), key=lambda each: self._sizes[each])
        factor = max(1.0, self._slowness[rank] / self._slowness[other])
        return Curve([(0.0, 0.0), (self._sizes[other], factor * self._step_seconds(other))])

    def _active_ranks(self) -> list[int]:
        """Return the ranks that run a batch under the current plan, and are therefore being timed."""
        return [rank for rank, size in enumerate(self._sizes) if size or not self.idles]

    def _median_noise(self) -> float:
        return median(self._models[rank].noise for rank in self._active_ranks())

    def _shares_statistics(self, sizes: Sequence[int]) -> bool:
        return any(0 < size < self._floor for size in sizes)

    def _sharing_seconds(self, sizes: Sequence[int]) -> float:
        """Return the time that sharing BatchNorm's statistics adds under ``sizes``. It is 0 until it has been timed."""
        return max(0.0, self._stalls.get(True, 0.0) - self._stalls.get(False, 0.0)) * self._shares_statistics(sizes)

    def _idle_cost(self, rank: int, noise: float, common: float) -> Cost:
        """Return an idle rank's cost. After a long idle time it may be faster, so it is offered the smallest share."""
        model, least, idle_for = self._models[rank], self.minimum, self._idle_seconds[rank]
        if model.timings and idle_for < _IDLE_RETRY_FACTOR * (cost := self._cost(rank, noise, 1.0)).seconds(least):
            return cost
        most = least if self._max_share(rank) else 0
        if rank in self.untimed and idle_for < _IDLE_RETRY_FACTOR * (guess := self._guessed_cost(rank)).seconds(least):
            return CappedCost(guess, least, 0.0, most)
        return CappedCost(Curve([(0.0, 0.0), (self.total, common)]), least, 0.0, most)

    def _better_sizes(self) -> tuple[int, ...] | None:
        """Return a split that beats the current one by more than noise and `_MIN_GAIN`, or that `_is_worth_trying`."""
        if self._timed < _MIN_TIMINGS or not self._has_new_timing:
            return None
        models, active, median_noise = self._models, self._active_ranks(), self._median_noise()
        noises = [max(model.noise, median_noise) for model in models]
        errors = {rank: noises[rank] / math.sqrt(models[rank].timings) for rank in active}
        seconds = {rank: self._step_seconds(rank) for rank in active}
        lower_bound = max(seconds[rank] * math.exp(-(_MARGIN_Z + self._max_z) * errors[rank]) for rank in active)
        sharing = self._sharing_seconds(self._sizes)
        to_beat = (lower_bound + sharing) * (1 - _MIN_GAIN)
        if min(seconds.values()) >= to_beat and not (any(self._caps) or sharing or len(active) < len(models)):
            return None
        common = sum(self._sizes[rank] * seconds[rank] for rank in active) / self.total
        costs = [
            self._cost(rank, noise, _shrink_towards(common, seconds[rank], self._max_z * errors[rank]) / seconds[rank])
            if rank in seconds
            else self._idle_cost(rank, noise, common)
            for rank, noise in enumerate(noises)
        ]
        choices = [
            best_split(costs, self.total, least, self.idles)
            for least in sorted({self.minimum, max(self.minimum, self._floor)})
        ]
        finishes = {
            sizes: slowest_seconds(costs, sizes, self.minimum, self.idles) + self._sharing_seconds(sizes)
            for sizes in reversed(choices)
        }
        sizes = min(finishes, key=finishes.__getitem__)
        return sizes if finishes[sizes] < to_beat or self._is_worth_trying(sizes, seconds, lower_bound) else None

    def _is_worth_trying(self, sizes: tuple[int, ...], seconds: dict[int, float], slowest: float) -> bool:
        """Return whether ``sizes`` moves much of the slowest rank's share to ranks that keep waiting.

        That gains nothing if the slowest rank's curve is flat. But a few noisy timings can make it look flat, and only
        a new plan would show that they were wrong.
        """
        if self._timed < _TIMINGS_BEFORE_TRYING or self._shares_statistics(sizes) > self._shares_statistics(
            self._sizes
        ):
            return False
        last = max(seconds, key=seconds.__getitem__)
        waiting = [rank for rank, own in seconds.items() if own < (1 - _MIN_WAIT_FRACTION) * slowest]
        moved = min(self._sizes[last] - sizes[last], sum(sizes[rank] - self._sizes[rank] for rank in waiting))
        return moved > _MIN_WAIT_FRACTION * self._sizes[last]


def remap_state(state: dict[str, Any], ranks: Sequence[int | None]) -> dict[str, Any]:
    """Adapt a balancer's ``state_dict`` to a new group of ranks.

    ``ranks`` holds each rank's index in the old group, or ``None`` for a new rank, which gets the smallest share.
    """
    least = min(size for size in state["sizes"] if size)
    shares = [least if rank is None else state["sizes"][rank] for rank in ranks]
    return {
        "sizes": list(apportion(sum(state["sizes"]), shares if any(shares) else [1] * len(shares))),
        "costs": [CostModel().state_dict() if rank is None else state["costs"][rank] for rank in ranks],
    }


def _shrink_towards(common: float, seconds: float, chance: float) -> float:
    """Move ``seconds`` towards ``common`` by the part of the gap that ``chance`` explains, so plans ignore noise."""
    gap = math.log(seconds / common)
    return common * math.exp(gap - chance**2 / gap) if abs(gap) > chance else common
