"""The registry through which a run saves, rolls back and transfers the state of its parts.

A part subclasses `Stateful`, overrides the methods that concern it, and is registered once.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import Any

Rollback = Callable[[], None]
"""A function that restores the state that was saved when it was made."""


class Scope(Enum):
    """The amount of work that a savepoint covers. Each scope has one savepoint at a time."""

    DRY_RUN = "dry run"
    MICRO_BATCH = "micro-batch"
    STEP = "step"
    """`DRY_RUN`, `MICRO_BATCH` and `STEP` lie inside one step on one rank."""
    COUNTS = "counts"
    """The counters and logs of several steps. They are rolled back to checkpoint a run that a lost rank ends."""
    UNCOMMITTED = "uncommitted"
    """`COUNTS` plus the steps' gradients. They are rolled back to repeat those steps after a rank is lost."""

    @property
    def spans_steps(self) -> bool:
        return self in (Scope.COUNTS, Scope.UNCOMMITTED)


class Stateful:
    """A part of a run that has state. A method that is marked collective is called on all ranks, and may block."""

    def savepoint(self, scope: Scope) -> Rollback | None:
        """Save what work of this ``scope`` may change and return its rollback, or ``None`` if nothing may change."""
        return None

    def release_savepoint(self) -> None:
        """Free what was kept for the latest savepoint that spans steps."""

    def synchronize(self) -> None:
        """Give all ranks the same complete weights, before those are validated, saved or sent. Collective."""

    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        """Return this part's entries in the checkpoint. Collective if the ranks save ``together``."""
        return {}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        """Load what is needed before the loaders are made. ``state`` holds the checkpoint entries of all parts."""

    def finish_resume(self, state: dict[str, Any]) -> None:
        """Load the rest of the checkpoint's ``state``, just before the first step. Collective."""

    def transfer_state(self) -> Any:
        """Return the state that a joining rank needs for this part. Only rank 0's value is sent."""
        return None

    def load_transfer(self, state: Any) -> None:
        """On a joining rank, load the part of rank 0's `transfer_state` that is needed before the loaders are made."""

    def finish_transfer(self, state: Any) -> None:
        """On a joining rank, load the rest of rank 0's `transfer_state`."""

    def before_ranks_leave(self, is_leaving: bool) -> None:
        """Move the state of the leaving ranks to the ranks that stay. Collective, including the leaving ranks."""

    def on_ranks_returned(self) -> None:
        """Record that all ranks that sat out are back, with the state that they kept."""

    def on_rank_lost(self) -> None:
        """Record that a rank has gone without handing over its state."""

    def on_ranks_changed(self, is_new: bool) -> None:
        """Adapt to a new group, between two steps. ``is_new`` says whether this rank has just joined. Collective."""


class StateRegistry:
    """The named `Stateful` parts of a run. Each method calls the same method of every part, in registration order."""

    def __init__(self) -> None:
        # Only overridden methods are kept, since savepoints are taken at every step.
        self._methods: defaultdict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)

    def register(self, **parts: Stateful) -> None:
        """Add ``parts`` by name. All ranks register the same names in the same order."""
        for name, part in parts.items():
            for method, default in vars(Stateful).items():
                if not method.startswith("_") and getattr(type(part), method) is not default:
                    self._methods[method][name] = getattr(part, method)

    def savepoint(self, scope: Scope) -> Rollback:
        return chain_rollbacks(*filter(None, [each(scope) for each in self._methods["savepoint"].values()]))

    def release_savepoint(self) -> None:
        self._call("release_savepoint")

    def synchronize(self) -> None:
        self._call("synchronize")

    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        parts = self._call("checkpoint_state", together).values()
        return {key: value for entries in parts for key, value in entries.items()}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._call("load_checkpoint", state)

    def finish_resume(self, state: dict[str, Any]) -> None:
        self._call("finish_resume", state)

    def transfer_state(self) -> dict[str, Any]:
        return self._call("transfer_state")

    def load_transfer(self, state: dict[str, Any]) -> None:
        for name, load in self._methods["load_transfer"].items():
            load(state[name])

    def finish_transfer(self, state: dict[str, Any]) -> None:
        for name, finish in self._methods["finish_transfer"].items():
            finish(state[name])

    def before_ranks_leave(self, is_leaving: bool) -> None:
        self._call("before_ranks_leave", is_leaving)

    def on_ranks_returned(self) -> None:
        self._call("on_ranks_returned")

    def on_rank_lost(self) -> None:
        self._call("on_rank_lost")

    def on_ranks_changed(self, is_new: bool) -> None:
        self._call("on_ranks_changed", is_new)

    def _call(self, method: str, *args: Any) -> dict[str, Any]:
        return {name: each(*args) for name, each in self._methods[method].items()}


def chain_rollbacks(*rollbacks: Callable[[], object]) -> Rollback:
    """Return one rollback that calls each of ``rollbacks`` in order."""

    def rollback() -> None:
        for each in rollbacks:
            each()

    return rollback
