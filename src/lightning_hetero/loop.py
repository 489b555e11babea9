"""One of the Trainer's loops: its steps, their timings, and the plans that follow from them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from lightning_hetero.data.steps import Step, Steps
from lightning_hetero.monitor.clock import Clock, StepTimer, Timing
from lightning_hetero.reports import Reports
from lightning_hetero.sync.lists import OutputLists
from lightning_hetero.sync.weights import Stake

T = TypeVar("T")


class Lap(NamedTuple):
    """A rank's account of one step."""

    samples: int
    timing: Timing
    full: bool
    frontier: int


class Loop:
    def __init__(self, stage: str, module: object, clock: Clock, reports: Reports) -> None:
        self.stage = stage
        self.timer = StepTimer(clock)
        self.lists = OutputLists(module)
        self.seen = 0
        """This rank's real samples in this epoch."""
        self.on_laps: Callable[[Step, Sequence[Lap]], None] = lambda *_: None
        self.loaders: Sequence[object] = ()
        self.steps: Steps | None = None
        self._reports = reports
        self._timed: Step | None = None

    def report(self, step: Step, extra: T, stake: Stake | None = None) -> list[T]:
        """Swap ``extra`` with every rank. A step's first report also carries its timing, and may change the plan."""
        purpose = f"ending a {self.stage} step's computation"
        if step is self._timed:
            return self._reports.exchange(purpose, extra, stake)
        self._timed = step
        with step.balancer.frontier() if step.balancer else nullcontext(0) as frontier:
            own = Lap(step.count, self.timer.lap()(), step.full, frontier)
            everyone = self._reports.exchange(purpose, (own, extra), stake)
            laps = [lap for lap, _ in everyone]
            self.on_laps(step, laps)
            if step.balancer:
                seconds = [lap.timing.working for lap in laps] if all(lap.full for lap in laps) else None
                step.balancer.advance(seconds, max(lap.frontier for lap in laps))
        return [extra for _, extra in everyone]

    def end_step(self, step: Step) -> None:
        self.timer.stop()
        self._timed = None
        self.seen += step.count
        if not step.count:
            self.lists.end_borrowed_step(keep=not self.seen)

    def close(self) -> None:
        self.lists.take_back()
        if self.steps:
            self.steps.close()
