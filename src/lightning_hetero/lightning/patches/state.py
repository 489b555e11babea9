"""Reading and correcting a Trainer's private state."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

Trainer = Any
"""A ``Trainer`` of either package."""

STAGES = {
    "train": "train",
    "sanity_check": "validation",
    "validate": "validation",
    "test": "test",
    "predict": "predict",
}


def module(owner: object, name: str) -> Any:
    """The module ``name`` of the copy of Lightning that ``owner`` belongs to."""
    return import_module(f"{'pytorch_lightning' if _is_legacy(owner) else 'lightning.pytorch'}.{name}")


def our_classes(owner: object) -> Any:
    """The module that has this package's classes for that copy."""
    return import_module("lightning_hetero.pytorch_lightning" if _is_legacy(owner) else "lightning_hetero")


def _is_legacy(owner: object) -> bool:
    kind = owner if isinstance(owner, type) else type(owner)
    return any(cls.__module__.startswith("pytorch_lightning.") for cls in kind.__mro__)


def is_stock(value: object) -> bool:
    """Whether a callback or a hook is Lightning's own."""
    return str(getattr(value, "__module__", "")).startswith(("lightning.", "pytorch_lightning."))


def is_tuners_exit(error: BaseException) -> bool:
    """Whether this is how the tuner ends a call that went well."""
    return type(error).__name__ == "_TunerExitException"


def stage_of(trainer: Trainer) -> str:
    """The loop that is running, by the word in its hooks' names."""
    return STAGES[trainer.state.stage.value] if trainer.state.stage else "train"


def step_plateau_schedulers(trainer: Trainer, monitored: dict[str, float]) -> None:
    trainer._logger_connector._callback_metrics.update({name: torch.tensor(each) for name, each in monitored.items()})
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def restore_callbacks(trainer: Trainer) -> None:
    """Put stock callbacks in the state that an unbroken run would have them in."""
    stock = module(trainer, "callbacks")
    for callback in trainer.callbacks:
        if isinstance(callback, stock.ModelCheckpoint) and (every := callback._every_n_train_steps):
            # It would save this step again inside the next window, which changes the order of that window's sum.
            callback._last_global_step_saved = trainer.global_step // every * every


@contextmanager
def in_hook(model: Any, name: str) -> Iterator[None]:
    """Have ``self.log`` file its values under this hook."""
    before = model._current_fx_name
    vars(model)["_current_fx_name"] = name
    try:
        yield
    finally:
        vars(model)["_current_fx_name"] = before


def writes_logs_now(trainer: Trainer) -> bool:
    """Whether Lightning sends this training step's values to the loggers."""
    accumulating = trainer.lightning_module.automatic_optimization and is_accumulating(trainer)
    return bool(not accumulating and (trainer._logger_connector.should_update_logs or trainer.fast_dev_run))


def logging_step(trainer: Trainer) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def batches_done(trainer: Trainer) -> int:
    """The batches of this epoch that came before the one about to be fetched."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def is_compiled(model: Any) -> bool:
    parts = (hasattr(part, "_orig_mod") or part._compiled_call_impl is not None for part in model.modules())
    return model._compiler_ctx is not None or any(parts)


def validation_time_has_come(trainer: Trainer) -> bool:
    """By this rank's own clock."""
    interval = getattr(trainer, "_val_check_time_interval", None)
    return interval is not None and time.monotonic() - trainer._last_val_time >= interval


def deliver_sigterm(trainer: Trainer) -> None:
    """Have Lightning stop at the end of this step."""
    trainer._signal_connector.received_sigterm = True


def requeue(trainer: Trainer) -> None:
    """Have Lightning save a checkpoint and requeue the SLURM job. Called on all ranks together."""
    signals = trainer._signal_connector
    type(signals)._slurm_sigusr_handler_fn.__wrapped__(
        signals, trainer.strategy.cluster_environment.requeue_signal, None
    )


def predictions(trainer: Trainer) -> list[list[Any]] | None:
    """The outputs for each loader that ``predict`` is about to return, if it returns any."""
    return trainer.predict_loop._predictions if trainer.predict_loop.return_predictions else None
