"""What is known about torch's optimizers, and how one of them is stepped on some rows of its parameters."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.devices import device_for

_TIMED_ELEMENTS, _TIMED_SECONDS = 1 << 21, 0.1


class _Traits(NamedTuple):
    copies: int
    """The tensors of the parameter's size that its state always has."""
    more: tuple[str, ...] = ()
    """The settings that each add another."""
    splits_rows: bool = True


# Each of these steps a parameter without regard to the others. Those that split rows do so for each element.
_TRAITS = {
    "Adadelta": _Traits(2),
    "Adafactor": _Traits(0, splits_rows=False),
    "Adagrad": _Traits(1),
    "Adam": _Traits(2, ("amsgrad",)),
    "Adamax": _Traits(2),
    "AdamW": _Traits(2, ("amsgrad",)),
    "ASGD": _Traits(1),
    "Muon": _Traits(1, splits_rows=False),
    "NAdam": _Traits(2),
    "RAdam": _Traits(2),
    "RMSprop": _Traits(1, ("momentum", "centered")),
    "Rprop": _Traits(2),
    "SGD": _Traits(0, ("momentum",)),
    "SparseAdam": _Traits(2, splits_rows=False),
}


class StepInput(NamedTuple):
    """Some rows of a parameter, whose ``grad`` is set, with their state and the number of their parameter group."""

    weights: Tensor
    state: dict[str, Any]
    group: int


def parameters_of(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    """Yield each parameter with the number of its group, in the order of the optimizer's ``state_dict``."""
    return ((number, each) for number, group in enumerate(optimizer.param_groups) for each in group["params"])


def why_unshardable(optimizer: Optimizer) -> str | None:
    """Return why sharding ``optimizer`` might change its result, or ``None`` if it is known not to."""
    name, parameters = type(optimizer).__name__, [each for _, each in parameters_of(optimizer)]
    if isinstance(optimizer, torch.optim.LBFGS):
        return f"{name} treats all parameters as one vector"
    if name not in _TRAITS or type(optimizer) is not getattr(torch.optim, name, None):
        return f"{name} is not one of torch's own optimizers, so it may combine parameters in its step"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{name} has differentiable=True"
    return f"{name} lists a parameter twice" if len(set(parameters)) < len(parameters) else None


def splits_rows(optimizer: Optimizer) -> bool:
    return _TRAITS[type(optimizer).__name__].splits_rows


def state_copies(optimizer: Optimizer, group: int) -> int:
    """Return the size of a parameter's state as a multiple of its own, for an optimizer that can be sharded."""
    traits = _TRAITS[type(optimizer).__name__]
    return traits.copies + sum(bool(optimizer.param_groups[group][name]) for name in traits.more)


def restricted(optimizer: Optimizer, inputs: Sequence[StepInput]) -> Optimizer:
    """Return an optimizer of the same class and settings that has only ``inputs``, which are on one device."""
    by_group = defaultdict(list)
    for each in inputs:
        by_group[each.group].append(each.weights)
    copy = object.__new__(type(optimizer))
    # A loss scaler sets the last two for a fused optimizer. The gradients in `inputs` are already unscaled.
    vars(copy).update(vars(optimizer), grad_scale=None, found_inf=None)
    copy.param_groups = [_group(optimizer, number, weights) for number, weights in by_group.items()]
    copy.state = defaultdict(dict, {each.weights: each.state for each in inputs})
    return copy


def step(optimizer: Optimizer, inputs: Sequence[StepInput]) -> None:
    """Step ``inputs`` in place as ``optimizer`` would. Its hooks and its schedulers see nothing of that."""
    for weights, state, group in inputs:
        # This is where torch's `load_state_dict` puts a state.
        counts_on_device = any(optimizer.param_groups[group].get(name) for name in ("fused", "capturable"))
        for key, value in state.items():
            if isinstance(value, Tensor) and (key != "step" or counts_on_device):
                state[key] = value.to(weights.device)
    type(optimizer).step.__wrapped__(restricted(optimizer, inputs))  # type: ignore[attr-defined]


def measure_speed(optimizer: Optimizer) -> float:
    """Return the steps a second that this rank makes on a copy of a part of the largest parameter."""
    group, largest = max(parameters_of(optimizer), key=lambda each: each[1].numel())
    part = largest[: max(2, len(largest) * _TIMED_ELEMENTS // max(largest.numel(), 1))] if largest.ndim else largest
    weights = part.detach().clone()
    gradient = torch.ones_like(weights)
    weights.grad = gradient.to_sparse(1) if isinstance(optimizer, torch.optim.SparseAdam) else gradient
    device, inputs = device_for(weights.device), [StepInput(weights, {}, group)]
    if isinstance(optimizer, torch.optim.Adagrad):
        # Before torch 2.13 its constructor alone makes the state.
        inputs[0].state.update(step=torch.zeros((), device="cpu"), sum=torch.zeros_like(weights))
    step(optimizer, inputs)
    start, steps, seconds = device.mark(), 0, 0.0
    while seconds < _TIMED_SECONDS:
        step(optimizer, inputs)
        steps, seconds = steps + 1, device.seconds_between(start, device.mark())
    return steps / seconds


def _group(optimizer: Optimizer, number: int, weights: list[Tensor]) -> dict[str, Any]:
    group, device = optimizer.param_groups[number] | {"params": weights}, weights[0].device
    if device.type != "cpu":
        return group
    # These may be a GPU rank's backups.
    group = {key: each.cpu() if isinstance(each, Tensor) else each for key, each in group.items()}
    if group.get("capturable"):
        group["capturable"] = False
    if _may_fuse(optimizer, group):
        group["fused"] = True
    return group


def _may_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Return whether Adam's fused kernel, which is several times faster on a CPU, differs only in its rounding."""
    if not isinstance(optimizer, torch.optim.Adam) or group["fused"] is not None or group["foreach"] is not None:
        return False
    tensors = [each for weights in group["params"] for each in (weights, weights.grad)]
    is_plain = all(
        each.dtype in (torch.float32, torch.float64) and not each.is_sparse and each.is_contiguous() for each in tensors
    )
    return is_plain and not any(isinstance(each, Tensor) for each in (group["lr"], *group["betas"]))
