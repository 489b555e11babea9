"""Postpones Python's full garbage collections, so that all ranks can run them at the same step.

With torch imported, a full collection takes tenths of a second. Left to itself, each rank starts one at a different
step, and all the others wait for it. Collections of young objects, and calls of ``gc.collect``, work as usual.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATED_FRACTION = 0.5  # A collection is due after as many allocations as this fraction of the heap's blocks.
# Python collects by itself after this many intervals between scheduled collections, as in a long hook or a fork.
_MAX_INTERVALS = 2


class GarbageSchedule:
    """Says when this rank needs a full collection. No method communicates."""

    def __init__(self) -> None:
        self._original_threshold = self._due_at = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Postpone the automatic full collections inside this context."""
        self._original_threshold = gc.get_threshold()[2]
        self._postpone()
        try:
            yield
        finally:
            _set_full_threshold(self._original_threshold)

    @property
    def is_due(self) -> bool:
        return 0 < self._due_at < gc.get_count()[2] and gc.isenabled()

    def collect(self) -> None:
        gc.collect()
        self._postpone()

    def _postpone(self) -> None:
        young, middle, _ = gc.get_threshold()
        # An incremental collector, as in Python 3.14.0, has no third threshold and no long pauses.
        if young * middle * self._original_threshold:
            interval = max(
                int(_ALLOCATED_FRACTION * sys.getallocatedblocks()) // (young * middle), self._original_threshold
            )
            self._due_at = gc.get_count()[2] + interval
            _set_full_threshold(self._due_at + (_MAX_INTERVALS - 1) * interval)


def _set_full_threshold(count: int) -> None:
    gc.set_threshold(*gc.get_threshold()[:2], count)
