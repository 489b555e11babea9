"""The training step, which weights the loss, runs backward, sums the gradients and keeps the replicas equal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hetero.base.state import Rollback, Scope, Stateful
from lightning_hetero.data.step import Step
from lightning_hetero.engine.backward import BackwardFunction, BackwardRunner
from lightning_hetero.engine.call import StepCall
from lightning_hetero.engine.inspector import Recheck
from lightning_hetero.engine.weighting import LossWeighting
from lightning_hetero.engine.weights import LossWeight, pooled_loss
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.lightning.run.redistribution import StepRedistribution
from lightning_hetero.lightning.run.reports import StepExchange
from lightning_hetero.monitor.step_timing import StepTiming
from lightning_hetero.parallel import replicas
from lightning_hetero.parallel.buffers import BufferSync
from lightning_hetero.parallel.collectives import StepCollectives
from lightning_hetero.parallel.protocol import ReplicaSync


class StepOutcome(NamedTuple):
    """One rank's report to the others about its steps since the last exchange."""

    losses: list[LossWeight]
    gradients: Any
    """The result of `ReplicaSync.start`, if the gradients are being summed."""
    buffers: Any
    """The buffers that have changed."""
    samples: int
    recheck: Recheck


class TrainingStep(Stateful):
    """Runs a fit's training steps. All ranks call each method together, and it may block for the others.

    Args:
        on_gradients: Called once the ranks have summed the gradients for an automatic optimizer step.
        on_closure_again: Called before each further closure of such a step.
    """

    def __init__(
        self,
        trainer: Trainer,
        sync: ReplicaSync,
        collectives: StepCollectives,
        loop: Loop,
        reports: StepExchange,
        redistribution: StepRedistribution,
        *,
        on_gradients: Callable[[], None],
        on_closure_again: Callable[[], None],
        sync_batchnorm: bool,
    ) -> None:
        world = self._world = collectives.world
        self._trainer, self.sync, self._collectives, self._reports = trainer, sync, collectives, reports
        self._module, self._loop, self._runner = trainer.lightning_module, loop, loop.runner
        self._on_gradients, self._on_closure_again = on_gradients, on_closure_again
        self._redistribution, self._summed = redistribution, loop.caller.summed
        self._weighting = LossWeighting(world.channel, loop.runner, loop.inspector, self._summed)
        self._backward = BackwardRunner(loop.runner, self._weighting, collectives)
        self.buffers, self._syncs_batchnorm = BufferSync(world, self._module, sync_batchnorm), sync_batchnorm
        self.replaced_batch: list[Any] = []
        """The batch for ``on_train_batch_end`` as a one-item list, if it is not the one that Lightning fetched."""
        self.is_unreported = False
        """Whether steps have run since the ranks' last exchange."""
        self._names: dict[Tensor, str] = {}
        self._ids: list[int] = []
        self._unapplied: set[Tensor] = set()
        """Under manual optimization, the parameters that no optimizer has stepped since the latest backward."""
        self._reducing = True
        self._mid_window = False
        self._step: Step | None = None
        self._batch: list[Any] = []
        self._batchnorm_sync = ExitStack()
        self._unreported: list[LossWeight] = []
        self._samples = 0
        self._loss: float | None = None
        self._losses: list[float] = []
        self._has_run = False

    @property
    def in_step(self) -> bool:
        return self._step is not None

    @property
    def mid_window(self) -> bool:
        """Whether gradients are being accumulated for a later optimizer step."""
        return self._mid_window and self._module.automatic_optimization

    @property
    def starts_window(self) -> bool:
        """Whether the current step has yet to run, and the ranks have reported all earlier steps."""
        return not (self._has_run or self.is_unreported)

    @property
    def takes_local_steps(self) -> bool:
        """Whether each rank steps its optimizer with its own gradients."""
        return False

    @property
    def weights_in_sync(self) -> bool:
        """Whether all ranks should have the same weights."""
        return True

    @property
    def steps_per_round(self) -> int:
        return 1

    def before_window(self, is_outermost_fit: bool) -> None:
        """Choose between exact and local steps, if no window is open."""

    def record(self, step_timings: Sequence[StepTiming]) -> None:
        """Take note of all ranks' timings, without communicating."""

    def before_checkpoint(self) -> None:
        """Prepare the optimizers' state on rank 0 for a checkpoint, or for a rank that joins."""

    def end_epoch(self) -> None:
        """Prepare the weights for the hooks between two epochs."""

    def take_losses(self) -> list[float]:
        """Return the losses of the global batches that have been reported since the last call."""
        losses, self._losses = self._losses, []
        return losses

    def report_pending(self) -> None:
        """Exchange the losses, logs and buffers of the unreported steps, without summing the gradients."""
        if self.is_unreported:
            self._accept(self._exchange(partial(self._reports.exchange, "catching up inside a window"), reduce=False))

    def reduce_now(self) -> None:
        """All-reduce the gradients that have been accumulated so far."""
        self.report_pending()
        self.sync.reduce_now()

    def abandon_window(self) -> None:
        """Report the open window's steps at the end of an epoch, which a hook may bring about inside a step."""
        self._batchnorm_sync.close()
        self._step = None
        self.report_pending()

    @override
    def savepoint(self, scope: Scope) -> Rollback | None:
        """Inside a step, save the running statistics. Between steps, save the gradients, which must be reduced."""
        if scope is not Scope.UNCOMMITTED:
            is_training = not scope.spans_steps and patches.stage_of(self._trainer) == "train"
            return self.buffers.savepoint() if is_training else None
        parameters = list(self._names or replicas.named_parameters(self._module, self._trainer.optimizers))
        carried = self.mid_window or not self._module.automatic_optimization
        gradients = {each: each.grad.clone() for each in parameters if carried and each.grad is not None}
        weights, mid_window = self._weighting.window.state_dict(), self._mid_window

        def rollback() -> None:
            for parameter in parameters:
                parameter.grad = gradients[parameter].clone() if parameter in gradients else None
            self._weighting.window.load_state_dict(weights)
            self._batchnorm_sync.close()
            self._unreported, self._samples, self.is_unreported = [], 0, False
            self._mid_window, self._reducing, self._step = mid_window, True, None
            self._reset()

        return rollback

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._reset()
        self.buffers.resync()

    def _reset(self) -> None:
        """Clear the state that depends on the set of ranks, and any all-reduce in progress."""
        self.sync.reset()
        self._names = {}
        self._weighting.window.guess(None)
        self.buffers.reset()

    def start(self, step: Step) -> None:
        self._step, self._has_run, self.replaced_batch = step, False, []
        self._track_parameters()
        self._before_step()

    def _before_step(self) -> None:
        if not self.is_unreported:
            self._loop.inspector.start_step()
            self.buffers.before_step()
        if self._loop.inspector.findings.stateful:
            # "ddp" copies these too. For any other step they are caches, which may differ between ranks.
            replicas.copy_non_persistent_buffers(self._world, self._module)

    def training_step(self, batch: Any, hooks_are_new: bool) -> Any:
        """Run the first micro-batch. The others follow in `backward`, once Lightning has zeroed the gradients.

        Args:
            hooks_are_new: Whether the batch hooks have just changed a batch for the first time.
        """
        step, manual = self._step, not self._module.automatic_optimization
        assert step is not None
        if not self._has_run:
            self._batch = [batch]
            self._runner.recheck = max(self._runner.recheck, Recheck(hooks_are_new))
            if self._loop.inspector.is_stale and not self.is_unreported:
                self._reassign(step, reload=False)
            self._loop.count(step)
        if manual or self._trainer.fit_loop.batch_idx % self._trainer.accumulate_grad_batches == 0:
            self._weighting.open_window()
        first = self._first_forward(step)
        output = first and first.output
        if manual and isinstance(output, Mapping) and "loss_weight" in output:
            raise ValueError(
                "loss_weight needs automatic optimization: under manual optimization it arrives after backward. Leave "
                "it out, since the loss that manual_backward gets is weighted by what it is a mean over."
            )
        # Lightning refuses None from one of several ranks, and would skip the collectives if it did not.
        return self._backward.no_loss() if output is None and not manual else output

    def backward(self, loss: Tensor, run: Callable[[Tensor], None], unscaled: Tensor) -> None:
        """Run backward on ``loss`` at this rank's weight. Unless accumulating, gradients are then the global ones."""
        step = self._step
        assert step is not None
        function = BackwardFunction(run, self._scale, self._trainer.accumulate_grad_batches, self._reducing)
        if not self._module.automatic_optimization:
            # A hook may run backward too, on a loss that has not been traced.
            call = self._loop.caller.running or StepCall(step.count, 0)
            self._backward.run_manual(call, self.sync, function, loss, unscaled)
            return self._note_unapplied()
        given: tuple[Tensor, ...] = (loss, unscaled)
        while not (self._weighting.before_backward() and self._run_backward(step, function, given)):
            self._run_again(step, *given)
            given = ()
        self._mid_window = not self._reducing
        if self._reducing and self._weighting.window.empty:
            self.sync.clear()
        elif self._reducing:
            self.sync.scale(self._weighting.correction())
            self.sync.before_update(self._trainer.optimizers, self._loss_scale)
        if self._reducing:
            self._on_gradients()
        return None

    def closure(self, closure: Callable[[], Any]) -> Any:
        """Run an optimizer's closure and return the global loss, which LBFGS needs to be equal on all ranks."""
        if self._has_run and self._module.automatic_optimization:
            self._check_sync_method(repeats_closure=True)
            self._on_closure_again()
        loss = closure()
        if self._world.size > 1:
            self.sync.check_direct_backward()
            self.sync.reduce_now()
        if self._module.automatic_optimization:
            self._on_gradients()
        if not isinstance(loss, Tensor) or self._step is None:
            return loss
        if self._module.automatic_optimization:
            return self._global_loss(loss)
        own = self._weighting.manual_loss(loss.detach())
        return torch.stack(self._world.channel.exchange("sharing a closure's loss", own)).sum(0).to(loss.device)

    def finish(self, outputs: Any) -> None:
        """End the step before any callback sees it, and put the global loss in its ``outputs``."""
        step = self._step
        assert step is not None
        self._end_step(step)
        self._batchnorm_sync.close()
        if isinstance(outputs, dict) and (self._runner.is_split or self.replaced_batch):
            whole = self._runner.output()
            outputs.update({key: whole[key] for key in whole if key != "loss"} if isinstance(whole, Mapping) else {})
        if isinstance(outputs, dict) and isinstance(outputs.get("loss"), Tensor):
            if (loss := self._global_loss(outputs["loss"])) is not None:
                outputs["loss"] = loss
            elif self._module.automatic_optimization and not self.is_unreported:
                outputs.clear()
        self._step, self._batch = None, []

    @contextmanager
    def placeholder_gradients(self) -> Iterator[None]:
        """Set zero gradients for ``on_after_backward``, which expects some even on a rank that has had no batch yet."""
        is_idle = (
            self.is_unreported and not self._samples and patches.user_hook_owners(self._trainer, "on_after_backward")
        )
        missing = [each for each in self._names if each.requires_grad and each.grad is None] if is_idle else []
        for parameter in missing:
            parameter.grad = torch.zeros_like(parameter)
        yield
        for parameter in missing:
            parameter.grad = None

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Skip the all-reduce in backward passes inside this context, as DDP's ``no_sync`` does."""
        before, self._reducing = self._reducing, False
        try:
            yield
        finally:
            self._reducing = before

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        return {"window": self._window_state() if together else None}

    def _window_state(self) -> dict[str, Any] | None:
        """Return the reduced gradients of an open accumulation window, be it Lightning's or a manual one."""
        if not (self.mid_window or self._unapplied):
            return None
        self.reduce_now()
        names = replicas.named_parameters(self._module, self._trainer.optimizers)
        wanted = [each for each in names if self.mid_window or each in self._unapplied]
        gradients = {names[each]: each.grad.cpu().clone() for each in wanted if each.grad is not None}
        return {"gradients": gradients, "weights": self._weighting.window.state_dict()}

    @override
    def finish_resume(self, state: dict[str, Any]) -> None:
        if state["window"]:
            self._track_parameters()
            self.load_window(state["window"])

    def load_window(self, state: dict[str, Any] | None) -> None:
        """Replace this rank's gradients with those of an open window, if there is one. This is local."""
        gradients = state["gradients"] if state else {}
        names = replicas.named_parameters(self._module, self._trainer.optimizers)
        for parameter, name in names.items():
            parameter.grad = gradients[name].to(parameter.device, copy=True) if name in gradients else None
        if state:
            self._weighting.window.load_state_dict(state["weights"])
        self._mid_window = state is not None
        if not self._module.automatic_optimization:
            self._unapplied = {each for each in names if each.grad is not None}

    def optimizer_step(self, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        """Call ``step``, which runs the closure and ``optimizer``, and return its result."""
        output = self.sync.optimizer_step(optimizer, step)
        if self._unapplied:
            self._unapplied.difference_update(*(group["params"] for group in optimizer.param_groups))
        return output

    def close(self) -> None:
        self._batchnorm_sync.close()
        self.sync.reset()

    def _end_step(self, step: Step) -> None:
        if not (self._has_run and self._module.automatic_optimization):
            self._buffer_losses(step)
            self._accept(self._exchange(partial(self._loop.report, step), reduce=False))

    def _note_unapplied(self) -> None:
        if not self._module.automatic_optimization:
            self._unapplied = {each for each in self._names if each.grad is not None}

    def _reassign(self, step: Step, reload: bool) -> None:
        if self._loop.inspector.is_stale:
            self._redistribution.inspect(step)
        if batch := self._redistribution.reassign(step, reload):
            self._batch = self.replaced_batch = batch

    def _first_forward(self, step: Step) -> StepCall | None:
        """Start the step on this rank, and run the forward pass of its first micro-batch."""
        self._has_run = True
        counts_ahead = self._weighting.start(step, self._trainer.accumulate_grad_batches)
        # Hooks may read what the step stores, so a rank that has had no samples in this epoch runs a borrowed batch.
        is_empty = not self._loop.seen and self._loop.inspector.effects.keeps_samples
        borrows = is_empty and (step.ends_window or step.last or not self.is_unreported)
        self._runner.begin(step, self._batch, counts_ahead, borrows)
        self._batchnorm_sync.close()
        if step.shares_statistics:
            self._batchnorm_sync.enter_context(patches.synchronise_batchnorm(self._collectives, lambda: True))
        self._collectives.start_recording()
        return self._runner.forward()

    def _run_again(self, step: Step, *losses: Tensor) -> None:
        """Discard the step's results and start it again, split according to the latest findings."""
        self._runner.discard(*losses)
        self._batchnorm_sync.close()
        self._reassign(step, reload=True)
        self._first_forward(step)

    def _run_backward(self, step: Step, function: BackwardFunction, given: tuple[Tensor, ...]) -> bool:
        """Run each micro-batch's backward, and report at a window's end. Return False if the step must run again."""
        self._backward.run(step, self.sync, function, given)
        losses = self._buffer_losses(step)
        if not (self._reducing or step.ends_window):
            self._loss = pooled_loss(losses, self._summed) if losses else self._loss
            return True
        outcomes = self._exchange(partial(self._loop.report, step), self._reducing)
        if step.loss_spans_slices and not self._weights_were_right(step, outcomes):
            self._reports.write(include_step=False)
            self.sync.clear()
            return False
        self._accept(outcomes)
        return True

    def _weights_were_right(self, step: Step, outcomes: list[StepOutcome]) -> bool:
        """Return whether the slices' losses were weighted correctly, after a new dry run if a rank asks for one."""
        inspector, recheck = self._loop.inspector, max(each.recheck for each in outcomes)
        if self._trainer.accumulate_grad_batches > 1:
            # The weights were agreed on before backward.
            return True
        if not self._weighting.weights_were_right([one for each in outcomes for one in each.losses], recheck):
            return False
        if recheck:
            outcomes[:] = [each._replace(recheck=Recheck.NONE) for each in outcomes]
            before = inspector.findings
            self._batchnorm_sync.close()
            self._redistribution.inspect(step)
            return inspector.findings == before
        return True

    def _scale(self, loss: Tensor) -> Tensor:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        scaled: Tensor = loss if scaler is None else scaler.scale(loss)
        return scaled

    def _buffer_losses(self, step: Step) -> list[LossWeight]:
        losses = self._runner.losses()
        self._unreported += losses
        self._reports.losses += losses
        self._samples, self.is_unreported = self._samples + step.count, True
        return losses

    def _exchange(self, report: Callable[[StepOutcome, bool], list[StepOutcome]], reduce: bool) -> list[StepOutcome]:
        """Return all ranks' outcomes, and sum gradients if ``reduce``. `_accept` must follow unless the step reruns."""
        usage = self.sync.start() if reduce else None
        outcomes = report(self._take_outcome(usage, self.buffers.start(self._samples)), False)
        if reduce:
            self.sync.finish([each.gradients for each in outcomes])
        self.buffers.finish([each.buffers for each in outcomes], [each.samples for each in outcomes])
        return outcomes

    def _take_outcome(self, gradients: Any, buffers: Any) -> StepOutcome:
        own = StepOutcome(self._unreported, gradients, buffers, self._samples, self._runner.recheck)
        self._unreported, self._samples, self.is_unreported, self._runner.recheck = [], 0, False, Recheck.NONE
        return own

    def _add_to_window(self, losses: list[LossWeight]) -> bool:
        """Add all ranks' ``losses`` to the window's total weight, and return whether there is any."""
        self._weighting.window.add(losses)
        return not self._weighting.window.empty

    def _accept(self, outcomes: list[StepOutcome]) -> None:
        """Write the logs of an exchange, and compute each global batch's loss from the ranks' ``outcomes``."""
        self._reports.write()
        if any(each.recheck for each in outcomes):
            self._loop.inspector.expire()
        losses = sorted((one for each in outcomes for one in each.losses), key=lambda each: each.position)
        has_weight = self._add_to_window(losses)
        pooled = [pooled_loss(list(own), self._summed) for _, own in groupby(losses, lambda each: each.position)]
        known = [each for each in pooled if each is not None and has_weight]
        self._losses += known
        self._loss = known[-1] if known else None

    def _loss_scale(self) -> float | None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler.get_scale() if scaler is not None and scaler.is_enabled() else None

    def _check_sync_method(self, repeats_closure: bool) -> None:
        if message := self.sync.obstacle(self._trainer.optimizers, self._loop.caller.is_manual, repeats_closure):
            raise ValueError(message)

    def _global_loss(self, like: Tensor) -> Tensor | None:
        if self._loss is None:
            return None
        accumulation = self._trainer.accumulate_grad_batches if self._module.automatic_optimization else 1
        return torch.full_like(like, self._loss / accumulation)

    def _track_parameters(self) -> None:
        before, self._ids = self._ids, replicas.parameter_ids(self._module, self._trainer.optimizers)
        if self._names and self._ids == before:
            return
        names = replicas.named_parameters(self._module, self._trainer.optimizers)
        if names.keys() != self._names.keys():
            self._check_sync_method(repeats_closure=False)
            # A layer starts unequal if a step creates it, or if a hook does so on different kinds of device.
            own = set(self._module.parameters()) if not self._names else self._names
            replicas.copy_from_rank_zero(self._world, {each: name for each, name in names.items() if each not in own})
            self._names = names
            self.sync.track(names, replicas.sparse_parameters(self._module))
