"""Follows a hand-written loop. Its step starts when it takes a batch, and lasts until it takes the next."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hetero.balance.link import effective_working_seconds
from lightning_hetero.balance.plan import Plan
from lightning_hetero.comm.world import World
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod
from lightning_hetero.data.step import Step
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.engine.pooling import Pooling
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.engine.settings import Settings
from lightning_hetero.engine.tape import Tape
from lightning_hetero.engine.terms import Graph
from lightning_hetero.engine.written_terms import RankTerms, TermPooler, read_terms
from lightning_hetero.fabric.losses import LoaderLoss, LossReport, equal_batches
from lightning_hetero.fabric.reporting import Reporter
from lightning_hetero.fabric.rescue import CannotContinue
from lightning_hetero.lightning.execution import TERMINATED
from lightning_hetero.monitor.clock import Clock, StepTimer, Timing
from lightning_hetero.monitor.gauge import MemoryGauge
from lightning_hetero.monitor.step_timing import StepTiming, duration, stall

_MEMORY_STEPS = 32  # A device's peak memory is read in this many steps at each larger share.
_NO_LOADER = (
    'gradients are averaged as under "ddp", and the ranks are not balanced, because their batches come from no loader '
    "that can be split. Pass a plain DataLoader to `fabric.setup_dataloaders`, and leave use_distributed_sampler on."
)


@dataclass
class OpenStep:
    step: Step
    sequence: StepSequence
    loss: LoaderLoss
    batch: Any
    direct_calls: int
    """The count of the user's ``torch.distributed`` calls when the batch was taken."""
    tape: Tape | None = None
    is_trained: bool = False
    is_abandoned: bool = False
    """Whether the loop has let go of the loader's iterator, as with ``break``."""

    @property
    def is_sliced(self) -> bool:
        return self.step.method is SplitMethod.SLICED

    @property
    def is_balanced(self) -> bool:
        return self.step.method is not SplitMethod.EQUAL


class StepStatus(NamedTuple):
    """What one rank tells the others before a backward pass."""

    split: tuple[int, tuple[int, ...]] | None
    """The position of the global batch, and the samples that each rank has of it."""
    losses: Sequence[LossReport]
    timing: StepTiming | None
    frontier: int
    """The first step that this rank has not split yet."""
    cap: int | None
    memory: tuple[int, int | None]
    has_sigterm: bool
    extra: Any


class StepTracker:
    """Hands out batches, weights their losses, and plans from their timings. All ranks call it together.

    Args:
        prepare: Makes a collated batch fit this rank's device.
    """

    _has_micro_batches = False

    def __init__(
        self,
        world: World,
        clock: Clock,
        randomness: RngManager,
        reporter: Reporter,
        settings: Settings,
        prepare: Callable[[Any], Any],
    ) -> None:
        self._world, self._device, self._randomness, self._reporter = world, clock.device, randomness, reporter
        self._prepare, self._timer, self._settings = prepare, StepTimer(clock), settings
        self._gauge = MemoryGauge(clock.device, settings.memory_limits(world.size)[world.rank])
        self._cap, self._summed = settings.caps(world.size)[world.rank], settings.loss_reduction == "sum"
        self.thread, self.has_sigterm, self.all_ranks_seen_at = threading.current_thread(), False, time.time()
        self.plan: Plan | None = None
        self.splitter: BatchSplitter | None = None
        self.global_batch_size: int | None = None
        """Like `plan` and `splitter`, it is the latest training step's. It is ``None`` for ready-made batches."""
        self.was_unequal = False
        """Whether the ranks have ever had slices of different sizes."""
        self.seconds = 0.0
        """The length of the latest training step."""
        self.loss = math.nan
        """The global batch's loss in the latest backward pass."""
        self._open: OpenStep | None = None
        self._unfinished: OpenStep | None = None
        """A sliced step whose batch may still be in use, though another loader's has been taken since."""
        self._seeded, self._is_recording = ExitStack(), True
        self._fetches = 0
        """The batches that have been taken since the last backward pass."""
        self._memory_cap: int | None = None
        self._largest = self._steps_at_largest = 0

    @property
    def is_borrowed(self) -> bool:
        """Whether this rank has no share of a training step, and runs other ranks' samples at weight zero."""
        return self._open is not None and self._open.loss.pools_terms and not self._open.step.count

    @property
    def count(self) -> int:
        """This rank's samples in the step, or 1 on every rank if that is not known."""
        return self._open.step.count if self._open else 1

    def iter_batches(
        self, sequence: StepSequence, loss: LoaderLoss, in_strategy: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[Any]:
        """Yield this rank's batches of one pass over a loader."""
        with in_strategy():
            self._seeded.close()
            seed = self._randomness.start_pass(trains=False)
            steps = sequence.walk(None, seed, seed, 0, lambda *_: None)
        latest: OpenStep | None = None
        try:
            while True:
                with in_strategy():
                    if (latest := self._next_step(steps, latest, sequence, loss, seed)) is None:
                        return
                    batch, latest.batch = latest.batch, None
                yield batch
        finally:
            if latest:
                latest.is_abandoned = True

    def end_step(self) -> None:
        if self._open and self._open.tape:
            self._open.tape.stop()
        self._open = None

    @contextmanager
    def recording(self, is_on: bool) -> Iterator[None]:
        """Turn the step's tape on or off for the length of the block."""
        before = self._is_recording
        self._set_recording(is_on)
        try:
            yield
        finally:
            self._set_recording(before)

    def call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call ``function``, as one entry on the step's tape if there is one."""
        tape = self._open and self._open.tape
        return tape.call(name, function, *args, **kwargs) if tape else function(*args, **kwargs)

    def before_backward(self, loss: Tensor, sums_gradients: bool) -> Tensor | None:
        """Exchange the ranks' losses and timings, and return the weighted loss, or ``None`` if it has no weight.

        Args:
            sums_gradients: Whether the gradients are summed after this pass.
        """
        current, world = self._open, self._world
        if self._unfinished:
            raise CannotContinue(
                "The loop has taken a batch from another loader before this backward pass, and the batch before it was "
                "split unequally. If that other loader is for evaluation, iterate it under `torch.no_grad()`. "
                f"Otherwise {equal_batches(world.size)}."
            )
        if current is None:
            if world.size > 1:
                self._reporter.say(_NO_LOADER)
            if sums_gradients:
                statuses = self._exchange(None, [LossReport(0, float(loss.detach().sum()))])
                self._reporter.recorder.end_step([sum(each.losses[0].value for each in statuses) / world.size])
            return loss if self._summed else loss / world.size
        is_new, step = not current.is_trained, current.step
        current.loss.steps += is_new
        has_collective = world.guard.direct_calls > current.direct_calls
        reports = current.loss.report(loss, step, current.tape, self._prepare, has_collective)
        statuses = self._exchange(current, reports)
        weighted = current.loss.weigh([each.losses for each in statuses], current.is_sliced)
        self.loss = weighted.value
        current.is_trained, self.plan, self.splitter = True, step.plan, step.cursor.splitter
        self.was_unequal |= current.is_sliced and len(set(step.sizes)) > 1
        (source,) = current.sequence.sources
        self.global_batch_size = source.total if source.batch_size and not source.is_unbatched else None
        if not current.is_sliced:
            current.sequence.review_splitters(step.position + 1)
        reference = "loader batch" if current.loss.obstacle else "global batch"
        is_weighted = current.loss.obstacle and any(each.losses[0].weight is not None for each in statuses)
        self._reporter.show_reference(step, "window" if is_weighted else reference)
        self._reporter.recorder.end_step([weighted.value])
        return weighted.root

    def global_mean(self, value: Tensor) -> float | None:
        """If ``value`` is a mean over this rank's part of a training step, return it over the global batch.

        This always blocks for all ranks, so that one which has taken another path gets an error and does not hang.
        """
        current, own = self._open, None
        if current and current.tape and current.loss.pools_terms and value.numel() == 1 and value.is_floating_point():
            terms = read_terms(Graph(current.tape.operations).terms(value))
            if terms and all(each.value.written_as is Pooling.MEAN for each in terms):
                own = RankTerms(current.step.count, terms)
        everyone = self._world.channel.exchange("reducing a value", own)
        pooled = None if None in everyone else TermPooler().pool([each for each in everyone if each])
        return pooled.totals.value() if pooled else None

    def hint(self, error: Exception) -> str | None:
        """Return what to try if ``error`` may come from the size of this rank's slice."""
        current = self._open
        if not (current and current.is_sliced) or isinstance(error, CannotContinue):
            return None
        has = f"the ranks had {list(current.step.sizes)} samples in this step."
        if self._device.is_out_of_memory(error):
            return f"{has} To limit that, pass max_batch_size to lightning_hetero.fabric.HeteroStrategy."
        return f"{has} If the loop needs batches of one size, {equal_batches(self._world.size)}."

    def _next_step(
        self, steps: Iterator[Step], before: OpenStep | None, sequence: StepSequence, loss: LoaderLoss, seed: int
    ) -> OpenStep | None:
        """Load the pass's next batch and seed the generators for it, or return ``None`` at the end of the pass."""
        if before and not before.is_trained and (balancer := before.step.balancer):
            balancer.advance(None, 0)
        self._seeded.close()
        self._timer.stop()
        may_train = torch.is_grad_enabled() and (loss.steps > 0 or not self.seconds)
        # The first batch of a pass starts the loader's workers, so its timing starts only afterwards.
        if may_train and before:
            self._timer.start()
        if (step := next(steps, None)) is None:
            self._timer.stop()
            self._randomness.seed_shared()
            if self._open is before:
                self.end_step()
            return None
        step.assign()
        step.load()
        new = OpenStep(step, sequence, loss, self._prepare(step.take_shown()[0]), self._world.guard.direct_calls)
        if may_train and not before:
            self._timer.start()
        self._timer.loaded()
        self._begin(new)
        self._randomness.start_step(seed, step.position)
        self._seeded.enter_context(self._randomness.seeded_call(step.key_of(step.micro_batches[0])))
        return new

    def _begin(self, new: OpenStep) -> None:
        before, self._fetches = self._open, self._fetches + 1
        if not (torch.is_grad_enabled() or new.is_sliced):
            return  # An evaluation may run in the middle of a training step, which stays open.
        if before and before.is_sliced and not (before.is_trained or before.is_abandoned):
            self._unfinished = before
        if self._unfinished and self._unfinished.loss is new.loss:
            self._unfinished = None
        self.end_step()
        self._open, new.tape = new, Tape(new.batch, self._device.kind) if new.loss.needs_tape else None

    def _set_recording(self, is_on: bool) -> None:
        if is_on != self._is_recording and self._open and (tape := self._open.tape):
            tape.start() if is_on else tape.stop()
        self._is_recording = is_on

    def _exchange(self, current: OpenStep | None, losses: Sequence[LossReport], extra: Any = None) -> list[StepStatus]:
        """Block for all ranks' statuses. A step's first exchange carries the timings, and may change the plan."""
        step, is_first = current.step if current else None, not (current and current.is_trained)
        balancer = step.balancer if step and is_first else None
        used, activations, free = self._gauge.read()
        is_full = bool(step and step.full and self._fetches == 1 and losses[0].constants is None)
        samples = sum(each.samples for each in losses)
        timing = StepTiming(samples, self._timer.next_timing()(), is_full, used) if is_first else None
        with balancer.frontier() if balancer else nullcontext(0) as frontier:
            batch, cap = (step.position, step.sizes) if step else None, self._planner_cap(losses[0].samples)
            own = StepStatus(batch, losses, timing, frontier, cap, (activations, free), self.has_sigterm, extra)
            statuses = self._world.channel.exchange("starting a backward pass", own)
            self.all_ranks_seen_at, self._fetches = time.time(), 0
            if len({each.split for each in statuses}) > 1:
                raise CannotContinue(
                    "The ranks have called `fabric.backward` for different batches. If one rank skips a batch, have "
                    "all of them skip it, for example with `fabric.all_reduce(is_bad, reduce_op='max')`. If the loop "
                    f"skips short batches, {equal_batches(self._world.size)}."
                )
            if any(each.has_sigterm for each in statuses):
                self._reporter.say("a rank has received SIGTERM; all ranks are stopping.")
                raise SystemExit(TERMINATED)
            if is_first:
                self._learn(current, statuses)
        return statuses

    def _learn(self, current: OpenStep | None, statuses: Sequence[StepStatus]) -> None:
        timings = [each.timing for each in statuses if each.timing]
        self.seconds = duration(timings)
        self._reporter.on_step(current.step if current else None, timings, bool(current and current.is_balanced))
        if not (current and (splitter := current.step.cursor.splitter)):
            return
        seconds = None
        if current.is_balanced:
            can_split = self._has_micro_batches and current.is_sliced
            splitter.set_caps(caps := [each.cap for each in statuses], [can_split] * len(statuses))
            if splitter.balancer.slow:
                splitter.limit_by_memory([e.memory[0] for e in statuses], [e.memory[1] for e in statuses], caps)
            if all(each.full for each in timings) and current.step.plan == splitter.plan():
                times = [each.timing for each in timings]
                seconds = effective_working_seconds(
                    list(map(self._divisible_seconds, times)), [e.sending for e in times], stall(timings)
                )
        splitter.balancer.advance(seconds, max(each.frontier for each in statuses))

    def _divisible_seconds(self, timing: Timing) -> float:
        """Return the part of a step's working time that the planner is to balance."""
        return timing.working

    def _planner_cap(self, held: int) -> int | None:
        """Return the most samples that this rank can hold at once."""
        if self._cap is None and held >= max(self._largest, 1):
            self._largest, self._steps_at_largest = held, self._steps_at_largest * (held == self._largest) + 1
            if self._steps_at_largest <= _MEMORY_STEPS and (headroom := self._device.headroom()) is not None:
                self._memory_cap = max(held, int(held * headroom))
        return self._cap or self._memory_cap
