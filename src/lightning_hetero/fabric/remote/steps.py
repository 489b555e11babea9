"""Follows the steps of a loop that can repeat them.

Such a loop needs no equal batches to start with. If a step turns out not to fit its slice or its rank's memory, all
ranks roll it back, and run it in another way.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.base.reachable import ReachableState
from lightning_hetero.base.state import Rollback, chain_rollbacks
from lightning_hetero.base.tensor_savepoints import save_tensors
from lightning_hetero.comm.guard import AllowedCollectives, BlockedCollective
from lightning_hetero.data.batch_source import BatchSource
from lightning_hetero.data.function_feed import FunctionLoader
from lightning_hetero.data.loaders import LoaderKind, LoaderSpec, with_spec
from lightning_hetero.data.splitter import BatchSplitter, micro_batches
from lightning_hetero.data.step import Step
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.engine.effects import Snapshot
from lightning_hetero.engine.findings import COLLECTIVE, SYNCHRONISED, Findings, Obstacle
from lightning_hetero.engine.planning import PlanConditions, RankSpeeds, SplitterFactory
from lightning_hetero.fabric.loaders import slowness_of
from lightning_hetero.fabric.losses import LoaderLoss, LossReport
from lightning_hetero.fabric.remote import pieces
from lightning_hetero.fabric.remote.findings import StepFindings
from lightning_hetero.fabric.remote.rank_changes import RankChanges
from lightning_hetero.fabric.rescue import CannotContinue
from lightning_hetero.fabric.steps import OpenStep, StepStatus, StepTracker
from lightning_hetero.monitor.clock import Timing
from lightning_hetero.parallel import batchnorm
from lightning_hetero.parallel.sharding.optimizers import parameters_of


class BatchResult(NamedTuple):
    """What a step function returns for one batch."""

    loss: Tensor
    weight: Tensor | None = None
    """What the loss is a mean over, if that is not its samples. It weights whole loader batches."""
    counts: Tensor | None = None
    """Any numbers that add up over batches, such as that of the right predictions."""


class ReplayableSteps(StepTracker):
    """Takes a savepoint before each step, and commits the step once all ranks have its gradients."""

    _has_micro_batches = True

    def __init__(self, *args: Any, modules: nn.Module, changes: RankChanges, findings: StepFindings) -> None:
        super().__init__(*args)
        self.commits, self._modules, self._changes, self._findings = changes.commits, modules, changes, findings
        self._cap = findings.cap
        self.counts: list[float] = []
        """The sums of the latest global batch's `BatchResult.counts`."""
        self.timings: list[Timing] = []
        self._own_counts: list[list[float]] = []
        self._weight: float | None = None
        self._sizes_run: set[int] = set()
        self.is_updating = False
        """Whether the step's update has begun, and the loop has yet to ask for the next batch."""
        self._is_in_function = False
        self._can_idle: bool | None = None
        """Whether this rank may skip a step in which it has no share. Its first step shows that."""

    @property
    @override
    def is_borrowed(self) -> bool:
        return not self.count

    def total_for(self, batch_size: int) -> int:
        """Return the size of the global batch. It does not change with the ranks."""
        return self._settings.global_batch_size or batch_size * self.commits.membership.default_loader_batches

    def batches(self, source: BatchSource, batch_size: int, stop: int) -> Iterator[Any]:
        """Yield this rank's part of each global batch, until the source has been advanced to iteration ``stop``."""
        world, total = self._world, self.total_for(batch_size)
        self._loader_batches = -(-total // batch_size)
        self._loader = FunctionLoader(source, total, stop, world)
        with_spec(self._loader, LoaderSpec(None, LoaderKind.FUNCTION, batch_size, total))
        self._reachable = ReachableState([self._modules])
        self._sizes_run.add(batch_size)
        obstacle, say = self._findings.obstacle, self._reporter.say
        loss = LoaderLoss(world, self._modules, self._settings, say, obstacle, self._loader_batches)
        loss.is_divided |= self._cap is not None
        sequence = StepSequence([self._loader], "max_size_cycle", world.channel, self._make_splitter, False)
        yield from self.iter_batches(sequence, loss, partial(self.recording, False)) if len(self._loader) else ()

    def loss_of(self, function: Callable[[Any], BatchResult], batch: Any) -> Tensor:
        """Return the loss of this rank's samples, given the function for one batch, and what `batches` has yielded."""
        assert self._open is not None
        current, step = self._open, self._open.step
        if not self.commits.has_uncommitted_work:
            self._findings.repeats_closure = True
            self.commits.begin()
        self._own_counts, self._weight = [], None
        if not (step.count or step.runs_borrowed) and self._can_idle:
            return torch.zeros((), device=self._device.device, requires_grad=True)
        before = Snapshot(self._reachable) if self._can_idle is None else None
        self._is_in_function = True
        if current.is_sliced:
            with self._world.guard.allowing(AllowedCollectives.STRATEGY):
                results = [self.call("step", function, batch)]
        else:
            results = self._run_whole_batches(function, step, batch)
        self._is_in_function = False
        self._sizes_run.add(step.micro_batches[0].size)
        with self.recording(False):
            if before:
                # A model that counts its calls must be called on every rank.
                self._can_idle = all(each.is_array for each in before.changes().values())
            self._own_counts = [each.counts.tolist() for each in results if each.counts is not None and step.count]
            return results[0].loss if current.is_sliced else self._mean_loss(results, step)

    def in_micro_batches(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        """Return the model's output for ``inputs``, which it gets in several calls if memory is short."""
        assert self._open is not None
        size = next((len(each) for each in tree_leaves(inputs) if isinstance(each, Tensor)), 1)
        if not self._open.is_sliced or (count := self._num_micro_batches(size)) == 1:
            return model(inputs)
        rollback = pieces.save_state(self._reachable, with_large=False)
        outputs = pieces.call_each(model, pieces.interleaved(inputs, count), rollback, self._device, recomputes=True)
        return pieces.joined(outputs, size)

    def before_update(self, optimizer: Optimizer) -> None:
        self._findings.repeats_closure |= isinstance(optimizer, torch.optim.LBFGS)
        if self._findings.repeats_closure and self.commits.rollback:
            with self.recording(False):
                self.commits.begin(chain_rollbacks(self.commits.rollback, _save_optimizer(optimizer)))

    def on_gradients(self) -> None:
        if not self._findings.repeats_closure:
            with self.recording(False):
                self.commits.commit()
        self.is_updating = True

    def after_update(self) -> None:
        if not (self._open and self._open.is_trained):
            raise RuntimeError("The optimizer's `step` has not called its closure, which computes the gradients.")
        self.end_step()
        self.commits.commit()
        self.commits.membership.finish_joining()

    def can_repeat_after(self, error: Exception) -> bool:
        """Return whether the step may succeed in another way after this rank's ``error``, and note which."""
        if (current := self._open) is None:
            return False
        findings, step = self._findings, current.step
        size = step.micro_batches[0].size
        if self._device.is_out_of_memory(error):
            return self._lower_cap(current, size)
        if not current.is_sliced:
            return False
        if isinstance(error, CannotContinue):
            findings.obstacle = current.loss.obstacle
        elif isinstance(error, BlockedCollective):
            findings.obstacle = COLLECTIVE
        elif self._is_in_function and size not in self._sizes_run:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
            findings.obstacle = Obstacle(f"the step fails on {size} samples ({cause})")
        return findings.obstacle is not None

    def close(self) -> None:
        """Stop following the loop, and keep what the balancer has learned."""
        self.is_updating = False
        self.end_step()
        self._seeded.close()
        self._timer.stop()
        if self.splitter:
            self._findings.costs = self.splitter.balancer.state_dict()

    def _run_whole_batches(self, function: Callable[[Any], BatchResult], step: Step, first: Any) -> list[BatchResult]:
        batches = [first, *(self._prepare(step.take(each)[0]) for each in step.micro_batches[1:])]
        if len(batches) == 1:
            return [function(first)]
        rollback = pieces.save_state(self._reachable, with_large=True)
        return pieces.call_each(function, batches, rollback, self._device, recomputes=self._cap is not None)

    def _mean_loss(self, results: Sequence[BatchResult], step: Step) -> Tensor:
        if self._summed or not step.count:
            return torch.stack([each.loss for each in results]).sum()
        weights = [1.0 if each.weight is None else float(each.weight) for each in results]
        self._weight = None if results[0].weight is None else sum(weights)
        losses = [each.loss * (weight / sum(weights)) for each, weight in zip(results, weights, strict=True) if weight]
        return torch.stack(losses).sum() if losses else results[0].loss

    def _num_micro_batches(self, size: int) -> int:
        assert self._open is not None
        cap = (self._cap or self._memory_cap) if self._has_micro_batches else None
        return len(micro_batches((range(size),), cap, self._open.step.cursor.floor))

    def _lower_cap(self, current: OpenStep, size: int) -> bool:
        """Have this rank hold fewer samples at once, and return whether it can."""
        if current.is_sliced:
            count, floor = self._num_micro_batches(size), current.step.cursor.floor
            cap = max(-(-size // count) // 2, 1)
            is_lower = self._has_micro_batches and len(micro_batches((range(size),), cap, floor)) > count
        else:
            cap, is_lower = size, len(current.step.micro_batches) > 1 and self._cap is None
        if is_lower:
            self._findings.cap = cap
            logger.warning(f"rank {self._world.rank} ran out of memory, and now holds at most {cap} samples at once.")
        return is_lower

    def _make_splitter(self, specs: Sequence[LoaderSpec], before: BatchSplitter | None) -> BatchSplitter:
        if before:
            return before
        world, obstacle, changes = self._world, self._findings.obstacle, self._changes
        is_synchronised = batchnorm.has_sync_batchnorm(self._modules)
        single_call = SYNCHRONISED if is_synchronised else obstacle if obstacle == COLLECTIVE else None
        self._has_micro_batches = not single_call
        changes.fixed_reason = f"{single_call.cause}, and needs equal batches" if single_call and obstacle else None
        if changes.fixed_reason and world.size != self._loader_batches:
            raise RankFailure(f"The {world.size} rank(s) cannot go on, because {changes.fixed_reason}.")
        conditions = PlanConditions(
            Findings(indivisible=obstacle, single_call=single_call),
            has_local_batchnorm=batchnorm.has_batchnorm(self._modules) and not is_synchronised,
            may_share_statistics=False,
        )
        speeds = RankSpeeds(slowness_of(world), self._loader_batches, extra_cpus=0)
        settings = replace(self._settings, global_batch_size=specs[0].total)
        # The loss says why a step is not sliced.
        factory = SplitterFactory(
            settings, speeds, "train", lambda _: None, lambda: conditions, start=None, costs=self._findings.costs
        )
        return factory.make_splitter(specs, None)

    @override
    def _next_step(
        self, steps: Iterator[Step], before: OpenStep | None, sequence: StepSequence, loss: LoaderLoss, seed: int
    ) -> OpenStep | None:
        commits, reporter, step = self.commits, self._reporter, self._reporter.step
        self.is_updating = False
        commits.commit()
        if len(self._loader):
            commits.membership.note_step()
            with self._timer.paused():
                self._changes.apply(sequence.balancer, len(self._loader))
            if self._reachable.is_stale():
                self._reachable = ReachableState([self._modules])
            # A sliced step that has been probed is known to leave large tensors alone.
            rollback = pieces.save_state(self._reachable, with_large=not (loss.pools_terms and loss.steps > 2))
            commits.begin(chain_rollbacks(rollback, partial(setattr, reporter, "step", step)))
        return super()._next_step(steps, before, sequence, loss, seed)

    @override
    def _exchange(self, current: OpenStep | None, loss: LossReport) -> list[StepStatus]:
        extra = (self._own_counts, self._changes.own_signals)
        statuses = super()._exchange(current, loss._replace(weight=self._weight, extra=extra))
        counts, self._changes.signals = zip(*(each.loss.extra for each in statuses), strict=True)
        self.counts = list(map(sum, zip(*(each for own in counts for each in own), strict=True)))
        if timings := [each.timing for each in statuses if each.timing]:
            self.timings = [each.timing for each in timings]
            self._changes.selector.record(timings, loads_shares=False)
        return statuses

    @override
    def _divisible_seconds(self, timing: Timing) -> float:
        """Leave out loading, since a rank loads whole global batches whatever its share."""
        return timing.working - timing.loading

    @override
    def _planner_cap(self, held: int) -> int | None:
        is_sliced = self._open is not None and self._open.is_sliced
        return super()._planner_cap(-(-held // self._num_micro_batches(held)) if is_sliced and held else held)


def _save_optimizer(optimizer: Optimizer) -> Rollback:
    parameters = [each for _, each in parameters_of(optimizer)]
    states = [copy.deepcopy(optimizer.state.get(each, {})) for each in parameters]

    def restore_states() -> None:
        # A `state_dict` that the loop has taken meanwhile holds the same dicts.
        for parameter, saved in zip(parameters, states, strict=True):
            if (state := optimizer.state.get(parameter)) is not None:
                state.clear()
                state.update(saved)

    return chain_rollbacks(save_tensors(parameters, on_host=False), restore_states)
