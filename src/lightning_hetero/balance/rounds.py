"""The length of a round of local steps, and the steps after which its fragments are sent."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

FRAGMENTS = 4
"""The weights are sent in this many parts, each at its own step of the round."""
MAX_ROUND_STEPS = 500

_MIN_STEPS, _MIN_SECONDS = 3, 1.0  # Exact steps are timed for this long before "auto" gives them up.
_START_WAIT_RATIO = 0.2  # Local steps start at this ratio of waiting for the link to computing.
_GROW_WAIT_RATIO, _SHRINK_WAIT_RATIO = 0.05, 0.02  # The ratios beyond which a round grows and shrinks.
_CLEAR_WAIT_RATIO = 2  # From this ratio on, two steps are enough.
_MARGIN, _SHRINK = 1.15, 0.98
_KEPT_STEPS = 1000


def fragments_due(step: int, length: int) -> list[int]:
    """Return the fragments that are sent after the ``step``-th step, counted from 1, of a round of this ``length``."""
    return [number for number in range(FRAGMENTS) if -(-(number + 1) * length // FRAGMENTS) == step]


class RoundLength:
    """Chooses the number of optimizer steps in a round. All ranks give it the same timings, and so agree.

    Args:
        fixed: The user's number, or ``None`` to take the fewest steps in which the weights can be sent.
    """

    def __init__(self, fixed: int | None) -> None:
        self.steps, self.is_fixed = fixed or 1, fixed is not None
        self.may_try_exact = False
        """Whether exact training may have become fast enough, since the ranks have changed."""
        self._link_seconds = 0.0
        """The estimated time of one exchange of all weights."""
        self._working: deque[float] = deque(maxlen=_KEPT_STEPS)
        self._waiting: deque[Sequence[float]] = deque(maxlen=_KEPT_STEPS)
        self._sending: deque[float] = deque(maxlen=_KEPT_STEPS)

    @property
    def takes_local_steps(self) -> bool:
        return self.steps > 1

    def add_step(self, working: Sequence[float], waiting: Sequence[float], sending: Sequence[float]) -> None:
        """Add each rank's seconds for one optimizer step. ``sending`` is that of its `Timing`."""
        self._working.append(max(working))
        self._waiting.append(waiting)
        self._sending.append(min(sending))

    def clear(self) -> None:
        for each in (self._working, self._waiting, self._sending):
            each.clear()

    def review(self) -> None:
        """Update `steps` from the timings so far. Call this at the end of a round."""
        if self.is_fixed or not self._working:
            return self.clear()
        compute = median(self._working)
        if not self.takes_local_steps:
            stalls = [min(each) for each in self._waiting]
            # On a very slow link, each of these steps takes as long as a round would.
            is_clear = len(stalls) > 1 and min(stalls) >= _CLEAR_WAIT_RATIO * compute
            if (len(stalls) < _MIN_STEPS and not is_clear) or sum(stalls) + sum(self._working) < _MIN_SECONDS:
                return None
            if median(stalls) >= _START_WAIT_RATIO * compute:
                self._link_seconds = _MARGIN * (median(stalls) + median(self._sending))
                self.steps = _length_for(self._link_seconds / compute)
            return self.clear()
        # The ranks wait for each other at different steps, so only a whole round shows what the link has cost.
        stalled = min(map(sum, zip(*self._waiting, strict=True))) / sum(self._working)
        if stalled > _GROW_WAIT_RATIO:
            self._link_seconds = _MARGIN * self.steps * compute * (1 + stalled)
        elif stalled < _SHRINK_WAIT_RATIO:
            self._link_seconds *= _SHRINK
        if self.may_try_exact and stalled < _SHRINK_WAIT_RATIO and self._link_seconds < compute:
            self.steps, self.may_try_exact = 1, False
        else:
            self.steps = _length_for(self._link_seconds / compute)
        return self.clear()


def _length_for(steps: float) -> int:
    """Round up to a length that gives each fragment as much time as the others."""
    return 2 if steps <= 2 else min(FRAGMENTS * math.ceil(steps / FRAGMENTS), MAX_ROUND_STEPS)
