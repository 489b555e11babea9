"""`WorkerRun` calls a loop's function on a driver's worker, and calls it again for each new group of ranks."""

import gc
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from typing_extensions import override

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.state import StateRegistry
from lightning_hetero.comm.backends import choose_backend
from lightning_hetero.comm.errors import Regrouped, is_secondary
from lightning_hetero.comm.payloads import send_payload
from lightning_hetero.devices import rng, threads
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.fabric.remote.findings import StepFindings
from lightning_hetero.fabric.remote.rank_changes import RankChanges
from lightning_hetero.fabric.remote.steps import RepeatableSteps
from lightning_hetero.fabric.run import FabricRun
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.ranks import Strategy
from lightning_hetero.remote import state_diff
from lightning_hetero.remote.state_diff import StateDiff
from lightning_hetero.remote.worker.call import WorkerContext


class WorkerRun(FabricRun):
    """Runs one ``fabric.launch`` call on a worker, and restarts the loop when the ranks change or a step is repeated.

    Args:
        diff: Finds what the loop has changed since the driver sent it, which is what a joining rank lacks.
        loggers: Each gets the ``hosts`` and ``devices`` of every group as its hyperparameters.
    """

    steps: RepeatableSteps

    def __init__(
        self, strategy: Strategy, worker: WorkerContext, diff: StateDiff, loggers: Sequence[Any], findings: StepFindings
    ) -> None:
        super().__init__(strategy)
        self._loggers = loggers
        self._worker, self._membership, self._diff = worker, worker.membership, diff
        self._make_world(self._membership, partial(worker.link.tell, "add_to_record"))
        self.commits = CommitProtocol(self.world, self._membership, StateRegistry(), self._disconnect, self._connect)
        self._changes, self._findings = RankChanges(self.commits, self.reporter), findings

    def call(self, function: Callable[[], None]) -> None:
        """Join the other workers, and call ``function`` until it has returned. All of them call this."""
        commits = self.commits
        # The driver has given every starting worker the whole state, so any of them can go on without the others.
        commits.is_training = not self._membership.is_joining
        with self._stack:
            self._stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._on_sigterm))
            self._stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_interrupt))
            commits.change_ranks()
            self._apply_patches()
            try:
                while not (
                    commits.attempt(self._share_state, blame_newcomers=True)
                    and commits.attempt(partial(self._call_once, function))
                ):
                    if commits.has_uncommitted_work:
                        commits.roll_back()
                    gc.collect()
                    self._device.release()
            finally:
                if commits.rollback:
                    commits.roll_back()
            self.reporter.recorder.end_training()
        self.world.close(destroy=False)

    @override
    def split_loader(self, loader: Any, use_distributed_sampler: bool) -> NoReturn:
        raise TypeError("A DataLoader cannot go on after a change of ranks. Take batches from `strategy.steps`.")

    @override
    def wait_for_all(self) -> None:
        self._strategy.barrier()

    def _share_state(self) -> None:
        """Give the joining ranks rank 0's state, and all ranks the same findings and decisions."""
        commits, world, membership = self.commits, self.world, self._membership
        if world.size < membership.min_ranks:
            raise RankFailure(f"Only {world.size} worker(s) are left, and min_workers is {membership.min_ranks}.")
        commits.note_adapting()
        commits.begin(lambda: None)
        if newcomers := membership.quorum.newcomers:
            if payload := send_payload(
                world, newcomers, lambda: serialization.pack(self._diff.changes(), self._worker.key)
            ):
                state_diff.apply(serialization.unpacker(payload, self._worker.find)(), incomplete=False)
            # Until it has taken a step, a new rank's error does not stop the others.
            world.channel.optional_ranks = [*world.channel.optional_ranks, *newcomers]
        self._findings.merge_across_ranks(world.channel, membership.quorum.numbers)
        self._changes.on_new_group()
        reporter = self.reporter
        own = (rng.capture(), reporter.step, reporter.reference, reporter.said)
        generators, reporter.step, reporter.reference, reporter.said = world.channel.broadcast("regrouping", own)
        rng.restore(generators)
        commits.commit()
        commits.start_training()
        if world.rank == 0:
            membership.finish_joining()

    def _call_once(self, function: Callable[[], None]) -> None:
        commits, membership = self.commits, self._membership
        commits.begin(lambda: None)
        with ExitStack() as stack:
            make_steps = partial(RepeatableSteps, modules=self._modules, changes=self._changes, findings=self._findings)
            self._make_training(commits, make_steps, stack)
            del self._modules[:]
            stack.callback(self.training.close)
            stack.callback(self.steps.close)
            self.reporter.label_ranks(self.precision.name, membership.quorum.slots, self._changes.selector.absences)
            _, hosts, devices, _ = zip(*self.reporter.labels, strict=True)
            for each in self._loggers:
                each.log_hyperparams({"hosts": hosts, "devices": devices})
            try:
                function()
                return
            except Exception as error:
                is_own = commits.has_uncommitted_work and not (is_secondary(error) or membership.is_recoverable(error))
                if not (is_own and self.steps.can_repeat_after(error)):
                    raise
                cause = repr(error)
        commits.abort(cause)
        raise Regrouped

    def _disconnect(self) -> None:
        self.world.clear_groups()
        self._strategy.role = self._membership.quorum.role
        self._strategy.set_world_ranks()

    def _connect(self) -> None:
        settings, membership = self._strategy.settings, self._membership
        backend = choose_backend(settings.process_group_backend, membership.quorum.places)
        membership.connect(backend, settings.timeout)
        membership.open_world(self.world, backend, settings.process_group_backend)
        role = membership.quorum.role
        kinds = [each.device.partition(":")[0] for each in membership.quorum.places if each.node == role.node]
        # Another number of threads would have a compiled model compiled again.
        if self._worker.placement.is_local and not patches.has_compiled_code(self._modules):
            threads.change_budget(threads.budgets(kinds, threads.usable_cores())[role.local_rank])

    def _on_interrupt(self, *_: Any) -> None:
        """Stop at once, unless that would leave half an update."""
        if not (hasattr(self, "steps") and self.steps.is_updating):
            raise KeyboardInterrupt
        self._changes.is_interrupted = True

    def _on_sigterm(self, *_: Any) -> None:
        if not self.commits.is_training:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        self._changes.has_sigterm = True
