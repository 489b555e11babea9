"""Dispatches each of Lightning's hooks to the parts of a run."""

from collections.abc import Callable, Generator
from contextlib import nullcontext
from typing import Any

from lightning_hetero.data.loaders import LoaderKind
from lightning_hetero.data.splitter import SplitMethod
from lightning_hetero.data.step import Step
from lightning_hetero.devices import rng
from lightning_hetero.engine.counter_guard import CounterGuard
from lightning_hetero.engine.findings import Findings, Obstacle, for_collective
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run import agreement
from lightning_hetero.lightning.run.loop import STAGES, Loop
from lightning_hetero.lightning.run.run import Run
from lightning_hetero.metrics.predictions import PredictionGatherer

_BATCH_STARTS = {f"on_{stage}_batch_start" for stage in STAGES}
_BATCH_ENDS = {f"on_{stage}_batch_end" for stage in STAGES}
_TRAINING_BATCH_HOOKS = {"on_train_batch_start", "on_train_batch_end"}
# These hooks handle samples, so their random numbers differ between the ranks.
_SAMPLES_HOOKS = {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"}
_SAMPLES_HOOKS |= _BATCH_ENDS - _TRAINING_BATCH_HOOKS
_EPOCH_ENDS = {f"on_{stage}_epoch_end" for stage in STAGES}
# These hooks run outside steps and can log or ask to stop, so an exchange follows each of them.
_EXCHANGE_HOOKS = (
    _EPOCH_ENDS
    | {f"on_{stage}_{when}" for stage in STAGES[:3] for when in ("start", "epoch_start")}
    | {"on_validation_end"}
)
_LOGS_EACH_STEP = Obstacle("its step logs with on_step=True")


class HookDispatcher:
    """The `HookListener` of a run. Lightning calls it on every rank, and a hook may block for the other ranks.

    Args:
        on_sigterm: Called from the signal handler.
    """

    def __init__(self, trainer: Trainer, run: Run, on_sigterm: Callable[[], None]) -> None:
        self._trainer, self._run, self._on_sigterm = trainer, run, on_sigterm
        self.request_loaders, self.prepare_loader = run.loading.request, run.loading.prepare
        self.open_loaders = run.loading.open
        self._predictions = PredictionGatherer(run.world.channel)
        self._requeued, self._position = False, 0
        self._counter_guard: CounterGuard | None = None
        self._collectives_before = (0, 0)

    @property
    def step(self) -> Step | None:
        return self._run.step

    @property
    def validation_is_due(self) -> bool:
        return self._run.reports.validation_is_due

    @property
    def window_is_open(self) -> bool:
        return bool(self._run.training and self._run.training.is_unreported)

    @property
    def awaits_ranks(self) -> bool:
        return bool(self._run.standby and self._run.standby.awaits_ranks)

    def walk(self, limits: list[int | float] | None) -> Generator[Step]:
        """Yield the steps of one pass over the data. Evaluation gets one for each of this rank's loader batches."""
        run = self._run
        loop, progress, skip = run.loop, run.resume.progress, 0
        steps = loop.steps
        assert steps is not None
        if loop.stage == "train":
            skip = patches.batches_done(self._trainer)
            run.resume.start_epoch(steps, skip, may_repeat=run.membership.may_change)
            run.per_rank.begin(is_possible=not run.loading.fixed_ranks_reason)
            window = self._trainer.accumulate_grad_batches
            steps.cursors[0].idle = (run.per_rank.idle, (skip // window + 1) * window)
        loop.seen = loop.seen if skip else 0
        loop.framework.start_epoch()
        loop.inspector.expire()
        loop.configure_cursors()
        epoch = self._trainer.fit_loop.epoch_progress.current.processed
        seed = rng.derive_seed(
            run.randomness.seed, loop.stage, epoch, 0 if loop.stage == "train" else self._trainer.global_step
        )
        if loop.stage == "train":
            run.replica_check.drift.start_pass()
            self._check_settings()
        else:
            run.replica_check.compare()
            if run.outputs:
                run.outputs.start_evaluation()
            if run.standby and run.selector.absent_labels:
                run.own_attributes.start_evaluation()
        pass_seed = run.randomness.start_pass(loop.stage == "train")
        unreported: Step | None = None
        for number, step in enumerate(steps.walk(limits, seed, pass_seed, skip, progress.position.advance)):
            if number == 0:
                # The first fetch starts the loader's workers, which says nothing about a step.
                loop.abandon_step()
                loop.timer.start()
                if loop.stage == "train":
                    progress.check_order()
            if unreported and unreported.loader_idx != step.loader_idx:
                unreported.last = True
                self._report_evaluation(loop, unreported)
            if loop.stage == "train" and run.standby and run.standby.idle:
                step.cursor.idle, loop.runner.disturbed = (run.standby.idle, step.position + 1), True
            step.assign()
            run.randomness.start_step(pass_seed + step.loader_idx, step.position)
            run.reports.at_own_pace = step.method is SplitMethod.WHOLE_BATCHES
            if loop.stage != "train":
                loop.count(step)
            for own in [step] if loop.stage == "train" else step.steps_by_portion():
                self._start_step(loop, own)
                yield own
                run.randomness.leave_shared()
                loop.timer.start()
            unreported = None if loop.stage == "train" or _ends_together(step) else step
            if unreported and (step.ends_window or step.last):
                self._report_evaluation(loop, step)
                unreported = None
        if loop.stage == "train":
            progress.position.finished = True

    def call_callbacks(self, hook: str, args: tuple[Any, ...], call: Callable[..., None] | None) -> None:
        self._before_callbacks(hook, args)
        if call:
            self._call(hook, args, call)
        if hook in _EPOCH_ENDS:
            self._exchange_logs(hook)

    def call_module(
        self, hook: str, args: tuple[Any, ...], call: Callable[..., Any] | None, then: Callable[..., None] | None
    ) -> Any:
        if hook == "on_validation_model_zero_grad":
            self._run.state.synchronize()  # This hook comes before the validation loop, and takes the parameters.
        output = self._call(hook, args, call) if call else None
        if then:
            then(*args)
        self._after_module(hook)
        return output

    def _call(self, hook: str, args: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        """Call a user's hook, with equal random numbers on all ranks unless it handles samples or starts a batch."""
        run = self._run
        if hook in _BATCH_STARTS:
            with run.randomness.detect_hook_seed():
                return self._call_batch_hook(hook, args, call)
        if hook in _SAMPLES_HOOKS:
            return call(*args)
        with run.randomness.shared_seed():
            return self._call_batch_hook(hook, args, call)

    def _call_batch_hook(self, hook: str, args: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        run = self._run
        if hook not in _TRAINING_BATCH_HOOKS or not (run.step and run.training):
            return call(*args)
        if hook == "on_train_batch_end" and (batch := run.training.replaced_batch):
            # A step that has been split again ends on a different batch from the one that it started with.
            args = (args[0], *batch, *args[2:])
        is_traced = run.step.loss_spans_slices and _hooks_see_samples(run.loops["train"])
        with run.reports.tracing_hook() if is_traced else nullcontext():
            return call(*args)

    def _before_callbacks(self, hook: str, args: tuple[Any, ...]) -> None:
        run = self._run
        if hook in _BATCH_STARTS:
            run.loop.framework.before_start_hooks(*args)
        elif hook == "on_train_batch_end" and run.training and run.step:
            # A local step is complete without the other ranks, and so counts even if the exchange after it fails.
            if not (is_complete := run.training.takes_local_steps):
                run.training.finish(args[0])
            run.recovery.on_step_end()
            run.resume.progress.finish_step(run.step)
            if is_complete:
                run.training.finish(args[0])
        elif hook == "on_train_epoch_start":
            run.randomness.seed_shared()
            run.resume.before_start_hooks()
            run.selector.start_epoch()
        elif hook in _EPOCH_ENDS - {"on_train_epoch_end"}:
            run.own_attributes.end_evaluation()
            if run.outputs:
                run.outputs.end_evaluation()
        elif hook == "on_train_end":
            run.resume.plateau.step_if_due()
            run.replica_check.drift.must_resync = True
            run.replica_check.compare()
            run.display.end_training()
            run.recording.end_training()
        elif hook == "on_train_epoch_end":
            run.end_epoch()
            self._exchange_logs(hook)
            run.resume.progress.position.end_hooks_done = True
            run.resume.plateau.due = run.resume.progress.position.finished
            if run.training:
                run.training.end_epoch()
        if hook in ("on_train_epoch_end", "on_validation_start") and run.training and run.training.weights_in_sync:
            run.commits.atomically(self._align_buffers)

    def _after_module(self, hook: str) -> None:
        run = self._run
        if hook in _BATCH_ENDS and (step := run.step):
            self._finish_step(run.loop, step)
        if hook == "on_train_batch_end" and run.reports.requeue_is_due and not (self._requeued or self.awaits_ranks):
            self._requeued = True
            patches.requeue(self._trainer)
        if hook == "on_train_start" and run.training:
            run.resume.start_training()
        if hook == "on_fit_start":
            run.recording.start()
            run.recovery.start_fit()
        if hook == "on_train_epoch_start":
            run.resume.after_start_hooks()
        if hook in _EXCHANGE_HOOKS:
            self._exchange_logs(hook)
        if hook == "on_validation_epoch_end":
            run.recovery.on_validated()
            position = run.resume.progress.position
            position.pending = position.pending and "step end"
        if hook in _EPOCH_ENDS:
            run.loop.lists.rollback()
        if hook == "on_predict_epoch_end" and (outputs := patches.predictions(self._trainer)) is not None:
            sources = run.loop.steps.sources if run.loop.steps else []
            for index, source in enumerate(sources):
                if source.kind is not LoaderKind.UNSLICED:
                    outputs[index] = self._predictions.gather(index, outputs[index])

    def on_sigterm(self) -> None:
        if self._note_signal("sigterm"):
            self._on_sigterm()

    def on_requeue(self) -> None:
        self._note_signal("requeue")

    def _note_signal(self, name: str) -> bool:
        """Have all ranks act on a signal at the end of a step, and return whether this rank is running that step."""
        run = self._run
        run.reports.note_signal(name)
        return not (run.standby and run.standby.on_signal(name))

    def find_checkpoint(self, find: Callable[[], Any]) -> Any:
        return self._run.checkpoint_reader.find(find)

    def restore_checkpoint(self, restore: Callable[[], None]) -> None:
        with self._run.checkpoint_reader.together():
            restore()
        agreement.check_hyperparameters(self._trainer, self._run.world.channel, bool(self._trainer.ckpt_path))

    def log_step(self, log: Callable[[], None]) -> None:
        if self.window_is_open:
            self._run.reports.defer_logging(self._position)
        else:
            log()

    def before_checkpoint(self) -> None:
        self._run.state.synchronize()
        if self._run.training:
            self._run.training.before_checkpoint()

    def gather_collection(self, data: Any, gather: Callable[[Any], Any], sync_grads: bool) -> Any:
        return self._run.commits.atomically(lambda: self._run.collectives.gather_collection(data, gather, sync_grads))

    def on_plateau_step(self, interval: str) -> None:
        if interval == "epoch":
            self._run.resume.plateau.done()
        else:
            self._run.resume.progress.position.pending = ""

    def _check_settings(self) -> None:
        """Compare the ranks' settings, except among a driver's workers, which are copies of one Trainer."""
        run = self._run
        if not run.membership.has_driver:
            agreement.check_accumulation(self._trainer, run.world.channel)
            if not run.recovery.has_trained:
                agreement.check_optimizers(self._trainer, run.world.channel)

    def _start_step(self, loop: Loop, step: Step) -> None:
        run = self._run
        if run.standby:
            run.standby.check_job()
        loop.load(step)
        run.step, guard, self._position = step, run.world.guard, step.position
        self._collectives_before = (guard.calls, guard.direct_calls)
        loop.timer.loaded()
        loop.on_borrowing(not step.count)
        if loop.stage == "train" and run.training:
            run.training.start(step)
        # Only the hooks' counters need a guard in training: the step's own are known from its dry run.
        hooks_see_samples = step.method is not SplitMethod.WHOLE_BATCHES and (
            loop.framework.hooks_read_batch or loop.inspector.findings.hooks_need_each_step
        )
        is_guarded = 0 in step.sizes and (hooks_see_samples if loop.stage == "train" else _ends_together(step))
        self._counter_guard = CounterGuard(run.user_state) if is_guarded else None

    def _finish_step(self, loop: Loop, step: Step) -> None:
        run, (counter_guard, self._counter_guard) = self._run, (self._counter_guard, None)
        if counter_guard and (loop.stage == "train" or self._found_in_evaluation().has_collective):
            counter_guard.undo_rank_specific(run.world.channel, not step.count)
        elif counter_guard and not step.count:
            counter_guard.undo()
        if loop.stage == "train" and run.training:
            if self.window_is_open:
                run.reports.defer_stop()
                if patches.validation_follows(self._trainer):
                    run.training.report_pending()
            else:
                run.replica_check.close_step()
                if not run.training.mid_window:
                    run.per_rank.end(run.commits.atomically)
                run.display.end_step()
            run.recording.end_step(run.training.take_losses())
        elif _ends_together(step):
            self._report_evaluation(loop, step, self._found_in_evaluation())
        if loop.stage == "predict" and step.count:
            self._predictions.note(step.loader_idx, step.batch_idx, step.portions[0].number)
        run.end_step()

    def _found_in_evaluation(self) -> Findings:
        """Return what the step and its hooks have just done that requires all ranks to run each step together."""
        guard, (calls, direct_calls) = self._run.world.guard, self._collectives_before
        if guard.calls > calls:
            return for_collective(guard.direct_calls > direct_calls)
        return Findings(hooks_need_each_step=_LOGS_EACH_STEP if self._run.reports.logs_each_step else None)

    def _report_evaluation(self, loop: Loop, step: Step, found: Findings | None = None) -> None:
        """Exchange evaluation logs and findings, and split later batches accordingly. Blocks for all ranks."""
        before = loop.inspector.findings
        for each in loop.report(step, found):
            loop.inspector.add_shared_findings(each or before)
        if loop.inspector.findings != before and loop.steps:
            loop.steps.review_splitters(step.position + 1)

    def _align_buffers(self) -> None:
        assert self._run.training is not None
        self._run.training.buffers.broadcast_all()

    def _exchange_logs(self, hook: str) -> None:
        self._run.reports.exchange(f"in {hook}", None)
        if hook in _EPOCH_ENDS:
            # Metrics are computed on first use, which for a progress bar would be on rank 0 alone.
            _ = self._trainer.callback_metrics


def _hooks_see_samples(loop: Loop) -> bool:
    is_kept = loop.framework.has_end_hooks and loop.inspector.effects.keeps_samples
    return bool(loop.inspector.findings.hooks_need_each_step or loop.framework.hooks_read_batch or is_kept)


def _ends_together(step: Step) -> bool:
    """Return whether every rank runs one batch of this evaluation step, so that they can report inside it."""
    return step.method is SplitMethod.EQUAL and step.is_even
