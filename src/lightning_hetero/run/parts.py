"""One call of fit, validate, test or predict: its parts, and how they are fitted to the ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

from lightning_hetero import compat
from lightning_hetero.accelerator import AnyDevice
from lightning_hetero.balance.plan import Plan
from lightning_hetero.comm.backends import choose_backend, teams
from lightning_hetero.comm.world import World
from lightning_hetero.data import workers
from lightning_hetero.data.step import Step
from lightning_hetero.devices import device_for
from lightning_hetero.engine.call import Call
from lightning_hetero.engine.caller import Caller, StepFunction
from lightning_hetero.engine.findings import SYNCHRONISED, Findings, Obstacle
from lightning_hetero.engine.holdings import chain_rollbacks
from lightning_hetero.engine.logs import LogContext
from lightning_hetero.launch import network
from lightning_hetero.launch.membership import Membership
from lightning_hetero.monitor.clock import Clock, StepTimer
from lightning_hetero.monitor.gauge import Gauge
from lightning_hetero.monitor.record import Record
from lightning_hetero.patching import replaced, wrapped
from lightning_hetero.precision import Precision
from lightning_hetero.recovery.guard import Recovery
from lightning_hetero.recovery.per_rank import PerRankState
from lightning_hetero.resume.disk import FirstDisk
from lightning_hetero.resume.epoch import EpochState
from lightning_hetero.resume.state import Resume
from lightning_hetero.resume.user_state import UserState
from lightning_hetero.run import agreement
from lightning_hetero.run.advice import Advice
from lightning_hetero.run.dealing import Dealing
from lightning_hetero.run.display import Display
from lightning_hetero.run.host import LightningHost
from lightning_hetero.run.loading import Loading
from lightning_hetero.run.loop import Lap, Loop, Planned
from lightning_hetero.run.randomness import Randomness
from lightning_hetero.run.recording import Recording, folder_of
from lightning_hetero.run.replica_check import ReplicaCheck
from lightning_hetero.run.reports import Reports
from lightning_hetero.run.schedule import STAGES, Schedule
from lightning_hetero.run.training import Training
from lightning_hetero.settings import Settings
from lightning_hetero.sync import batchnorm, replicas
from lightning_hetero.sync.collectives import Collectives
from lightning_hetero.sync.lists import OutputLists
from lightning_hetero.sync.metrics import Metrics, metrics_in, name_of
from lightning_hetero.sync.outputs import OutputGatherer

# Over any other backend, each step's gradients pass through the host, which drains the device's queue anyway.
LAGGING_BACKENDS = ("nccl",)


class Run:
    """Made on all ranks together, once the default group exists.

    Args:
        on_sigterm: Called from the signal handler.
    """

    def __init__(
        self,
        trainer: compat.Trainer,
        settings: Settings,
        backend: str,
        membership: Membership,
        on_sigterm: Callable[[], None],
    ) -> None:
        self._trainer, self._settings, self._on_sigterm = trainer, settings, on_sigterm
        self.membership = membership
        self._device = device_for(trainer.strategy.root_device)
        self._device.prepare()
        self._clock = Clock(self._device)
        self.world = World(self._device, settings.timeout, self._clock.waiting)
        self.world.on_sending, self.world.is_broken = self._clock.sending, lambda: membership.is_broken
        with membership.connecting():
            self._open_world(backend)
        channel = self.world.channel
        settings.check_agreement(channel.exchange("starting", settings))
        agreement.check_trainer(trainer, channel)
        self.step: Step | None = None
        self.laps: Sequence[Lap] = ()
        """The latest that the ranks have reported in training."""
        self.training: Training | None = None
        self.outputs: OutputGatherer | None = None
        self.collectives = Collectives(self.world, self._borrowed)
        self.metrics = Metrics(channel, self._fraction)
        self.metrics.on_partial = self._report_partial
        self.summed = settings.loss_reduction == "sum"
        self.reports = Reports(trainer, channel, self.metrics, self.summed, self._log_context, membership)
        self.precision = Precision(trainer, self._device, channel)
        self._record = Record(partial(folder_of, trainer))
        self.recording = Recording(trainer, trainer.strategy.drivers_record or self._record.add, settings.compression)
        self.display = Display(trainer, self.world, self.recording.note)
        self._advice = Advice(trainer, self.world, self.display, settings.compression)
        self.randomness = Randomness(self.world, self._device)
        self.replica_check = ReplicaCheck(trainer, self.world, self.randomness, self.reports, self.display.say)
        self.replica_check.align_buffers = self._align_buffers
        self.loops = {stage: self._make_loop(stage) for stage in STAGES}
        self.loops["train"].on_laps = self._take_laps
        self.reports.logs.on_unpoolable = self.loops["train"].note_unpoolable
        self.loading = Loading(trainer, settings, channel, membership, self.randomness, self.loops, self.display.say)
        self.user_state = UserState(trainer, channel, lambda: self.loops["train"].loaders)
        self.per_rank = PerRankState(self.user_state, channel)
        epoch = EpochState(trainer, channel, self.loops["train"], self.per_rank, self.metrics, self.own_metrics)
        self.resume = Resume(trainer, self.loading, self.randomness, epoch)
        self.first_disk = FirstDisk(self.world, shared=trainer.num_nodes == 1 and not trainer.strategy.has_driver)
        self.recovery = Recovery(trainer, self, membership)
        self._patches = ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        """After an exception the groups are left open, since closing one waits for its pending work."""
        trainer, enter = self._trainer, self._patches.enter_context
        with self._patches:
            self._patches.push(self._end_record)
            self._patches.callback(self._release)
            enter(compat.intercept(trainer, Schedule(trainer, self, self._on_sigterm)))
            enter(compat.intercept_loops(trainer, self.recovery))
            enter(compat.intercept_resume(trainer, self.resume))
            enter(self.precision.applied())
            if isinstance(trainer.accelerator, AnyDevice) and self._device.kind == "cpu":
                # Lightning, optimizers and loaders each open a CUDA context if they see that they can.
                enter(wrapped(torch.cuda, "is_available", lambda _: False))
            enter(compat.intercept_logging(trainer, self.reports.log, self.reports.read_back))
            enter(self.metrics.installed())
            enter(workers.ignoring_sigterm())
            enter(self.world.guard.installed())
            self.randomness.broadcast_state()
            module = trainer.lightning_module
            if not trainer.strategy.has_driver:
                replicas.copy_plain_arrays(self.world, module)
            if not hasattr(module, "no_sync"):
                # Gradients are summed all the same, as one process's would be.
                enter(replaced(type(module), "no_sync", staticmethod(nullcontext)))
            pooled = self.metrics.held_by_first(self.own_metrics, self.membership.is_joining)
            has_driver = trainer.strategy.has_driver
            with pooled if has_driver else nullcontext():
                self.outputs = (
                    OutputGatherer(self.user_state, self.world.channel, self.display.say) if has_driver else None
                )
                yield
                if self.outputs and self.world.size > 1:
                    self.outputs.join()
            self.randomness.seed_shared()
            self.randomness.broadcast_state()
            self.randomness.keep_users_seeds()
        self.world.close(destroy=not trainer.strategy.has_driver)

    def disconnect(self) -> None:
        """Take this rank's new numbers, once the old groups have been destroyed."""
        self.world.forget()
        if self.training:
            self.training.buffers.regroup()
        self._trainer.strategy.take_place(self.membership.lineup, self.membership.is_joining)

    def connect(self) -> None:
        backend = choose_backend(self._settings.process_group_backend, self.membership.lineup.places)
        with self.membership.connecting():
            self.membership.connect(backend, self._settings.timeout)
            self._open_world(backend)

    def regroup(self, is_new: bool) -> None:
        """Between steps, fit every part to the ranks that there are now."""
        assert self.training is not None
        world, buffers = self.world, self.training.buffers
        self.training.regroup()
        for loop in self.loops.values():
            loop.abandon_step()
            loop.inspector.regroup()
            loop.lagging = world.backend in LAGGING_BACKENDS
        self.randomness.regroup()
        self.replica_check.drift.regroup()
        self.per_rank.regroup()
        if self.membership.lineup.newcomers and self.training.powersgd:
            self.training.powersgd.admit(is_new)
        buffers.relearn()
        self.metrics.take_up(self.own_metrics(), is_new)
        self.reports.regroup()
        self.resume.progress.regroup()
        self.resume.world_size = world.size
        self._seat()
        self.display.take_over()
        self.loading.regroup()

    def finish_joining(self) -> None:
        if self.membership.is_joining:
            self.membership.finish_joining()
            self._trainer.strategy.take_place(self.membership.lineup)

    def abandon_step(self) -> None:
        self.step = None
        for loop in self.loops.values():
            loop.abandon_step()
        self.loops["validation"].lists.take_back()

    def own_metrics(self) -> dict[str, Metric]:
        return metrics_in([self._trainer.lightning_module, *self._trainer.callbacks])

    def take_model(self, sync_batchnorm: bool, fitting: bool) -> None:
        """Make the replicas equal, once the model is on its device."""
        module = self._trainer.lightning_module
        self._seat()
        replicas.refuse_ignored_parameters(module)
        replicas.copy_from_first(self.world, replicas.named_parameters(module, ()) | replicas.named_buffers(module))
        replicas.copy_unsaved_buffers(self.world, module)
        several = self.world.size > 1 or self.membership.survives
        synchronised = several and (sync_batchnorm or batchnorm.has_sync_batchnorm(module))
        if synchronised:
            self._patches.enter_context(batchnorm.synchronised(self.collectives, lambda: self.step is not None))
        self.loading.synchronises, loop = synchronised, self.loops["train"]
        loop.caller.is_manual = not module.automatic_optimization
        if loop.caller.is_manual:
            loop.inspector.agree_on(Findings(single_call=Obstacle("optimization is manual")))
        elif (sync_batchnorm and batchnorm.has_batchnorm(module)) or batchnorm.has_sync_batchnorm(module):
            loop.inspector.agree_on(Findings(single_call=SYNCHRONISED))
        if fitting:
            cap = min(filter(None, self._settings.caps(1)), default=None)
            self.training = Training(
                self._trainer,
                self.world,
                self.collectives,
                loop,
                self.reports,
                Dealing(loop, self.reports, cap, self.membership.may_change, self._show_method),
                on_gradients=self.recovery.on_gradients,
                on_closure_again=self.recovery.on_closure_again,
                sync_batchnorm=synchronised,
                compression=self._settings.compression,
            )
        self.randomness.keep_users_seeds()

    @property
    def plan(self) -> Plan | None:
        """The running loop's plan, and outside any loop the one for training."""
        steps = self.loop.steps or self.loops["train"].steps
        if self.step is not None:
            return self.step.plan
        return steps.plan() if steps else None

    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        """Our part of a checkpoint. If the ranks call it ``together``, it is complete and the call blocks."""
        if together and self.step and self.loop.stage == "train" and self.training and not self.training.in_step:
            self.training.catch_up()
            self.reports.exchange("saving a checkpoint", None)
        return self.resume.state(self.loops["train"].steps, together)

    def run_step(self, batch: Any, run: Callable[[Any], Any]) -> Any:
        """Run this rank's share of the step in hand, or in training its first micro-batch.

        Args:
            batch: What Lightning has made of the batch that it fetched.
            run: The user's step.
        """
        step, loop = self.step, self.loop
        assert step is not None
        loop.caller.function = StepFunction(partial(loop.host.prepare, step), run)
        hooks_are_new = loop.host.after_start_hooks(batch)
        if loop.stage != "train" or not self.training:
            return loop.evaluate(step, batch)
        if self.training.starts_window:
            self.replica_check.before_forward(loop)
        self.randomness.leave_shared()
        return self.training.training_step(batch, hooks_are_new)

    def closure(self, closure: Callable[[], Any]) -> Any:
        """Run an optimizer's closure, around which the optimizer draws alike on all ranks."""
        assert self.training is not None
        self.randomness.seed_per_rank()
        loss = self.training.closure(closure)
        self.world.confirm()
        self.recovery.is_applying = True
        self.randomness.seed_shared()
        return loss

    @property
    def call(self) -> Call | None:
        """The call of the user's step that is running."""
        return self.loop.caller.running if self.step else None

    def gather(self, tensor: torch.Tensor, sync_grads: bool) -> torch.Tensor:
        return self.recovery.atomically(lambda: self.collectives.gather(tensor, sync_grads))

    @property
    def loop(self) -> Loop:
        return self.loops[compat.stage_of(self._trainer)]

    def _open_world(self, backend: str) -> None:
        membership, places, rank = self.membership, self.membership.lineup.places, self.membership.lineup.rank
        uses_nccl = backend == "nccl" or any(rank in team for team in teams(backend, places))
        if uses_nccl:
            named = self._settings.process_group_backend
            is_trusted = named == "nccl" or (named is None and places[rank].networks)
            spans_nodes = backend == "nccl" and len({place.node for place in places}) > 1
            network.bind_nccl(membership.address if is_trusted else network.LOOPBACK, spans_nodes)
        self.world.open(backend, places)

    def _align_buffers(self) -> None:
        if self.training and not self.training.is_unreported:
            self.training.buffers.align()

    def _seat(self) -> None:
        self.display.seat(self.precision.name)
        numbers = [member.seat for member in self.membership.lineup.members]
        self.recording.seat(self.display.seats, numbers, self.world.backend)

    def _borrowed(self) -> bool:
        return not self._log_context()[0].samples if self.step else self.loop.lists.holds_placeholder

    def _log_context(self) -> tuple[LogContext, Call | None]:
        step, call = self.step, self.call
        if step is None:
            return LogContext(self.loop.seen), None
        own = (call.samples, call.batch, call.part) if call else (step.count, step.micro_batches[0].portion.number, 0)
        return LogContext(own[0], True, step.loader_idx, step.position, *own[1:], step.loader_batches), call

    def _fraction(self) -> float | None:
        samples = self._log_context()[0].samples
        return samples / self.step.total if self.step and samples else None

    def _make_loop(self, stage: str) -> Loop:
        trainer = self._trainer

        def owners() -> list[object]:
            # In training, callbacks' lists tend to hold figures about the step and not about samples.
            callbacks = [] if stage == "train" else [each for each in trainer.callbacks if not compat.is_stock(each)]
            return [trainer.lightning_module, *callbacks]

        lineup = self.membership.lineup
        (cap,) = self._settings.for_seats([lineup.members[lineup.rank].seat]).caps(1)
        host = LightningHost(trainer, stage, self.randomness, self._savepoint)
        caller, timer = Caller(self.world, host, self.summed), StepTimer(self._clock)
        loop = Loop(stage, host, caller, cap, timer, Gauge(self._device), OutputLists(owners), self.reports)
        loop.lagging = self.world.backend in LAGGING_BACKENDS

        def on_borrowing(borrowed: bool) -> None:
            loop.lists.start_step(borrowed)
            self.metrics.start_step(borrowed)

        loop.on_borrowing = on_borrowing
        return loop

    def _savepoint(self, scope: str) -> Callable[[], None]:
        loop = self.loop
        parts = [self.reports.savepoint(), self.metrics.savepoint(scope), loop.lists.savepoint()]
        if loop.stage == "train" and self.training:
            parts.append(self.training.buffers.savepoint())
        return chain_rollbacks(*parts)

    def _take_laps(self, planned: Planned, laps: Sequence[Lap]) -> None:
        self.laps = laps
        self.display.record(planned.plan, laps)
        self.recording.record(planned, laps)
        self._advice.record(laps)
        if planned.balancer:
            self._advice.report_caps(planned.balancer, self.loops["train"].inspector.obstacle)
        self.recovery.retirement.record(laps)

    def _show_method(self) -> None:
        loop = self.loops["train"]
        assert loop.steps is not None
        self.recovery.retire_unneeded_cpus()
        self.display.start(loop.steps.cursors[0].dealer, loop.inspector.findings.has_loss_weight)

    def _report_partial(self, metric: Metric) -> None:
        self.display.partial(name_of(metric, self.own_metrics()))

    def _end_record(self, _: object, error: BaseException | None, __: object) -> None:
        # A worker's failure may be that it has no driver any more.
        if not self._trainer.strategy.has_driver:
            self.recording.flush()
            self._record.end(None if error is None or compat.is_tuners_exit(error) else error)

    def _release(self) -> None:
        for loop in self.loops.values():
            loop.close()
        if self.training:
            self.training.close()
