"""The choice of the ranks that sit out, by trying a set of them for a few steps and keeping whichever is faster.

A trial costs time. While it is proposed, it accumulates a budget: `_BUDGET` of the elapsed time, plus the time that it
is expected to save. It starts when that covers its cost. A sure gain is thus tried within seconds, a brief load on a
node is ignored, and trials that keep failing cost less than `_BUDGET` in all.
"""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

Ranks = frozenset[int]

_NONE: Ranks = frozenset()
_BUDGET = 0.01
_MAX_HALVINGS = 3  # Each failure of a trial halves its budget, up to this many times.
_INTERVALS = 3  # A subset's speed is the median of this many intervals, and a trial lasts for at most as many.
_CLEAR_RATIO = 0.25  # A trial ends after n intervals if |log(ratio of the step times)| is at least this / n.
_TRIAL_STEPS = 8  # About this many optimizer steps pass before a bad trial ends.
_NEW_GAIN = 0.1  # After a trial has failed, only a best-case gain that is larger by this much counts.
_LEAST_GAIN = 0.05  # The smallest gain that is assumed when checking that a trial can repay its cost.


class Proposal(NamedTuple):
    """Ranks to try sitting out, with the predicted and the best-case step time as fractions of the present one."""

    absent: Ranks
    predicted: float
    best_case: float


class TrialResult(NamedTuple):
    """The result of a trial, with the seconds of a batch under the tried subset and under the one before it."""

    tried: Ranks
    before: Ranks
    seconds: float
    seconds_before: float

    @property
    def is_kept(self) -> bool:
        return self.seconds < self.seconds_before


class _Trial(NamedTuple):
    before: Ranks
    seconds_before: float
    best_gain: float


class TrialSchedule:
    """Decides which ranks sit out. It reads no clock and does not communicate."""

    def __init__(self) -> None:
        self.absent = _NONE
        """The ranks that are to sit out."""
        self.seconds_with_all = 0.0
        """The seconds of a batch as last measured with all ranks."""
        self.saving = 0.0
        """The seconds of a batch that sitting out saves, or during a trial may save."""
        self._intervals: deque[float] = deque(maxlen=_INTERVALS)
        self._trial: _Trial | None = None
        self._budgets: dict[bool, float] = {}
        """The budgets of a departure (``True``) and of the return of all ranks. All proposals share the first, since
        noise decides which of two equal ranks is proposed."""
        self._failures: dict[Ranks, tuple[int, float]] = {}
        """How often each subset has failed, and the gain that was its best case the last time."""

    @property
    def is_trying(self) -> bool:
        return self._trial is not None

    @property
    def absent_before(self) -> Ranks:
        """The ranks that sat out before the present trial."""
        return self._trial.before if self._trial else self.absent

    @property
    def seconds(self) -> float:
        """The seconds of a batch under the present subset."""
        return median(self._intervals)

    def has_failed(self, absent: Ranks) -> bool:
        return absent in self._failures

    def add_interval(self, seconds: float) -> None:
        """Add the mean ``seconds`` of a batch over an interval of the present subset."""
        self._intervals.append(seconds)
        if not self.absent:
            self.seconds_with_all = self.seconds

    def clear_intervals(self) -> None:
        self._intervals.clear()

    def reset(self, absent: Ranks) -> None:
        """End any trial without a result, and go on with these ``absent`` ranks."""
        self.absent, self._trial = absent, None
        # The return of all ranks keeps its budget, or cheaper trials could put it off for ever.
        self._budgets = {False: self._budgets.get(False, 0.0)} if absent else {}

    def conclude(self) -> TrialResult | None:
        """End the trial if enough of it has been timed, and go back to the subset before it if that was faster."""
        trial, count = self._trial, len(self._intervals)
        assert trial is not None
        result = TrialResult(self.absent, trial.before, self.seconds, trial.seconds_before)
        if count < _INTERVALS and abs(math.log(result.seconds / result.seconds_before)) < _CLEAR_RATIO / count:
            return None
        # Record the slower subset, so that its predicted gain does not start another trial at once.
        slower = trial.before if result.is_kept else self.absent
        best_gain = 0.0 if result.is_kept else trial.best_gain
        self._failures[slower] = (self._failures.get(slower, (0, 0.0))[0] + (not result.is_kept), best_gain)
        self.reset(self.absent if result.is_kept else trial.before)
        self._failures.pop(self.absent, None)
        self.saving = self.seconds_with_all - min(result.seconds, result.seconds_before)
        return result

    def consider(
        self, proposal: Proposal | None, elapsed: float, change: float, window: int, remaining: tuple[float, float]
    ) -> Proposal | None:
        """Start and return a trial whose budget covers its cost: the ``proposal``, or else the return of all ranks.

        Args:
            elapsed: The seconds of training since the last call.
            change: The seconds that it takes for ranks to leave and come back.
            window: The batches in an optimizer step.
            remaining: The batches until the proposed ranks would have to come back, and until the run ends.
        """
        seconds, offers = self.seconds, [(proposal, remaining[0])] if proposal else []
        if self.absent:
            ratio = self.seconds_with_all / seconds
            offers.append((Proposal(_NONE, ratio, ratio), remaining[1]))
        self._budgets = {bool(offer.absent): self._budgets.get(bool(offer.absent), 0.0) for offer, _ in offers}
        for offer, batches in offers:
            gain = max(1 - offer.best_case, 0.0)
            expected = (gain + max(1 - offer.predicted, 0.0)) / 2
            failures, failed_gain = self._failures.get(offer.absent, (0, -_NEW_GAIN))
            rate = _BUDGET / 2 ** min(failures, _MAX_HALVINGS) + expected * (gain >= failed_gain + _NEW_GAIN)
            self._budgets[bool(offer.absent)] += rate * elapsed
            cost = change + _TRIAL_STEPS * window * seconds * max(offer.predicted - 1, 0.0)
            if cost <= min(self._budgets[bool(offer.absent)], batches * seconds * max(gain, _LEAST_GAIN)):
                before = self.absent
                self.reset(offer.absent)
                self._trial = _Trial(before, seconds, gain)
                self.saving = self.seconds_with_all - seconds * (1 - max(gain, _LEAST_GAIN))
                return offer
        return None
