"""This module adapts the script's precision to each rank's device.

Lightning's plugin is adjusted and not replaced, because checkpoints key its state by its class name.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.batches import leaves
from lightning_hetero.devices import Device
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_TRUE = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}


class RankPrecision:
    """This class chooses the precision that one rank computes in, and sets up its loss scaler.

    All ranks construct it together and block until they have compared settings, and all raise if those differ.
    Every rank scales its loss if any does. They see the same summed gradients, so they find the same
    overflows, skip the same steps and keep the same scale.
    """

    def __init__(self, plugin: Any, device: Device, channel: Channel) -> None:
        self._plugin, self._device, self._channel = plugin, device, channel
        self._lacks_float64 = not device.has(torch.float64)
        self.name = asked = str(self._plugin.precision)
        """This rank computes in the precision of this name."""
        given = getattr(self._plugin, "scaler", None)
        settings = [each for each in channel.exchange("starting", given and given.state_dict()) if each]
        if any(kind.__name__ == "MixedPrecision" for kind in type(plugin).__mro__):
            self._plugin.device = device.kind
            self._plugin.scaler = _scaler_for(self._plugin.scaler, device)
            # float16 needs the scaler, so it is never a substitute.
            fast = [name for name in (asked, "bf16-mixed") if device.is_fast_in(_AUTOCAST[name])]
            self.name = fast[0] if fast else "32-true"
        scaler = getattr(self._plugin, "scaler", None)
        if scaler is not None and settings:
            # A scaler that torch disabled has lost its settings, so they come from another rank.
            scaler.load_state_dict(settings[0])
        own = asked if scaler is None or not scaler.is_enabled() else f"{asked} with a loss scaler"
        for rank, theirs in enumerate(everyone := channel.exchange("starting", own)):
            if theirs != everyone[0]:
                raise ValueError(f"precision is {everyone[0]} on rank 0 but {theirs} on rank {rank}. Pass one to all.")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make the precision plugin use this rank's precision, if that differs from the Trainer's."""

        def autocast(original: Callable[[Any], Any], plugin: Any) -> Any:
            if plugin is not self._plugin or self.name == plugin.precision:
                return original(plugin)
            if self.name not in _AUTOCAST:
                return nullcontext()
            return torch.autocast(self._device.kind, _AUTOCAST[self.name], cache_enabled=False)

        def convert_input(original: Callable[[Any, Any], Any], plugin: Any, data: Any) -> Any:
            # With autocast off, nothing else would make 16-bit inputs fit the weights.
            if plugin is self._plugin and self.name not in _AUTOCAST and any(map(_is_16_bit, leaves(data))):
                data = apply_to_collection(data, Tensor, lambda each: each.float() if _is_16_bit(each) else each)
            return original(plugin, data)

        is_changed = self.name != self._plugin.precision
        with patches.intercept_autocast(self._plugin, autocast, convert_input) if is_changed else nullcontext():
            yield

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _AUTOCAST.get(self.name)

    def downcast_float64(self, batch: Any) -> Any:
        """Cast a batch's float64 tensors, as from NumPy or Python floats, to float32 if the device lacks float64."""
        if not (self._lacks_float64 and any(getattr(each, "dtype", None) in _NARROWER for each in leaves(batch))):
            return batch
        warnings.warn(f"hetero: {self._device.device} has no float64, so its batches get float32.", stacklevel=1)
        return apply_to_collection(batch, Tensor, lambda each: each.to(_NARROWER.get(each.dtype, each.dtype)))

    def check_model(self, module: nn.Module) -> None:
        """Raise if any rank's device lacks one of the model's dtypes.

        All ranks call it before the model moves to its device, and it blocks until they all have.
        """
        asked = str(self._plugin.precision)
        if asked in _AUTOCAST and any(map(_is_16_bit, module.parameters())) and self._device.has(_AUTOCAST[asked]):
            # A model that mixes 16-bit and 32-bit weights needs autocast, however slow that is on this device.
            self.name = asked
        wanted = {f"precision={self.name!r}": _TRUE[self.name]} if self.name in _TRUE else {}
        tensors = chain(module.named_parameters(), module.named_buffers(), _metric_states(module))
        wanted |= {name: tensor.dtype for name, tensor in tensors}
        lacking = {dtype for dtype in set(wanted.values()) if not self._device.has(dtype)}
        own = next(((name, str(dtype)) for name, dtype in wanted.items() if dtype in lacking), None)
        for rank, (device, problem) in enumerate(self._channel.exchange("starting", (str(self._device.device), own))):
            if problem:
                raise ValueError(
                    f"{problem[0]} needs {problem[1]}, which rank {rank}'s device, {device}, does not have. "
                    "Use float32 for it, or leave that device out of `devices`."
                )


def _is_16_bit(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _AUTOCAST.values()


def _metric_states(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, metric in module.named_modules():
        if isinstance(metric, Metric):
            yield from (
                (f"{prefix}.{name}", each) for name, each in metric._defaults.items() if isinstance(each, Tensor)
            )


def restore_float16(trainer: Trainer) -> None:
    """Undo Lightning's fallback from "16-mixed" on a machine with no GPU, since other machines do not fall back."""
    plugin = trainer.precision_plugin
    if patches.asked_precision(trainer) == "16-mixed" and plugin.precision == "bf16-mixed":
        plugin.precision, plugin.scaler = "16-mixed", GradScaler("cpu")


def reenable_scaler(plugin: Any) -> None:
    """Enable loss scaling again for other machines, if torch disabled it because this one has no GPU."""
    if (scaler := getattr(plugin, "scaler", None)) is not None and _disabled_without_cuda(scaler):
        plugin.scaler = GradScaler("cpu")


def _disabled_without_cuda(scaler: GradScaler) -> bool:
    # Lightning builds a CUDA scaler under any accelerator that it does not know, and torch then disables it.
    return not scaler.is_enabled() and scaler._device == "cuda" and not torch.cuda.is_available()


def _scaler_for(scaler: GradScaler | None, device: Device) -> GradScaler | None:
    """Return ``scaler``, or a replacement if it cannot scale the loss on ``device``."""
    if scaler is None or isinstance(scaler, _CpuGradScaler):
        return scaler
    if not _disabled_without_cuda(scaler) and (device.has_scaler_kernels or not scaler.is_enabled()):
        return scaler
    return GradScaler(device.kind) if device.has_scaler_kernels else _CpuGradScaler("cpu")


class _CpuGradScaler(GradScaler):
    """This scaler keeps its scale on the CPU and uses ordinary operations, for devices without scaler kernels."""

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        # torch would leave unscaling and skipping to a fused optimizer, whose kernel here may do neither.
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        if any(state["found_inf_per_device"].values()):
            state["stage"] = OptState.STEPPED
            return None
        return super().step(optimizer, *args, **kwargs)

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        super()._lazy_init_scale_growth_tracker(torch.device("cpu"))

    @torch.no_grad()
    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
        if not allow_fp16 and any(each.dtype == torch.float16 for each in values):
            raise ValueError("float16 gradients cannot be unscaled. Keep the weights in float32 under '16-mixed'.")
        if values:
            found_inf.fill_(not torch.stack([each.isfinite().all().to(values[0].device) for each in values]).all())
        for each in values:
            each.mul_(inv_scale.item())
        return {found_inf.device: found_inf}
