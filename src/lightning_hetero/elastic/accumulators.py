"""Tracking the lists and sums in which the user's code collects an epoch's results, each rank for its own samples."""

from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from typing_extensions import override

from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import are_close, fingerprint
from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.channel import Channel


class UserAccumulators(Stateful):
    """Treats the owners' list and number attributes that have changed since the epoch's first step as accumulators.

    Args:
        on_partial: Called with the attributes that may lack the samples of a rank that has gone.
        hands_over: Whether a rank that leaves gives its lists to another. A rank of a script brings them back.
    """

    def __init__(
        self,
        channel: Channel,
        owners: Callable[[], Sequence[Any]],
        on_partial: Callable[[Iterable[Path]], None],
        hands_over: bool,
    ) -> None:
        self._channel, self._owners, self._on_partial, self._hands_over = channel, owners, on_partial, hands_over
        self._at_start: dict[Path, Any] = {}

    def start_epoch(self) -> None:
        self._at_start = self._lengths_and_values()

    @override
    def transfer_state(self) -> dict[Path, Any]:
        return self._at_start

    @override
    def finish_transfer(self, state: dict[Path, Any]) -> None:
        """Adopt rank 0's starting values, but count an empty list from 0, since all that this rank adds is its own."""
        current = self._lengths_and_values()
        self._at_start = {path: 0 if current.get(path) == 0 else start for path, start in state.items()}

    def changed(self) -> dict[Path, Any]:
        current = self._lengths_and_values()
        return {
            path: attributes.find(self._owners(), path) for path in current if current[path] != self._at_start.get(path)
        }

    @override
    def on_rank_lost(self) -> None:
        self._on_partial(self.changed())

    def after_ranks_left(self) -> None:
        """Report the numeric accumulators as partial, since only the lists were moved from the ranks that left."""
        self._on_partial(path for path, value in self.changed().items() if not isinstance(value, list))

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        """Move the leaving ranks' new list entries to the first rank that stays. It waits for all ranks to call it."""
        if not self._hands_over:
            return
        lists = {path: value for path, value in self.changed().items() if isinstance(value, list)}
        added = {path: value[self._at_start.get(path) or 0 :] for path, value in lists.items()}
        everyone = self._channel.exchange("handing lists over", added if is_leaving else None)
        if None not in everyone or self._channel.rank != everyone.index(None):
            return
        for path, entries in (each for theirs in everyone if theirs for each in theirs.items()):
            own = attributes.find(self._owners(), path)
            # Entries that equal this rank's describe the steps and not the samples, so they would be duplicates.
            if isinstance(own, list) and not are_close(fingerprint(entries), fingerprint(added.get(path))):
                devices = [each.device for each in tree_leaves(own[:1]) if isinstance(each, Tensor)]
                own += tree_map_only(Tensor, methodcaller("to", devices[0] if devices else "cpu"), entries)

    def _lengths_and_values(self) -> dict[Path, Any]:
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
