"""The stand-in's streams and events. Queued work runs only when something waits for it, and no more of it than that.

When work *ends* is another matter than when it runs. Each stream keeps a timeline, on which work starts once it has
been launched and the work before it has ended, and lasts as long as it was said to. Events read that timeline, and a
wait sleeps until it has been reached.
"""

import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import partial

_running = threading.RLock()


class Stream:
    def __init__(self, clock):
        self.clock, self.busy_until = clock, 0.0
        self.launched = self.ran = 0
        self._queue = deque()

    def launch(self, work=lambda: None, seconds=0.0):
        with _running:
            self._queue.append(work)
            self.launched += 1
            self.busy_until = max(self.clock.perf_counter(), self.busy_until) + seconds

    def run_first(self, count):
        with _running:
            while self.ran < count:
                self.ran += 1
                self._queue.popleft()()

    def wait_stream(self, other):
        self.launch(partial(other.run_first, other.launched))
        self.busy_until = max(self.busy_until, other.busy_until)

    def synchronize(self):
        (event := Event()).record(self)
        event.synchronize()


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self, stream):
        stream.launch()
        self._stream, self._position, self._time = stream, stream.launched, stream.busy_until

    def synchronize(self):
        self._stream.run_first(self._position)
        if (left := self._time - self._stream.clock.perf_counter()) > 0:
            self._stream.clock.sleep(left)

    def elapsed_time(self, end):
        if not all(each._is_timed and each._stream.ran >= each._position for each in (self, end)):
            raise RuntimeError("Both events must have been created with enable_timing=True, and be completed.")
        return 1000 * (end._time - self._time)


class Streams:
    """The part of `torch.cuda` that orders work. ``clock`` has the `time` module's `perf_counter` and `sleep`."""

    Event = Event

    def __init__(self, clock=time):
        self._clock, self._thread = clock, threading.local()
        self._streams = [Stream(clock)]

    def Stream(self, device=None):
        self._streams.append(Stream(self._clock))
        return self._streams[-1]

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._streams[0])

    @contextmanager
    def stream(self, stream):
        outer, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = outer

    def synchronize(self, device=None):
        for stream in self._streams:
            stream.synchronize()
