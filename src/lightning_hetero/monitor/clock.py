"""Timers that separate a rank's working time from the time that it waits for other ranks.

Times are marks in the device's queue, which are read later. Work that is still queued when a wait begins therefore
counts as work, and taking a time does not stall the device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_hetero.devices import Device


class Timing(NamedTuple):
    """The seconds that a rank spent on one step or window."""

    working: float
    waiting: float
    once: float = 0.0
    """The part of ``working`` that came after the gradients, which micro-batches do not repeat."""
    sending: float = 0.0
    """The time from the start of the first all-reduce between nodes to the end of this timing."""
    loading: float = 0.0
    """The part of ``working`` in which the device had no batch."""


class _Span(NamedTuple):
    """The device's marks for one stretch from `StepTimer.start` to `StepTimer.stop`."""

    start: Any
    end: Any
    waits: list[tuple[Any, Any]]
    loaded: Any = None
    waits_while_loading: int = 0


class Clock:
    """Records when this rank waits for other ranks, and when it starts to send gradients."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.waits: list[tuple[Any, Any]] | None = None
        """The list that gets the start and end of each wait, or ``None`` while no step is being timed."""
        self.first_all_reduce: Any = None

    def sending(self) -> None:
        """Mark the start of an all-reduce between nodes, if it is the step's first."""
        if self.first_all_reduce is None:
            self.first_all_reduce = self.device.mark()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the enclosed block as waiting time. Nested blocks count once."""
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

    A timing runs from one step's report to the next, so it includes the previous optimizer step.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._open: _Span | None = None
        self._spans: list[_Span] = []

    def start(self) -> None:
        self._open = _Span(self._clock.device.mark(), None, [])
        self._clock.waits, self._clock.first_all_reduce = self._open.waits, None

    def loaded(self) -> None:
        """Mark that the step's batch has been loaded."""
        if self._open is not None:
            self._open = self._open._replace(
                loaded=self._clock.device.mark(), waits_while_loading=len(self._open.waits)
            )

    def stop(self) -> None:
        if self._open is not None:
            self._spans.append(self._open._replace(end=self._clock.device.mark()))
        self._open = self._clock.waits = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._open is not None
        self.stop()
        yield
        if was_running:
            self.start()

    def next_timing(self) -> Callable[[], Timing]:
        """End a timing and start the next. The returned function waits for the device and reads the ended one."""
        self.stop()
        spans, self._spans, first_all_reduce = self._spans, [], self._clock.first_all_reduce
        self.start()
        between = self._clock.device.seconds_between

        def read() -> Timing:
            waiting = [sum(between(*wait) for wait in span.waits) for span in spans]
            working = [between(span.start, span.end) - waited for span, waited in zip(spans, waiting, strict=True)]
            sending = 0.0 if first_all_reduce is None or not spans else between(first_all_reduce, spans[-1].end)
            loading = sum(between(span.start, span.loaded) for span in spans if span.loaded is not None)
            loading -= sum(between(*wait) for span in spans for wait in span.waits[: span.waits_while_loading])
            return Timing(sum(working), sum(waiting), sum(working[:-1][:1]), sending, min(loading, sum(working)))

        return read
