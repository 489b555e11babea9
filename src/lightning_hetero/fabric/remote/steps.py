"""This module tracks the steps of a loop that can roll back and repeat a step.

Batches are split unequally from the first step. If a step cannot be sliced, all ranks roll it back and run whole loader
batches. If a rank runs out of memory, all roll back, and that rank uses micro-batches.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.reachable import ReachableState
from lightning_hetero.base.state import chain_rollbacks
from lightning_hetero.comm.guard import AllowedCollectives, BlockedCollective
from lightning_hetero.data.batch_source import BatchSource
from lightning_hetero.data.batch_source_feed import BatchSourceLoader
from lightning_hetero.data.loaders import LoaderKind, LoaderSpec, with_spec
from lightning_hetero.data.step import Step
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.engine.findings import COLLECTIVE, Obstacle, summarize_error
from lightning_hetero.engine.replay_probe import STATEFUL
from lightning_hetero.engine.state_probe import CarriedState, find_carried_state
from lightning_hetero.fabric.losses import LoaderLoss, LossReport
from lightning_hetero.fabric.remote.findings import StepFindings
from lightning_hetero.fabric.remote.losses import PROBED_ROWS, FunctionLoss, StepFunction
from lightning_hetero.fabric.remote.planning import SplitRules
from lightning_hetero.fabric.remote.rank_changes import RankChanges
from lightning_hetero.fabric.remote.savepoints import save_model_state, save_optimizer
from lightning_hetero.fabric.rescue import CannotContinue
from lightning_hetero.fabric.steps import OpenStep, StepStatus, StepTracker
from lightning_hetero.lightning import patches
from lightning_hetero.monitor.clock import Timing

_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class _OtherSplitNeeded(Exception):
    """Ends a step whose findings call for another way to split the batches."""


class RepeatableSteps(StepTracker):
    """Takes a savepoint before each step, and commits the step once all ranks have its gradients."""

    def __init__(self, *args: Any, modules: nn.Module, changes: RankChanges, findings: StepFindings) -> None:
        super().__init__(*args)
        self.commits, self._modules, self._changes, self._findings = changes.commits, modules, changes, findings
        self._cap = findings.caps.get(findings.members[self._world.rank])
        self.counts: list[float] = []
        """The sums of the latest global batch's `BatchResult.counts`."""
        self.timings: list[Timing] = []
        self.is_updating = False
        """Whether the step's update has begun, and the loop has yet to ask for the next batch."""
        self._is_in_function, self._is_first = False, True

    @property
    @override
    def is_borrowed(self) -> bool:
        return not self.count

    def total_for(self, batch_size: int) -> int:
        """Return the size of the global batch. It does not change with the ranks."""
        return self._settings.global_batch_size or batch_size * self.commits.membership.default_loader_batches

    def batches(self, source: BatchSource, batch_size: int, stop: int) -> Iterator[Any]:
        """Yield this rank's first batch of each step, until the source has been advanced to iteration ``stop``."""
        world, findings = self._world, self._findings
        spec = LoaderSpec(None, LoaderKind.SOURCE, batch_size, self.total_for(batch_size))
        self._loader = with_spec(BatchSourceLoader(source, spec.total, stop, world), spec)
        self._reachable = ReachableState([self._modules])
        self._rules = rules = SplitRules(world, self._modules, findings, spec)
        self._changes.fixed_reason, self._has_micro_batches = rules.fixed_reason, not rules.single_call
        if rules.fixed_reason and world.size < rules.loader_batches:
            raise RankFailure(f"The {world.size} rank(s) cannot go on, because {rules.fixed_reason}.")
        if rules.fixed_reason and world.size > rules.loader_batches and self._is_optional:
            raise ValueError(f"No more ranks can train, because {rules.fixed_reason}.")
        self._is_divided = max(world.size, rules.loader_batches) > 1 or self._cap is not None
        given = (world, self._modules, self._settings, self._reporter.say, findings.obstacle)
        loss = FunctionLoss(*given, loader_batches=rules.loader_batches, is_divided=self._is_divided)
        loss.steps, splitter = findings.steps, rules.make_splitter(self._settings)
        sequence = StepSequence([self._loader], "max_size_cycle", world.channel, lambda *_: splitter, False)
        yield from self.iter_batches(sequence, loss, nullcontext) if len(self._loader) else ()

    def loss_of(self, function: StepFunction, batch: Any) -> Tensor:
        """Return the loss for ``fabric.backward``, given the function for one batch and what `batches` has yielded."""
        assert self._open is not None
        current, step, findings = self._open, self._open.step, self._findings
        if current.is_trained:
            findings.repeats_closure = True
            self.commits.begin()
            self._save_model()
        elif self._is_first and step.count and self._is_divided:
            self._check_state(function, current)
        batches = [batch, *(self._prepare(step.take(each)[0]) for each in step.micro_batches[1:])]
        is_idle = not (step.count or step.runs_borrowed) and findings.state is CarriedState.NONE
        recomputes, self._is_in_function = current.is_sliced or self._cap is not None, True
        with self._world.guard.allowing(AllowedCollectives.STRATEGY if current.is_sliced else AllowedCollectives.ALL):
            loss = self._loss.compute(function, [] if is_idle else batches, self._reset, recomputes)
        self._is_in_function = False
        return loss

    def before_update(self, optimizer: Optimizer) -> None:
        """Save the weights too, if the optimizer may move them while the step still needs the other ranks."""
        if (repeats := self._findings.repeats_closure) is not False and self.commits.rollback:
            self.commits.begin(chain_rollbacks(self.commits.rollback, save_optimizer(optimizer, on_host=not repeats)))

    def on_gradients(self) -> None:
        if self._findings.repeats_closure is False:
            self.commits.commit()
        self.is_updating = True

    def after_update(self) -> None:
        if not (self._open and self._open.is_trained):
            raise RuntimeError("The optimizer's `step` has not called its closure, which computes the gradients.")
        steps = self._loss.steps
        self.end_step()
        self.commits.commit()
        self.commits.membership.finish_joining()
        findings, self._is_first = self._findings, False
        findings.repeats_closure, findings.steps = bool(findings.repeats_closure), steps

    def can_repeat_after(self, error: Exception) -> bool:
        """Return whether the step may succeed in another way after this rank's ``error``, and note which."""
        findings, current = self._findings, self._open
        if current is None or self.commits.rollback is None:
            return False
        if self._device.is_out_of_memory(error):
            return not self.is_updating and self._rules.lower_cap(current.step, error)
        if isinstance(error, _OtherSplitNeeded):
            return True
        if isinstance(error, CannotContinue) and current.is_sliced:
            findings.obstacle = current.loss.obstacle
            return findings.obstacle is not None
        if not (current.is_sliced and self._is_in_function):
            return False
        if isinstance(error, BlockedCollective):
            findings.obstacle = COLLECTIVE
        # Later, or on a machine that has just joined, an error is more likely to have another cause than the size.
        elif self._is_first and self._is_divided and isinstance(error, _SHAPE_ERRORS) and not self._is_optional:
            findings.obstacle = Obstacle(
                f"the step fails on {current.step.micro_batches[0].size} samples ({summarize_error(error)})"
            )
        return findings.obstacle is not None

    def close(self) -> None:
        """Stop following the loop, and keep what the balancer has learned."""
        self.is_updating = False
        self.end_step()
        self._seeded.close()
        self._timer.stop()
        if self.splitter:
            self._findings.costs = self.splitter.balancer.state_dict()

    @property
    def _loss(self) -> FunctionLoss:
        """The open step's loss. Keeping it any longer would keep the activations of a step that was given up."""
        assert self._open is not None
        assert isinstance(self._open.loss, FunctionLoss)
        return self._open.loss

    @property
    def _is_optional(self) -> bool:
        return self._world.rank in self._world.channel.optional_ranks

    def _check_state(self, function: StepFunction, current: OpenStep) -> None:
        """Look for state that the step carries over, and raise `_OtherSplitNeeded` if the split has to allow for it."""
        findings, step, found = self._findings, current.step, None
        samples, size = step.first.samples, step.micro_batches[0].size
        assert samples is not None
        # Every rank has all rows of its first step. Batches of two sizes reveal state such as `seen += len(x)`.
        sizes = (min(size, PROBED_ROWS), min(size, PROBED_ROWS) + 1) if current.is_sliced else (size, size)

        def load(number: int) -> Any:
            return self._prepare(
                samples.load([(row + number * sizes[0]) % step.total for row in range(sizes[number])]).batch
            )

        # If the function fails, the step itself or its other probe reports that.
        with suppress(Exception):
            is_compiled = patches.has_compiled_code(self._modules)
            found = find_carried_state(self._world, self._modules, lambda e: function(e).loss, load, is_compiled)
        if found is not None and (findings.state is None or found > findings.state):
            findings.state = found
            if found >= CarriedState.FROM_SAMPLES:
                findings.obstacle = findings.obstacle or STATEFUL
                raise _OtherSplitNeeded(STATEFUL.cause)

    def _save_model(self) -> None:
        if self._reachable.is_stale():
            self._reachable = ReachableState([self._modules])
        may_change_large = self._is_divided and (self._is_first or self._findings.state is not CarriedState.NONE)
        self._reset = save_model_state(self._reachable, may_change_large)

    @override
    def _next_step(
        self, steps: Iterator[Step], before: OpenStep | None, sequence: StepSequence, loss: LoaderLoss, seed: int
    ) -> OpenStep | None:
        commits, reporter, self.is_updating = self.commits, self._reporter, False
        commits.commit()
        if len(self._loader):
            commits.membership.note_step()
            with self._timer.paused():
                self._changes.apply(sequence.balancer, len(self._loader))
            self._save_model()
            commits.begin(chain_rollbacks(self._reset, partial(setattr, reporter, "step", reporter.step)))
            can_split = self._has_micro_batches and not loss.obstacle
            sequence.cursors[0].cap = (self._cap or self._memory_cap) if can_split else None
        return super()._next_step(steps, before, sequence, loss, seed)

    @override
    def _exchange(self, current: OpenStep | None, losses: Sequence[LossReport], extra: Any = None) -> list[StepStatus]:
        own = (self._loss.counts, self._changes.own_signals, self._findings.state)
        statuses = super()._exchange(current, losses, own)
        counts, self._changes.signals, states = zip(*(each.extra for each in statuses), strict=True)
        self._findings.state = max((each for each in states if each is not None), default=None)
        self.counts = list(map(sum, zip(*(each for own in counts for each in own), strict=True)))
        if timings := [each.timing for each in statuses if each.timing]:
            self.timings = [each.timing for each in timings]
            self._changes.selector.record(timings, loads_shares=False)
        return statuses

    @override
    def _divisible_seconds(self, timing: Timing) -> float:
        """Leave out loading, since a rank loads whole global batches whatever its share."""
        return timing.working - timing.loading
