"""A stopwatch that tells a rank's working time from its waiting time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Timing(NamedTuple):
    """Seconds that a rank spent on one step."""

    working: float
    waiting: float


class Clock:
    """Counts the seconds that this rank has spent waiting for others.

    Args:
        synchronize: Blocks until the device has finished its queued work, which is work and not waiting.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._waited = 0.0
        self._depth = 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._depth:
            self._synchronize()
        start = time.perf_counter()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._waited += time.perf_counter() - start

    def read(self) -> Timing:
        """Running totals from an arbitrary start. Only differences mean anything."""
        self._synchronize()
        return Timing(time.perf_counter() - self._waited, self._waited)


class StepTimer:
    """Times one loop's steps, leaving out whatever runs between them, such as validation.

    A lap runs from one step's report to the next, so it holds the optimizer step that came before.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since: Timing | None = None
        self._lap = Timing(0.0, 0.0)

    def start(self) -> None:
        self._since = self._clock.read()

    def stop(self) -> None:
        if self._since is not None:
            now = self._clock.read()
            self._lap = Timing(
                self._lap.working + now.working - self._since.working,
                self._lap.waiting + now.waiting - self._since.waiting,
            )
        self._since = None

    def lap(self) -> Timing:
        self.stop()
        lap, self._lap = self._lap, Timing(0.0, 0.0)
        self.start()
        return lap
