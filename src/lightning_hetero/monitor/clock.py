"""A stopwatch that tells a rank's working time from its waiting time.

Times are marks in the device's queue, read later. So work that is still queued when a wait begins counts
as work, and taking a time stalls nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_hetero.devices import Device


class Timing(NamedTuple):
    """Seconds that a rank spent on one step."""

    working: float
    waiting: float
    once: float = 0.0
    """The part of ``working`` that came after the gradients, which micro-batches do not repeat."""
    sending: float = 0.0
    """From the start of the first sum between nodes to the end of the lap."""
    loading: float = 0.0
    """The part of ``working`` in which the device had no batch."""


class _Span(NamedTuple):
    start: Any
    end: Any
    waits: list[tuple[Any, Any]]
    loaded: Any = None


class Clock:
    """Notes when this rank waits for others."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.waits: list[tuple[Any, Any]] | None = None
        """Where waits are noted, while a step is being timed."""
        self.first_sum: Any = None

    def sending(self) -> None:
        if self.first_sum is None:
            self.first_sum = self.device.mark()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        waits, self.waits = self.waits, None
        start = None if waits is None else self.device.mark()
        try:
            yield
        finally:
            self.waits = waits
        if waits is not None:
            waits.append((start, self.device.mark()))


class StepTimer:
    """Times one loop's steps, leaving out whatever runs between them, such as validation.

    A lap runs from one step's report to the next, so it holds the optimizer step that came before.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._open: _Span | None = None
        self._spans: list[_Span] = []

    def start(self) -> None:
        self._open = _Span(self._clock.device.mark(), None, [])
        self._clock.waits, self._clock.first_sum = self._open.waits, None

    def loaded(self) -> None:
        if self._open is not None:
            self._open = self._open._replace(loaded=self._clock.device.mark())

    def stop(self) -> None:
        if self._open is not None:
            self._spans.append(self._open._replace(end=self._clock.device.mark()))
        self._open = self._clock.waits = None

    def lap(self) -> Callable[[], Timing]:
        """End a lap. The result reads it, and blocks until the device has got that far."""
        self.stop()
        spans, self._spans, first_sum = self._spans, [], self._clock.first_sum
        self.start()
        between = self._clock.device.seconds_between

        def read() -> Timing:
            waiting = [sum(between(*wait) for wait in span.waits) for span in spans]
            working = [between(span.start, span.end) - waited for span, waited in zip(spans, waiting, strict=True)]
            sending = 0.0 if first_sum is None or not spans else between(first_sum, spans[-1].end)
            loading = sum(between(span.start, span.loaded) for span in spans if span.loaded is not None)
            return Timing(sum(working), sum(waiting), sum(working[:-1][:1]), sending, min(loading, sum(working)))

        return read
