"""Telling the user's attributes that are equal on all ranks from those that each rank counts for itself.

On an equal split, or on one rank, ``self.seen += len(batch)`` looks the same as a count of all ranks' tokens. So a new
rank gets a copy of both, and has no share in its first window. What then differs between the ranks comes from their own
samples, and the new rank resets those attributes to its own earlier values.
"""

import copy
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.generators import GeneratorState, is_generator
from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.user_state import UserState


class PerRankState(Stateful):
    """Finds and resets a new rank's per-rank attributes. All ranks call `begin` and `end`, which may wait for all."""

    def __init__(self, user_state: UserState, channel: Channel) -> None:
        self.user_state, self._channel = user_state, channel
        self.idle: frozenset[int] = frozenset()
        """The ranks that have no share in the next window."""
        self._own_values: dict[Path, Any] | None = None
        """On a new rank, the values that its attributes had before `adopt`."""
        self._is_due = False

    def adopt(self, values: dict[Path, Any], is_new: bool, is_needed: bool) -> None:
        """Set the user's attributes to ``values``. If any rank ``is_new``, all pass ``is_needed`` and call `begin`."""
        if is_new:
            owners, first_data_owner = self.user_state.owners(), len(self.user_state.model_and_callbacks())
            paths = [
                path for path, each in values.items() if path[0] < first_data_owner and not isinstance(each, str | dict)
            ]
            own = {path: copied(attributes.find(owners, path)) for path in paths if not callable(values[path])}
            self._own_values = own or None
        self._is_due |= is_needed
        self.user_state.set(values)

    def begin(self, is_possible: bool) -> None:
        """Make new ranks idle for one window. Call this when a training pass starts, or restarts with other ranks."""
        if self._is_due:
            are_new = self._channel.exchange("trying new ranks", self._own_values is not None)
            self._is_due = is_possible and any(are_new) and not all(are_new)
            self.idle = frozenset(rank for rank, is_new in enumerate(are_new) if is_new and self._is_due)
            self._own_values = self._own_values if self._is_due else None

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._is_due = True

    def end(self, atomically: Callable[[Callable[[], set[Path]]], set[Path]]) -> None:
        """Reset a new rank's attributes that differ between the ranks. Call this after the idle window's last hook."""
        if self.idle:
            user = self.user_state
            differing = atomically(lambda: user.differing(user.changed(user.values())))
            own = {path: value for path, value in (self._own_values or {}).items() if path in differing}
            user.set({path: value for path, value in own.items() if value is not None})
            self.idle, self._own_values, self._is_due = frozenset(), None, False


def copied(value: Any) -> Any:
    """Return a shallow copy of an attribute, in the form that `UserState.set` takes."""
    if is_generator(value):
        return GeneratorState.of(value)
    return value.detach().clone() if hasattr(value, "detach") else copy.copy(value)
