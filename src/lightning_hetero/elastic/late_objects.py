"""Copies the objects that hooks have made in a rank's absence, such as a moving average of the model, to that rank."""

import pickle
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_hetero.base import attributes, serialization
from lightning_hetero.base.attributes import Path
from lightning_hetero.elastic.variables import Variables

_DEVICE = ()  # The key that stands for the rank's device.


class PackedObjects(NamedTuple):
    pickles: dict[Path, bytes]
    tensors: list[tuple[Tensor, bool]]
    """The new tensors on the sender's device, each with whether it is a parameter."""


class LateObjects:
    """A copy refers to the receiver's own model, parameters and other older objects wherever the original did so.

    Args:
        shared: Returns the framework's objects, which every rank has in the same order.
    """

    def __init__(self, variables: Variables, shared: Callable[[], Sequence[object]]) -> None:
        self._variables, self._shared = variables, shared
        self._older: dict[Path, Callable[[], Any]] | None = None
        self._received: set[Path] = set()

    def set_baseline(self) -> None:
        """Note the objects that every rank has. On a rank that has joined, those that it was sent stay new."""
        objects = self._variables.all_objects()
        self._older = {path: _reference(each) for path, each in objects.items() if path not in self._received}
        self._variables.release()

    def pack(self, per_rank: Collection[Path], sends_lists: bool) -> PackedObjects:
        """Pickle the new objects. One that cannot be, such as an open file, is left for each process to make.

        Args:
            per_rank: The values that belong to each rank. An object that holds one is not sent.
            sends_lists: Whether ``per_rank`` would show it if a list collected this rank's outputs.
        """
        holders = {path[:end] for path in per_rank for end in range(2, len(path) + 1)}
        packed, objects = PackedObjects({}, []), self._variables.all_objects()
        older = objects if self._older is None else {path: each() for path, each in self._older.items()}
        new = {path for path, each in objects.items() if older.get(path) is not each}
        new |= {path[:-1] for path in new if isinstance(objects.get(path[:-1]), list)}

        def is_inside_new(path: Path) -> bool:
            return any(path[:end] in new for end in range(2, len(path)))

        keys: dict[int, Any] = {
            id(each): path
            for path, each, _ in attributes.walk(self._variables.model_and_callbacks())
            if path not in new and not is_inside_new(path) and (path in objects or isinstance(each, nn.Parameter))
        }
        keys |= {id(each): str(number) for number, each in enumerate(self._everywhere()) if each is not None}

        def key(value: Any) -> Any:
            if isinstance(value, torch.device) and value == self._variables.objects.device:
                return _DEVICE
            if id(value) not in keys and isinstance(value, Metric):
                raise pickle.PicklingError("A metric holds its own rank's samples.")
            if id(value) not in keys and isinstance(value, Tensor) and value.device == self._variables.objects.device:
                keys[id(value)] = len(packed.tensors)
                packed.tensors.append((value, isinstance(value, nn.Parameter)))
            return keys.get(id(value))

        for path in objects:
            may_be_own = path in holders or (isinstance(objects[path], list) and not sends_lists)
            if path in new and not (is_inside_new(path) or may_be_own):
                with suppress(Exception):
                    packed.pickles[path] = serialization.Pickler(key, compact=True).pack(objects[path]).pickled
        packed.tensors[:] = [
            (each.detach().requires_grad_(each.requires_grad and is_parameter), is_parameter)
            for each, is_parameter in packed.tensors
        ]
        return packed

    def load(self, packed: PackedObjects) -> None:
        if not packed.pickles:
            return
        variables, everywhere = self._variables, self._everywhere()
        variables.all_objects()
        owners, tensors = variables.model_and_callbacks(), list[Tensor]()
        for each, is_parameter in packed.tensors:
            moved = each.detach().to(variables.objects.device)
            tensors.append(nn.Parameter(moved, each.requires_grad) if is_parameter else moved)

        def find(key: Any) -> Any:
            if isinstance(key, tuple):
                return attributes.find(owners, key) if key != _DEVICE else variables.objects.device
            return tensors[key] if isinstance(key, int) else everywhere[int(key)]

        payloads = {path: serialization.Payload(each, []) for path, each in packed.pickles.items()}
        variables.set({path: serialization.unpacker(each, find)() for path, each in payloads.items()})
        if self._older is None:
            self._received.update(payloads)

    def _everywhere(self) -> list[Any]:
        return [*self._shared(), *self._variables.owners()]


def _reference(value: Any) -> Callable[[], Any]:
    """Return a reference to ``value`` that is weak where possible, so that a hook can still free a model."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
