"""`ScriptRun` connects the ranks of a script that uses Fabric, and stops them all if one fails."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from typing_extensions import override

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.base.state import StateRegistry
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.errors import is_secondary
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.membership import Member, Membership, Quorum
from lightning_hetero.fabric import rescue
from lightning_hetero.fabric.loaders import LoaderSplitter
from lightning_hetero.fabric.run import FabricRun
from lightning_hetero.fabric.steps import StepTracker
from lightning_hetero.launchers.hangup import hangup_as_sigterm
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.execution import TERMINATED, is_termination
from lightning_hetero.lightning.ranks import RankLocator, Strategy

_FOREVER = 10 * 24 * 3600.0

_running: list["ScriptRun"] = []
"""The run in progress. It belongs to the process, since a script does not say when it has finished with Fabric."""


class ScriptRun(FabricRun):
    """Lasts from ``fabric.launch`` until the script ends or launches another Fabric. All ranks make it together."""

    def __init__(self, strategy: Strategy, locator: RankLocator) -> None:
        for earlier in list(_running):
            earlier.end(None)
        super().__init__(strategy)
        self._pid, self._meetings = os.getpid(), 0
        self._failure: BaseException | None = None
        self._job = self._stack.enter_context(locator.job())
        _running.append(self)
        atexit.register(self._at_exit)
        with self.ending_on(BaseException):
            self._connect(locator)
            self._apply_patches()

    def _connect(self, locator: RankLocator) -> None:
        strategy, job, settings = self._strategy, self._job, self._strategy.settings
        places, backend, _, remarks = locator.locate(job, adds_cpu=False)
        locator.connect(job, strategy.role, backend)
        rank, slots = strategy.global_rank, range(len(places))
        membership = Membership(
            Quorum(tuple(map(Member, slots, slots, places)), rank), len(places), job.detector.aborter if job else None
        )
        membership.address = job.address if job else membership.address
        self._make_world(membership)
        world, self.reporter.writes = self.world, rank == 0
        membership.open_world(world, backend, settings.process_group_backend)
        settings.check_agreement(world.channel.exchange("starting", settings))
        commits = CommitProtocol(world, membership, StateRegistry(), lambda: None, lambda: None)
        self._make_training(commits, StepTracker, self._stack)
        self._loaders = LoaderSplitter(world, settings, self._modules, self.steps, self.reporter.say, self.in_strategy)
        self.reporter.label_ranks(self.precision.name, slots, {})
        for remark in remarks:
            self.reporter.say(remark)
        if job:
            job.detector.step_seconds = lambda: self.steps.seconds

    @override
    def _apply_patches(self) -> None:
        super()._apply_patches()
        # A script that handles SIGTERM itself keeps its handler.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            self._stack.enter_context(hangup_as_sigterm())
            self._stack.enter_context(patches.shield_loader_workers())

    @override
    @contextmanager
    def in_strategy(self) -> Iterator[None]:
        if self.has_ended:
            raise RankFailure(
                f"This Fabric's run has ended {'with an error' if self._failure else 'already'}, so the ranks are no "
                "longer connected. To go on, make a new Fabric and launch it, on every rank."
            ) from self._failure
        with self.ending_on(Exception, only_failures=True), super().in_strategy():
            yield

    @contextmanager
    def ending_on(self, kind: type[BaseException], only_failures: bool = False) -> Iterator[None]:
        """End the run if the block raises, and raise the first cause of the failure in place of a consequence."""
        try:
            yield
        except (kind, SystemExit) as error:
            if only_failures and not (
                is_secondary(error) or is_termination(error) or isinstance(error, rescue.CannotContinue)
            ):
                raise
            is_exit = isinstance(error, SystemExit) and not error.code
            if (raised := self.end(None if is_exit else error)) in (None, error):
                raise
            raise raised from None

    def end(self, error: BaseException | None) -> BaseException | None:
        """End the run, and return what to raise. Without an ``error``, block until all ranks have called this."""
        if self.has_ended:
            return error
        self.has_ended = True
        _running.remove(self)
        atexit.unregister(self._at_exit)
        is_connected = hasattr(self, "training")
        with self._stack:
            if is_connected:
                if isinstance(error, Exception) and not is_secondary(error) and (note := self.steps.hint(error)):
                    logger.warning(note)  # The traceback may have been printed already.
                self.steps.end_step()
                self._stack.callback(self.training.close)
            try:
                if error is None:
                    self._finish()
            except Exception as failure:
                error = failure
            self._failure = error and self._fail(error, is_connected)
            if is_connected:
                self.reporter.end(self._failure)
        return self._failure

    @override
    def split_loader(self, loader: Any, use_distributed_sampler: bool) -> Any:
        with self.in_strategy():
            return self._loaders.split(loader, use_distributed_sampler)

    @override
    def wait_for_all(self) -> None:
        with self.in_strategy():
            self._meet("in `rank_zero_first`")

    def _meet(self, purpose: str) -> None:
        """Block for all ranks with no time limit."""
        # A rank that expects another exchange gets an error from this one, and does not wait.
        pending, self._meetings = self.world.channel.post(purpose, None), self._meetings + 1
        if self._job:
            self._job.detector.all_gather(f"meeting {self._meetings}", None, _FOREVER)
        pending.result()

    def _finish(self) -> None:
        self._meet("ending its script")  # Rank 0 may go on alone for hours, for example to evaluate.
        self.world.close()
        if self._job:
            self._job.detector.end()

    def _fail(self, error: BaseException, is_connected: bool) -> BaseException:
        """Save a checkpoint, tell the other ranks, and return the first cause."""
        detector = self._job and self._job.detector

        def save() -> None:
            if is_connected and self.training.updates:
                with detector.saving(error) if detector else nullcontext():
                    rescue.save(self.training, self.world.rank, self.world.size, self.steps.all_ranks_seen_at)

        # Saving comes first, since telling the others takes seconds, and a launcher may kill this rank meanwhile.
        if saves_first := is_secondary(error) or isinstance(error, KeyboardInterrupt):
            save()
        raised = detector.fail(error, lambda: None) if detector else error
        if not saves_first:
            save()
        if detector:
            detector.acknowledge()
        if hasattr(self, "world") and not (detector and detector.cause):
            self.world.close_after_error()
        return raised

    def _on_sigterm(self, *_: Any) -> None:
        """Stop all ranks before the next backward pass. If none comes soon, as in a validation, stop here."""
        if os.getpid() != self._pid or not self.training.updates:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        elif not self.steps.has_sigterm:
            self.steps.has_sigterm = True
            again = threading.Timer(timeouts().grace + 3 * self.steps.seconds, os.kill, (self._pid, signal.SIGTERM))
            again.daemon = True
            again.start()
            self._stack.callback(again.cancel)
        elif not (self.has_ended or self.training.is_updating):
            self.reporter.say("a rank has received SIGTERM; all ranks are stopping.")
            with self.ending_on(SystemExit):
                raise SystemExit(TERMINATED)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error = getattr(sys, "last_value", None)
        if (raised := self.end(error)) is not error:
            logger.error(str(raised))
            if error is None:
                # An exit handler has no other way to set the exit code.
                atexit._run_exitfuncs()
                os._exit(1)
