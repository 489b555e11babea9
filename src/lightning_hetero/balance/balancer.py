"""When the plan changes, and from which step."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

from lightning_hetero.balance.cost import CostModel
from lightning_hetero.balance.plan import apportion
from lightning_hetero.balance.planner import best_split, finish

_LEAST_GAIN = 0.02
_LEAST_TIMINGS = 2
_DOUBT = 1.5  # Standard errors by which the slowest rank may be faster than it looks.
_SHIFT = 4.5  # Standard errors that mark a new speed. It is tested at every step, so it must be rare by chance.


class Balancer:
    """Turns the ranks' timings into plans.

    Every rank keeps one and gives it the same timings, so all of them hold the same plans with no
    further exchange.

    Args:
        total: The size of a full global batch.
        shares: The relative shares to start from, one a rank.
        pinned: Whether to keep those shares for good.
        minimum: The smallest batch that a rank can run.
    """

    def __init__(self, total: int, shares: Sequence[float], *, pinned: bool = False, minimum: int = 1) -> None:
        self.total = total
        self.minimum = minimum
        self.step = 0
        self._pinned = tuple(shares) if pinned else None
        self._sizes = apportion(total, shares, 1 if pinned else minimum)
        self._coming: tuple[int, tuple[int, ...]] | None = None
        self._models = [CostModel() for _ in shares]
        # Among many ranks one always looks slow by chance: by about this many standard errors.
        self._luck = math.sqrt(2 * math.log(len(shares)))
        self._timed = -1
        self._frontier = 0
        self._lock = threading.RLock()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The split of a full global batch at the current step."""
        return self._sizes

    def split(self, step: int, total: int, minimum: int = 1) -> tuple[int, ...]:
        """Split a batch of any size at a step that may lie ahead. The answer is final."""
        with self._lock:
            self._frontier = max(self._frontier, step + 1)
            sizes = self._coming[1] if self._coming and step >= self._coming[0] else self._sizes
        return sizes if total == self.total else apportion(total, self._pinned or sizes, minimum)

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

    def advance(self, seconds: Sequence[float] | None, frontier: int) -> None:
        """End a step.

        Args:
            seconds: Each rank's working time, or ``None`` if the step says nothing about the plan.
            frontier: The furthest frontier of any rank. No plan can start before it.
        """
        self.step += 1
        if seconds is not None and self._pinned is None:
            self._observe(seconds)
            if self._coming is None and (sizes := self._better_sizes()):
                self._coming = (max(frontier, self.step), sizes)
        if self._coming and self._coming[0] <= self.step:
            self._adopt(self._coming[1])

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
        self._sizes, self._coming, self._timed = sizes, None, -1

    def _observe(self, seconds: Sequence[float]) -> None:
        # A plan's first step pays for kernel selection, compilation and new allocations.
        self._timed += 1
        if self._timed > 0:
            usual, deviations = median(model.noise for model in self._models), math.hypot(_SHIFT, self._luck)
            for model, size, spent in zip(self._models, self._sizes, seconds, strict=True):
                model.observe(max(size, self.minimum), spent, usual, deviations)

    def _better_sizes(self) -> tuple[int, ...] | None:
        if self._timed < _LEAST_TIMINGS:
            return None
        models = self._models
        usual = median(model.noise for model in models)
        noises = [max(model.noise, usual) for model in models]
        errors = [noise / math.sqrt(model.timings) for model, noise in zip(models, noises, strict=True)]
        surely = max(
            model.seconds * math.exp(-(_DOUBT + self._luck) * error)
            for model, error in zip(models, errors, strict=True)
        )
        to_beat = surely * (1 - _LEAST_GAIN)
        if min(model.seconds for model in models) >= to_beat:
            return None
        common = sum(size * model.seconds for size, model in zip(self._sizes, models, strict=True)) / self.total
        curves = [
            model.curve(noise, _drawn_towards(common, model.seconds, self._luck * error))
            for model, noise, error in zip(models, noises, errors, strict=True)
        ]
        sizes = best_split(curves, self.total, self.minimum)
        return sizes if finish(curves, sizes, self.minimum) < to_beat else None


def _drawn_towards(common: float, seconds: float, chance: float) -> float:
    """Discount the part of a rank's gap that ``chance`` explains, so that a plan does not build in noise."""
    gap = math.log(seconds / common)
    return common * math.exp(gap - chance**2 / gap) if abs(gap) > chance else common
