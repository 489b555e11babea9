"""Decides when a fit takes savepoints, commits, and lets ranks join or leave. See `docs/recovery.md`.

A step, or a window of accumulated steps, is uncommitted until all ranks hold its summed gradients. A validation is
uncommitted until its metrics are computed. A driver's workers join and retire only at the end of a step. Ranks that
each run the script are left to the `StandbyManager`.
"""

import gc
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from lightning_hetero.base.state import Rollback
from lightning_hetero.comm.errors import Regrouped
from lightning_hetero.devices import device_for
from lightning_hetero.elastic.accumulators import UserAccumulators
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.elastic.sharding import OptimizerSharding
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.recovery.savepoints import Savepoints
from lightning_hetero.lightning.recovery.state_transfer import StateTransfer
from lightning_hetero.lightning.run.loading import LoaderManager
from lightning_hetero.lightning.run.reports import StepExchange
from lightning_hetero.lightning.run.training import TrainingStep
from lightning_hetero.lightning.standby.constraints import TrainerConstraints
from lightning_hetero.lightning.standby.manager import LoopPoint, StandbyManager


class RecoveryManager:
    """The `LoopWrapper` of a fit. All ranks call each method together, and it may block for the others."""

    def __init__(
        self,
        trainer: Trainer,
        commits: CommitProtocol,
        savepoints: Savepoints,
        transfer: StateTransfer,
        selector: SubsetSelector,
        constraints: TrainerConstraints,
        accumulators: UserAccumulators,
        loading: LoaderManager,
        reports: StepExchange,
        sharding: OptimizerSharding,
    ) -> None:
        self._trainer, self._commits, self._savepoints, self._transfer = trainer, commits, savepoints, transfer
        self._selector, self._constraints = selector, constraints
        self._accumulators, self._loading, self._reports = accumulators, loading, reports
        self._membership, self._channel, self._sharding = commits.membership, commits.world.channel, sharding
        self.training: TrainingStep | None = None
        self.standby: StandbyManager | None = None
        self.end_epoch: Callable[[], None] = lambda: None
        """Ends the step and the window that a hook has ended the epoch in."""
        self.has_trained = False
        self._window_ends = deque([time.time()], maxlen=2)
        self.is_applying = False
        """Whether an optimizer may have moved the weights in a step that has not ended."""
        self._failure_rollback: Rollback | None = None
        """The rollback for the checkpoint of a run that a failure stops, used while no work is uncommitted."""
        self._retired: frozenset[int] = frozenset()
        """The slots whose workers have retired, and have not been called back."""
        self._depth = 0
        self._in_fit = self._has_stepped = self._reruns_closures = False
        commits.on_commit = savepoints.on_commit
        if self._membership.has_driver:
            reports.can_spare = self._can_spare

    @property
    def all_ranks_seen_at(self) -> float:
        """A recent time at which all ranks still trained. A rank can end one more window after the others fail."""
        return self._window_ends[0]

    def start_fit(self) -> None:
        """Note that the fit itself has started. Loops that run before this are the tuner's."""
        self._in_fit = True

    def step(self, run: Callable[[], None]) -> None:
        """Run a training step. If a rank is lost before it is committed, roll back and run it again."""
        guard = self._commits.world.guard

        def attempt() -> None:
            if not self._commits.has_uncommitted_work and not self._between_steps():
                return
            calls = guard.direct_calls
            try:
                run()
            except StopIteration:
                if self._commits.has_uncommitted_work and self.training and self.training.in_step:
                    self.end_epoch()
                self.commit_gradients()
                raise
            self._constraints.step_calls_distributed |= guard.direct_calls > calls

        if not self._in_fit:
            self._replan_sharding()
        while not self._commits.attempt(attempt if self._in_fit else run):
            self._roll_back()

    def after_step(self, run: Callable[[], None]) -> None:
        """Run what follows a step, and commit if the epoch ends. If a rank is lost, roll back the uncommitted steps."""

        def attempt() -> None:
            run()
            if self._commits.has_uncommitted_work and patches.epoch_is_over(self._trainer):
                self.commit_gradients()

        if (standby := self._outer_standby) and standby.reach(LoopPoint.AFTER_STEP):
            standby.after_step()
        if not self._commits.attempt(attempt):
            self._roll_back()
            self._trainer.training = True

    def epoch_end(self, run: Callable[[], None]) -> None:
        if (standby := self._outer_standby) and standby.reach(LoopPoint.EPOCH_END):
            standby.before_epoch_end(self.end_epoch)
        run()

    def train_end(self, run: Callable[[], None]) -> None:
        if (standby := self._outer_standby) and standby.reach(LoopPoint.TRAIN_END):
            standby.before_train_end()
        self._commits.state.synchronize()
        if self.training:
            self.training.before_checkpoint()  # The script may save one after the fit.
        run()

    def fit(self, run: Callable[[], None]) -> None:
        self._depth += 1
        try:
            run()
        finally:
            self._depth -= 1

    def validation(self, run: Callable[[], Any]) -> Any:
        """Run a validation. If a rank is lost in a fit that can go on, roll back and run it again."""
        if not self._commits.is_training:
            self._commits.state.synchronize()
            self._loading.before_validation()
            if self._in_fit and not self._trainer.sanity_checking:
                self._failure_rollback = self._savepoints.before_validation(survives_loss=False)
            return run()
        results = []

        def attempt() -> None:
            self.adapt_to_ranks()
            if self._channel.size > 1:
                self._begin(self._savepoints.before_validation(survives_loss=True))
            else:
                self._failure_rollback = self._savepoints.before_validation(survives_loss=False)
            self._loading.before_validation()
            results.append(run())
            self._commits.commit()

        self._sum_and_commit()
        self._commits.state.synchronize()
        while not self._commits.attempt(attempt):
            self._roll_back()
        return results[0]

    def on_gradients(self) -> None:
        """Commit the step if possible. This rank has the summed gradients, and the optimizer is about to apply them."""
        self._commits.world.wait_for_nccl()
        self._sharding.on_gradients()
        self.is_applying = True
        if not self._updates_mid_step():
            self._commits.commit()

    def exclude_unneeded_cpus(self) -> None:
        """If the added CPUs would get no batches, raise `Regrouped`, so that they leave before the first step."""
        loading, rollback = self._loading, self._commits.rollback or self._failure_rollback
        splitter = loading.training_steps and loading.training_steps.cursors[0].splitter
        if self._membership.extra_cpus and loading.reads_own_data:
            loading.say(
                "each rank reads its own data, so the CPU that devices='auto' has added cannot sit out, and may "
                "hold the GPUs up. Leave it out, as with devices='cuda:0'."
            )
        if not (splitter and rollback) or splitter.needs_extra_cpus or self.has_trained or loading.reads_own_data:
            return
        members = self._membership.quorum.members
        cpus = [rank for rank, each in enumerate(members) if each.place.device == "cpu"]
        is_possible = self._membership.extra_cpus and cpus and loading.members_without_cpus is None
        if is_possible and not self._constraints.why_group_cannot_change() and self._sharding.can_spare(cpus):
            loading.members_without_cpus = sorted(each.number for each in members if each.place.device != "cpu")
            self._selector.leave_out(cpus, "the step runs on whole loader batches, and the GPUs take them all")
            self._commits.rollback, self._failure_rollback = rollback, None
            raise Regrouped

    def on_validated(self) -> None:
        self._commits.commit()
        self._release_savepoint()

    def on_closure_again(self) -> None:
        """Reopen the step: the optimizer calls its closure once more, and may have moved the weights."""
        if self._commits.is_training and self._channel.size > 1 and not self._commits.has_uncommitted_work:
            self._reruns_closures = True
            self._commits.begin()

    def on_step_end(self) -> None:
        self._has_stepped, self.has_trained, self.is_applying = True, self._in_fit, False
        self._membership.note_step()
        if self.training and self.training.sync.is_reduced:
            self._commits.commit()
        if self.training and not self.training.mid_window:
            self._window_ends.append(time.time())
            self._release_savepoint()

    def commit_gradients(self) -> None:
        """All-reduce and commit the gradients that have been accumulated so far, if called between training steps."""
        if self._trainer.training and self.training and not self.training.in_step:
            self._sum_and_commit()

    def save_final_checkpoint(self) -> str:
        """Save the checkpoint of a fit that goes no further, and return what to tell the user."""
        if self._trainer.validating:
            self.roll_back_after_failure()
        while not self._commits.attempt(self.commit_gradients):
            self._roll_back()
        self._commits.discard()
        if self.training and (quickly := self.training.sync.quick_checkpoint()):
            # A launcher may kill the job before the whole checkpoint is gathered.
            with quickly:
                rescue.save(self._trainer)
        return rescue.save(self._trainer)

    def roll_back_after_failure(self) -> None:
        """Roll back to the end of a whole step, after a failure that ends the run. No other rank takes part."""
        if self._commits.rollback:
            self._roll_back()
        elif self._failure_rollback:
            self._failure_rollback()
        self._release_savepoint()

    def _release_savepoint(self) -> None:
        if self._failure_rollback:
            self._failure_rollback = None
            self._commits.state.release_savepoint()

    def _roll_back(self) -> None:
        self._commits.roll_back()
        self.is_applying = False

    @property
    def _outer_standby(self) -> StandbyManager | None:
        """The `standby`, except in the tuner's loops."""
        return self.standby if self._in_fit and self._depth == 1 else None

    def _between_steps(self) -> bool:
        """Make the changes of ranks that are due, and take the next step's savepoint. Return whether to run it."""
        commits, membership, training = self._commits, self._membership, self.training
        if membership.survives and not commits.is_training:
            if membership.is_joining:
                commits.change_ranks()
            else:
                self._channel.exchange("starting to train", None)
                commits.start_training()
        if membership.survives and not membership.is_joining and not patches.batches_done(self._trainer):
            self._accumulators.start_epoch()
        self.adapt_to_ranks()
        if membership.has_driver:
            self._transfer.before_first_step()
        assert training is not None
        is_between_windows = not (training.mid_window or training.is_unreported) and training.sync.is_reduced
        if standby := self._outer_standby:
            standby.before_step(is_between_windows)
            if not standby.reach(LoopPoint.STEP):
                return False
        elif not self.standby and (
            self._selector.excluded - self._retired or (self._has_stepped and is_between_windows)
        ):
            self._change_if_due()
        self._replan_sharding()
        training.before_window(is_outermost_fit=self._depth == 1)
        self.adapt_to_ranks()
        if commits.is_training and self._channel.size > 1 and not training.takes_local_steps:
            self._begin(self._savepoints.before_step(self._updates_mid_step()))
        elif self._failure_rollback is None and self._channel.size > 1:
            may_go_on = membership.extra_cpus and not self.has_trained
            self._failure_rollback = (
                self._savepoints.before_step(False) if may_go_on else self._savepoints.before_window()
            )
        return True

    def _replan_sharding(self) -> None:
        while self.training and not self.training.is_unreported and self._sharding.needs_replan():
            self._sharding.replan()
            self.adapt_to_ranks()

    def _change_if_due(self) -> None:
        """Let ranks join, retire or leave, if any are waiting to."""
        commits, steps, fixed_reason = self._commits, self._loading.training_steps, self._loading.fixed_ranks_reason
        selector, window = self._selector, self._trainer.accumulate_grad_batches
        if (
            selector.is_due(window)
            and steps
            and self._depth == 1
            and selector.planned_absent.isdisjoint(self._membership.quorum.slots)
        ):
            commits.atomically(lambda: selector.select(steps.balancer, window))
        quorum, arriving, departing = self._membership.quorum, self._reports.arrivals_are_due, self._reports.departing
        if (wanted := self._retired - selector.planned_absent) and quorum.rank == 0:
            self._membership.bring_back(wanted)
        self._retired &= selector.planned_absent
        retiring = tuple(each.number for each in quorum.members if each.slot in selector.planned_absent)
        leaving = [rank for rank, number in enumerate(quorum.numbers) if number in retiring + departing]
        if commits.ranks_have_changed:
            # A rank was lost during the review, so the others may not agree on its result until they have adapted.
            retiring = ()
        elif retiring and self.has_trained and not commits.atomically(lambda: self._may_retire(leaving)):
            selector.cancel_departures()
            retiring = ()
        if arriving and fixed_reason:
            self._loading.say(f"a new worker cannot join, because {fixed_reason}.")
        elif retiring or arriving or departing or (self._membership.is_misordered and not fixed_reason):
            self._reports.exchange("changing the ranks", None)
            if arriving:
                self._transfer.pack()
            if retiring or departing:
                commits.state.before_ranks_leave(quorum.numbers[quorum.rank] in retiring + departing)
            self._channel.close()
            # If a rank has just been lost, the change waits for the end of the next step.
            if not commits.ranks_have_changed:
                if retiring:
                    selector.start_change()
                commits.change_ranks(retiring, departing, admits=arriving)
                if (retiring or departing) and self.has_trained:
                    self._accumulators.after_ranks_left()
        self.adapt_to_ranks()

    def _may_retire(self, ranks: list[int]) -> bool:
        return self._can_spare(ranks) and not self._constraints.would_lose_state(ranks)

    def adapt_to_ranks(self, trains: bool = True) -> None:
        """After a change of ranks, send state to any new ones and reopen the loaders, or stop the run.

        Args:
            trains: Whether any more steps follow.
        """
        commits, membership = self._commits, self._membership
        unrestored: list[str] = []

        def attempt() -> None:
            self._channel.uncommitted = membership.can_recover
            unrestored[:] = filter(None, self._channel.exchange("regrouping", self._savepoints.unrestored))
            commits.complete_weights()
            if membership.quorum.newcomers:
                self._transfer.broadcast()
            commits.state.on_ranks_changed(membership.is_joining)
            self._loading.reopen(trains)
            commits.commit()

        while commits.ranks_have_changed:
            size = self._channel.size
            if size < membership.min_ranks:
                self._stop(f"Only {size} worker(s) are left, and min_workers is {membership.min_ranks}.")
            if (why := self._loading.cannot_continue_because) and trains and not membership.is_joining:
                self._stop(f"A rank was lost, and the others cannot go on because {why}.")
            commits.note_adapting()
            self._has_stepped = False
            try:
                adapted = commits.attempt(attempt, blame_newcomers=True)
            except ValueError as error:
                self._channel.uncommitted = False
                if membership.is_joining or not membership.can_recover:
                    raise
                self._stop(f"The {size} rank(s) that are left cannot go on. {error}")
            self._channel.uncommitted = False
            if adapted:
                self._transfer.discard()
                commits.start_training()
                if membership.is_joining:
                    membership.finish_joining()
                    self._trainer.strategy.apply_quorum(membership)
                self._retired = self._selector.planned_absent.difference(membership.quorum.slots)
                if membership.survives:
                    gc.collect()
                    # The allocator would keep the old groups' buffers, which the new ones may not fit into.
                    device_for(commits.world.device).release()
            if adapted and unrestored:
                self._stop(
                    f"A rank was lost just after {unrestored[0]} had changed, and that cannot be rolled back. "
                    "A resumed run repeats that change."
                )

    def _begin(self, rollback: Rollback) -> None:
        self._commits.begin(rollback)
        self._failure_rollback = None

    def _sum_and_commit(self) -> None:
        if self._commits.has_uncommitted_work and self.training:
            self.training.reduce_now()
            self._commits.commit()

    def _updates_mid_step(self) -> bool:
        """Return whether an optimizer changes the weights while the step still needs the other ranks."""
        trainer = self._trainer
        has_lbfgs = any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers)
        return has_lbfgs or self._reruns_closures or not trainer.lightning_module.automatic_optimization

    def _can_spare(self, ranks: Sequence[int]) -> bool:
        enough = self._channel.size - len(ranks) >= self._membership.min_ranks and self._sharding.can_spare(ranks)
        return enough and self._commits.is_training and not self._loading.fixed_ranks_reason

    def _stop(self, why: str) -> NoReturn:
        raise rescue.TooFewRanks(f"{why} {self.save_final_checkpoint()}")
