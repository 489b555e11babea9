"""These patches of torch, Python and the model's class each last for one run or one call."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks

from lightning_hetero.comm.bridge import BridgeProcessGroup
from lightning_hetero.comm.guard import CollectiveGuard
from lightning_hetero.lightning.patches.wrapping import replaced, wrapped

# Every name that torch's releases have for a process group's collectives starts with one of these.
_COLLECTIVES = ("all", "_allgather", "barrier", "broadcast", "gather", "reduce", "_reduce_scatter", "scatter")


@contextmanager
def intercept_collectives(guard: CollectiveGuard) -> Iterator[None]:
    """Pass every collective through ``guard``. Users' code calls ``torch.distributed`` directly, which has no hook."""
    with ExitStack() as stack:
        for kind in (dist.ProcessGroup, BridgeProcessGroup):
            for name in [name for name in vars(kind) if name.startswith(_COLLECTIVES)]:
                stack.enter_context(wrapped(kind, name, guard.on_collective))
        yield


@contextmanager
def intercept_uniform_draws(handle: Callable[..., Any]) -> Iterator[None]:
    """Turn Python's and NumPy's uniform draws into ``handle(draw, ...)``. No seed would make them constant."""
    with wrapped(random, "random", handle), wrapped(np.random, "rand", handle), wrapped(np.random, "random", handle):
        yield


@contextmanager
def intercept_parameter_reads(on_read: Callable[[Any], None]) -> Iterator[None]:
    """Show ``on_read`` what is taken from any module. A forward hook would miss a parent's use of a child's weight."""

    def attribute(original: Callable[..., Any], module: torch.nn.Module, name: str) -> Any:
        on_read(value := original(module, name))
        return value

    def named_parameters(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        for name, parameter in original(*args, **kwargs):
            on_read(parameter)
            yield name, parameter

    with (
        wrapped(torch.nn.Module, "__getattr__", attribute),
        wrapped(torch.nn.Module, "named_parameters", named_parameters),
    ):
        yield


def has_compiled_code(model: torch.nn.Module) -> bool:
    """Return whether the model has TorchScript modules, or ``torch.compile`` has run in this process."""
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in model.modules())
    return is_scripted or torch._dynamo.convert_frame.FRAME_COUNTER > 0


def has_step_post_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks or _global_optimizer_post_hooks)


def hide_cuda() -> AbstractContextManager[None]:
    """Keep a CPU rank from using GPU memory: Lightning, optimizers and loaders open a CUDA context if they can.

    ``CUDA_VISIBLE_DEVICES`` cannot do that, since the script must see the same machine on every rank until the run
    starts, and by then CUDA has read the variable.
    """
    return wrapped(torch.cuda, "is_available", lambda _: False)


def add_no_sync(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Give the model DDP's ``no_sync``, which code written for "ddp" calls. Gradients are still summed inside it."""
    return nullcontext() if hasattr(model, "no_sync") else replaced(type(model), "no_sync", staticmethod(nullcontext))


def save_as_cpu_tensors() -> AbstractContextManager[None]:
    """Make ``torch.save`` tag every tensor as on the CPU, so a driver with no GPU can load it and no copy is needed."""
    return replaced(torch.serialization, "location_tag", lambda _: "cpu")


@contextmanager
def intercept_autocast(plugin: Any, autocast: Callable[..., Any], convert_input: Callable[..., Any]) -> Iterator[None]:
    """Wrap two methods of a precision plugin, which may be the user's own and so cannot be swapped for a subclass."""
    with (
        # The plugin would autocast to a dtype in which this rank's device is slow.
        wrapped(type(plugin), "autocast_context_manager", autocast),
        # With autocast off, 16-bit inputs would not match the float32 weights.
        wrapped(type(plugin), "convert_input", convert_input),
    ):
        yield
