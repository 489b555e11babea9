"""One of the Trainer's loops: its steps, their timings, and the plans that follow from them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from lightning_hetero.balance.link import lateness
from lightning_hetero.data.steps import Step, Steps
from lightning_hetero.monitor.clock import StepTimer, Timing
from lightning_hetero.monitor.gauge import Gauge
from lightning_hetero.run.passes import Passes
from lightning_hetero.run.reports import Reports
from lightning_hetero.sync.lists import OutputLists
from lightning_hetero.sync.weights import Stake

T = TypeVar("T")


class Lap(NamedTuple):
    """A rank's account of one step."""

    samples: int
    timing: Timing
    full: bool
    memory: int = 0


def duration(laps: Sequence[Lap]) -> float:
    """Of the step that these are every rank's laps of."""
    return sum(lap.timing.working + lap.timing.waiting for lap in laps) / len(laps)


def stall(laps: Sequence[Lap]) -> float:
    """How long even the last rank waited, and so for the link and not for another rank."""
    return min(lap.timing.waiting for lap in laps)


class _Status(NamedTuple):
    lap: Lap | None
    frontier: int
    cap: int | None
    can_split: bool


class _Timed(NamedTuple):
    step: Step
    full: bool
    read: Callable[[], Timing]


class Loop:
    """Every rank has one for each stage."""

    def __init__(
        self, stage: str, timer: StepTimer, gauge: Gauge, lists: OutputLists, passes: Passes, reports: Reports
    ) -> None:
        self.lagging = False
        """Whether to report each step's timing with the next step. By then the device has finished it, so that
        reading it does not drain the device's queue.
        """
        self.stage, self.timer, self.lists, self.passes = stage, timer, lists, passes
        self.seen = 0
        """This rank's real samples in this epoch."""
        self.on_laps: Callable[[Step, Sequence[Lap]], None] = lambda *_: None
        self.loaders: Sequence[object] = ()
        self.steps: Steps | None = None
        self._gauge, self._reports = gauge, reports
        self._reported: Step | None = None
        self._unread: _Timed | None = None

    def report(self, step: Step, extra: T, stakes: Sequence[Stake]) -> list[T]:
        """Swap ``extra`` with every rank. A step's first report also carries a timing, and may change the plan."""
        purpose = f"ending a {self.stage} step's computation"
        if step is self._reported:
            return self._reports.exchange(purpose, extra, stakes)
        self._reported, passes, balancer = step, self.passes, step.balancer
        timed: _Timed | None = _Timed(step.without_data(), step.full and not passes.disturbed, self.timer.lap())
        if self.lagging:
            timed, self._unread = self._unread, timed
        with balancer.frontier() if balancer else nullcontext(0) as frontier:
            lap = timed and Lap(timed.step.count, timed.read(), timed.full, self._gauge.read())
            everyone = self._reports.exchange(
                purpose, (_Status(lap, frontier, passes.plannable(), not passes.obstacle), extra), stakes
            )
            statuses = [status for status, _ in everyone]
            laps = [status.lap for status in statuses if status.lap]
            if timed:
                self.on_laps(timed.step, laps)
            if balancer:
                same_plan = timed and timed.step.balancer is balancer and timed.step.plan == step.plan
                timings = [lap.timing for lap in laps] if same_plan and all(lap.full for lap in laps) else []
                balancer.set_caps([each.cap for each in statuses], all(each.can_split for each in statuses))
                balancer.advance(
                    _lateness(timings) if timings else None,
                    max(each.frontier for each in statuses),
                    [each.once for each in timings],
                )
        return [extra for _, extra in everyone]

    def end_step(self, step: Step) -> None:
        self.timer.stop()
        self.passes.end()
        self._reported = None
        self.seen += step.count
        if not step.count:
            self.lists.end_borrowed_step(keep=not self.seen)

    def abandon_step(self) -> None:
        """Forget the step in hand, and timings that were not reported."""
        self.timer.lap()
        self.timer.stop()
        self.passes.end()
        self._reported = self._unread = None

    def close(self) -> None:
        self.lists.take_back()
        self.passes.end()
        if self.steps:
            self.steps.close()


def _lateness(timings: Sequence[Timing]) -> list[float]:
    stalled = min(each.waiting for each in timings)
    return lateness([each.working for each in timings], [each.sending for each in timings], stalled)
