"""Keeping borrowed samples out of the numbers in which users' hooks and evaluation steps count."""

from typing import Any

import numpy as np
from torch import Tensor

from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import are_close, differing_paths, fingerprint
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.user_state import UserState

_SMALL = 1 << 16  # Elements of an array that may be a table of counts.


class CounterGuard:
    """Around one step in which some rank has only borrowed samples."""

    def __init__(self, user_state: UserState) -> None:
        self._user = user_state
        self._before = {path: _copied(each) for path, each in self._numbers().items()}

    def undo(self) -> None:
        """In evaluation, where whatever a rank counts is its own."""
        now = self._numbers()
        self._restore({path for path in now if not are_close(fingerprint(now[path]), self._fingerprint(path))})

    def undo_own(self, channel: Channel, is_borrowed: bool) -> None:
        """In training, where a count that all ranks share must go on. Called on all of them, and blocks.

        A borrowed batch has another size than a real one, so whatever depends on it now differs between the ranks.
        """
        now = {path: fingerprint(each) for path, each in self._numbers().items()}
        changed = {path for path in now if not are_close(now[path], self._fingerprint(path))}
        own = {path: [*now[path], *(self._fingerprint(path) or ())] for path in changed}
        differing = differing_paths(channel.exchange("comparing attributes", own))
        self._restore(changed & differing if is_borrowed else set())

    def _fingerprint(self, path: Path) -> list[Any] | None:
        return fingerprint(self._before[path]) if path in self._before else None

    def _restore(self, paths: set[Path]) -> None:
        self._user.set({path: self._before[path] for path in paths if path in self._before})

    def _numbers(self) -> dict[Path, Any]:
        owners = len(self._user.model_and_callbacks())
        return {path: each for path, each in self._user.values().items() if path[0] < owners and _is_count(each)}


def _is_count(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape)) <= _SMALL
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _copied(value: Any) -> Any:
    return (
        value.detach().clone()
        if isinstance(value, Tensor)
        else value.copy()
        if isinstance(value, np.ndarray)
        else value
    )
