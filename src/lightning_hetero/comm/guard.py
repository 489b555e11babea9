"""A guard that stops a collective inside a step before it starts, if the other ranks would not match it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch.distributed as dist


class AllowedCollectives(IntEnum):
    """The levels of permission that a `CollectiveGuard` can have."""

    NONE = 0
    STRATEGY = 1
    """Only the strategy's own collectives are allowed, since they accept unequal batches."""
    ALL = 2


class BlockedCollective(Exception):
    """The guard raises this error in place of a collective that is not allowed."""

    def __init__(self, is_direct: bool) -> None:
        super().__init__()
        self.is_direct = is_direct
        """This is true if the step called ``torch.distributed`` itself."""


class CollectiveGuard:
    """Counts this rank's collectives, and raises `BlockedCollective` for those that are not allowed.

    Gloo aborts the process if ranks gather unequal tensors, and a collective that one rank skips hangs.

    Args:
        is_private: Returns whether a group is one that users' code never sees.
    """

    def __init__(self, is_private: Callable[[dist.ProcessGroup], bool]) -> None:
        self.allowed = AllowedCollectives.ALL
        self.calls = self.direct_calls = 0
        """These count the allowed collectives, and those of them that users' code called on ``torch.distributed``."""
        self.public_calls = 0
        """This counts the allowed collectives that ran on a group that is not private."""
        self._is_private, self._in_strategy = is_private, False

    def check(self, is_direct: bool = False) -> None:
        """Count a collective that is about to start, or raise `BlockedCollective` if it is not allowed."""
        if self.allowed < (AllowedCollectives.ALL if is_direct else AllowedCollectives.STRATEGY):
            raise BlockedCollective(is_direct)
        self.calls += 1
        self.direct_calls += is_direct and not self._in_strategy

    @contextmanager
    def allowing(self, allowed: AllowedCollectives) -> Iterator[None]:
        before, self.allowed = self.allowed, allowed
        try:
            yield
        finally:
            self.allowed = before

    @contextmanager
    def strategy_collective(self) -> Iterator[None]:
        """Treat the enclosed collective on the default group as the strategy's own, and not as a direct call."""
        self.check()
        before, self._in_strategy = self._in_strategy, True
        try:
            with self.allowing(AllowedCollectives.ALL):
                yield
        finally:
            self._in_strategy = before

    def on_collective(self, collective: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        """Call a process group's ``collective``, or raise `BlockedCollective` if it is not allowed."""
        if group.size() > 1 and not self._is_private(group):
            self.check(is_direct=True)
            self.public_calls += 1
        return collective(group, *args, **kwargs)
