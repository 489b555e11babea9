"""What is known about torch's optimizers, and how one of them is stepped on some rows of its parameters."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_hetero.devices import device_for
from lightning_hetero.parallel.fused import fused_group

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
    if len(set(parameters)) < len(parameters):
        return f"{name} lists a parameter twice"
    return f"{name} has parameters that share memory" if _overlap(parameters) else None


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the settings of each group that decide the result of a step, with numbers in place of tensors."""
    names = optimizer.defaults.keys() - {"foreach", "fused", "capturable"}
    settings = [{name: group[name] for name in names & group.keys()} for group in optimizer.param_groups]
    return list(tree_map_only(Tensor, Tensor.item, settings))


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
    copy.state = defaultdict(dict, {each.weights: each.state for each in inputs})
    copy.param_groups = [_group(optimizer, number, weights, copy.state) for number, weights in by_group.items()]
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


def measure_speed(optimizer: Optimizer, parameter: Tensor) -> float:
    """Return the steps a second that this rank makes on a copy of a part of ``parameter``."""
    group, weights = next((number, each.detach()) for number, each in parameters_of(optimizer) if each is parameter)
    if weights.ndim:
        weights = weights[: max(2, len(weights) * _TIMED_ELEMENTS // max(weights.numel(), 1))]
    weights = weights.clone()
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


def _overlap(parameters: Sequence[Tensor]) -> bool:
    """Return whether two parameters use the same bytes. One storage is no proof, since cuDNN packs an RNN into one."""
    spans = []
    for each in parameters:
        if each.layout == torch.strided and each.numel() and (start := each.data_ptr()):
            last = sum((size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True))
            spans.append((start, start + (last + 1) * each.element_size()))
    return any(start < end for (_, end), (start, _) in pairwise(sorted(spans)))


def _group(optimizer: Optimizer, number: int, weights: list[Tensor], states: dict[Tensor, Any]) -> dict[str, Any]:
    group, device = optimizer.param_groups[number] | {"params": weights}, weights[0].device
    if device.type != "cpu":
        return group
    # These may be a GPU rank's backups.
    group = {key: each.cpu() if isinstance(each, Tensor) else each for key, each in group.items()}
    if group.get("capturable"):
        group["capturable"] = False
    return fused_group(optimizer, group, states)
