"""Lightning's launcher hook on a driver's worker."""

import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.comm.backends import choose_backend
from lightning_hetero.comm.errors import Regrouped, is_secondary, lost_contact
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.execution import execute, is_termination
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.recovery.rescue import TooFewRanks
from lightning_hetero.lightning.run.run import Run
from lightning_hetero.lightning.strategy_base import StrategyBase
from lightning_hetero.remote.messages import RemoteError
from lightning_hetero.remote.worker.membership import CallRestarted, ElasticMembership


class WorkerLauncher:
    """Runs one call of the Trainer on a worker. Every member calls `launch`, which waits for the quorum.

    Args:
        send: Sends a message to the driver.
    """

    is_interactive_compatible = True

    def __init__(self, strategy: StrategyBase, membership: ElasticMembership, send: Callable[..., None]) -> None:
        self.quorum_request = QuorumRequest()
        """This rank's state at the end of the call, for the coordinator."""
        self.must_start_again = False
        self._strategy, self._membership, self._send = strategy, membership, send
        self._save: Callable[[str], None] | None = None

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        try:
            return self._run_or_regroup(partial(function, *args, **kwargs), trainer)
        except CallRestarted:
            self.must_start_again = self._strategy.has_run_failed = True
            patches.abandon(trainer)
            return None
        except BaseException as error:
            if not patches.is_tuner_exit(error):
                self._strategy.has_run_failed = True
                if self._save and (path := self._membership.rescue_path):
                    self._strategy.checkpoint_io = patches.module(trainer, "plugins").TorchCheckpointIO()
                    self._save(path)
                announce_failure(error, self._membership, self._send)
            raise

    def _run_or_regroup(self, function: Callable[[], Any], trainer: Trainer) -> Any:
        """Run the call. If a lost rank ends it, report this rank as stuck, and raise what the coordinator decides."""
        membership = self._membership
        try:
            return self._run(function, trainer)
        except (Exception, Regrouped) as error:
            if isinstance(error, PeerTimeout) and not membership.is_broken:
                error.add_note("hetero: if a rank is only slow, pass a longer HeteroStrategy(timeout=...).")
            # Nothing is run again once training has begun, so an error that may be the user's own must be raised.
            is_plain = lost_contact(error) or not self.quorum_request.is_training
            if membership.is_joining or not (
                isinstance(error, Regrouped) or (is_plain and membership.is_recoverable(error))
            ):
                raise
            stuck = self.quorum_request._replace(is_stuck=True, **membership.describe_fault(error))
        membership.regroup(stuck)
        raise RankFailure(stuck.fault)

    def _run(self, function: Callable[[], Any], trainer: Trainer) -> Any:
        strategy, membership = self._strategy, self._membership
        if not membership.is_joining:
            membership.regroup(QuorumRequest(is_planned=True))
            strategy.apply_quorum(membership)
        settings = strategy.settings
        backend = choose_backend(settings.process_group_backend, membership.quorum.places)
        assert strategy.accelerator is not None
        strategy.accelerator.setup_device(strategy.root_device)
        membership.connect(backend, settings.timeout)

        def on_sigterm() -> None:
            # A worker with no training state to hand over exits, and is treated as lost.
            if not run.commits.is_training:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

        run = Run(trainer, settings, backend, membership)
        try:
            return execute(trainer, run, function, on_sigterm)
        finally:
            self.quorum_request = run.commits.quorum_request()
            if run.commits.is_training and not membership.is_joining:
                self._save = partial(
                    rescue.save_alone,
                    trainer,
                    strategy.global_rank,
                    run.recovery.all_ranks_seen_at,
                    run.recovery.is_applying,
                )

    def __reduce__(self) -> Any:
        # A spawned loader worker may get a pickle of the whole Trainer.
        return object, ()


def announce_failure(error: BaseException, membership: ElasticMembership, send: Callable[..., None]) -> None:
    """Tell the coordinator and the driver at once, so that no rank waits while this one sends its state."""
    # After SIGTERM all ranks stop by themselves.
    if not is_termination(error):
        membership.report_failure(failure := failure_of(error))
        send("failed", failure)


def failure_of(error: BaseException) -> RemoteError:
    return RemoteError.of(error, is_secondary(error) and not isinstance(error, TooFewRanks))
