"""These functions prepare a micro-batch as Lightning prepares a batch, and find and call the user's hooks."""

import dis
import inspect
from collections.abc import Sequence
from typing import Any

from torch.utils._pytree import tree_unflatten

from lightning_hetero.lightning.patches.state import Trainer, in_hook, is_stock, module

# A rank that has missed these callbacks' hooks catches up from a checkpoint, and they need rank 0 only to log or save.
_STATE_IN_CHECKPOINT = (
    *("ModelCheckpoint", "EarlyStopping", "Timer", "ProgressBar", "LearningRateMonitor", "DeviceStatsMonitor"),
    *("GradientAccumulationScheduler", "WeightAveraging"),
)
EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")
_READ_NO_WEIGHTS = ("ModelCheckpoint", "Timer", "ProgressBar", "DeviceStatsMonitor", "ThroughputMonitor")


def as_one_batch(combined: Any, batches: Sequence[Any]) -> Any:
    """Combine one batch from each of a ``CombinedLoader``'s loaders, in the structure that the user gave them."""
    return batches[0] if combined._mode == "sequential" else tree_unflatten(list(batches), combined._spec)


def transfer(trainer: Trainer, batches: Sequence[Any], loader_idx: int) -> Any:
    """Combine the loaders' batches, convert their precision, and move them to the device with the transfer hooks."""
    batch = trainer.precision_plugin.convert_input(as_one_batch(trainer._active_loop._combined_loader, batches))
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_idx)


def user_hook_owners(trainer: Trainer, hook: str) -> list[Any]:
    """Return the callbacks, and then the module, whose ``hook`` the user has written."""
    return [each for each in (*trainer.callbacks, trainer.lightning_module) if not is_stock(getattr(each, hook))]


def hook_owners(trainer: Trainer, hooks: Sequence[str]) -> list[Any]:
    """Return the callbacks and the module that have one of ``hooks``, except `_STATE_IN_CHECKPOINT`'s own hooks."""
    callbacks = module(trainer, "callbacks")
    known = tuple(getattr(callbacks, name) for name in _STATE_IN_CHECKPOINT if hasattr(callbacks, name))
    others = [each for each in trainer.callbacks if not isinstance(each, known)]
    users = [each for hook in hooks for each in user_hook_owners(trainer, hook)]
    return users + [each for each in others for hook in hooks if has_hook(each, hook)]


def has_hook(callback: Any, hook: str) -> bool:
    """Return whether a callback overrides ``hook``. Lightning's own callbacks count too."""
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(
        module(callback, "callbacks").Callback, hook
    )


def may_read_weights(trainer: Trainer, hook: str) -> bool:
    """Return whether anything but Lightning's checkpointing, timers and displays has this batch ``hook``."""
    callbacks = module(trainer, "callbacks")
    known = tuple(getattr(callbacks, name) for name in _READ_NO_WEIGHTS)
    others = (each for each in trainer.callbacks if not isinstance(each, known))
    return bool(user_hook_owners(trainer, hook)) or any(has_hook(each, hook) for each in others)


def may_swap_weights(trainer: Trainer, hook: str) -> bool:
    """Return whether a user's ``hook`` or a ``WeightAveraging`` callback could replace the model's weights."""
    averages = (any(kind.__name__ == "WeightAveraging" for kind in type(each).__mro__) for each in trainer.callbacks)
    return bool(user_hook_owners(trainer, hook)) or any(averages)


def hooks_read(trainer: Trainer, hook: str, position: int) -> bool:
    """Return whether a user's ``hook`` reads its argument at ``position``, counted as in the module's signature."""
    model = trainer.lightning_module
    return any(
        _mentions(getattr(each, hook), position + 2 * (each is not model)) for each in user_hook_owners(trainer, hook)
    )


def _mentions(function: Any, position: int) -> bool:
    """Return whether the function's bytecode loads its argument at ``position``, or ``True`` if that is unknown."""
    position += inspect.ismethod(function)
    if (code := getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)) is None:
        return True
    name = code.co_varnames[position] if position < code.co_argcount else inspect.getargs(code).varargs
    mentioned = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    if name in code.co_cellvars or "locals" in code.co_names:
        return True
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in mentioned)


def call_user_hooks(trainer: Trainer, hook: str, *args: Any) -> None:
    model = trainer.lightning_module
    with in_hook(model, hook):
        for owner in user_hook_owners(trainer, hook):
            getattr(owner, hook)(*(args if owner is model else (trainer, model, *args)))


def validation_follows(trainer: Trainer) -> bool:
    """Return whether Lightning will validate after the training step that is ending."""
    return bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))
