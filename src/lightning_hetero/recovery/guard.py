"""Going on when the ranks change: agree on a step, form the group again, plan again. See `docs/recovery.md`.

A step, or a window of accumulated steps, is *tentative* from its savepoint until all ranks have said that they
hold its summed gradients. So is a validation until its metrics are computed. A loss in that time takes every
survivor back to the savepoint. At any other time the exchange that failed is made again among the survivors, inside
the hook that called it, so that no hook runs twice. Arrivals and retirements wait for the end of a step.
"""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from lightning_hetero import compat
from lightning_hetero.comm.errors import Regrouped
from lightning_hetero.launch.membership import Membership, Standing
from lightning_hetero.launch.watch import RankFailure
from lightning_hetero.recovery import rescue
from lightning_hetero.recovery.handover import Handover
from lightning_hetero.recovery.retirement import Notice, Retirement
from lightning_hetero.recovery.savepoint import Savepoints

if TYPE_CHECKING:
    from lightning_hetero.run.parts import Run

T = TypeVar("T")


class Recovery:
    """It is `compat.intercept_loops`' guard. Every method is called on all ranks together."""

    def __init__(self, trainer: compat.Trainer, run: "Run", membership: Membership) -> None:
        self._trainer, self._run, self._membership = trainer, run, membership
        self._channel = run.world.channel
        self._handover = Handover(trainer, run)
        self._savepoints = Savepoints(trainer, run)
        self.retirement = Retirement(trainer, run.world, membership, run.display)
        self._in_fit = self._is_training = False
        self._holders: set[int] = set()
        """The members that hold a part of the metrics."""
        self._take_back: Callable[[], None] | None = None
        self._before_failure: Callable[[], None] | None = None
        """Where no work is tentative, it leaves a state for the checkpoint of a run that stops."""
        self._early_notice: Notice | None = None
        self.has_trained = False
        self.is_applying = False
        """Whether an optimizer may have moved the weights in a step that has not ended."""
        self._has_changed = self._has_lost = self._has_stepped = self._reruns_closures = False
        if membership.survives:
            self._channel.mend = self._mend
            run.reports.can_spare = self._can_spare

    def standing(self, **more: Any) -> Standing:
        return Standing(self._channel.completed, self._channel.last, self._is_training, **more)

    def start_fit(self) -> None:
        """Loops that run before this are the tuner's."""
        self._in_fit = True

    def step(self, run: Callable[[], None]) -> None:
        def attempt() -> None:
            if not self._channel.tentative:
                self._between_steps()
            try:
                run()
            except StopIteration:
                self.secure()
                raise

        while not self._attempt(attempt if self._in_fit else run):
            self._roll_back()

    def after_step(self, run: Callable[[], None]) -> None:
        def attempt() -> None:
            run()
            if self._channel.tentative and compat.epoch_is_over(self._trainer):
                self.secure()

        if not self._attempt(attempt):
            self._roll_back()
            self._trainer.training = True

    def validation(self, run: Callable[[], Any]) -> Any:
        if not self._is_training:
            self._run.loading.before_validation()
            if self._in_fit and not self._trainer.sanity_checking:
                self._before_failure = self._savepoints.before_validation(survives_loss=False)
            return run()
        results = []

        def attempt() -> None:
            self._adapt()
            if self._channel.size > 1:
                self._open(self._savepoints.before_validation(survives_loss=True))
            else:
                self._before_failure = self._savepoints.before_validation(survives_loss=False)
            self._run.loading.before_validation()
            results.append(run())
            self.commit()

        self._sum_and_commit()
        while not self._attempt(attempt):
            self._roll_back()
        return results[0]

    def on_gradients(self) -> None:
        """The optimizer is about to apply gradients that this rank holds whole."""
        self._run.world.confirm()
        self.is_applying = True
        if not self._steps_in_parts():
            self.commit()

    def retire_unneeded_cpus(self) -> None:
        """If the added CPUs would get no batches, raise `Regrouped`, so that they retire before the first step."""
        steps, loading = self._run.loops["train"].steps, self._run.loading
        dealer, take_back = steps and steps.cursors[0].dealer, self._take_back or self._before_failure
        if self._membership.extra_cpus and loading.reads_own_data:
            self._run.display.say(
                "each rank reads its own data, so the CPU that devices='auto' has added cannot be retired, and may "
                "hold the GPUs up. Leave it out, as with devices='cuda:0'."
            )
        if not (dealer and take_back) or dealer.needs_extra_cpus or self.has_trained or loading.reads_own_data:
            return
        if loading.members_without_cpus is None and (notice := self.retirement.extra_cpus()):
            loading.members_without_cpus = [
                each for each in self._membership.lineup.numbers if each not in notice.members
            ]
            self._early_notice, self._take_back, self._before_failure = notice, take_back, None
            raise Regrouped

    def on_validated(self) -> None:
        self.commit()
        self._drop_savepoint()

    def on_closure_again(self) -> None:
        """The optimizer calls its closure once more, and may have moved the weights."""
        if self._is_training and self._channel.size > 1 and not self._channel.tentative:
            self._reruns_closures = self._channel.tentative = True

    def on_step_end(self) -> None:
        self._has_stepped, self.has_trained, self.is_applying = True, self._in_fit, False
        self._run.membership.note_step()
        if self._run.training and self._run.training.is_reduced:
            self.commit()
        if self._run.training and not self._run.training.mid_window:
            self._drop_savepoint()

    def secure(self) -> None:
        """Between steps, keep what has been accumulated so far, whichever rank is lost."""
        if self._trainer.training and self._run.training and not self._run.training.in_step:
            self._sum_and_commit()

    def commit(self) -> None:
        """End the tentative work. If this returns on one rank, it does on every survivor."""
        if self._channel.tentative:
            self._run.world.confirm()
            self._channel.exchange("agreeing that the work counts", None)
            self._channel.tentative, self._take_back = False, None
            self._run.metrics.drop_savepoint()
            self._savepoints.on_commit()

    def atomically(self, work: Callable[[], T]) -> T:
        """Do ``work``, which needs all ranks and may be repeated, until it has ended with no rank lost."""
        if not self._is_training or self._channel.tentative:
            return work()
        results = []

        def attempt() -> None:
            self._channel.tentative = True
            results.append(work())
            self.commit()

        try:
            while not self._attempt(attempt):
                pass
        finally:
            self._channel.tentative = False
        return results[-1]

    def save_and_end(self) -> str:
        """Save the checkpoint of a fit that goes no further, and return what to tell the user."""
        if self._trainer.validating:
            self.give_up()
        while not self._attempt(self.secure):
            self._roll_back()
        self._channel.tentative, self._take_back = False, None
        if (training := self._run.training) and training.powersgd and self._channel.size > 1:
            # The remainders cross a slow link whole, and a launcher may kill the job before that ends.
            with training.powersgd.withheld():
                rescue.save(self._trainer)
        return rescue.save(self._trainer)

    def give_up(self) -> None:
        """After a loss that ends the run, leave the state at the end of a whole step. No other rank takes part."""
        if self._take_back:
            self._roll_back()
        elif self._before_failure:
            self._before_failure()
        self._drop_savepoint()

    def _drop_savepoint(self) -> None:
        if self._before_failure:
            self._before_failure = None
            self._run.metrics.drop_savepoint()

    def _attempt(self, work: Callable[[], None], blame_newcomers: bool = False) -> bool:
        """False if ranks were lost during tentative work, and the others have a new group."""
        try:
            work()
        except Regrouped:
            return False
        except Exception as error:
            if not (self._channel.tentative and self._excuses(error, blame_newcomers)):
                raise
            complaint = self._membership.complaint(error)
        else:
            return True
        # Out here the exception is gone, and with it the frames that held the old groups' work.
        self._regroup(**complaint)
        return False

    def _excuses(self, error: Exception, blame_newcomers: bool = False) -> bool:
        """Whatever keeps new ranks from joining, the others go on without them."""
        membership = self._membership
        if blame_newcomers and membership.lineup.newcomers and not membership.is_joining:
            return not isinstance(error, RankFailure)
        return membership.excuses(error)

    def _mend(self, error: Exception) -> None:
        if not self._excuses(error):
            raise error
        if self._regroup(until_settled=True, **self._membership.complaint(error)) and self._channel.tentative:
            raise Regrouped from None

    def _regroup(self, until_settled: bool = False, **standing: Any) -> bool:
        """Block until there is a new group, or with ``until_settled`` return False once the open exchange has ended."""
        run, membership = self._run, self._membership
        while True:
            if (messages := membership.regroup(self.standing(**standing))) is not None:
                self._channel.settle(list(messages))
                if until_settled:
                    return False
                continue
            run.disconnect()
            self._has_changed = True
            if self._holders - set(membership.lineup.numbers):
                self._holders &= set(membership.lineup.numbers)
                self._has_lost = True
                if self._take_back is None:
                    self._lose_part()
            try:
                run.connect()
            except Exception as error:
                if not self._excuses(error, blame_newcomers=True):
                    raise
                standing = membership.complaint(error)
            else:
                return True

    def _roll_back(self) -> None:
        take_back, self._take_back, self._channel.tentative = self._take_back, None, False
        if take_back is None:
            raise RankFailure("A rank was lost between two calls of the optimizer's closure, in the first step.")
        take_back()
        self.is_applying = False
        self._run.metrics.drop_savepoint()
        if self._has_lost:
            self._lose_part()

    def _lose_part(self) -> None:
        self._run.metrics.lose_part()
        self._run.display.tallies(self._handover.tallies.changed())

    def _between_steps(self) -> None:
        run, membership = self._run, self._membership
        if membership.survives and not self._is_training:
            if membership.is_joining:
                self._regroup(is_planned=True)
            else:
                self._channel.exchange("starting to train", None)
                self._is_training, self._holders = True, set(membership.lineup.numbers)
        if membership.may_change and not membership.is_joining and not compat.batches_done(self._trainer):
            self._handover.tallies.start_epoch()
        self._adapt()
        assert run.training is not None
        if self._early_notice or (self._has_stepped and not run.training.mid_window and run.training.is_reduced):
            self._change_if_due()
        if self._is_training and self._channel.size > 1:
            self._open(self._savepoints.before_step(self._steps_in_parts()))
        elif self._before_failure is None and self._channel.size > 1:
            may_go_on = membership.extra_cpus and not self.has_trained
            self._before_failure = (
                self._savepoints.before_step(False) if may_go_on else self._savepoints.before_window()
            )

    def _change_if_due(self) -> None:
        run, steps = self._run, self._run.loops["train"].steps
        notice, self._early_notice = self._early_notice, None
        tied = run.loading.tied_because
        if self.retirement.is_due and steps:
            notice = self.atomically(lambda: self.retirement.review(steps.balancer, may_change=not tied))
        arriving, departing = run.reports.arrivals_are_due, run.reports.departing
        if arriving and tied:
            run.display.say(f"a new worker cannot join, because {tied}.")
        elif notice or arriving or departing:
            retiring = notice.members if notice else ()
            lineup = self._membership.lineup
            leaves = lineup.numbers[lineup.rank] in retiring + departing
            run.reports.exchange("changing the ranks", None)
            if arriving:
                self._handover.pack()
            run.metrics.hand_over(run.own_metrics(), leaves)
            if retiring or departing:
                self._handover.tallies.hand_over(leaves)
                if run.training and run.training.powersgd:
                    run.training.powersgd.pool(self.atomically, stays=not leaves)
            self._channel.close()
            # After a loss, the change waits for the end of the next step.
            if not self._has_changed:
                self._holders -= {*retiring, *departing}
                self._regroup(is_planned=True, retiring=retiring, departing=departing, admits=arriving)
                if notice and not set(retiring) & set(self._membership.lineup.numbers):
                    run.display.say(notice.message)
                if (retiring or departing) and self.has_trained:
                    changed = self._handover.tallies.changed().items()
                    run.display.tallies({path: value for path, value in changed if not isinstance(value, list)})
        self._adapt()

    def _adapt(self) -> None:
        """Fit the run to the ranks that it has now, or stop."""
        run, membership = self._run, self._membership
        unrestored: list[str] = []

        def attempt() -> None:
            self._channel.tentative = membership.survives
            unrestored[:] = filter(None, self._channel.exchange("regrouping", self._savepoints.unrestored))
            if membership.lineup.newcomers:
                self._handover.pass_on()
            run.regroup(membership.is_joining)
            self.commit()

        while self._has_changed:
            size = self._channel.size
            if size < membership.fewest:
                self._stop(f"Only {size} worker(s) are left, and min_workers is {membership.fewest}.")
            if run.loading.cannot_continue_because and not membership.is_joining:
                self._stop(
                    f"A worker was lost, and the others cannot go on because {run.loading.cannot_continue_because}."
                )
            self._has_changed = self._has_stepped = self._has_lost = False
            self.retirement.regroup()
            try:
                adapted = self._attempt(attempt, blame_newcomers=True)
            except ValueError as error:
                self._channel.tentative = False
                if membership.is_joining:
                    raise
                self._stop(f"The {size} rank(s) that are left cannot go on. {error}")
            self._channel.tentative = False
            if adapted:
                self._handover.discard()
                self._is_training, self._holders = membership.survives, set(membership.lineup.numbers)
                run.finish_joining()
                gc.collect()
            if adapted and unrestored:
                self._stop(
                    f"A worker was lost just after {unrestored[0]} had changed, and that cannot be rolled back. "
                    "A resumed run makes it a second time."
                )

    def _open(self, take_back: Callable[[], None]) -> None:
        self._take_back, self._before_failure, self._channel.tentative = take_back, None, True

    def _sum_and_commit(self) -> None:
        if self._channel.tentative and self._run.training:
            self._run.training.reduce_now()
            self.commit()

    def _steps_in_parts(self) -> bool:
        """Whether the weights move while a step still needs the other ranks."""
        trainer = self._trainer
        searches = any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers)
        return searches or self._reruns_closures or not trainer.lightning_module.automatic_optimization

    def _can_spare(self, count: int) -> bool:
        enough = self._channel.size - count >= self._membership.fewest
        return enough and self._is_training and not self._run.loading.tied_because

    def _stop(self, why: str) -> NoReturn:
        raise rescue.Stopped(f"{why} {self.save_and_end()}")
