"""These functions read and correct a Trainer's private state."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

Trainer = Any
"""The type stands for a ``Trainer`` of either `lightning` or `pytorch_lightning`."""

STAGES = {
    "train": "train",
    "sanity_check": "validation",
    "validate": "validation",
    "test": "test",
    "predict": "predict",
}


def module(owner: object, name: str) -> Any:
    """Import the submodule ``name`` from the Lightning package that ``owner`` belongs to."""
    return import_module(f"{'pytorch_lightning' if _is_legacy(owner) else 'lightning.pytorch'}.{name}")


def our_classes(owner: object) -> Any:
    """Import the module that has `HeteroStrategy` and `HeteroAccelerator` for ``owner``'s Lightning package."""
    return import_module("lightning_hetero.pytorch_lightning" if _is_legacy(owner) else "lightning_hetero")


def _is_legacy(owner: object) -> bool:
    kind = owner if isinstance(owner, type) else type(owner)
    return any(cls.__module__.startswith("pytorch_lightning.") for cls in kind.__mro__)


def is_stock(value: object) -> bool:
    """Return whether Lightning itself defines this callback or hook."""
    return str(getattr(value, "__module__", "")).startswith(("lightning.", "pytorch_lightning."))


def is_tuner_exit(error: BaseException) -> bool:
    """Return whether this is the exception with which Lightning's Tuner ends a successful call."""
    return type(error).__name__ == "_TunerExitException"


def stage_of(trainer: Trainer) -> str:
    """Return the running loop's name as its hooks spell it: "train", "validation", "test" or "predict"."""
    return STAGES[trainer.state.stage.value] if trainer.state.stage else "train"


def step_plateau_schedulers(trainer: Trainer, monitored: dict[str, float]) -> None:
    """Put ``monitored`` in ``callback_metrics``, and step the per-epoch ``ReduceLROnPlateau`` schedulers."""
    trainer._logger_connector._callback_metrics.update({name: torch.tensor(each) for name, each in monitored.items()})
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def restore_callbacks(trainer: Trainer) -> None:
    """After a resume, put Lightning's own callbacks in the state that an uninterrupted run would have."""
    callbacks = module(trainer, "callbacks")
    for callback in trainer.callbacks:
        if isinstance(callback, callbacks.ModelCheckpoint) and (every := callback._every_n_train_steps):
            # The callback would save this step again inside the next window, and so change the order of its sum.
            callback._last_global_step_saved = trainer.global_step // every * every


@contextmanager
def in_hook(model: Any, name: str) -> Iterator[None]:
    """Make ``self.log`` attribute its values to the hook ``name``."""
    before = model._current_fx_name
    vars(model)["_current_fx_name"] = name
    try:
        yield
    finally:
        vars(model)["_current_fx_name"] = before


def writes_logs_now(trainer: Trainer) -> bool:
    """Return whether Lightning sends this training step's values to the loggers."""
    accumulating = trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()
    return bool(not accumulating and (trainer._logger_connector.should_update_logs or trainer.fast_dev_run))


def logging_step(trainer: Trainer) -> int:
    """Return the step number under which Lightning sends training values to the loggers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def batches_done(trainer: Trainer) -> int:
    """Return how many batches of this epoch precede the one about to be fetched."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def is_compiled(model: Any) -> bool:
    parts = (hasattr(part, "_orig_mod") or part._compiled_call_impl is not None for part in model.modules())
    return model._compiler_ctx is not None or any(parts)


def validation_interval_elapsed(trainer: Trainer) -> bool:
    """Return whether a time-based ``val_check_interval`` has passed on this rank's clock."""
    interval = getattr(trainer, "_val_check_time_interval", None)
    return interval is not None and time.monotonic() - trainer._last_val_time >= interval


def deliver_sigterm(trainer: Trainer) -> None:
    """Make Lightning stop at the end of this step, as after a SIGTERM."""
    trainer._signal_connector.received_sigterm = True


def requeue(trainer: Trainer) -> None:
    """Save a checkpoint and requeue the SLURM job. All ranks call it together, and block until the save ends."""
    signals = trainer._signal_connector
    type(signals)._slurm_sigusr_handler_fn.__wrapped__(
        signals, trainer.strategy.cluster_environment.requeue_signal, None
    )


def predictions(trainer: Trainer) -> list[list[Any]] | None:
    """Return each loader's outputs that ``predict`` is about to return, or ``None`` if it returns none."""
    return trainer.predict_loop._predictions if trainer.predict_loop.return_predictions else None
