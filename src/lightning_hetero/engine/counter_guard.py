"""Keep borrowed samples out of the counts that the user's hooks and evaluation steps hold in attributes."""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import are_close, differing_paths, fingerprint
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.user_state import UserState

_MAX_ELEMENTS = 1 << 16  # An array with at most this many elements may be a table of counts.


class CounterGuard:
    """Saves the user's numeric attributes before a step in which some rank has only borrowed samples."""

    def __init__(self, user_state: UserState) -> None:
        self._user_state = user_state
        self._before = {path: _copied(each) for path, each in self._numbers().items()}

    def undo(self) -> None:
        """Restore every number that has changed. This suits evaluation, where each rank counts for itself."""
        now = self._numbers()
        self._restore({path for path in now if not are_close(fingerprint(now[path]), self._fingerprint(path))})

    def undo_rank_specific(self, channel: Channel, is_borrowed: bool) -> None:
        """Restore, on a rank that borrowed, the changed numbers that differ between ranks. Shared counts go on.

        All ranks call this, and it waits for all of them. A borrowed batch differs in size from a real one, so
        whatever depends on the batch differs between the ranks.
        """
        now = {path: fingerprint(each) for path, each in self._numbers().items()}
        changed = {path for path in now if not are_close(now[path], self._fingerprint(path))}
        own = {path: [*now[path], *(self._fingerprint(path) or ())] for path in changed}
        differing = differing_paths(channel.exchange("comparing attributes", own))
        self._restore(changed & differing if is_borrowed else set())

    def _fingerprint(self, path: Path) -> list[Any] | None:
        return fingerprint(self._before[path]) if path in self._before else None

    def _restore(self, paths: set[Path]) -> None:
        self._user_state.set({path: self._before[path] for path in paths if path in self._before})

    def _numbers(self) -> dict[Path, Any]:
        owners = len(self._user_state.model_and_callbacks())
        return {
            path: each for path, each in self._user_state.values().items() if path[0] < owners and _may_be_counter(each)
        }


def _may_be_counter(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape)) <= _MAX_ELEMENTS
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
