"""The state of one Trainer loop: its steps, their timings, and the plans that follow from those."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from typing_extensions import override

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.link import effective_working_seconds
from lightning_hetero.balance.plan import Plan
from lightning_hetero.base.garbage import GarbageSchedule
from lightning_hetero.base.state import Stateful
from lightning_hetero.data.step import Step
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.data.streams import BatchFingerprint, check_same_samples, fingerprint_of
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.findings import for_hook_that_logs
from lightning_hetero.engine.inspector import Recheck, StepInspector
from lightning_hetero.engine.runner import MicroBatchRunner
from lightning_hetero.lightning.run.framework import LightningFramework
from lightning_hetero.lightning.run.reports import StepExchange
from lightning_hetero.metrics.output_lists import OutputLists
from lightning_hetero.monitor.clock import StepTimer, Timing
from lightning_hetero.monitor.gauge import MemoryGauge
from lightning_hetero.monitor.step_timing import StepTiming, stall

T = TypeVar("T")

STAGES = ("train", "validation", "test", "predict")
LAGGING_BACKENDS = ("nccl",)
"""With these backends a step's timing is reported one step late, so that reading it does not synchronize the device.
With any other, each step's gradients pass through the host, which synchronizes it anyway."""


class PlanInUse(NamedTuple):
    """The plan and the balancer that were in force while a step was timed."""

    plan: Plan | None
    balancer: Balancer | None


class _RankStatus(NamedTuple):
    """One rank's input to the planner, which the ranks exchange at the end of each window."""

    step_timings: list[StepTiming]
    frontier: int
    """The first step whose split this rank's loaders have not asked for yet."""
    cap: int | None
    may_split: bool
    fingerprints: list[BatchFingerprint]
    memory: tuple[int, int | None]
    """The bytes that the rank's activations take, and the bytes that are free."""
    gc_is_due: bool


@dataclass
class _PendingSteps:
    """Totals over the steps since the last report."""

    steps: int = 0
    samples: int = 0
    fingerprints: list[BatchFingerprint] = field(default_factory=list)
    full: bool = True


class _UnreadTiming(NamedTuple):
    planned: PlanInUse
    pending: _PendingSteps
    read: Callable[[], Timing]


class Loop(Stateful):
    """Holds one stage's steps on one rank, and updates the plan from their timings. Each stage has one.

    Args:
        cap: The most samples that this rank runs at once.
    """

    def __init__(
        self,
        stage: str,
        framework: LightningFramework,
        caller: StepCaller,
        cap: int | None,
        timer: StepTimer,
        gauge: MemoryGauge,
        lists: OutputLists,
        reports: StepExchange,
        garbage: GarbageSchedule,
    ) -> None:
        self.stage, self.framework, self.caller, self.timer, self.lists = stage, framework, caller, timer, lists
        self.inspector = StepInspector(caller)
        self.runner = MicroBatchRunner(caller, self.inspector, cap)
        lists.exempt = lambda: self.inspector.effects.counter_lists
        self.seen = 0
        """The number of samples that this rank has run in this epoch, not counting borrowed ones."""
        self.on_step_timings: Callable[[PlanInUse, Sequence[StepTiming]], None] = lambda *_: None
        self.on_borrowing: Callable[[bool], None] = lambda _: None
        """Called with whether this rank's batch is borrowed, when a step starts and whenever that changes."""
        self.loaders: Sequence[object] = ()
        self.steps: StepSequence | None = None
        self._gauge, self._reports, self._garbage = gauge, reports, garbage
        self._pending = _PendingSteps()
        self._reported: tuple[Step, Balancer | None] | None = None
        self._unread: list[_UnreadTiming] = []
        self._windows = 0
        """The windows that have ended since the last report. Only local steps make that more than one."""
        self._fingerprints: list[BatchFingerprint] = []

    def load(self, step: Step) -> None:
        """Load this rank's assigned batches, split into micro-batches if they exceed its cap."""
        self.configure_cursors()
        step.load()

    def configure_cursors(self) -> None:
        """Tell the loaders' cursors this rank's cap, and whether hooks must be shown a whole batch."""
        for cursor in self.steps.cursors if self.steps else ():
            cursor.cap, cursor.hooks_need_whole_batch = self.runner.cap, self.framework.hooks_read_batch

    def count(self, step: Step) -> None:
        """Add a step to the totals for the next report."""
        pending = self._pending
        pending.steps, pending.full = pending.steps + 1, pending.full and step.full
        pending.samples += step.count or sum(len(step.rows_of(each.rows)) for each in step.portions)
        if step.cursor.splitter and step.cursor.splitter.defers_checks:
            pending.fingerprints += [
                fingerprint_of(each, step.last) for each in step.fetched_batches if each and each.sketches
            ]

    def end_window(self, step: Step) -> None:
        """End the timing of a window, which the next `report` carries. This is local."""
        pending, self._pending, runner = self._pending, _PendingSteps(), self.runner
        pending.full &= pending.steps == step.window and not runner.disturbed
        runner.disturbed, self._windows = False, self._windows + 1
        self._unread.append(_UnreadTiming(PlanInUse(step.plan, step.balancer), pending, self.timer.next_timing()))
        self._fingerprints += pending.fingerprints

    def report(self, step: Step, extra: T, write: bool = True) -> list[T]:
        """All-gather ``extra``, which blocks. A window's first report also carries timings, and may change the plan."""
        purpose, balancer, runner = f"ending a {self.stage} step's computation", step.balancer, self.runner
        is_repeat = self._reported is not None and self._reported[0] is step and self._reported[1] is balancer
        if is_repeat or not (step.ends_window or step.last):
            return self._reports.exchange(purpose, extra, write)
        self._reported, size = (step, balancer), self.caller.world.size
        self.end_window(step)
        readable = len(self._unread) - (self.caller.world.backend in LAGGING_BACKENDS)
        timed, self._unread, windows, self._windows = self._unread[:readable], self._unread[readable:], self._windows, 0
        fingerprints, self._fingerprints = self._fingerprints, []
        with balancer.frontier() if balancer else nullcontext(0) as frontier:
            used, activations, free = self._gauge.read()
            timings = [StepTiming(e.pending.samples, e.read(), e.pending.full, used, e.pending.steps) for e in timed]
            may_split, cap = self.stage != "train" or not self.inspector.obstacle, runner.planner_cap()
            own = _RankStatus(
                timings, frontier, cap, may_split, fingerprints, (activations, free), self._garbage.is_due
            )
            everyone = self._reports.exchange(purpose, (own, extra), write)
            statuses = [status for status, _ in everyone]
            check_same_samples([each.fingerprints for each in statuses], "a stream")
            # Under local steps, a report can end in a new group, which has no use for the old one's timings.
            if len(statuses) == size == len(step.sizes):
                self._learn(step, statuses, [None] * (windows - len(timed)) + timed)
        if any(each.gc_is_due for each in statuses):
            self._garbage.collect()
            runner.disturbed = True
        return [extra for _, extra in everyone]

    def _learn(self, step: Step, statuses: list[_RankStatus], windows: Sequence[_UnreadTiming | None]) -> None:
        """Pass on the timings of the ``windows`` since the last report, and advance the balancer over them."""
        balancer, splitter = step.balancer, step.cursor.splitter
        if balancer and splitter:
            splitter.set_caps(caps := [each.cap for each in statuses], [each.may_split for each in statuses])
            if balancer.slow and self.stage == "train":
                splitter.limit_by_memory([e.memory[0] for e in statuses], [e.memory[1] for e in statuses], caps)
        for index, timed in enumerate(windows, -len(windows)):
            step_timings = [each.step_timings[index] for each in statuses] if timed else []
            planned = PlanInUse(splitter.plan(), balancer) if splitter and len(windows) > 1 else None
            if timed and timed.pending.steps:
                self.on_step_timings(planned or timed.planned, step_timings)
            if balancer and splitter:
                is_valid = timed and timed.planned == (step.plan, balancer) and all(e.full for e in step_timings)
                timings = [each.timing for each in step_timings] if is_valid else []
                balancer.advance(
                    _effective_seconds(timings) if timings else None,
                    max(each.frontier for each in statuses),
                    [each.once for each in timings],
                    stall(step_timings) if timings else 0.0,
                    replans=index == -1,
                )

    def evaluate(self, step: Step, batch: Any) -> Any:
        """Run a validation, test or predict step."""
        self.runner.begin(step, [batch], counts_ahead=False)
        while self.runner.forward():
            pass
        self._reports.losses += self.runner.losses()
        return self.runner.output(self.stage == "predict")

    def note_unpoolable(self, name: str) -> None:
        """Make later steps run in whole batches, because a hook logs a value that cannot be combined from slices."""
        self.inspector.note(for_hook_that_logs(name))
        self.runner.recheck = Recheck.RERUN

    def end_step(self, step: Step) -> None:
        self._end_calls()
        self.seen += step.count
        if not step.count:
            self.lists.end_borrowed_step(keep=not self.seen)

    def abandon_step(self) -> None:
        """Discard the current step, and any timings that were not reported."""
        self.timer.next_timing()
        self._end_calls()
        self._pending, self._unread, self._windows, self._fingerprints = _PendingSteps(), [], 0, []

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self.abandon_step()
        self.inspector.reset()

    def close(self) -> None:
        self.lists.rollback()
        self._end_calls()
        if self.steps:
            self.steps.close()

    def _end_calls(self) -> None:
        self.timer.stop()
        self.runner.end()
        self.caller.clear_function()
        self._reported = None


def _effective_seconds(timings: Sequence[Timing]) -> list[float]:
    stalled = min(each.waiting for each in timings)
    return effective_working_seconds([each.working for each in timings], [each.sending for each in timings], stalled)
