"""Stopping a collective inside a step before it starts, where the other ranks would not match it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch.distributed as dist


class AllowedCollectives(IntEnum):
    NONE = 0
    OURS = 1
    """Those that go through the strategy, which take unequal batches."""
    ALL = 2


class BlockedCollective(Exception):
    """Raised in place of a collective."""

    def __init__(self, is_direct: bool) -> None:
        super().__init__()
        self.is_direct = is_direct
        """Whether the step called ``torch.distributed`` itself."""


class CollectiveGuard:
    """Gloo aborts the process if ranks gather unequal tensors, and a collective that one rank skips hangs.

    Args:
        is_private: Whether a group is one that users' code never sees.
    """

    def __init__(self, is_private: Callable[[dist.ProcessGroup], bool]) -> None:
        self.allowed = AllowedCollectives.ALL
        self.calls = self.direct_calls = 0
        """The collectives that have been let through."""
        self.public_calls = 0
        """Those of them that ran on a group other than our private ones."""
        self._is_private, self._is_ours = is_private, False

    def check(self, is_direct: bool = False) -> None:
        if self.allowed < (AllowedCollectives.ALL if is_direct else AllowedCollectives.OURS):
            raise BlockedCollective(is_direct)
        self.calls += 1
        self.direct_calls += is_direct and not self._is_ours

    @contextmanager
    def allowing(self, allowed: AllowedCollectives) -> Iterator[None]:
        before, self.allowed = self.allowed, allowed
        try:
            yield
        finally:
            self.allowed = before

    @contextmanager
    def ours(self) -> Iterator[None]:
        """Around a collective that the strategy makes on the default group."""
        self.check()
        before, self._is_ours = self._is_ours, True
        try:
            with self.allowing(AllowedCollectives.ALL):
                yield
        finally:
            self._is_ours = before

    def on_collective(self, collective: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        """Call a process group's ``collective``, if it is allowed now."""
        if group.size() > 1 and not self._is_private(group):
            self.check(is_direct=True)
            self.public_calls += 1
        return collective(group, *args, **kwargs)
