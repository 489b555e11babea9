"""The containers and tensors that are reachable from the user's objects, and savepoints of those containers."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_hetero.base import attributes
from lightning_hetero.base.fingerprint import is_readable
from lightning_hetero.base.generators import GeneratorState, is_generator
from lightning_hetero.base.state import chain_rollbacks

_MAX_SMALL_NUMEL = 1 << 16  # A tensor up to this size is cheap enough to copy at every step.
_MAX_COPIED_ITEMS = 64  # A longer list is assumed only to grow, so only its length is saved.
_ATOMS = {type(None), bool, int, float, str}


class ReachableState:
    """An index of the containers, tensors and generators that `attributes.walk` finds in ``owners`` at one moment."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self.holders: list[Any] = [vars(each) for each in owners]
        """The dicts, lists, deques, sets and small arrays. An object is represented by its ``__dict__``."""
        self.names: dict[int, str] = {}
        """The dotted attribute path of each holder, tensor and generator, by its ``id``."""
        self.generators: list[Any] = []
        tensors: dict[int, tuple[Tensor, bool]] = {}
        modules = [each for each in owners if isinstance(each, nn.Module)]
        for path, value, is_entered in attributes.walk(owners):
            if isinstance(value, Tensor):
                if not is_readable(value) or value.grad_fn:
                    continue
                in_long_list = isinstance(path[-1], int) and path[-1] >= _MAX_COPIED_ITEMS
                tensors[id(value)] = (
                    value,
                    value.numel() <= _MAX_SMALL_NUMEL and type(value) is Tensor and not in_long_list,
                )
            elif is_generator(value):
                self.generators.append(value)
            elif type(value) in (deque, set) or (
                type(value) is np.ndarray and attributes.is_plain(value) and value.flags.writeable
            ):
                self.holders.append(value)
            elif is_entered and not isinstance(value, tuple | Metric):
                modules += [value] if isinstance(value, nn.Module) else []
                self.holders.append(value := value if isinstance(value, dict | list) else vars(value))
            else:
                continue
            self.names.setdefault(id(value), ".".join(map(str, path[1:])))
        self.holders += [each for module in modules for each in (module._modules, module._buffers) if each]
        self.small = [each for each, is_small in tensors.values() if is_small]
        self.large = [each for each, is_small in tensors.values() if not is_small]
        registries = [each for module in modules for each in (module._modules, module._buffers, module._parameters)]
        self._watched = [each for each in self.holders if isinstance(each, dict | list)] + registries
        self._contents = self._content_ids()

    def generators_savepoint(self) -> Callable[[], None]:
        return chain_rollbacks(*(partial(GeneratorState.of(each).put_into, each) for each in self.generators))

    def is_stale(self) -> bool:
        """Return whether the holders have gained or lost anything but numbers, strings and tensors with a graph."""
        return self._content_ids() != self._contents

    def _content_ids(self) -> list[int]:
        return [
            id(each)
            for holder in self._watched
            for each in (holder.values() if isinstance(holder, dict) else holder[:_MAX_COPIED_ITEMS])
            if type(each) not in _ATOMS and not (type(each) is Tensor and each.grad_fn)
        ]


def savepoint(holders: Iterable[Any]) -> Callable[[], None]:
    """Save shallow copies of the containers in ``holders``, and return a function that restores them in place."""
    saved = [
        (each, len(each) if isinstance(each, list) and len(each) > _MAX_COPIED_ITEMS else each.copy())
        for each in holders
    ]

    def rollback() -> None:
        for holder, before in saved:
            if isinstance(before, int):
                del holder[before:]
            elif isinstance(holder, dict):
                # Only new scalars and tensors are removed. A new layer or an opened file stays.
                for key in holder.keys() - before.keys():
                    if attributes.is_atom(holder[key]) or isinstance(holder[key], Tensor):
                        del holder[key]
                for key, value in before.items():
                    holder[key] = value
            else:
                refill(holder, before)

    return rollback


def refill(holder: Any, contents: Any) -> None:
    """Replace the contents of a list, an array, a deque or a set, in place."""
    if isinstance(holder, list | np.ndarray):
        holder[... if isinstance(holder, np.ndarray) else slice(None)] = contents  # type: ignore[index]
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
