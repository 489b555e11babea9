"""These patches resume a fit inside an epoch, at the exact point at which its checkpoint was saved.

Lightning infers that point from its counters. It skips the epoch's start hooks, a validation that was due, and the end
of an epoch whose last batch was done. Here the epoch starts like any other, and the counters are then advanced.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, Protocol

import torch
from torchmetrics import Metric

from lightning_hetero.lightning.patches.batches import call_user_hooks
from lightning_hetero.lightning.patches.state import Trainer, module
from lightning_hetero.lightning.patches.wrapping import wrapped

_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_PRIVATE = {"_current_fx_name", "_param_requires_grad_state", "_metric_attributes", "_compiler_ctx", "_trainer"}
_PRIVATE |= {"_device", "_dtype", "_hparams_initial", "_fabric", "_fabric_optimizers", "trainer", "log", "log_dict"}


class ResumePoint(Protocol):
    """A resume point is the position in a fit at which a checkpoint was saved."""

    epoch: int
    batches: int
    finished: bool
    pending: str


class Resumer(Protocol):
    @property
    def point(self) -> ResumePoint | None:
        """Return the point if the fit resumes inside an epoch, and ``None`` otherwise or after `finish_restoring`."""

    def starting_epoch(self) -> int | None:
        """Return the epoch to start with, once only, if the fit resumes from this strategy's checkpoint."""

    def finish_restoring(self) -> None:
        """Restore the remaining state, after the epoch's start hooks have run."""


@contextmanager
def intercept_resume(trainer: Trainer, resumer: Resumer) -> Iterator[None]:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def is_done(original: Callable[[Any], bool], loop: Any) -> bool:
        return not (loop is fit_loop and (point := resumer.point) and (point.pending or point.finished)) and original(
            loop
        )

    def start_fit(original: Callable[[Any], None], loop: Any) -> None:
        if loop is fit_loop and (epoch := resumer.starting_epoch()) is not None:
            for each in (fit_loop, epoch_loop, epoch_loop.val_loop):
                each.on_iteration_done()
            _fill_tracker(fit_loop.epoch_progress.total, epoch)
            _fill_tracker(fit_loop.epoch_progress.current, epoch)
        original(loop)

    def start_epoch(original: Callable[[Any], None], loop: Any) -> None:
        if loop is not epoch_loop or not (point := resumer.point):
            return original(loop)
        batches = loop.batch_progress
        _fill_tracker(batches.total, batches.total.ready - batches.current.ready + point.batches)
        _fill_tracker(batches.current, point.batches)
        batches.is_last_batch = point.finished
        loop.scheduler_progress.reset_on_restart()
        loop.automatic_optimization.optim_progress.reset_on_restart()
        resumer.finish_restoring()
        if point.pending:
            loop._skip_next_val = point.pending != "validation"
            loop.on_advance_end(fit_loop._data_fetcher)
        return None

    with (
        # At `max_steps`, Lightning would stop before the resumed epoch's validation and end hooks.
        wrapped(type(fit_loop), "done", is_done),
        # Lightning's restart flags would make it skip the epoch's start hooks.
        wrapped(type(fit_loop), "reset", start_fit),
        # With those flags cleared, Lightning would zero the batch counters and skip a validation that was due.
        wrapped(type(epoch_loop), "reset", start_epoch),
    ):
        yield


def repeat_start_hooks(trainer: Trainer, epoch: int) -> None:
    """Call the ``on_train_epoch_start`` hooks that the user has written, as if ``epoch`` were starting."""
    current = trainer.fit_loop.epoch_progress.current
    before = dict(vars(current))
    _fill_tracker(current, epoch)
    try:
        call_user_hooks(trainer, "on_train_epoch_start")
    finally:
        vars(current).update(before)


def reload_epochs(trainer: Trainer) -> tuple[float, float]:
    """Return the epochs in which the training and the validation loaders were last requested."""
    return trainer.fit_loop._last_train_dl_reload_epoch, trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def reload_loaders(trainer: Trainer, epochs: tuple[float, float], with_training: bool) -> None:
    """Request the loaders again as if in ``epochs``. Training loaders that restore their own state are kept."""
    loop, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    current, stage = loop.epoch_progress.current, trainer.state.stage
    before = dict(vars(current))
    try:
        if with_training and not any(hasattr(each, "load_state_dict") for each in loop._combined_loader.flattened):
            _fill_tracker(current, int(epochs[0]))
            loop._combined_loader = None
            loop.setup_data()
        if epochs[1] >= 0:
            _fill_tracker(current, int(epochs[1]))
            validation._combined_loader, trainer.validating = None, True
            validation.setup_data()
    finally:
        vars(current).update(before)
        trainer.state.stage = stage
    loop._last_train_dl_reload_epoch = epochs[0]


def correct_counters(checkpoint: dict[str, Any], inside: ResumePoint | None) -> None:
    """Correct a loaded checkpoint's loop counters in memory, before Lightning restores them.

    Lightning counts an epoch that was stopped half-way as finished. With another strategy's checkpoint and
    ``max_steps``, it also carries a finished epoch's batch count into the next epoch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if inside:
        for counter in (epochs["total"], epochs["current"]):
            counter.update(ready=inside.epoch + 1, started=inside.epoch + 1)
            counter.update(processed=inside.epoch, completed=inside.epoch)
    elif epochs["current"]["processed"] == epochs["current"]["started"]:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def was_saved_before_validation(checkpoint: dict[str, Any]) -> bool:
    """Return whether Lightning's counters show a save in ``on_train_batch_end`` or in an unfinished validation."""
    loop = checkpoint["loops"]["fit_loop"]
    batches, validated = loop["epoch_loop.batch_progress"]["total"], loop["epoch_loop.val_loop.batch_progress"]["total"]
    return bool(batches["completed"] < batches["processed"] or validated["completed"] < validated["ready"])


def is_lightning_attribute(name: object) -> bool:
    """Return whether Lightning sets an attribute of this name on the user's objects for its own use."""
    return name in _PRIVATE


def training_modes(trainer: Trainer) -> dict[str, bool]:
    """During a validation, return the ``training`` flag that each layer gets back afterwards."""
    return dict(trainer.fit_loop.epoch_loop.val_loop._module_mode.mode) if trainer.validating else {}


def logged_metrics(trainer: Trainer, with_training: bool) -> list[Metric]:
    """Return the torchmetrics objects passed to ``self.log`` in validation, and optionally in training."""
    loop = trainer.fit_loop.epoch_loop
    logged = [*loop.val_loop._results.values(), *(loop._results.values() if with_training else ())]
    return [each.value for each in logged if not each.is_tensor and each.value is not None]


def dump_logged(trainer: Trainer, with_epoch: bool) -> dict[str, Any]:
    """Return ``callback_metrics``, and optionally this epoch's logged training values. All ranks hold the same."""
    latest = trainer._logger_connector._callback_metrics
    return {
        "latest": {name: each.detach() for name, each in latest.items() if isinstance(each, torch.Tensor)},
        "epoch": describe_results(trainer.fit_loop.epoch_loop._results) if with_epoch else {},
    }


def load_logged(trainer: Trainer, logged: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics.update(
        {name: each.to(device) for name, each in logged["latest"].items()}
    )
    if logged["epoch"]:
        load_results(trainer, trainer.fit_loop.epoch_loop._results, logged["epoch"])
        # The logger connector would otherwise reset the values at the first batch that it sees.
        trainer._logger_connector._first_loop_iter = False


def describe_results(results: Any) -> dict[str, Any]:
    """Return the options and state of each logged value as plain data, for `load_results`."""
    described = {}
    for key, value in results.items():
        meta = value.meta
        options = {each.name: getattr(meta, each.name) for each in fields(meta) if each.name != "_sync"}
        state = {name: each for name in _RESULT if not isinstance(each := vars(value).get(name), torch.nn.Module)}
        described[key] = (options | {"reduce_fx": meta.reduce_fx.__name__}, state)
    return described


def load_results(trainer: Trainer, results: Any, described: dict[str, Any]) -> None:
    kinds, device = module(trainer, "trainer.connectors.logger_connector.result"), trainer.strategy.root_device
    moved = partial(module(trainer, "utilities").move_data_to_device, device=device)
    layers = dict(trainer.lightning_module.named_modules())
    results.clear()
    for key, (options, state) in described.items():
        meta = kinds._Metadata(**options)
        if meta.metric_attribute and meta.metric_attribute not in layers:
            continue
        meta.sync = kinds._Sync(kinds._Sync.no_op, _should=True)
        results[key] = kinds._ResultMetric(meta, not meta.metric_attribute).to(device)
        vars(results[key]).update(moved(state))
        if meta.metric_attribute:
            results[key].value = layers[meta.metric_attribute]


def _fill_tracker(tracker: Any, number: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), number))
