"""Lightning's launcher hook on a driver's worker."""

import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_hetero import compat
from lightning_hetero.comm.backends import choose_backend
from lightning_hetero.comm.errors import PeerTimeout, Regrouped, lost_contact
from lightning_hetero.launch.membership import Standing
from lightning_hetero.launch.watch import RankFailure, is_echo
from lightning_hetero.launcher import conduct, is_termination
from lightning_hetero.recovery.rescue import Stopped
from lightning_hetero.remote.messages import Failure
from lightning_hetero.remote.worker.enlisted import Enlisted, StartAgain
from lightning_hetero.run.parts import Run

if TYPE_CHECKING:
    from lightning_hetero.strategy import Hooks


class Rank:
    """For one call.

    Args:
        send: Tells the driver.
    """

    is_interactive_compatible = True

    def __init__(self, strategy: "Hooks", membership: Enlisted, send: Callable[..., None]) -> None:
        self.standing = Standing()
        """As the call left it."""
        self.must_start_again = False
        self._strategy, self._membership, self._send = strategy, membership, send

    def launch(self, function: Callable[..., Any], *args: Any, trainer: compat.Trainer, **kwargs: Any) -> Any:
        try:
            return self._run_or_stand(partial(function, *args, **kwargs), trainer)
        except StartAgain:
            self.must_start_again = self._strategy.is_cut_off = True
            compat.abandon(trainer)
            return None
        except BaseException as error:
            if not compat.is_tuners_exit(error):
                self._strategy.is_cut_off = True
                # After SIGTERM all ranks stop by themselves.
                if not is_termination(error):
                    self._send("failed", failure_of(error), self._membership.is_joining)
            raise

    def _run_or_stand(self, function: Callable[[], Any], trainer: compat.Trainer) -> Any:
        membership = self._membership
        try:
            return self._run(function, trainer)
        except (Exception, Regrouped) as error:
            if isinstance(error, PeerTimeout) and not membership.is_broken:
                error.add_note("hetero: if a rank is only slow, pass a longer HeteroStrategy(timeout=...).")
            # Nothing is run again once training has begun, so an error that may be the user's own must be raised.
            is_plain = lost_contact(error) or not self.standing.is_training
            if membership.is_joining or not (isinstance(error, Regrouped) or (is_plain and membership.excuses(error))):
                raise
            stuck = self.standing._replace(is_stuck=True, **membership.complaint(error))
        membership.regroup(stuck)
        raise RankFailure(stuck.fault)

    def _run(self, function: Callable[[], Any], trainer: compat.Trainer) -> Any:
        strategy, membership = self._strategy, self._membership
        if not membership.is_joining:
            membership.regroup(Standing(is_planned=True))
            strategy.take_place(membership.lineup)
        settings = strategy.settings
        backend = choose_backend(settings.process_group_backend, membership.lineup.places)
        assert strategy.accelerator is not None
        strategy.accelerator.setup_device(strategy.root_device)
        with membership.connecting():
            membership.connect(backend, settings.timeout)

        def on_sigterm() -> None:
            # With nothing to hand over, it leaves as any lost worker does.
            if not run.recovery.standing().is_training:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

        run = Run(trainer, settings, backend, membership, on_sigterm)
        try:
            return conduct(trainer, run, function)
        finally:
            self.standing = run.recovery.standing()

    def __reduce__(self) -> Any:
        # A spawned loader worker may get a pickle of the whole Trainer.
        return object, ()


def failure_of(error: BaseException) -> Failure:
    return Failure.of(error, is_echo(error) and not isinstance(error, Stopped))
