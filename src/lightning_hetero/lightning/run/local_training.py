"""The training step of a fit with `local_steps`. See `docs/local-steps.md`.

In a local step nothing is sent or waited for. Losses, logged values, timings and stop requests collect, as they do in
an accumulation window, until the next *report*. That comes at the end of a round, before a validation or a checkpoint,
and more often while a new set of ranks is being timed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_hetero.balance.rounds import RoundLength
from lightning_hetero.data.step import Step
from lightning_hetero.engine.backward import BackwardFunction, BackwardRunner
from lightning_hetero.engine.local_weighting import LocalLossWeighting, tokens_of
from lightning_hetero.engine.weights import LossWeight
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.run.training import StepOutcome, TrainingStep
from lightning_hetero.monitor.step_timing import StepTiming
from lightning_hetero.parallel import replicas
from lightning_hetero.parallel.buffers import is_running_statistic
from lightning_hetero.parallel.local import averaging
from lightning_hetero.parallel.local.sync import LocalSteps, refusal

_TIMED_STEPS = 6  # New ranks report after each of this many steps, and then after 8, 16..., until the first round ends.


class LocalTrainingStep(TrainingStep):
    """Takes local steps if there are several ranks and a round has several steps, and otherwise exact ones."""

    sync: LocalSteps

    def set_up(self, length: RoundLength, on_new_length: Callable[[int, int], None]) -> None:
        """Complete the construction. ``on_new_length`` gets each new number of steps in a round, and the old one."""
        self._length, self._on_new_length, self._announced = length, on_new_length, 1
        self._local_weighting = LocalLossWeighting(
            self._world.channel, self._runner, self._loop.inspector, self._summed
        )
        self._exact_parts = (self._weighting, self._backward)
        self._local_parts = (
            self._local_weighting,
            BackwardRunner(self._runner, self._local_weighting, self._collectives),
        )
        self._steps = 0
        """The local steps that the present ranks have taken."""
        self._idle_steps = 0
        """The local steps since this rank's optimizer last had gradients."""
        self._window_timings: list[Sequence[StepTiming]] = []

    @property
    @override
    def takes_local_steps(self) -> bool:
        return self.sync.takes_local_steps

    @property
    @override
    def weights_in_sync(self) -> bool:
        return self.sync.weights_in_sync

    @property
    @override
    def steps_per_round(self) -> int:
        return self._length.steps if self.takes_local_steps else 1

    @override
    def before_window(self, is_outermost_fit: bool) -> None:
        if self.mid_window or self.is_unreported:
            return
        sync, length = self.sync, self._length
        if not (self.takes_local_steps and sync.position):
            length.review()
        takes_local_steps = is_outermost_fit and self._world.size > 1 and length.takes_local_steps
        if self.takes_local_steps and not (
            takes_local_steps and (sync.weights_in_sync or sync.covers(self._trained()))
        ):
            self.synchronize()
        if self._world.size == 1 or (self.takes_local_steps and not takes_local_steps):
            sync.forget()
        if takes_local_steps != self.takes_local_steps:
            if not takes_local_steps:
                plugin = self._trainer.precision_plugin
                plugin.load_state_dict(self._world.channel.broadcast("ending local steps", plugin.state_dict()))
            self._set_mode(takes_local_steps)
        if self._world.size > 1 and is_outermost_fit and self.steps_per_round != self._announced:
            before, self._announced = self._announced, self.steps_per_round
            self._on_new_length(self._announced, before)

    @override
    def record(self, step_timings: Sequence[StepTiming]) -> None:
        self._window_timings.append(step_timings)
        if sum(each[0].steps for each in self._window_timings) >= self._trainer.accumulate_grad_batches:
            by_rank, self._window_timings = list(zip(*self._window_timings, strict=True)), []
            if len(by_rank) > 1 and (self.takes_local_steps or all(one.full for each in by_rank for one in each)):
                self._length.add_step(
                    [sum(one.timing.working for one in each) for each in by_rank],
                    [sum(one.timing.waiting for one in each) for each in by_rank],
                    [each[-1].timing.sending for each in by_rank],
                )

    @override
    def synchronize(self) -> None:
        if not self.takes_local_steps:
            return
        if not self.in_step:
            self.report_pending()
        # This wait is not a step's, and longer rounds would not shorten it.
        with self._loop.timer.paused():
            self._trainer.strategy.atomically(self._average)
        self.sync.mark_in_sync()
        if self.in_step and self._has_run:
            self.sync.start_tracking(self._trained())

    @override
    def before_checkpoint(self) -> None:
        """If rank 0 has been idle, give it another rank's optimizer state, since its own is the one that is saved."""

        def share() -> None:
            channel, optimizers = self._world.channel, self._trainer.optimizers
            idle = channel.exchange("saving a checkpoint", self._idle_steps)
            if idle[0] > min(idle) and idle[0] >= min(self._steps, self._length.steps):
                states = channel.broadcast(
                    "saving a checkpoint", [e.state_dict() for e in optimizers], idle.index(min(idle))
                )
                for optimizer, state in zip(optimizers, states, strict=True) if channel.rank == 0 else ():
                    optimizer.load_state_dict(state)
                self._idle_steps *= channel.rank != 0

        if self.takes_local_steps:
            self._trainer.strategy.atomically(share)

    @override
    def abandon_window(self) -> None:
        is_late = self.takes_local_steps and self.is_unreported
        super().abandon_window()
        if is_late:
            patches.show_step_values(self._trainer, patches.current_results(self._trainer))

    @override
    def end_epoch(self) -> None:
        has_hooks = self.takes_local_steps and bool(patches.hook_owners(self._trainer, patches.EPOCH_HOOKS))
        if self.takes_local_steps and any(self._world.channel.exchange("ending an epoch", has_hooks)):
            self.synchronize()

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        self.synchronize()

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._window_timings, self._steps = [], 0
        self._set_mode(self.takes_local_steps)
        self.synchronize()
        self._length.clear()
        self._length.may_try_exact = True
        super().on_ranks_changed(is_new)

    @override
    def transfer_state(self) -> tuple[RoundLength, int]:
        return self._length, self._announced

    @override
    def finish_transfer(self, state: tuple[RoundLength, int]) -> None:
        self._length, self._announced = state

    @override
    def load_window(self, state: dict[str, Any] | None) -> None:
        super().load_window(state)
        if self.takes_local_steps:
            self._mid_window = patches.batches_done(self._trainer) % self._trainer.accumulate_grad_batches > 0
            self._mid_window &= not patches.epoch_is_over(self._trainer)
            self._weighting.open_window()

    @override
    def _window_state(self) -> dict[str, Any] | None:
        """Return nothing for a local window, since each rank's gradients belong to its own weights."""
        return None if self.takes_local_steps else super()._window_state()

    @override
    def _before_step(self) -> None:
        if not self.takes_local_steps:
            super()._before_step()
        elif not self.is_unreported:
            self._loop.inspector.start_step()

    @override
    def _first_forward(self, step: Step) -> Any:
        if self._world.size > 1 and (obstacle := self._obstacle(step)):
            raise ValueError(obstacle)
        if self.takes_local_steps and self.sync.weights_in_sync:
            self.sync.start_tracking(self._trained())
        return super()._first_forward(step)

    @override
    def _run_backward(self, step: Step, function: BackwardFunction, given: tuple[Tensor, ...]) -> bool:
        if not self.takes_local_steps:
            return super()._run_backward(step, function, given)
        self._backward.run(step, self.sync, function, given)
        losses = self._buffer_losses(step)
        for each in losses:
            self.sync.count(each.samples, tokens_of(each))
        loss = self._local_weighting.add(losses)
        self._loss = self._loss if loss is None else loss
        if self._reducing:
            self.sync.note_edits()
            # Lightning skips the loss scaler's step for a closure without a loss.
            has_gradients = any(each.grad is not None for each in self._names)
            self._loss, self._idle_steps = (self._loss, 0) if has_gradients else (None, self._idle_steps + 1)
        return True

    @override
    def _end_step(self, step: Step) -> None:
        if not self.takes_local_steps:
            return super()._end_step(step)
        sync, length, has_stepped = self.sync, self._length.steps, not self.mid_window
        if not self._has_run:
            self._buffer_losses(step)
        if has_stepped:
            if sync.weights_in_sync:
                sync.start_tracking(self._trained())
            self._steps += 1
            sync.end_step(length)
        self._reports.defer_stop()
        is_timed = self._steps <= _TIMED_STEPS or (self._steps < length and self._steps.bit_count() == 1)
        is_timed = self._steps == 1 or (is_timed and not (step.balancer and step.balancer.is_pinned))
        is_due = has_stepped and (sync.position == length or is_timed or patches.needs_logged_values(self._trainer))
        if is_due or step.last or patches.validation_follows(self._trainer):
            self._accept(self._exchange(partial(self._loop.report, step), reduce=False))
        elif step.ends_window:
            self._loop.end_window(step)
        if has_stepped:
            sync.send_due_fragments(length, has_reported=not self.is_unreported)
        return None

    @override
    def _exchange(self, report: Callable[[StepOutcome, bool], list[StepOutcome]], reduce: bool) -> list[StepOutcome]:
        if not self.takes_local_steps:
            return super()._exchange(report, reduce)
        self.sync.recover()
        # Running statistics have no effect on training, and so can wait for the next full average.
        buffers = {
            name: each
            for owner, name, each in replicas.persistent_buffers(self._module)
            if not is_running_statistic(owner, name) and self.sync.position == self._length.steps
        }
        outcomes = report(own := self._take_outcome(None, averaging.summarize(buffers)), False)
        if names := averaging.differing([each.buffers for each in outcomes]):
            self._trainer.strategy.atomically(
                partial(averaging.average, self._world, [buffers[each] for each in names], own.samples)
            )
        return outcomes

    @override
    def _add_to_window(self, losses: list[LossWeight]) -> bool:
        if not self.takes_local_steps:
            return super()._add_to_window(losses)
        if losses:
            tokens = [count for each in losses if (count := tokens_of(each)) is not None]
            samples = sum(each.samples for each in losses)
            self.sync.tokens_per_sample = sum(tokens) / samples if len(tokens) == len(losses) else None
        return any(each.weight for each in losses)

    def _set_mode(self, takes_local_steps: bool) -> None:
        if takes_local_steps != self.takes_local_steps:
            self._loop.inspector.expire()
            self._length.clear()
            self._steps = 0
        self.sync.takes_local_steps = self._reports.takes_local_steps = takes_local_steps
        self._weighting, self._backward = self._local_parts if takes_local_steps else self._exact_parts

    def _average(self) -> None:
        trained = self._trained()
        if not self.sync.average(trained) or self._world.size == 1:
            return
        others = {
            name: each
            for each, name in replicas.named_parameters(self._module, ()).items()
            if not self.sync.covers([each])
        }
        others |= {name: each for _, name, each in replicas.persistent_buffers(self._module)}
        for number, callback in enumerate(self._trainer.callbacks):
            # Such a module is a moving average of the model, as in `WeightAveraging`.
            for key, held in vars(callback).items():
                if isinstance(held, nn.Module) and held is not self._module:
                    tensors = chain(held.named_parameters(), held.named_buffers())
                    others |= {f"{number} {key} {name}": e for name, e in tensors if not self.sync.covers([e])}
        names = averaging.differing(self._world.channel.exchange("averaging buffers", averaging.summarize(others)))
        averaging.average(self._world, [others[each] for each in names], self.sync.samples)
        self.buffers.broadcast_all()

    def _trained(self) -> dict[Tensor, str]:
        names = replicas.named_parameters(self._module, self._trainer.optimizers)
        stepped = {p for each in self._trainer.optimizers for group in each.param_groups for p in group["params"]}
        return {each: name for each, name in names.items() if each.requires_grad and each in stepped}

    def _obstacle(self, step: Step) -> str | None:
        """Return an error message if every step needs the other ranks."""
        if step.first.sizes is not None:
            why = "each rank reads its own data, and the ranks compare their batches at every step"
            remedy = "Give all ranks one whole dataset, without use_distributed_sampler=False or stream='sharded'"
            return refusal(why, f"{remedy}, or leave local_steps unset")
        if self._syncs_batchnorm:
            return refusal("synchronised BatchNorm needs all ranks in every step", "Turn one of the two off")
        if self._loop.inspector.findings.has_collective:
            return refusal("the step calls a collective, such as `all_gather`, and so needs all ranks")
        if 1 in patches.plateau_intervals(self._trainer):
            why = "ReduceLROnPlateau would judge every step by values that the ranks exchange once in a round"
            return refusal(why, "Give the scheduler interval='epoch' or a larger frequency")
        return None
