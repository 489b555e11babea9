"""Runs Adam's fused kernel on a CPU. It is several times faster than torch's default, and differs only in rounding.

The optimizer's step does not shrink with a rank's share, so on a slow CPU it can cancel the gain from that rank.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

_CLASSES = (torch.optim.Adam, torch.optim.AdamW)
_PLAIN = (Tensor, torch.nn.Parameter)


def fused_group(optimizer: Optimizer, group: dict[str, Any], states: Mapping[Tensor, Any]) -> dict[str, Any]:
    """Return ``group``, or a copy with ``fused=True`` if the kernel supports its settings and tensors."""
    is_default = type(optimizer) in _CLASSES and group["fused"] is None and group["foreach"] is None
    if not is_default or group["capturable"] or group["differentiable"]:
        return group
    stepped = [each for each in group["params"] if each.grad is not None]
    # The kernel would count both steps of a parameter that is listed twice before it made the first.
    if len(set(stepped)) < len(stepped) or any(isinstance(each, Tensor) for each in (group["lr"], *group["betas"])):
        return group
    return group | {"fused": True} if all(_suits(each, states.get(each, {})) for each in stepped) else group


def fusing(optimizer: Optimizer) -> AbstractContextManager[object]:
    """Return a context in which ``optimizer`` steps each group as `fused_group` says. Its settings do not change."""
    return optimizer.register_step_pre_hook(_before_step) if type(optimizer) in _CLASSES else nullcontext()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Replace the ``self`` of ``step`` with a shallow copy, so that the user's groups never show ``fused=True``.

    The copy's groups are chosen after the closure, because the choice depends on the gradients.
    """
    closure, copy = args[1] if len(args) > 1 else kwargs.get("closure"), object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))

    def closure_and_choose() -> Any:
        loss = closure() if closure else None
        groups = [fused_group(optimizer, each, optimizer.state) for each in optimizer.param_groups]
        vars(copy).update(vars(optimizer), param_groups=groups)
        # Autograd uses version counters to refuse a graph from before the step, and the kernel leaves them alone.
        increment_version([each for group in groups for each in group["params"] if each.grad is not None])
        return loss

    return (copy,), {"closure": closure_and_choose}


def _suits(weights: Tensor, state: Mapping[str, Any]) -> bool:
    """Return whether the kernel can take these tensors. It checks neither their shapes nor their strides."""
    tensors: list[Any] = [weights, weights.grad, *(each for name, each in state.items() if name != "step")]
    return weights.dtype in (torch.float32, torch.float64) and all(
        type(each) in _PLAIN
        and each.is_cpu
        and (each.dtype, each.shape, each.layout) == (weights.dtype, weights.shape, torch.strided)
        and each.is_contiguous()
        for each in tensors
    )
