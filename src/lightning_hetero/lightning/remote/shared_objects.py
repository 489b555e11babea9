"""Finds the objects that a driver and its workers both hold, so that either can refer to one by its index.

They are the Trainer's parts, the model, the callbacks and the data module, and the parts of those that the caller
may still hold: modules with their tensors, and plain objects and containers a few levels down.
"""

import enum
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lightning_hetero.base import tree
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer

CONTAINERS = (list, dict, set)
_MAX_DEPTH = 4
_MAX_ITEMS = 1000  # A container with more items is not searched.


def candidates(trainer: Trainer, datamodule: Any) -> dict[int, Any]:
    """Return the objects that may be shared, by id. Those that turn out to be in the pickled call are shared."""
    parts = [*patches.loop_parts(trainer), trainer.strategy, datamodule]
    found = {id(each): each for each in parts if each is not None}
    skipped = {id(each) for each in (*trainer.loggers, trainer.strategy.checkpoint_io)}
    owners = [trainer.lightning_module, *trainer.callbacks]
    found |= {id(each): each for each in owners}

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
