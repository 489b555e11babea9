"""Taking a fit up inside an epoch, at the very point at which its checkpoint was saved.

Lightning works that point out from its counters, and passes over the epoch's start hooks, a validation that was due
and the end of an epoch whose last batch was done. Here it starts the epoch as any other, and is then moved on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, Protocol

import torch
from torchmetrics import Metric

from lightning_hetero.lightning.patches.batches import call_users_hooks
from lightning_hetero.lightning.patches.state import Trainer, module
from lightning_hetero.lightning.patches.wrapping import wrapped

_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_PRIVATE = {"_current_fx_name", "_param_requires_grad_state", "_metric_attributes", "_compiler_ctx", "_trainer"}
_PRIVATE |= {"_device", "_dtype", "_hparams_initial", "_fabric", "_fabric_optimizers", "trainer", "log", "log_dict"}


class ResumePoint(Protocol):
    """Where a checkpoint was saved."""

    epoch: int
    batches: int
    finished: bool
    pending: str


class Resumer(Protocol):
    @property
    def point(self) -> ResumePoint | None:
        """Set until `finish_restoring`, if the fit resumes inside an epoch."""

    def starting_epoch(self) -> int | None:
        """The epoch to start with, once, if the fit resumes from a checkpoint of ours."""

    def finish_restoring(self) -> None:
        """Called after the epoch's start hooks."""


@contextmanager
def intercept_resume(trainer: Trainer, resumer: Resumer) -> Iterator[None]:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def is_done(stock: Callable[[Any], bool], loop: Any) -> bool:
        # Even at `max_steps`, the epoch has yet to end.
        return not (loop is fit_loop and (point := resumer.point) and (point.pending or point.finished)) and stock(loop)

    def start_fit(stock: Callable[[Any], None], loop: Any) -> None:
        if loop is fit_loop and (epoch := resumer.starting_epoch()) is not None:
            for each in (fit_loop, epoch_loop, epoch_loop.val_loop):
                each.on_iteration_done()
            _set_counters(fit_loop.epoch_progress.total, epoch)
            _set_counters(fit_loop.epoch_progress.current, epoch)
        stock(loop)

    def start_epoch(stock: Callable[[Any], None], loop: Any) -> None:
        if loop is not epoch_loop or not (point := resumer.point):
            return stock(loop)
        batches = loop.batch_progress
        _set_counters(batches.total, batches.total.ready - batches.current.ready + point.batches)
        _set_counters(batches.current, point.batches)
        batches.is_last_batch = point.finished
        loop.scheduler_progress.reset_on_restart()
        loop.automatic_optimization.optim_progress.reset_on_restart()
        resumer.finish_restoring()
        if point.pending:
            loop._skip_next_val = point.pending != "validation"
            loop.on_advance_end(fit_loop._data_fetcher)
        return None

    with (
        wrapped(type(fit_loop), "done", is_done),
        wrapped(type(fit_loop), "reset", start_fit),
        wrapped(type(epoch_loop), "reset", start_epoch),
    ):
        yield


def repeat_start_hooks(trainer: Trainer, epoch: int) -> None:
    """Call the ``on_train_epoch_start`` hooks that the user has written, as if ``epoch`` were starting."""
    current = trainer.fit_loop.epoch_progress.current
    before = dict(vars(current))
    _set_counters(current, epoch)
    try:
        call_users_hooks(trainer, "on_train_epoch_start")
    finally:
        vars(current).update(before)


def reload_epochs(trainer: Trainer) -> tuple[float, float]:
    """Those in which the training and the validation loaders were last asked for."""
    return trainer.fit_loop._last_train_dl_reload_epoch, trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def reload_as_in(trainer: Trainer, epochs: tuple[float, float], with_training: bool) -> None:
    """Ask for the loaders again, as if in these epochs. Loaders that have restored a state of their own are kept."""
    loop, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    current, stage = loop.epoch_progress.current, trainer.state.stage
    before = dict(vars(current))
    try:
        if with_training and not any(hasattr(each, "load_state_dict") for each in loop._combined_loader.flattened):
            _set_counters(current, int(epochs[0]))
            loop._combined_loader = None
            loop.setup_data()
        if epochs[1] >= 0:
            _set_counters(current, int(epochs[1]))
            validation._combined_loader, trainer.validating = None, True
            validation.setup_data()
    finally:
        vars(current).update(before)
        trainer.state.stage = stage
    loop._last_train_dl_reload_epoch = epochs[0]


def correct_counters(checkpoint: dict[str, Any], inside: ResumePoint | None) -> None:
    """In memory, for Lightning to restore.

    It counts an epoch that was stopped half-way as finished. And from another strategy's checkpoint, with ``max_steps``
    it carries a finished epoch's batch count into the next.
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
    """Going by Lightning's counters: in ``on_train_batch_end``, or in a validation that had not ended."""
    loop = checkpoint["loops"]["fit_loop"]
    batches, validated = loop["epoch_loop.batch_progress"]["total"], loop["epoch_loop.val_loop.batch_progress"]["total"]
    return bool(batches["completed"] < batches["processed"] or validated["completed"] < validated["ready"])


def is_lightning_attribute(name: object) -> bool:
    """Whether Lightning keeps an attribute of this name on the user's objects for itself."""
    return name in _PRIVATE


def training_modes(trainer: Trainer) -> dict[str, bool]:
    """Inside a validation, the mode that each layer goes back to afterwards."""
    return dict(trainer.fit_loop.epoch_loop.val_loop._module_mode.mode) if trainer.validating else {}


def logged_metrics(trainer: Trainer, with_training: bool) -> list[Metric]:
    """The metrics that have been given to ``self.log`` in validation, and perhaps in training."""
    loop = trainer.fit_loop.epoch_loop
    logged = [*loop.val_loop._results.values(), *(loop._results.values() if with_training else ())]
    return [each.value for each in logged if not each.is_tensor and each.value is not None]


def dump_logged(trainer: Trainer, with_epoch: bool) -> dict[str, Any]:
    """``callback_metrics``, and what training has logged towards this epoch's values. All ranks hold the same."""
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
        # The first batch that it sees would reset them.
        trainer._logger_connector._first_loop_iter = False


def describe_results(results: Any) -> dict[str, Any]:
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


def _set_counters(tracker: Any, number: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), number))
