"""The objects that a driver and its workers both hold, so that either can name one to the other.

They are the Trainer's parts, the model, the callbacks and the data module, and what the caller may still hold of
theirs: modules with their tensors, and plain objects and containers a few levels down.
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
_DEPTH = 4
_LONGEST = 1000  # Items of a container that is looked into.


def candidates(trainer: Trainer, datamodule: Any) -> dict[int, Any]:
    """By identity. Those that turn out to be in the pickle become anchors."""
    parts = [*patches.loop_parts(trainer), trainer.strategy, datamodule]
    found = {id(each): each for each in parts if each is not None}
    skipped = {id(each) for each in (*trainer.loggers, trainer.strategy.checkpoint_io)}
    owners = [trainer.lightning_module, *trainer.callbacks]
    found |= {id(each): each for each in owners}

    def look_into(owner: Any, depth: int) -> None:
        for each in _insides(owner):
            if id(each) in found or id(each) in skipped:
                continue
            if isinstance(each, nn.Module):
                found[id(each)] = each
                look_into(each, 0)
            elif depth < _DEPTH and (_is_plain(each) or isinstance(each, (*CONTAINERS, tuple))):
                # A container that is itself an attribute is followed as part of its owner.
                if _is_plain(each) or (isinstance(owner, (*CONTAINERS, tuple)) and not isinstance(each, tuple)):
                    found[id(each)] = each
                look_into(each, depth + 1)

    for owner in owners:
        look_into(owner, 0)
    for module in [each for each in found.values() if isinstance(each, nn.Module)]:
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        # A lazy parameter becomes another kind of object, and so travels whole.
        found |= {id(each): each for each in tensors if not is_lazy(each)}
    return found


def _insides(owner: Any) -> Iterable[Any]:
    if isinstance(owner, (*CONTAINERS, tuple)):
        return tree.children(owner).values() if len(owner) <= _LONGEST else ()
    return tree.attributes_of(owner).values()


def _is_plain(value: Any) -> bool:
    """Whether it is the user's own kind of object, and no more than its attributes."""
    kind = type(value)
    unusual = any(
        getattr(kind, name) is not getattr(object, name) for name in ("__reduce_ex__", "__reduce__", "__getstate__")
    )
    known = kind.__module__.partition(".")[0] in ("builtins", "torch", "lightning", "pytorch_lightning", "jsonargparse")
    special = isinstance(value, (type, enum.Enum, Dataset, DataLoader, tuple, *CONTAINERS))
    return not (unusual or known or special) and hasattr(value, "__dict__")
