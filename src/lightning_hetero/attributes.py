"""The plain state that users keep on their objects: a counter, a flag, a temperature, a running sum.

No checkpoint holds it, yet a step that is run again must not count twice, and a rank that joins must compute as
the others do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

Path = tuple[Any, ...]

_ATOMS = (type(None), bool, int, float, str)
_SMALL = 1 << 16  # Elements of a tensor that is copied at every step.
_DEPTH = 4
_LONGEST = 10_000  # Items of a container that is looked into.
_FOREIGN = {"builtins", "enum", "logging", "threading", "torch", "lightning", "pytorch_lightning", "lightning_hetero"}
_REGISTRIES = frozenset(vars(nn.Module())) - {"training"}


def savepoint(owners: Sequence[object]) -> Callable[[], None]:
    """The result puts back the owners' numbers, strings, small tensors and dicts, and their modules' numbers."""
    modules = [each for owner in owners if isinstance(owner, nn.Module) for each in owner.modules()]
    saved = [(vars(each), vars(each).copy()) for each in (*owners, *modules) if not isinstance(each, Metric)]
    public = [value for owner in owners for name, value in vars(owner).items() if name not in _REGISTRIES]
    tensors = [(each, each.detach().clone()) for each in public if type(each) is Tensor and each.numel() <= _SMALL]
    dicts = [(each, each.copy()) for each in public if isinstance(each, dict) and len(each) <= _LONGEST]

    def take_back() -> None:
        for now, before in saved:
            now.update({name: value for name, value in before.items() if type(value) in (*_ATOMS, Tensor)})
        for tensor, value in tensors:
            # One that is expanded, or was made for inference, cannot have been written to either.
            with suppress(RuntimeError):
                tensor.data.copy_(value)
        for now, before in dicts:
            now.clear()
            now.update(before)

    return take_back


def gather(owners: Sequence[object]) -> dict[Path, Any]:
    """The plain values in ``owners``, by where they are."""
    seen = set(map(id, owners))
    return dict(each for number, owner in enumerate(owners) for each in _leaves(owner, (number,), 0, seen))


def scatter(owners: Sequence[object], values: dict[Path, Any], device: torch.device) -> None:
    """Set what `gather` found in another process, as far as the objects that held it are here too.

    Args:
        device: For a tensor of which this process has no earlier value.
    """
    for path, value in values.items():
        holder: Any = owners
        for key in path[:-1]:
            holder = _parts(holder).get(key)
        old = _parts(holder).get(path[-1])
        if isinstance(value, Tensor):
            if isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype) and old.is_contiguous():
                old.data.copy_(value)
                continue
            if isinstance(old, nn.Parameter):
                continue
            value = value.detach().to(old.device if isinstance(old, Tensor) else device)
        if isinstance(old, list) and isinstance(value, list):
            old[:] = value
        elif isinstance(holder, dict) or (isinstance(holder, list) and path[-1] in range(len(holder))):
            holder[path[-1]] = value
        elif isinstance(holder, nn.Module):
            setattr(holder, path[-1], value)
        elif hasattr(holder, "__dict__"):
            vars(holder)[path[-1]] = value


def _leaves(holder: Any, path: Path, depth: int, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    for key, value in _parts(holder).items():
        is_row = type(value) in (list, tuple) and len(value) <= _LONGEST and all(type(each) in _ATOMS for each in value)
        if type(value) in _ATOMS or isinstance(value, Tensor) or is_row:
            yield (*path, key), list(value) if type(value) is list else value
        elif id(value) not in seen and (isinstance(value, nn.Module) or (depth < _DEPTH and _is_open(value))):
            seen.add(id(value))
            yield from _leaves(value, (*path, key), 0 if isinstance(value, nn.Module) else depth + 1, seen)


def _parts(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Metric):
        return {}
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, dict):
        return {key: value for key, value in holder.items() if isinstance(key, str | int)}
    own = {name: value for name, value in getattr(holder, "__dict__", {}).items() if name not in _REGISTRIES}
    return own | holder._modules | holder._buffers | holder._parameters if isinstance(holder, nn.Module) else own


def _is_open(value: Any) -> bool:
    """Whether it is a container, or an object that is neither data nor machinery."""
    if isinstance(value, dict | list | tuple):
        return len(value) <= _LONGEST
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__[:-1]}
    return hasattr(value, "__dict__") and not packages & _FOREIGN
