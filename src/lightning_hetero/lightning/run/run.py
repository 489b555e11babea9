"""`Run` creates and connects the parts of one call of fit, validate, test or predict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric
from typing_extensions import override

from lightning_hetero.balance.plan import Plan
from lightning_hetero.balance.rounds import RoundLength
from lightning_hetero.base.garbage import GarbageSchedule
from lightning_hetero.base.state import Stateful, StateRegistry
from lightning_hetero.comm.backends import choose_backend
from lightning_hetero.comm.world import World
from lightning_hetero.data.step import Step
from lightning_hetero.devices import device_for
from lightning_hetero.elastic.accumulators import UserAccumulators
from lightning_hetero.elastic.checkpoint_reader import CheckpointReader
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.elastic.per_rank import PerRankState
from lightning_hetero.elastic.progress import Progress
from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.elastic.sharding import OptimizerSharding
from lightning_hetero.elastic.variables import Variables
from lightning_hetero.engine.call import StepCall
from lightning_hetero.engine.caller import StepCaller, StepFunction
from lightning_hetero.engine.findings import SYNCHRONISED, Findings, Obstacle
from lightning_hetero.engine.logs import LogContext
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.engine.settings import Settings
from lightning_hetero.engine.user_state import UserState
from lightning_hetero.launchers.job_membership import JobMembership
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.patches.hooks import HookListener
from lightning_hetero.lightning.precision import RankPrecision, restore_float16
from lightning_hetero.lightning.recovery.manager import RecoveryManager
from lightning_hetero.lightning.recovery.savepoints import Savepoints
from lightning_hetero.lightning.recovery.state_transfer import StateTransfer
from lightning_hetero.lightning.resume.epoch import EpochState
from lightning_hetero.lightning.resume.manager import ResumeManager
from lightning_hetero.lightning.run import agreement
from lightning_hetero.lightning.run.advice import BottleneckAdvisor
from lightning_hetero.lightning.run.display import Display
from lightning_hetero.lightning.run.framework import LightningFramework, TrainerObjects
from lightning_hetero.lightning.run.loading import LoaderManager
from lightning_hetero.lightning.run.local_training import LocalTrainingStep
from lightning_hetero.lightning.run.loop import STAGES, Loop, PlanInUse
from lightning_hetero.lightning.run.recording import TrainerRecordSource
from lightning_hetero.lightning.run.redistribution import StepRedistribution
from lightning_hetero.lightning.run.replica_check import ReplicaCheck
from lightning_hetero.lightning.run.reports import StepExchange
from lightning_hetero.lightning.run.sharding_inputs import TrainerShardingInputs
from lightning_hetero.lightning.run.training import TrainingStep
from lightning_hetero.lightning.standby.constraints import TrainerConstraints
from lightning_hetero.lightning.standby.manager import StandbyManager
from lightning_hetero.lightning.standby.relay import RankZeroRelay
from lightning_hetero.metrics.output_lists import OutputLists
from lightning_hetero.metrics.sync import MetricSync, metrics_in, name_of
from lightning_hetero.monitor.clock import Clock, StepTimer
from lightning_hetero.monitor.gauge import MemoryGauge
from lightning_hetero.monitor.recorder import RunRecorder
from lightning_hetero.monitor.step_timing import StepTiming, duration
from lightning_hetero.monitor.table import sharding_columns
from lightning_hetero.parallel import batchnorm, replicas
from lightning_hetero.parallel.collectives import StepCollectives
from lightning_hetero.parallel.methods import LOCAL_METHODS, SYNC_METHODS
from lightning_hetero.remote.outputs import OutputGatherer


class Run(Stateful):
    """Holds a run's parts. All ranks construct it together once the default group exists, and that blocks.

    Args:
        on_world: Gets the run's groups before anything can fail, so that the caller can close them after an error.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        backend: str,
        membership: Membership,
        on_world: Callable[[World], None] = lambda _: None,
    ) -> None:
        self._trainer, self._settings, self._first_backend = trainer, settings, backend
        self.membership, self.state = membership, StateRegistry()
        self._device = device_for(trainer.strategy.root_device)
        self._device.prepare()
        self._clock, self._garbage = Clock(self._device), GarbageSchedule()
        self.world = World(self._device, settings.timeout, self._clock.waiting, membership.aborter)
        self.world.on_sending = self._clock.sending
        on_world(self.world)
        self.membership.open_world(self.world, backend, self._settings.process_group_backend)
        channel = self.world.channel
        settings.check_agreement(channel.exchange("starting", settings))
        agreement.check_trainer(trainer, channel)
        own = settings.for_slots([membership.quorum.members[membership.quorum.rank].slot])
        (self._cap,), (self._memory_limit,) = own.caps(1), own.memory_limits(1)
        self.step: Step | None = None
        self.step_timings: Sequence[StepTiming] = ()
        """The latest training timings, one for each rank."""
        self.training: TrainingStep | None = None
        self.outputs: OutputGatherer | None = None
        self.collectives = StepCollectives(self.world, self._is_borrowed)
        self.metrics = MetricSync(channel, self._batch_fraction, self._own_metrics)
        self.metrics.on_partial = self._report_partial
        self.summed = settings.loss_reduction == "sum"
        self.reports = StepExchange(trainer, channel, self.metrics, self.summed, self._log_context, membership)
        if any(channel.exchange("starting", trainer.precision_plugin.precision == "16-mixed")):
            restore_float16(trainer)
        self.precision = RankPrecision(trainer.precision_plugin, self._device, channel)
        self.recording = RunRecorder(TrainerRecordSource(trainer, settings.compression), trainer.strategy.add_to_record)
        self.display = Display(trainer, self.world, self.recording.note)
        self._advice = BottleneckAdvisor(trainer, self.world, self.display, settings)
        self.randomness = RngManager(self.world, self._device)
        self.replica_check = ReplicaCheck(trainer, self.world, self.randomness, self.reports, self.display.say)
        self.replica_check.align_buffers = self._align_buffers
        self.loops = {stage: self._make_loop(stage) for stage in STAGES}
        self.loops["train"].on_step_timings = self._record_step_timings
        self.reports.logs.on_unpoolable = self.loops["train"].note_unpoolable
        self.loading = LoaderManager(
            trainer, settings, channel, membership, self.randomness, self.loops, self.display.say
        )
        self.user_state = UserState(TrainerObjects(trainer, lambda: self.loops["train"].loaders), channel)
        self.per_rank = PerRankState(self.user_state, channel)
        self.checkpoint_reader = CheckpointReader(
            self.world, shared=trainer.num_nodes == 1 and not trainer.strategy.has_driver
        )
        self.commits = CommitProtocol(self.world, membership, self.state, self._disconnect, self._connect)
        self.sharding = OptimizerSharding(
            TrainerShardingInputs(trainer), settings, self.commits, self.display.say, self._on_owners
        )
        self._add_resume_and_recovery()
        self._patches = ExitStack()

    def _add_resume_and_recovery(self) -> None:
        """Make the parts that save and restore the others, and register every part that has state."""
        trainer, channel, loop, display = self._trainer, self.world.channel, self.loops["train"], self.display
        progress = Progress(channel, lambda: loop.steps, self._open_window_length)
        accumulators = UserAccumulators(
            channel, self.user_state.model_and_callbacks, display.warn_partial_attributes, self.membership.has_driver
        )
        variables = Variables(self.user_state.objects, channel, patches.setting_holders(trainer))
        is_pinned = self._settings.shares is not None
        constraints = TrainerConstraints(
            trainer,
            self.world,
            self.membership,
            loop,
            self.loading,
            self.user_state,
            variables,
            self.metrics,
            self.sharding,
            is_pinned,
        )
        payload = partial(SYNC_METHODS[self._settings.compression].bytes_per_step, trainer.lightning_module)
        self.selector = SubsetSelector(
            self.world, self.membership, constraints, lambda: display.labels, payload, display.say
        )
        if self.membership.survives:
            self.state.register(accumulators=accumulators)
        self.state.register(
            **self.loops,
            randomness=self.randomness,
            drift=self.replica_check.drift,
            per_rank=self.per_rank,
            metrics=self.metrics,
            reports=self.reports,
            progress=progress,
            loading=self.loading,
            sharding=self.sharding,
            constraints=constraints,
            selector=self.selector,
            recording=self.recording,
            run=self,
        )
        epoch = EpochState(trainer, channel, loop, self.per_rank, self.metrics)
        self.resume = ResumeManager(trainer, self.state, progress, self.loading, self.randomness, epoch)
        in_flight = self.sharding.broadcasts.in_flight
        savepoints = Savepoints(trainer, self.state, loop, self.user_state, self._abandon_step, in_flight)
        transfer = StateTransfer(trainer, self.commits, self.per_rank, self.loading, epoch, self.sharding, variables)
        self.recovery = RecoveryManager(
            trainer,
            self.commits,
            savepoints,
            transfer,
            self.selector,
            constraints,
            accumulators,
            self.loading,
            self.reports,
            self.sharding,
        )
        self.own_attributes = transfer.own
        self.state.register(own_attributes=transfer.own)
        self.recovery.end_epoch = self.end_epoch
        self.standby: StandbyManager | None = None
        if isinstance(self.membership, JobMembership):
            relay = RankZeroRelay(trainer, self.membership, display.show, self.recording.add)
            display.show, self.recording.add = relay.show, relay.record
            self.standby = self.recovery.standby = StandbyManager(
                trainer,
                self.commits,
                self.selector,
                constraints,
                transfer,
                self.loading,
                self.reports,
                relay,
                self.recovery.adapt_to_ranks,
            )

    @contextmanager
    def active(self, listener: HookListener) -> Iterator[None]:
        """Apply the patches for the length of the run. All ranks enter and leave together, and both block.

        After an exception the process groups are left open, since closing one waits for its pending work.
        """
        trainer, enter = self._trainer, self._patches.enter_context
        with self._patches:
            self._patches.callback(self._flush_record)
            self._patches.callback(self._release)
            enter(self._garbage.active())
            enter(patches.intercept(trainer, listener))
            enter(patches.intercept_loops(trainer, self.recovery))
            enter(patches.intercept_resume(trainer, self.resume))
            enter(self.precision.applied())
            enter(patches.intercept_gradients(trainer.precision_plugin, self.sharding.gradients))
            if isinstance(trainer.accelerator, HeteroAcceleratorMixin) and self._device.kind == "cpu":
                enter(patches.hide_cuda())
            enter(patches.intercept_logging(trainer, self.reports.log, self.reports.read_back))
            enter(patches.intercept_metrics(self.metrics))
            enter(patches.shield_loader_workers())
            enter(patches.intercept_collectives(self.world.guard))
            self.randomness.broadcast_state()
            module = trainer.lightning_module
            if not trainer.strategy.has_driver:
                replicas.copy_plain_arrays(self.world, module)
            enter(patches.add_no_sync(module))
            distributed_metrics = self.metrics.distributed(self.membership.is_joining)
            has_driver = trainer.strategy.has_driver
            with distributed_metrics if has_driver else nullcontext():
                self.outputs = (
                    OutputGatherer(self.user_state, self.world.channel, self.display.say) if has_driver else None
                )
                yield
                if self.outputs and self.world.size > 1:
                    self.outputs.join()
            self.randomness.seed_shared()
            self.randomness.broadcast_state()
            self.randomness.reseed_if_seeded_by_rank()
        self.world.close(destroy=not trainer.strategy.has_driver)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Have the ranks that sit out raise an error too, if all the others raise it."""
        try:
            yield
        except BaseException as error:
            self.sharding.on_error()
            if self.standby:
                self.standby.on_error(error)
            raise

    def end_step(self) -> None:
        assert self.step is not None
        self.metrics.end_step()
        self.loop.end_step(self.step)
        self.step = None

    def end_epoch(self) -> None:
        """End a step whose ``on_train_batch_start`` has ended the epoch, and report any open window. May block."""
        if self.step is not None:
            self.end_step()
            self.resume.progress.position.finished = True
        if self.training:
            self.training.abandon_window()

    def _disconnect(self) -> None:
        """Give the strategy this process's new rank and world size, once the old groups have been destroyed."""
        self.sharding.broadcasts.abandon()
        self.world.clear_groups()
        if self.training:
            self.training.buffers.reset()
        self._trainer.strategy.apply_quorum(self.membership)

    def _connect(self) -> None:
        backend = choose_backend(self._settings.process_group_backend, self.membership.quorum.places)
        if self.standby and (backend, self._first_backend) == ("gloo", "bridge"):
            backend = "bridge"  # Gloo would listen at the address for other nodes, and it authenticates no one.
        self.membership.connect(backend, self._settings.timeout)
        self.membership.open_world(self.world, backend, self._settings.process_group_backend)

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._label_ranks()
        self.display.update_progress_bar()
        for loss in self.membership.take_losses():
            self.display.say(loss)

    def _abandon_step(self) -> None:
        self.step = None
        for loop in self.loops.values():
            loop.abandon_step()
        self.loops["validation"].lists.rollback()

    def _own_metrics(self) -> dict[str, Metric]:
        return metrics_in([self._trainer.lightning_module, *self._trainer.callbacks])

    def _open_window_length(self, together: bool) -> int:
        """Return the length of the accumulation window if one is open whose gradients cannot be saved, or else 1."""
        is_unsaved = self.training and self.training.mid_window and (self.training.takes_local_steps or not together)
        return int(self._trainer.accumulate_grad_batches) if is_unsaved else 1

    def setup_model(self, sync_batchnorm: bool, fitting: bool) -> None:
        """Copy rank 0's model, once it is on its device, and set up training. All ranks call this, and it blocks."""
        module = self._trainer.lightning_module
        if self._memory_limit:
            self._patches.enter_context(self._device.memory_limit(self._memory_limit))
        self._label_ranks()
        replicas.refuse_ignored_parameters(module)
        replicas.copy_from_rank_zero(self.world, replicas.named_parameters(module, ()) | replicas.named_buffers(module))
        replicas.copy_non_persistent_buffers(self.world, module)
        has_peers = self.world.size > 1 or self.membership.survives
        synchronised = has_peers and (sync_batchnorm or batchnorm.has_sync_batchnorm(module))
        if synchronised:
            self._patches.enter_context(patches.synchronise_batchnorm(self.collectives, lambda: self.step is not None))
        self.loading.syncs_batchnorm, loop = synchronised, self.loops["train"]
        loop.caller.is_manual = not module.automatic_optimization
        if loop.caller.is_manual:
            loop.inspector.add_shared_findings(Findings(single_call=Obstacle("optimization is manual")))
        elif (sync_batchnorm and batchnorm.has_batchnorm(module)) or batchnorm.has_sync_batchnorm(module):
            loop.inspector.add_shared_findings(Findings(single_call=SYNCHRONISED))
        if fitting:
            cap = min(filter(None, self._settings.caps(1)), default=None)
            methods, kind = (
                (LOCAL_METHODS, LocalTrainingStep) if self._settings.has_local_steps else (SYNC_METHODS, TrainingStep)
            )
            sync = self.sharding.sync = methods[self._settings.compression](self.world, self.commits.atomically)
            training = self.training = self.recovery.training = kind(
                self._trainer,
                sync,
                self.collectives,
                loop,
                self.reports,
                StepRedistribution(loop, self.reports, cap, self.membership.may_change, self._on_split_method),
                on_gradients=self.recovery.on_gradients,
                on_closure_again=self.recovery.on_closure_again,
                sync_batchnorm=synchronised,
            )
            if isinstance(training, LocalTrainingStep):
                self._connect_local_steps(training)
            self.state.register(training=training, sync=sync)
            if self.standby:
                self.standby.training = self.training
        self.randomness.reseed_if_seeded_by_rank()

    def _connect_local_steps(self, training: LocalTrainingStep) -> None:
        fixed = None if self._settings.local_steps == "auto" else int(self._settings.local_steps)

        def on_new_length(steps: int, before: int) -> None:
            self.recording.note(f"a round has {steps} step(s)", "plan")
            if 1 in (steps, before):
                self.replica_check.drift.must_resync = True
                self.selector.restart_timing()
                self.display.say_local_steps(steps, is_fixed=bool(fixed))

        training.set_up(RoundLength(fixed), on_new_length)
        self.loading.takes_local_steps = self.display.takes_local_steps = lambda: training.takes_local_steps
        self.replica_check.shares_optimizer_state = lambda: not training.takes_local_steps
        self.recording.steps_per_round = self._advice.steps_per_round = lambda: training.steps_per_round

    @property
    def plan(self) -> Plan | None:
        """The running loop's plan, or the training plan outside any loop."""
        steps = self.loop.steps or self.loops["train"].steps
        if self.step is not None:
            return self.step.plan
        if self.standby and self.standby.last_plan and steps is self.loops["train"].steps:
            return self.standby.last_plan
        return steps.plan() if steps else None

    def checkpoint(self, together: bool) -> dict[str, Any]:
        """Return the strategy's checkpoint state. If all ranks call this ``together``, it blocks and is complete."""
        if together and self.step and self.loop.stage == "train" and self.training and not self.training.in_step:
            self.training.report_pending()
            self.reports.exchange("saving a checkpoint", None)
        return self.resume.state(together)

    def run_step(self, batch: Any, run: Callable[[Any], Any]) -> Any:
        """Run this rank's share of the step, or in training its first micro-batch. May block for the other ranks.

        Args:
            batch: The fetched batch, after Lightning's transfer hooks.
            run: The user's step.
        """
        step, loop = self.step, self.loop
        assert step is not None
        loop.caller.function = StepFunction(partial(loop.framework.prepare, step), run)
        hooks_are_new = loop.framework.after_start_hooks(batch)
        if loop.stage != "train" or not self.training:
            return loop.evaluate(step, batch)
        if self.training.starts_window and self.training.weights_in_sync:
            self.replica_check.before_forward(loop)
        self.randomness.leave_shared()
        return self.training.training_step(batch, hooks_are_new)

    def closure(self, closure: Callable[[], Any]) -> Any:
        """Run an optimizer's closure on all ranks, which blocks. Only inside it do the ranks' random numbers differ."""
        assert self.training is not None
        self.randomness.seed_per_rank()
        loss = self.training.closure(closure)
        self.world.wait_for_nccl()
        self.sharding.before_update()
        self.recovery.is_applying = True
        self.randomness.seed_shared()
        return loss

    @property
    def seconds_between_exchanges(self) -> float:
        """The time for which this rank may train without noticing that another has failed."""
        steps = self.training.steps_per_round if self.training else 1
        return steps * duration(self.step_timings) if self.step_timings else 0.0

    @property
    def call(self) -> StepCall | None:
        """The call of the user's step that is running."""
        return self.loop.caller.running if self.step else None

    def gather(self, tensor: torch.Tensor, sync_grads: bool) -> torch.Tensor:
        return self.commits.atomically(lambda: self.collectives.gather(tensor, sync_grads))

    @property
    def loop(self) -> Loop:
        return self.loops[patches.stage_of(self._trainer)]

    def _align_buffers(self) -> None:
        if self.training and not self.training.is_unreported:
            self.training.buffers.broadcast_all()

    def _label_ranks(self) -> None:
        slots, keeps_numbers = self.membership.quorum.slots, not self.membership.has_driver
        number = slots[self.world.rank] if keeps_numbers else self.world.rank
        self.display.label_ranks(number, self.precision.name, self.selector.absent_labels, may_repeat=keeps_numbers)
        self.recording.set_ranks(self.display.labels, slots, self.world.backend, self.selector.absences)

    def _is_borrowed(self) -> bool:
        """Return whether the current batch, or outside a step an entry in the user's output lists, is borrowed."""
        return not self._log_context()[0].samples if self.step else self.loop.lists.holds_placeholder

    def _log_context(self) -> tuple[LogContext, StepCall | None]:
        step, call = self.step, self.call
        if step is None:
            return LogContext(self.loop.seen), None
        own = (call.samples, call.batch, call.part) if call else (step.count, step.micro_batches[0].portion.number, 0)
        return LogContext(own[0], True, step.loader_idx, step.position, *own[1:], step.loader_batches), call

    def _batch_fraction(self) -> float | None:
        """Return the fraction of the global batch that this call or step has, or ``None`` if it has no samples."""
        samples = self._log_context()[0].samples
        return samples / self.step.total if self.step and samples else None

    def _make_loop(self, stage: str) -> Loop:
        trainer = self._trainer

        def owners() -> list[object]:
            # In training, callbacks' lists tend to hold figures about the step and not about samples.
            callbacks = [] if stage == "train" else [each for each in trainer.callbacks if not patches.is_stock(each)]
            return [trainer.lightning_module, *callbacks]

        lists = OutputLists(owners)
        framework = LightningFramework(trainer, stage, self.randomness, self.state, lists)
        caller, timer = StepCaller(self.world, framework, self.summed), StepTimer(self._clock)
        gauge = MemoryGauge(self._device, self._memory_limit)
        loop = Loop(stage, framework, caller, self._cap, timer, gauge, lists, self.reports, self._garbage)

        def on_borrowing(borrowed: bool) -> None:
            loop.lists.start_step(borrowed)
            self.metrics.start_step(borrowed)

        loop.on_borrowing = on_borrowing
        return loop

    def _record_step_timings(self, planned: PlanInUse, step_timings: Sequence[StepTiming]) -> None:
        self.step_timings = step_timings
        self.display.record(planned.plan, step_timings)
        self.recording.record(planned.plan, planned.balancer, step_timings)
        self._advice.record(step_timings)
        if planned.balancer:
            self._advice.report_caps(planned.balancer, self.loops["train"].inspector.obstacle)
        self.selector.record(step_timings)
        if self.training:
            self.training.record(step_timings)

    def _on_split_method(self) -> None:
        loop = self.loops["train"]
        assert loop.steps is not None
        self.recovery.exclude_unneeded_cpus()
        self.display.start(loop.steps.cursors[0].splitter, loop.inspector.findings.has_loss_weight)

    def _report_partial(self, metric: Metric) -> None:
        self.display.warn_partial_metric(name_of(metric, self._own_metrics()))

    def _on_owners(self, available: Sequence[int], owned: Sequence[int]) -> None:
        self.display.add_columns(sharding_columns(available, owned))
        self.recording.set_owners(owned)

    def _flush_record(self) -> None:
        # A worker's failure may be that its driver, which holds the record, is gone.
        if not self._trainer.strategy.has_driver:
            self.recording.flush()

    def _release(self) -> None:
        for loop in self.loops.values():
            loop.close()
        if self.training:
            self.training.close()
        if self.standby:
            self.standby.close()
        self.sharding.close()
