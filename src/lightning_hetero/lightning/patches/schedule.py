"""These functions read from a Trainer's private state how many training batches are left before certain events."""

import math
import time

from lightning_hetero.lightning.patches.state import Trainer, batches_done


def batches_until_end(trainer: Trainer) -> float:
    """Return the batches until ``max_steps`` or ``max_epochs``. Without either, that is infinite."""
    limits = [math.inf]
    if trainer.max_steps >= 0:
        limits.append(_batches_in(trainer, trainer.max_steps - trainer.global_step))
    if trainer.max_epochs >= 0 and math.isfinite(per_epoch := trainer.num_training_batches):
        limits.append((trainer.max_epochs - trainer.current_epoch) * per_epoch - batches_done(trainer))
    return min(limits)


def batches_until_boundary(trainer: Trainer, batch_seconds: float) -> float:
    """Return the batches until the epoch's end, a validation or a checkpoint, if each takes ``batch_seconds``."""
    limits = [trainer.num_training_batches - batches_done(trainer), batches_until_checkpoint(trainer, batch_seconds)]
    loop = trainer.fit_loop.epoch_loop
    if loop._should_check_val_epoch():
        if (interval := getattr(trainer, "_val_check_time_interval", None)) is not None:
            limits.append(_batches_before(trainer._last_val_time + interval, batch_seconds))
        elif math.isfinite(every := trainer.val_check_batch):
            done = loop.total_batch_idx + 1 if trainer.check_val_every_n_epoch is None else batches_done(trainer)
            limits.append(every - done % every)
    return float(min(limits))


def batches_until_checkpoint(trainer: Trainer, batch_seconds: float) -> float:
    """Return the batches up to and including the one after which a ``ModelCheckpoint`` saves inside the epoch."""
    limits = [math.inf]
    for callback in trainer.checkpoint_callbacks:
        if every := getattr(callback, "_every_n_train_steps", 0):
            limits.append(_batches_in(trainer, every - trainer.global_step % every))
        if interval := getattr(callback, "_train_time_interval", None):
            limits.append(_batches_before(callback._last_time_checked + interval.total_seconds(), batch_seconds))
    return min(limits)


def plateau_intervals(trainer: Trainer) -> list[int]:
    """Return the batches between two steps of each ``ReduceLROnPlateau`` that steps inside an epoch."""
    return [e.frequency for e in trainer.lr_scheduler_configs if e.reduce_on_plateau and e.interval == "step"]


def needs_logged_values(trainer: Trainer) -> bool:
    """Return whether the latest optimizer step is the last, or one after which a checkpoint or a plateau is judged."""
    if any(batches_done(trainer) % each == 0 for each in plateau_intervals(trainer)):
        return True
    intervals = filter(None, (getattr(each, "_every_n_train_steps", 0) for each in trainer.checkpoint_callbacks))
    return trainer.global_step == trainer.max_steps or any(trainer.global_step % each == 0 for each in intervals)


def will_set_up_loaders(trainer: Trainer) -> bool:
    """Return whether the fit will call a dataloader hook again, or for the first time."""
    lacks_validation = trainer.enable_validation and trainer.fit_loop.epoch_loop.val_loop._combined_loader is None
    return bool(trainer.reload_dataloaders_every_n_epochs or lacks_validation)


def has_timed_checkpoint(trainer: Trainer) -> bool:
    return any(getattr(each, "_train_time_interval", None) for each in trainer.checkpoint_callbacks)


def _batches_in(trainer: Trainer, steps: int) -> float:
    """Return the batches for ``steps`` of ``global_step``, which under manual optimization counts every optimizer."""
    if trainer.lightning_module.automatic_optimization:
        return float(steps * trainer.accumulate_grad_batches)
    usual = math.ceil(trainer.global_step / max(trainer.fit_loop.epoch_loop.total_batch_idx + 1, 1))
    return steps / max(len(trainer.optimizers), int(usual), 1)


def _batches_before(deadline: float, batch_seconds: float) -> float:
    left = deadline - time.monotonic()
    return 0.0 if left <= 0 else left / batch_seconds if batch_seconds else math.inf
