"""These patches of Fabric last for one run, and this module holds every use of Fabric's private names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric, wrappers
from lightning.fabric import fabric as fabric_module
from lightning.fabric.strategies.strategy import _BackwardSyncControl

from lightning_hetero.lightning.patches.wrapping import replaced, wrapped

BackwardSyncControl = _BackwardSyncControl


class FabricListener(Protocol):
    def split_loader(self, loader: Any, use_distributed_sampler: bool) -> Any:
        """Return the loader to iterate in place of ``loader``, or ``None`` to set it up as under "ddp"."""

    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the ``forward`` of a module that has been set up."""

    def wait_for_all(self) -> None:
        """Block for all ranks, however long they take."""

    def on_fabric(self, fabric: Fabric) -> None:
        """Take note of the strategy's Fabric object."""

    def on_log(self, metrics: Mapping[str, Any]) -> None: ...


class FabricStrategyInternals:
    """This mixin overrides the private methods through which Fabric sets up a ``DDPStrategy``."""

    def make_launcher(self) -> object:
        raise NotImplementedError

    def set_backward_sync_control(self, control: BackwardSyncControl) -> None:
        self._backward_sync_control: Any = control

    def _configure_launcher(self) -> None:
        self._launcher: Any = self.make_launcher()

    def _set_world_ranks(self) -> None:
        """Leave that to the launcher, which is made next."""


@contextmanager
def intercept_fabric(strategy: object, listener: FabricListener) -> Iterator[None]:
    def setup_dataloader(
        original: Callable[..., Any], fabric: Fabric, loader: Any, use_distributed_sampler: bool, move_to_device: bool
    ) -> Any:
        split = listener.split_loader(loader, use_distributed_sampler) if fabric.strategy is strategy else None
        if split is None:
            return original(fabric, loader, use_distributed_sampler, move_to_device)
        return wrappers._FabricDataLoader(split, fabric.device if move_to_device else None)

    def forward(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module._strategy is not strategy or torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return listener.forward(original, module, *args, **kwargs)

    def backward_hook(original: Callable[..., Any], module: Any, tensor: torch.Tensor) -> Any:
        return tensor if module._strategy is strategy else original(module, tensor)

    def validate_launched(original: Callable[[Fabric], None], fabric: Fabric) -> None:
        if fabric.strategy is strategy:
            listener.on_fabric(fabric)
        original(fabric)

    def log_dict(original: Callable[..., None], fabric: Fabric, metrics: Mapping[str, Any], step: Any = None) -> None:
        if fabric.strategy is strategy:
            listener.on_log(metrics)
        original(fabric, metrics, step)

    with ExitStack() as stack:
        # The strategy's own hook gets a loader that Fabric has already divided equally.
        stack.enter_context(wrapped(Fabric, "_setup_dataloader", setup_dataloader))
        # A wrapper around the user's module would be compiled with it.
        stack.enter_context(wrapped(wrappers._FabricModule, "forward", forward))
        # This hook refuses `torch.autograd.grad` under any strategy that has a backward of its own.
        stack.enter_context(wrapped(wrappers._FabricModule, "_register_backward_hook", backward_hook))
        # A strategy has no other way to its Fabric's loggers, or to the values that they get.
        stack.enter_context(wrapped(Fabric, "_validate_launched", validate_launched))
        stack.enter_context(wrapped(Fabric, "log_dict", log_dict))
        # `rank_zero_first` would open a Gloo group, which cannot join a Mac and authenticates no one.
        stack.enter_context(replaced(fabric_module, "_InfiniteBarrier", lambda: nullcontext(listener.wait_for_all)))
        yield


def set_fabric_autocast(plugin: Any, dtype: torch.dtype | None) -> None:
    """Make a ``MixedPrecision`` plugin autocast to ``dtype``, or with ``None`` compute in float32."""
    plugin._desired_input_dtype = dtype or torch.float32
    vars(plugin).pop("forward_context", None)
    if dtype is None:
        plugin.forward_context = nullcontext


def launch_on_first_use(fabric: Any) -> None:
    """Launch ``fabric`` when that is first needed, since a script for one device need not call ``launch``."""

    def validate() -> None:
        if not fabric._launched:
            fabric.launch()
        type(fabric)._validate_launched(fabric)

    fabric._validate_launched = validate
