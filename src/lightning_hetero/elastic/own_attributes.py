"""The user's attributes that a rank keeps as its own while it sits out. It gets all others when it comes back."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.state import Stateful
from lightning_hetero.elastic.per_rank import copied
from lightning_hetero.engine.user_state import UserState


class OwnAttributes(Stateful):
    """Treats an attribute as each rank's own if it differs between the ranks when some of them leave.

    A leaving rank has had no share in its last window, so a count of its samples differs even after an equal split.
    """

    def __init__(self, user_state: UserState) -> None:
        self._user = user_state
        self.changed: set[Path] = set()
        """The attributes that the fit had changed when ranks left. They may be back at their first values by now."""
        self.changed_in_validation: set[Path] = set()
        """The attributes that validation steps have changed while ranks sat out. Those hold each rank's own samples."""
        self._changes: Callable[[], set[Path]] = set
        self.paths: set[Path] = set()
        self._known: Collection[Path] = ()

    def find_own(self) -> None:
        """Find the ranks' own attributes. All ranks call this before some leave, and it waits for all of them."""
        self._known = set(values := self._user.values())
        self.paths |= self._user.differing(values)
        self.changed.update(self._user.changed(values))

    def start_evaluation(self) -> None:
        self._changes = self._user.watch()

    def end_evaluation(self) -> None:
        changes, self._changes = self._changes, set
        self.changed_in_validation |= changes()

    @override
    def transfer_state(self) -> tuple[set[Path], set[Path]]:
        return self.changed, self.changed_in_validation

    @override
    def finish_transfer(self, state: tuple[set[Path], set[Path]]) -> None:
        self.changed, self.changed_in_validation = state

    def shared(self, values: dict[Path, Any]) -> dict[Path, Any]:
        """Return ``values`` without this rank's own, which include new keys of a dict that has an own key."""
        holders = {path[:-1] for path in self.paths if len(path) > 2}
        return {
            path: value
            for path, value in values.items()
            if path not in self.paths and (path in self._known or path[:-1] not in holders)
        }

    def remove(self, paths: Collection[Path]) -> None:
        """Remove the entries of dicts at ``paths``, unless they are this rank's own."""
        for path in self.shared(dict.fromkeys(paths)):
            if isinstance(holder := attributes.find(self._user.owners(), path[:-1]), dict):
                holder.pop(path[-1], None)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Put this rank's own attributes back on exit, since a ``load_state_dict`` may overwrite them."""
        own = {path: copied(value) for path, value in self._user.values().items() if path in self.paths}
        yield
        self._user.set(own)
