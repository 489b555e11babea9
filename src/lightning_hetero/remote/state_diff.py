"""Copies the changes that a call made on a worker to the driver's own objects.

One rank sends back each changed attribute of a shared object. A shared object inside such a value is sent as its
index, so the caller's objects keep their identity. Data stays on the workers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_hetero.base import serialization
from lightning_hetero.base.serialization import content_digest
from lightning_hetero.remote.messages import AttributeChange, StateChanges
from lightning_hetero.remote.shared_objects import CONTAINERS

_CONTENTS = "[...]"  # The attribute name that stands for a container's items.


class IsData(Exception):
    """Marks a value as data, which is not sent to the driver."""


class StateDiff:
    """Finds what a call has changed. A worker creates it before the call, to record the state to compare with.

    Args:
        owners: The shared objects whose changes matter.
    """

    def __init__(self, owners: Sequence[Any], key: serialization.Key) -> None:
        self._key = key
        self._tensors = [(each, content_digest(each.data, key)) for each in owners if isinstance(each, Tensor)]
        self._before = {
            id(owner): (owner, {name: (value, content_digest(value, key)) for name, value in self._attributes(owner)})
            for owner in owners
            if not isinstance(owner, Tensor)
        }

    def changes(self) -> StateChanges:
        changes = StateChanges([], [], [], [], [])
        for owner, before in self._before.values():
            present = dict(self._attributes(owner))
            changes.deleted.extend((owner, name) for name in before if name not in present and name not in vars(owner))
            left = []
            for change, obstacle in self._changed(owner):
                if obstacle is None:
                    changes.assigned.append(change)
                elif not self._is_kept(change, obstacle):
                    left.append(str(change))
            if left and not isinstance(owner, nn.Module) and hasattr(owner, "load_state_dict"):
                # An error here must not lose the weights, and `left` already names the attributes.
                with suppress(Exception):
                    if self._obstacle(state := owner.state_dict()) is None:
                        changes.states.append(AttributeChange(owner, "state_dict()", state, False))
            changes.left.extend(left if self._is_users(owner) else [])
        for tensor, digest in self._tensors:
            same = content_digest(tensor.data, self._key) == digest
            changes.tensors.append((tensor, tensor if same else tensor.data, tensor.requires_grad))
        return changes

    def kept(self, owner: Any) -> dict[str, tuple[Any, bool]]:
        """Return the attributes of ``owner`` that this rank keeps, and whether each is data that the driver lacks."""
        return {
            change.name: (change.value, obstacle is not None)
            for change, obstacle in self._changed(owner)
            if self._is_kept(change, obstacle)
        }

    def _is_kept(self, change: AttributeChange, obstacle: Exception | None) -> bool:
        """Return whether the worker keeps this attribute for later calls."""
        return False

    def _is_users(self, owner: Any) -> bool:
        """Return whether the user would miss an attribute of ``owner`` that cannot be sent."""
        return not type(owner).__module__.startswith("torch.")

    def _is_followed(self, owner: Any, name: str, value: Any) -> bool:
        return True

    def _max_bytes(self, owner: Any) -> float:
        """Return the size above which an attribute of ``owner`` is taken for data."""
        return math.inf

    def _changed(self, owner: Any) -> Iterator[tuple[AttributeChange, Exception | None]]:
        """Yield each changed attribute, with the reason why it cannot be sent to the driver, if there is one."""
        before = self._before[id(owner)][1]
        for name, value in self._attributes(owner):
            old, old_digest = before.get(name, (self, None))
            in_place = value is old or name == _CONTENTS
            # A new object that stays on the worker is not hashed, since it may be a large dataset.
            if not in_place or content_digest(value, self._key) != old_digest:
                obstacle = self._obstacle(value, self._max_bytes(owner))
                if in_place or obstacle or content_digest(value, self._key) != old_digest:
                    yield AttributeChange(owner, name, value, in_place), obstacle

    def _obstacle(self, value: Any, max_bytes: float = math.inf) -> Exception | None:
        """Return the error that keeps ``value`` from being sent, if any."""

        def key(each: Any) -> Any:
            found = self._key(each)
            if found is None and isinstance(each, Dataset | DataLoader):
                raise IsData
            return found

        try:
            return IsData() if serialization.pack(value, key).size > max_bytes else None
        except Exception as error:
            return error.with_traceback(None)

    def _attributes(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(owner, CONTAINERS):
            yield _CONTENTS, next(kind for kind in CONTAINERS if isinstance(owner, kind))(owner)
            return
        yield from ((name, value) for name, value in vars(owner).items() if self._is_followed(owner, name, value))


def apply(changes: StateChanges, incomplete: bool) -> list[str]:
    """Apply ``changes`` on the driver, and return the names of the attributes that did not come back.

    Args:
        incomplete: Whether some values are of classes that this process cannot import.
    """
    left = list(changes.left)
    for tensor, data, requires_grad in changes.tensors:
        if data is not tensor:
            _overwrite(tensor, data)
        if tensor.is_leaf:
            tensor.requires_grad_(requires_grad)
    for owner, name in changes.deleted:
        vars(owner).pop(name, None)
    for change in (*changes.assigned, *changes.states):
        if incomplete and serialization.contains(change.value, serialization.is_missing):
            left.append(str(change))
        elif change.name == "state_dict()":
            change.owner.load_state_dict(change.value)
        else:
            _assign(*change)
    return left


def _assign(owner: Any, name: str, value: Any, in_place: bool) -> None:
    old: Any = owner if name == _CONTENTS else vars(owner).get(name)
    # The caller may hold the list that it gave to a callback.
    if not in_place or not isinstance(old, CONTAINERS) or (old is not owner and type(old) is not type(value)):
        vars(owner)[name] = value
    elif isinstance(old, list):
        old[:] = value
    elif old is not value:
        old.clear()
        old.update(value)


def _overwrite(tensor: Tensor, data: Tensor) -> None:
    alike = all(getattr(tensor, name) == getattr(data, name) for name in ("shape", "dtype", "layout", "device"))
    if alike and data.layout == torch.strided and tensor.is_contiguous():
        tensor.data.copy_(data)
    else:
        tensor.data = data
