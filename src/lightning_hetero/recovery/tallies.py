"""The lists and sums in which users' code collects an epoch's training, each rank for its own samples."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine import attributes
from lightning_hetero.engine.attributes import Path
from lightning_hetero.resume.user_state import are_close, fingerprint


class Tallies:
    """Finds them as the owners' own attributes that have changed since the epoch's first step."""

    def __init__(self, channel: Channel, owners: Callable[[], Sequence[Any]]) -> None:
        self._channel, self._owners = channel, owners
        self._at_start: dict[Path, Any] = {}

    def start_epoch(self) -> None:
        self._at_start = self._marks()

    def state_dict(self) -> dict[Path, Any]:
        return self._at_start

    def load_state_dict(self, state: dict[Path, Any]) -> None:
        """A new rank's own lists are empty, so all that it adds to them is its part."""
        marks = self._marks()
        self._at_start = {path: 0 if marks.get(path) == 0 else mark for path, mark in state.items()}

    def changed(self) -> dict[Path, Any]:
        marks = self._marks()
        return {
            path: attributes.find(self._owners(), path) for path in marks if marks[path] != self._at_start.get(path)
        }

    def hand_over(self, leaves: bool) -> None:
        """Move what the ranks that leave have added to their lists to the first that stays. Blocks."""
        lists = {path: value for path, value in self.changed().items() if isinstance(value, list)}
        added = {path: value[self._at_start.get(path) or 0 :] for path, value in lists.items()}
        everyone = self._channel.exchange("handing lists over", added if leaves else None)
        if None not in everyone or self._channel.rank != everyone.index(None):
            return
        for path, entries in (each for theirs in everyone if theirs for each in theirs.items()):
            own = attributes.find(self._owners(), path)
            # Equal entries are figures about the steps, which every rank has.
            if isinstance(own, list) and not are_close(fingerprint(entries), fingerprint(added.get(path))):
                devices = [each.device for each in tree_leaves(own[:1]) if isinstance(each, Tensor)]
                own += tree_map_only(Tensor, methodcaller("to", devices[0] if devices else "cpu"), entries)

    def _marks(self) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        for number, owner in enumerate(self._owners()):
            for name, value in vars(owner).items():
                if isinstance(value, list):
                    found[number, name] = len(value)
                elif _is_number(value):
                    found[number, name] = float(value.detach() if isinstance(value, Tensor) else value)
        return found


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_meta or value.is_complex() or value.is_quantized)
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)
