"""Taking a micro-batch through what Lightning does to a batch before the step, and finding the user's batch hooks."""

import dis
import inspect
from collections.abc import Sequence
from typing import Any

from torch.utils._pytree import tree_unflatten

from lightning_hetero.lightning.patches.state import Trainer, in_hook, is_stock, module


def as_one_batch(combined: Any, batches: Sequence[Any]) -> Any:
    """A batch from each of a ``CombinedLoader``'s loaders, in the structure that the user gave those."""
    return batches[0] if combined._mode == "sequential" else tree_unflatten(list(batches), combined._spec)


def transfer(trainer: Trainer, batches: Sequence[Any], loader_idx: int) -> Any:
    batch = trainer.precision_plugin.convert_input(as_one_batch(trainer._active_loop._combined_loader, batches))
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_idx)


def owners_of(trainer: Trainer, hook: str) -> list[Any]:
    """The callbacks, and then the module, whose ``hook`` the user has written."""
    return [each for each in (*trainer.callbacks, trainer.lightning_module) if not is_stock(getattr(each, hook))]


def has_hook(callback: Any, hook: str) -> bool:
    """Whether a callback does anything in ``hook``, be it Lightning's own or the user's."""
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(
        module(callback, "callbacks").Callback, hook
    )


def may_swap_weights(trainer: Trainer, hook: str) -> bool:
    averages = (any(kind.__name__ == "WeightAveraging" for kind in type(each).__mro__) for each in trainer.callbacks)
    return bool(owners_of(trainer, hook)) or any(averages)


def hooks_read(trainer: Trainer, hook: str, position: int) -> bool:
    """Whether a ``hook`` that the user has written mentions its argument at ``position``, counted as in a module's."""
    model = trainer.lightning_module
    return any(_mentions(getattr(each, hook), position + 2 * (each is not model)) for each in owners_of(trainer, hook))


def _mentions(function: Any, position: int) -> bool:
    """True where it cannot be told."""
    position += inspect.ismethod(function)
    if (code := getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)) is None:
        return True
    name = code.co_varnames[position] if position < code.co_argcount else inspect.getargs(code).varargs
    mentioned = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    if name in code.co_cellvars or "locals" in code.co_names:
        return True
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in mentioned)


def call_users_hooks(trainer: Trainer, hook: str, *args: Any) -> None:
    model = trainer.lightning_module
    with in_hook(model, hook):
        for owner in owners_of(trainer, hook):
            getattr(owner, hook)(*(args if owner is model else (trainer, model, *args)))


def validation_follows(trainer: Trainer) -> bool:
    """At the end of a training step."""
    return bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))
