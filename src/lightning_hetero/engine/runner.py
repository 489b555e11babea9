"""Run one rank's share of a step as micro-batches, without communication.

A `Portion` is the rank's slice of a global batch, or one whole loader batch. It runs as one or more micro-batches.
"""

import gc
import math
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_hetero.base.log import logger
from lightning_hetero.base.state import Rollback, Scope, chain_rollbacks
from lightning_hetero.comm.guard import AllowedCollectives, BlockedCollective
from lightning_hetero.data.batches import leading_size, leaves
from lightning_hetero.data.splitter import SplitMethod, micro_batches
from lightning_hetero.data.step import MicroBatch, Step
from lightning_hetero.devices import device_for
from lightning_hetero.engine.call import StepCall, loss_in
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.counting import CountingPass
from lightning_hetero.engine.findings import Obstacle, for_collective
from lightning_hetero.engine.inspector import Recheck, StepInspector
from lightning_hetero.engine.outputs import join
from lightning_hetero.engine.pooling import SliceTerms
from lightning_hetero.engine.weights import LossWeight, pooled_loss

_MEMORY_STEPS = 3  # Spare memory is measured in this many steps, since optimizer state appears after the first.


class MicroBatchRunner:
    """Runs the micro-batches of one loop's steps, and splits them further when the device runs out of memory.

    Args:
        cap: The most samples to run at once. Running out of memory lowers it.
    """

    def __init__(self, caller: StepCaller, inspector: StepInspector, cap: int | None) -> None:
        self.cap = cap
        self.done: list[tuple[MicroBatch, StepCall]] = []
        self.disturbed = False
        """Whether the timing since the last report is not valid, as when a step has been rerun."""
        self.recheck = Recheck.NONE
        """This is the strongest recheck that any call has asked for since it was last reset."""
        self._caller, self._inspector, self._world = caller, inspector, caller.world
        self._device = device_for(self._world.device)
        self._step: Step | None = None
        self._pending: deque[MicroBatch] = deque()
        self._prepared: Any = None
        self._counts_ahead = False
        self.counting = CountingPass(caller, inspector, partial(self._savepoint, Scope.DRY_RUN))
        self._counted: set[int] = set()
        self._lists: list[tuple[list[Any], int]] = []
        self._reset_counters = self._rollback = self._rollback_step = _no_op
        self._fitted = self._times_fitted = 0
        self._memory_cap: int | None = None

    @property
    def is_last(self) -> bool:
        """Whether no micro-batch is left to run."""
        return not self._pending

    @property
    def is_split(self) -> bool:
        """Whether the first portion has run as more than one micro-batch."""
        return len(self._first_portion()) > 1

    def planner_cap(self) -> int | None:
        """Return the cap for the planner. A step that cannot run as micro-batches is capped at what fits in memory."""
        held = max((each.size for each, _ in self.done), default=0)
        is_sliced = self._step is not None and self._step.method is SplitMethod.SLICED
        if is_sliced and self._inspector.obstacle and self.cap is None and held >= max(self._fitted, 1):
            self._fitted, self._times_fitted = held, self._times_fitted + 1 if held == self._fitted else 1
            if self._times_fitted <= _MEMORY_STEPS and (headroom := self._device.headroom()) is not None:
                self._memory_cap = max(held, int(held * headroom), 1)
        return self.cap or (self._memory_cap if is_sliced else None)

    def begin(self, step: Step, shown: list[Any], counts_ahead: bool, borrows: bool = False) -> None:
        """Start on a step whose micro-batches have been loaded.

        Args:
            shown: A list with what the transfer hooks made of ``step.shown``, or an empty one if they have not run.
            counts_ahead: Whether a portion's terms must be counted before the backward of its first micro-batch.
            borrows: Whether to run borrowed samples even if the other ranks do not need that.
        """
        self.end()
        self._step, self._counts_ahead = step, counts_ahead
        self._prepared = shown if step.shown is step.micro_batches[0] else []
        self._pending.extend(step.micro_batches if step.count or step.runs_borrowed or borrows else ())
        largest = max(sum(map(len, each.portion.rows)) for each in step.micro_batches)
        if step.count and self.cap is not None and largest > self.cap:
            self._check_split(step, largest, self.cap)
        self._reset_counters = self._inspector.effects.counters_savepoint()
        self._lists = self._inspector.effects.list_lengths()

    def forward(self) -> StepCall | None:
        """Run and return the next micro-batch's call, if there is one. Split it if it runs out of memory."""
        while self._step and self._pending:
            if self.done:
                self._reset_counters()
            failed, self._rollback = self._pending[0], _no_op
            try:
                for failed in self._uncounted():
                    self.counting.count(self._step, failed)
                failed, self._rollback = (
                    self._pending[0],
                    self._savepoint(Scope.MICRO_BATCH if self.done else Scope.STEP),
                )
                self._rollback_step = self._rollback_step if self.done else self._rollback
                call = self._run(failed)
            except BlockedCollective as blocked:
                self._abandon_step(blocked)
                return None
            except Exception as error:
                if not self._device.is_out_of_memory(error):
                    raise
                # The traceback's frames hold the activations.
                cause = error.with_traceback(None)
            else:
                self.done.append((self._pending.popleft(), call))
                if not self._pending:
                    self._join_list_entries()
                return call
            self._shrink(failed, cause)
        return None

    def backward(self, run: Callable[[], None], *roots: Tensor) -> bool:
        """Run the latest micro-batch's backward. Return False if it ran out of memory and is queued to run again."""
        micro_batch, call = self.done[-1]
        try:
            run()
        except Exception as error:
            if not self._device.is_out_of_memory(error):
                raise
            cause = error.with_traceback(None)
        else:
            call.release()
            return True
        self.done.pop()
        self._pending.appendleft(micro_batch)
        _free(call, roots)
        self._shrink(micro_batch, cause)
        return False

    def discard(self, *losses: Tensor) -> None:
        """Undo the step's calls, except for their gradients, and free their graphs, so that the step can run again.

        Args:
            losses: The tensors that Lightning has derived from the first call's loss.
        """
        for _, call in self.done:
            _free(call, losses)
        self._rollback_step()
        self.disturbed, self.recheck = True, Recheck.NONE
        self.end()

    def rollback(self) -> None:
        """Undo the calls of the current step, if there is one, except for their gradients."""
        self._rollback_step()

    def slices(self) -> list[SliceTerms]:
        """Return the loss terms of each micro-batch in the portion that has just started, and mark it as counted."""
        if not self.done:
            return []
        micro_batch, call = self.done[-1]
        self._counted.add(micro_batch.portion.number)
        return call.slices() + self.counting.slices(
            each for each in self._pending if each.portion == micro_batch.portion
        )

    def losses(self) -> list[LossWeight]:
        """Return the losses of the micro-batches with real samples. Block until the device has computed them."""
        step = self._step
        return [
            LossWeight(
                step.position,
                call.batch,
                call.part,
                call.samples,
                call.samples if loss.weight is None else loss.weight,
                loss.weight is not None,
                loss.read(),
                loss.term_values,
                step.loader_batches,
            )
            for _, call in self.done
            if step and call.samples and (loss := call.loss)
        ]

    def output(self, predicting: bool = False) -> Any:
        """Return the step's output for the first portion, joined over its micro-batches."""
        calls = self._first_portion()
        if len(calls) <= 1:
            return calls[0].output if calls else None
        joined = join([each.output for each in calls], [each.samples for each in calls], predicting)
        losses = [each._replace(loader_batches=1) for each in self.losses() if each.batch == calls[0].batch]
        if (loss := loss_in(joined)) is None or (value := pooled_loss(losses, self._caller.summed)) is None:
            return joined
        loss = loss.new_full(loss.shape, value)
        if not isinstance(joined, dict):
            return loss if isinstance(joined, Tensor) else joined
        weight = {"loss_weight": sum(each.weight for each in losses)} if losses[0].explicit else {}
        return joined | {"loss": loss} | weight

    def end(self) -> None:
        self.done, self._step, self._prepared, self._lists = [], None, [], []
        self._reset_counters = self._rollback = self._rollback_step = _no_op
        self._pending.clear()
        self.counting.clear()
        self._counted.clear()

    def _check_split(self, step: Step, held: int, cap: int) -> None:
        """Raise or warn if a portion of ``held`` samples cannot be split into micro-batches of at most ``cap``."""
        obstacle = self._obstacle(cap)
        if obstacle and not step.cursor.evaluates:
            raise ValueError(
                f"Rank {self._world.rank} has a batch of {held} and may hold {cap} at once, but cannot run "
                f"micro-batches because {obstacle.cause}. Raise max_batch_size, or lower the loader's batch_size and "
                "any pinned share to fit it."
            )
        if obstacle:
            # Evaluation keeps no activations, so a batch that is too large to train on may well fit.
            warnings.warn(
                f"hetero: evaluating whole batches despite max_batch_size, because {obstacle.cause}.", stacklevel=1
            )
            self.cap = step.cursor.cap = None
            step.micro_batches = [step.micro_batch(each.rows, each) for each in step.portions]
            self._pending, self._prepared = deque(step.micro_batches), []
        elif any(each.size > cap for each in self._pending):
            warnings.warn(
                "hetero: a batch runs in micro-batches that are larger than max_batch_size, since smaller ones would "
                "lose the loaders' proportions or leave BatchNorm too few samples. If that is an epoch's last batch, "
                "pass drop_last=True.",
                stacklevel=1,
            )

    def _first_portion(self) -> list[StepCall]:
        return [call for each, call in self.done if each.portion == self.done[0][0].portion]

    def _run(self, micro_batch: MicroBatch) -> StepCall:
        step, inspector = self._step, self._inspector
        assert step is not None
        is_partial = micro_batch.rows != micro_batch.portion.rows
        traced = is_partial or step.loss_spans_slices
        call = StepCall(
            micro_batch.samples, step.offset_of(micro_batch), len(self.done) + 1, micro_batch.portion.number
        )
        has_changed = inspector.effects.watch()
        undo = _no_op if micro_batch.samples else inspector.effects.sample_dependent_savepoint()
        batch = self._batch(step, micro_batch)
        call.rows = leading_size(batch) if step.is_unbatched else None
        self._caller.run(call, batch, self._allowed(is_partial), traced, step.key_of(micro_batch))
        undo()
        if call.samples:
            self.recheck = max(self.recheck, inspector.recheck_for(call, has_changed()))
            if not self.counting.resolve_clamps(step, micro_batch, call):
                self.recheck = Recheck.RERUN
        return call

    def _batch(self, step: Step, micro_batch: MicroBatch) -> Any:
        if self._prepared and micro_batch is step.shown:
            return self._prepared[0]
        return self._caller.prepare(step.take(micro_batch), step.key_of(micro_batch))

    def _allowed(self, is_partial: bool) -> AllowedCollectives:
        step = self._step
        assert step is not None
        if is_partial or not (step.is_even and (step.runs_borrowed or all(step.sizes))):
            return AllowedCollectives.NONE
        if step.method is not SplitMethod.SLICED:
            return AllowedCollectives.ALL
        return (
            AllowedCollectives.STRATEGY
            if self._inspector.findings.single_call or step.shares_statistics
            else AllowedCollectives.NONE
        )

    def _abandon_step(self, blocked: BlockedCollective) -> None:
        """Abandon a step that called an unexpected collective, to be split anew at the next exchange, or else raise."""
        step = self._step
        assert step is not None
        if not step.loss_spans_slices or self._caller.is_manual or self.done:
            raise RuntimeError(
                "The step has called a collective, which it did not do when it was first seen, and the ranks are now "
                "running unequal parts of it. Call the collective in every step, or in a hook at the end of an epoch."
            ) from blocked
        self._inspector.note(for_collective(blocked.is_direct))
        self.recheck = Recheck.RERUN
        self._pending.clear()

    def _uncounted(self) -> list[MicroBatch]:
        """Return the later micro-batches of the next portion whose terms must be counted before its first backward."""
        first, *others = self._pending
        if not self._counts_ahead or first.portion.number in self._counted:
            return []
        return [each for each in others if each.portion == first.portion and not self.counting.has(each)]

    def _savepoint(self, scope: Scope) -> Rollback:
        return chain_rollbacks(self._caller.framework.savepoint(scope), self._inspector.effects.savepoint())

    def _join_list_entries(self) -> None:
        """Replace the floats that the micro-batches of one portion have each appended to a list with their mean."""
        calls = [call for _, call in self.done]
        for entries, start in self._lists if len(calls) > 1 and len(self._first_portion()) == len(calls) else ():
            added = entries[start:]
            if len(added) == len(calls) and all(map(_is_float, added)) and any(call.samples > 1 for call in calls):
                entries[start:] = [join(added, [call.samples for call in calls])]

    def _obstacle(self, cap: int) -> Obstacle | None:
        step = self._step
        assert step is not None
        if step.shares_statistics:
            return Obstacle("the ranks are sharing BatchNorm's statistics")
        if cap < step.cursor.floor:
            return Obstacle(f"BatchNorm needs {step.cursor.floor} samples for its statistics")
        return self._inspector.find_micro_batch_obstacle(step, cap)

    def _shrink(self, failed: MicroBatch, cause: Exception) -> None:
        """Halve the cap after running out of memory and split the pending micro-batches, or raise `MemoryError`."""
        step, held = self._step, failed.size
        assert step is not None
        self._rollback()
        self._prepared = []
        gc.collect()
        self._device.release()
        where, units = (
            f"rank {self._world.rank} ({self._world.device}) ran out of memory",
            math.gcd(*map(len, failed.rows)),
        )
        if units == 1 or not failed.samples:
            size = "one sample" if held <= 1 else f"{held} samples, the fewest that it can run"
            raise MemoryError(f"{where} on {size}. Use a smaller model, or leave that device out.") from cause
        cap = (units + 1) // 2 * (held // units)
        if (obstacle := self._obstacle(cap)) or len(micro_batches(failed.rows, cap, step.cursor.floor)) == 1:
            why = obstacle.cause if obstacle else f"BatchNorm needs {step.cursor.floor} samples for its statistics"
            raise MemoryError(
                f"{where} on {held} samples, and cannot split them because {why}. Limit its share with "
                "HeteroStrategy(max_batch_size=...), or lower the loader's batch_size."
            ) from cause
        self.cap = step.cursor.cap = cap
        self.disturbed = True
        logger.warning(f"{where} on {held} samples, and now runs at most {cap} at once.")
        pending, self._pending = self._pending, deque()
        for each in pending:
            parts = micro_batches(each.rows, cap, step.cursor.floor)
            smaller = [each] if len(parts) == 1 else [step.micro_batch(rows, each.portion) for rows in parts]
            self._pending.extend(one for one in smaller if one.samples)
        step.micro_batches = [*(each for each, _ in self.done), *self._pending]


def _free(call: StepCall, roots: tuple[Tensor, ...]) -> None:
    """Detach a call's tensors. Lightning still holds the loss, and through it whatever backward has not freed."""
    call.release()
    for tensor in leaves([call.output, roots]):
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            with suppress(RuntimeError):
                tensor.detach_()


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim and torch.is_floating_point(value))


def _no_op() -> None:
    pass
