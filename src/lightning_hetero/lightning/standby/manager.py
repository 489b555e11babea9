"""Takes ranks that each run the script out of a fit, and brings them back. See `docs/sitting-out.md`.

A rank leaves between two steps, and then waits inside Lightning's loop. It comes back at one of the `LoopPoint`s,
gets the state that a joining rank gets, and skips the parts of the loop up to that point.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import NoReturn

from lightning_hetero.balance.plan import Plan
from lightning_hetero.base.interrupts import deferred_interrupt
from lightning_hetero.comm.errors import PeerLost, is_secondary
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.launchers.job_membership import JobMembership, Message
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.recovery.state_transfer import StateTransfer
from lightning_hetero.lightning.run.loading import LoaderManager
from lightning_hetero.lightning.run.reports import StepExchange
from lightning_hetero.lightning.run.training import TrainingStep
from lightning_hetero.lightning.standby.constraints import TrainerConstraints
from lightning_hetero.lightning.standby.relay import RankZeroRelay
from lightning_hetero.remote.messages import RemoteError

_REPEATED_INTERRUPT = 1.0  # Seconds. A wrapper such as `timeout` passes on the Ctrl-C that the terminal has sent.


class LoopPoint(IntEnum):
    """The places in Lightning's loops at which a rank can come back, from the innermost outwards."""

    STEP = 0
    AFTER_STEP = 1
    EPOCH_END = 2
    TRAIN_END = 3


class StandbyManager:
    """Makes the changes that a `SubsetSelector` decides. The present ranks call each method together, and it may block.

    Args:
        adapt: Adapts the run to a new group, and opens the loaders for it if it is passed ``True``.
    """

    def __init__(
        self,
        trainer: Trainer,
        commits: CommitProtocol,
        selector: SubsetSelector,
        constraints: TrainerConstraints,
        transfer: StateTransfer,
        loading: LoaderManager,
        reports: StepExchange,
        relay: RankZeroRelay,
        adapt: Callable[[bool], None],
    ) -> None:
        assert isinstance(commits.membership, JobMembership)
        self._membership, self._channel = commits.membership, commits.world.channel
        self._trainer, self._commits, self._selector, self._constraints = trainer, commits, selector, constraints
        self._transfer, self._loading, self._reports, self._relay, self._adapt = (
            transfer,
            loading,
            reports,
            relay,
            adapt,
        )
        self.training: TrainingStep | None = None
        self._resumes_at: LoopPoint | None = None
        """The point up to which this rank skips the loop, because it has come back there."""
        self.left_at: int | None = None
        """The ``global_step`` at which this rank left, for as long as its state is that old."""
        self.idle: frozenset[int] = frozenset()
        """The ranks that get no share in this window, and leave after it."""
        self.last_plan: Plan | None = None
        """The plan before ranks came back, with 0 for those ranks. The next training step clears it."""
        self._membership.on_signal, self._membership.on_regroup = reports.note_signal, self._on_regroup

    @property
    def awaits_ranks(self) -> bool:
        """Whether ranks sit out that must come back for the epoch's end, a validation or a checkpoint."""
        absent = self._membership.absent - self._selector.excluded
        return bool(absent) and (self._reports.requeue_is_due or self._constraints.must_return(absent))

    def reach(self, point: LoopPoint) -> bool:
        """Return whether this rank should run the code at ``point``.

        A rank that has just come back skips the code up to the point of its return. If that point is outside
        Lightning's batch loop, this raises `StopIteration` to leave the loop.
        """
        target = self._resumes_at
        if target is not None and target > max(point, LoopPoint.AFTER_STEP):
            raise StopIteration
        self._resumes_at = None if target == point else target
        return target is None or target == point == LoopPoint.STEP

    def before_step(self, is_between_windows: bool) -> None:
        """Make the changes that are due. On a rank that leaves, return when it is back."""
        membership, selector, window = self._membership, self._selector, self._trainer.accumulate_grad_batches
        self.last_plan = None
        if not is_between_windows:
            return
        self._adapt_to_losses()
        was_idle, self.idle = bool(self.idle), frozenset()
        steps, commits = self._loading.training_steps, self._commits
        if steps and not was_idle and selector.is_due(window):
            commits.atomically(lambda: selector.select(steps.balancer, window))
            self._adapt_to_losses()
        if (membership.absent or selector.planned_absent) and (
            change := commits.atomically(lambda: None if commits.ranks_have_changed else self._due_change(was_idle))
        ):
            change()
        self._adapt_to_losses()

    def check_job(self) -> None:
        """Raise if the job has failed. A rank that runs alone makes no exchange that would show that. This is local."""
        if self._membership.has_failed:
            raise PeerLost("A rank was lost.")

    def after_step(self) -> None:
        """Bring back the ranks that are needed for what follows this step: a validation, the epoch's end, or a stop."""
        self._relay.send_progress()
        trainer = self._trainer
        if self._reports.interrupt_is_due:
            raise KeyboardInterrupt
        if self.idle or self.awaits_ranks:
            pauses = patches.validation_follows(trainer) or patches.epoch_is_over(trainer)
            if pauses:
                self._repeat_idle_window()
            if self.awaits_ranks and (pauses or self._is_stopping):
                self._bring_back(LoopPoint.AFTER_STEP, self._selector.excluded)

    def before_epoch_end(self, end_step: Callable[[], None]) -> None:
        """Bring back the ranks that are needed, if a hook has ended the epoch inside a step."""
        self._repeat_idle_window()
        if self.awaits_ranks:
            end_step()
            self._bring_back(LoopPoint.EPOCH_END, self._selector.excluded)

    def before_train_end(self) -> None:
        if self._membership.absent:
            self._bring_back(LoopPoint.TRAIN_END, frozenset())

    def on_signal(self, name: str) -> bool:
        """If this rank sits out, pass a signal on to the others and return True. This is safe in a signal handler."""
        if is_absent := self._membership.slot in self._membership.absent:
            self._membership.pass_on_signal(name)
        return is_absent

    def on_error(self, error: BaseException) -> None:
        """If all present ranks raise ``error``, have the absent ones raise it too, since the script may catch it.

        Rank 0 gets the state first, for hooks and handlers that save it. Any other failure ends the job.
        """
        membership = self._membership
        is_needed = membership.lacks_rank_zero or not isinstance(error, KeyboardInterrupt)
        if self.left_at is not None or not (membership.absent and is_needed) or is_secondary(error):
            return
        # If this fails, the ranks do not all raise the same, and the job ends with the original error as its cause.
        with deferred_interrupt(), suppress(Exception), membership.changing():
            if not membership.all_raise(error):
                return
            self._channel.abandon()
            membership.aborter.destroy()
            newcomers = sorted(membership.absent) if membership.lacks_rank_zero else []
            if newcomers:
                self._regroup(membership.present)
                self._transfer.pack()
            slots = [*membership.present, *newcomers] if newcomers else membership.numbers
            self._regroup(slots, newcomers, raises=True)
            self._share_error(error)

    def close(self) -> None:
        self._relay.close()
        self._membership.close()

    def _due_change(self, was_idle: bool) -> Callable[[], None] | None:
        """Return the change of ranks to make before this step, if any. Blocks for the present ranks."""
        selector, window, absent = self._selector, self._trainer.accumulate_grad_batches, self._membership.absent
        if selector.excluded - absent:
            return partial(self._leave, selector.excluded)
        if absent - selector.planned_absent:
            return partial(self._bring_back, LoopPoint.STEP, selector.planned_absent)
        if absent != selector.excluded and (self._loading.fixed_ranks_reason or self._must_save()):
            return partial(self._bring_back, LoopPoint.STEP, selector.excluded)
        if not (leaving := selector.planned_absent - absent) or self._is_stopping:
            return None
        if not self._agreed(lambda: selector.is_worth_leaving(window)) or self._constraints.why_no_rank_can_leave():
            return None
        ranks = frozenset(map(self._membership.present.index, leaving))
        if self._constraints.idles_first and not was_idle:
            self.idle = ranks
            return None
        if self._constraints.would_lose_state(ranks):
            return selector.cancel_departures
        return partial(self._leave, selector.planned_absent)

    def _on_regroup(self) -> None:
        self.idle = frozenset()
        self._relay.update()

    def _adapt_to_losses(self, trains: bool = True) -> None:
        """Adapt to a new group. A rank that trains alone forms it here, since no exchange shows it a loss."""
        if self._channel.size == 1 and self._membership.needs_new_group:
            self._commits.change_ranks()
        self._adapt(trains)

    @property
    def _is_stopping(self) -> bool:
        return self._reports.terminated_by is not None or self._reports.requeue_is_due

    def _repeat_idle_window(self) -> None:
        """Have the leaving ranks idle once more, since the next hooks may reset the values that differ by rank."""
        if self._constraints.must_return(self._selector.planned_absent - self._selector.excluded):
            self.idle = frozenset()

    def _must_save(self) -> bool:
        """Return whether a checkpoint that needs absent ranks comes before the next chance to bring them back."""
        trainer = self._trainer

        def is_due() -> bool:
            steps = self.training.steps_per_round if self.training else 1
            return patches.batches_until_checkpoint(trainer, 0.0) <= steps * int(trainer.accumulate_grad_batches)

        return self.awaits_ranks and (self._agreed(is_due) if patches.has_timed_checkpoint(trainer) else is_due())

    def _agreed(self, decide: Callable[[], bool]) -> bool:
        """Return the leader's decision, which may depend on its clock. Blocks for the present ranks."""
        return self._channel.broadcast("deciding who sits out", self._channel.rank == 0 and decide())

    def _leave(self, absent: frozenset[int]) -> None:
        membership, is_leaving = self._membership, self._membership.slot in absent
        if not is_leaving:
            self._selector.start_change()
        with membership.changing():
            self._reports.exchange("changing the ranks", None)
            self._transfer.before_leaving(is_first=not membership.absent)
            self._commits.state.before_ranks_leave(is_leaving)
            self._channel.close()
            self._regroup([slot for slot in membership.present if slot not in absent])
            if is_leaving:
                self._sit_out()
            else:
                self._adapt(True)

    def _bring_back(self, point: LoopPoint, staying_out: frozenset[int]) -> None:
        self._adapt_to_losses(point is not LoopPoint.TRAIN_END)
        if self._membership.absent - staying_out:
            with self._membership.changing():
                self._send_state(point, staying_out)

    def _send_state(self, point: LoopPoint, staying_out: frozenset[int]) -> None:
        membership, training = self._membership, self.training
        assert training is not None
        self.idle = frozenset()
        self._selector.start_change()
        if self._reports.terminated_by is not None:
            membership.note_stopping()
        self._relay.send_progress(interval=0)
        training.report_pending()
        self._reports.exchange("changing the ranks", None)
        plan = self._loading.training_steps.plan() if self._loading.training_steps else None
        sizes = dict(zip(membership.present, plan.batch_sizes, strict=True)) if plan else {}
        if point is not LoopPoint.STEP and not self.last_plan:
            self.last_plan = Plan(tuple(sizes.get(slot, 0) for slot in membership.numbers))
        self._transfer.pack(window=training.checkpoint_state(together=True)["window"], plan=self.last_plan)
        self._channel.close()
        newcomers = sorted(membership.absent - staying_out)
        # The parts of a run take their state from the first rank, so the returning ranks go last until they have it.
        first = membership.present[0] < newcomers[0]
        slots = [*membership.present, *newcomers]
        self._regroup(sorted(slots) if first else slots, newcomers, point=point)
        self._finish_return(point)

    def _finish_return(self, point: LoopPoint) -> None:
        """Send or load the state in a group with newcomers, and then put the ranks in the order of their slots."""
        membership, trains = self._membership, point is not LoopPoint.TRAIN_END
        is_new, is_sorted = membership.is_joining, membership.present == sorted(membership.present)
        self._adapt(trains)
        if is_new:
            assert self.training is not None
            extras = self._transfer.take_extras()
            self.training.load_window(extras["window"])
            self.left_at, self._resumes_at, self.last_plan = None, point, extras["plan"]
        if not is_sorted:
            self._channel.close()
            self._regroup(sorted(membership.present))
            self._adapt(trains)
        if not membership.absent:
            self._commits.state.on_ranks_returned()
        self._selector.end_return()
        self._reports.exchange("changing the ranks", None)

    def _regroup(self, slots: list[int], newcomers: list[int] | None = None, **more: object) -> None:
        self._membership.announce(slots, newcomers or [], **more)
        self._form(slots, newcomers or [])

    def _form(self, slots: list[int], newcomers: list[int]) -> None:
        self._membership.form(slots, newcomers)
        self._relay.update()
        if self._membership.slot in slots:
            self._commits.reconnect()

    def _sit_out(self) -> None:
        """Wait until this rank has been brought back and has the others' state."""
        self.left_at = self._trainer.global_step
        self._commits.world.clear_groups()
        self._loading.suspend()
        message = self._wait()
        if message.get("raises"):
            self._raise_shared_error()
        self._finish_return(LoopPoint(message["point"]))

    def _wait(self) -> Message:
        """Handle the leader's messages until one names a group with this rank, and join that group."""
        membership, interrupted = self._membership, None
        while True:
            try:
                if "slots" not in (message := membership.receive()):
                    self._relay.handle(message)
                    continue
            except KeyboardInterrupt:
                # Rank 0's handlers may save the model, so they have to wait for the trained one.
                interrupted = interrupted or time.monotonic()
                if not membership.lacks_rank_zero or time.monotonic() > interrupted + _REPEATED_INTERRUPT:
                    raise
                membership.pass_on_signal("interrupt")
                continue
            self._form(message["slots"], message["newcomers"])
            if membership.slot in message["slots"]:
                return message

    def _raise_shared_error(self) -> NoReturn:
        raise self._share_error(None)

    def _share_error(self, error: BaseException | None) -> BaseException:
        """Send the present ranks' error, after the state if the group has newcomers, and restore the job's group."""
        membership = self._membership
        errors = self._channel.exchange("raising an error", None if error is None else RemoteError.of(error))
        if membership.quorum.newcomers:
            self._transfer.broadcast_alone()
            self.left_at = None
            self._channel.close()
            self._form(sorted(membership.present), [])
        return next(filter(None, errors)).error()
