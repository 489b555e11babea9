"""The objects that a driver and its workers both hold, so that either can refer to one by its index.

They are the owners of a call's state, such as the model, and the parts of those that the caller may still hold: modules
with their tensors, and plain objects and containers a few levels down.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lightning_hetero.base import tree

CONTAINERS = (list, dict, set)
_MAX_DEPTH = 4
_MAX_ITEMS = 1000  # A container with more items is not searched.


class SharedObjects:
    """A list of objects whose order is the same on the driver and on each worker."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.objects = list(objects)
        self._indices = {id(each): index for index, each in enumerate(objects)}

    def key(self, value: Any) -> Any:
        """Return the key that replaces ``value`` in a pickle, or ``None`` if it is not shared."""
        index = self._indices.get(id(value))
        return None if index is None else ("shared", index)

    def alias(self, value: Any, original: Any) -> None:
        """Give ``value`` the key of ``original``, which it replaces on this side."""
        self._indices[id(value)] = self._indices[id(original)]


def candidates(owners: Sequence[Any], unsearched: Iterable[Any] = (), lent: Iterable[Any] = ()) -> dict[int, Any]:
    """Return the objects that may be shared, by id. Those that turn out to be in the pickled call are shared.

    Args:
        unsearched: Objects that are shared without their parts.
        lent: Objects that stay on the driver.
    """
    found = {id(each): each for each in (*unsearched, *owners) if each is not None}
    skipped = set(map(id, lent))

    def visit(owner: Any, depth: int) -> None:
        for each in _children(owner):
            if id(each) in found or id(each) in skipped:
                continue
            if isinstance(each, nn.Module):
                found[id(each)] = each
                visit(each, 0)
            elif depth < _MAX_DEPTH and (_is_plain(each) or isinstance(each, (*CONTAINERS, tuple))):
                # A container that is itself an attribute is followed as part of its owner.
                if _is_plain(each) or (isinstance(owner, (*CONTAINERS, tuple)) and not isinstance(each, tuple)):
                    found[id(each)] = each
                visit(each, depth + 1)

    for owner in owners:
        visit(owner, 0)
    for module in [each for each in found.values() if isinstance(each, nn.Module)]:
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        # A lazy parameter becomes another kind of object, and so is pickled by value.
        found |= {id(each): each for each in tensors if not is_lazy(each)}
    return found


def _children(owner: Any) -> Iterable[Any]:
    if isinstance(owner, (*CONTAINERS, tuple)):
        return tree.children(owner).values() if len(owner) <= _MAX_ITEMS else ()
    return tree.attributes_of(owner).values()


def _is_plain(value: Any) -> bool:
    """Return whether ``value`` is of a user's class whose whole state is its attributes."""
    kind = type(value)
    unusual = any(
        getattr(kind, name) is not getattr(object, name) for name in ("__reduce_ex__", "__reduce__", "__getstate__")
    )
    known = kind.__module__.partition(".")[0] in ("builtins", "torch", "lightning", "pytorch_lightning", "jsonargparse")
    special = isinstance(value, (type, enum.Enum, Dataset, DataLoader, tuple, *CONTAINERS))
    return not (unusual or known or special) and hasattr(value, "__dict__")
