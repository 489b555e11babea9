"""Runs Adam's fused kernel on a CPU. It is several times faster than torch's default, and differs only in rounding.

The optimizer's step takes as long however small a rank's share is, so it decides whether a slow CPU is of any use.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_CLASSES = (torch.optim.Adam, torch.optim.AdamW)
_PLAIN = (Tensor, torch.nn.Parameter)


def fused_group(optimizer: Optimizer, group: dict[str, Any], states: Mapping[Tensor, Any]) -> dict[str, Any]:
    """Return a copy of ``group`` with ``fused=True`` if that suits its present gradients, and otherwise ``group``."""
    is_default = type(optimizer) in _CLASSES and group["fused"] is None and group["foreach"] is None
    if not is_default or group["capturable"] or group["differentiable"]:
        return group
    has_numbers = not any(isinstance(each, Tensor) for each in (group["lr"], *group["betas"]))
    stepped = (each for each in group["params"] if each.grad is not None)
    return group | {"fused": True} if has_numbers and all(_suits(e, states.get(e, {})) for e in stepped) else group


def fusing(optimizer: Optimizer) -> AbstractContextManager[object]:
    """Return a context in which ``optimizer`` steps each group as `fused_group` says. Its settings do not change."""
    return optimizer.register_step_pre_hook(_before_step) if type(optimizer) in _CLASSES else nullcontext()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Have torch step a copy of ``optimizer`` that shares its state. It gets its groups once the closure has run."""
    closure, copy = args[1] if len(args) > 1 else kwargs.get("closure"), object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))

    def closure_and_choose() -> Any:
        loss = closure() if closure else None
        groups = [fused_group(optimizer, each, optimizer.state) for each in optimizer.param_groups]
        vars(copy).update(vars(optimizer), param_groups=groups)
        return loss

    return (copy,), {"closure": closure_and_choose}


def _suits(weights: Tensor, state: Mapping[str, Any]) -> bool:
    """Return whether the kernel can take these tensors. It ignores strides, and would pair the wrong elements."""
    tensors: list[Any] = [weights, weights.grad, *(each for name, each in state.items() if name != "step")]
    return weights.dtype in (torch.float32, torch.float64) and all(
        type(each) in _PLAIN
        and each.is_cpu
        and (each.dtype, each.layout) == (weights.dtype, torch.strided)
        and each.is_contiguous()
        for each in tensors
    )
