"""Find and set the state that users keep on their objects, such as a counter, a flag or a moving average.

No checkpoint holds this state, yet a step that is run again must not count twice, and a rank that joins must compute
as the others do. The objects that a search starts from, such as the model and the callbacks, are called owners.
"""

import enum
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_hetero.base import tree
from lightning_hetero.base.generators import GeneratorState, is_generator

Path = tuple[Any, ...]
"""A value's location: the index of its owner, and then the attribute names, keys and indices that lead to it."""

_ATOMS = (type(None), int, float, str, np.generic, enum.Enum)
_MAX_DEPTH = 4
LONGEST = 10_000  # A container with more items than this is not entered.
_FRAMEWORK_PACKAGES = {"builtins", "torch", "lightning", "pytorch_lightning", "lightning_hetero"}


def is_atom(value: Any) -> bool:
    return isinstance(value, _ATOMS)


def is_plain(value: Any) -> bool:
    """Return whether ``value`` is a scalar or a string, a short list, tuple or set of those, or a small array."""
    if type(value) in (list, tuple, set):
        return len(value) <= LONGEST and all(map(is_atom, value))
    return is_atom(value) or (type(value) is np.ndarray and value.size <= LONGEST)


def walk(owners: Sequence[object]) -> Iterator[tuple[Path, Any, bool]]:
    """Yield ``(path, value, enters)`` for all that ``owners`` hold in modules, containers and the user's objects.

    ``enters`` says whether the value's children follow. A value that is held twice is entered only once.
    """
    seen = set(map(id, owners))
    packages = {package_of(type(each)) for each in owners} - _FRAMEWORK_PACKAGES

    def visit(holder: Any, path: Path, depth: int) -> Iterator[tuple[Path, Any, bool]]:
        for key, value in addressable_children(holder).items():
            is_module = isinstance(value, nn.Module)
            enters = id(value) not in seen and (is_module or (depth < _MAX_DEPTH and _should_enter(value, packages)))
            yield (*path, key), value, enters
            if enters:
                seen.add(id(value))
                yield from visit(value, (*path, key), 0 if is_module else depth + 1)

    for index, owner in enumerate(owners):
        yield from visit(owner, (index,), 0)


def addressable_children(holder: Any) -> dict[Any, Any]:
    """Return the children of ``holder`` that can have a `Path`. Metrics and lists of scalars have none."""
    if isinstance(holder, Metric) or (isinstance(holder, list | tuple) and is_plain(holder)):
        return {}
    held = tree.children(holder) if isinstance(holder, list | tuple | dict) else tree.attributes_of(holder)
    return {key: each for key, each in held.items() if isinstance(key, str | int)}


def find(owners: Sequence[object], path: Path) -> Any:
    """Return the value at ``path``, or ``None`` if there is none."""
    found = owners[path[0]] if path[0] < len(owners) else None
    for key in path[1:]:
        found = addressable_children(found).get(key)
    return found


def set_paths(owners: Sequence[object], values: dict[Path, Any], device: torch.device) -> None:
    """Set each of another process's ``values`` at its path, if the object that held it exists here too.

    An existing dict keeps its other entries. A value that is a module is moved to ``device``.
    """
    for path, value in values.items():
        holder, old = find(owners, path[:-1]), find(owners, path)
        if isinstance(value, GeneratorState):
            if is_generator(old):
                value.put_into(old)
            continue
        if isinstance(value, Tensor):
            if isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype) and old.is_contiguous():
                old.data.copy_(value)
                continue
            if isinstance(old, nn.Parameter):
                continue
            value = value.detach().to(old.device if isinstance(old, Tensor) else value.device)
        elif isinstance(value, nn.Module):
            value = value.to(device)
        if isinstance(old, dict) and isinstance(value, dict):
            old.update(value)
        elif isinstance(old, list) and isinstance(value, list):
            old[:] = value
        elif isinstance(holder, dict) or (isinstance(holder, list) and path[-1] in range(len(holder))):
            holder[path[-1]] = value
        elif isinstance(holder, nn.Module):
            setattr(holder, path[-1], value)
        elif hasattr(holder, "__dict__"):
            vars(holder)[path[-1]] = value


def _should_enter(value: Any, packages: set[str]) -> bool:
    """Return whether `walk` enters ``value``.

    A library's object may have a thread or a connection, so it is entered only if it holds tensors or comes from one of
    the owners' ``packages``.
    """
    if isinstance(value, dict | list | tuple):
        return len(value) <= LONGEST
    kind = type(value)
    if is_atom(value) or not hasattr(value, "__dict__"):
        return False
    if kind in (SimpleNamespace, Namespace):
        return True
    if any(map(is_framework, kind.__mro__[:-1])):
        return False
    return not is_library(kind) or package_of(kind) in packages or any(map(_holds_tensors, vars(value).values()))


def _holds_tensors(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return isinstance(next(iter(items), None), Tensor | nn.Module)


def own_layers(module: nn.Module) -> list[nn.Module]:
    """Return one of each class of the layers in ``module`` that are the user's own."""
    return list(
        {type(each): each for each in module.modules() if each is not module and not is_library(type(each))}.values()
    )


def package_of(definition: Any) -> str:
    """Return the top-level package of a class or a function."""
    return str(definition.__module__).partition(".")[0]


def is_framework(kind: type) -> bool:
    return package_of(kind) in _FRAMEWORK_PACKAGES


def is_library(definition: Any) -> bool:
    """Return whether a class or a function comes from the standard library or an installed package."""
    return is_library_module(str(definition.__module__))


def is_library_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
