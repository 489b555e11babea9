"""The driver's workers: starting them, hearing from them, noticing their loss, and stopping them."""

import codecs
import os
import queue
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.serialization import Payload
from lightning_hetero.control.children import describe_ending
from lightning_hetero.control.secret import TOKEN
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers.provider import ResourceProvider

_POLL = 0.5
_LONG_POLL = 10.0
_LARGE = 1 << 14
_PULSE = 2.0  # Seconds between questions to each keeper, which answers however busy its worker is.
_FROZEN = 4.0  # Seconds for which a worker may be suspended.
_SILENCE = 15.0  # Seconds for which a keeper may not answer.
_FAREWELL = 7.0


class WorkerExited(RankFailure):
    """A worker has ended by itself, as it does if it cannot import a package."""


class Event(NamedTuple):
    worker: int
    content: Payload | RankFailure
    """A failure's text says what happened to the worker, and lacks the subject."""


class _Line:
    """What the threads that serve one worker share."""

    def __init__(self) -> None:
        self.is_gone, self.is_due = threading.Event(), threading.Event()
        self.is_started = self.is_sent = threading.Event()
        """Set when the latest message has gone. Before the first, when the worker has been started."""
        self.asking = threading.Lock()
        self.silence = 0.0
        self.threads: list[threading.Thread] = []


class WorkerGroup:
    """Only the thread that made it may call it."""

    def __init__(self, provider: ResourceProvider) -> None:
        self.provider = provider
        self.last_data = 0.0
        """When a large message, such as a checkpoint, last made progress."""
        self._lines: dict[int, _Line] = {}
        self._events: queue.Queue[Event | tuple[int, str, str]] = queue.Queue(8)
        self._is_active, self._is_closing = threading.Event(), threading.Event()
        self._dismissals: list[threading.Thread] = []
        self._shared = {TOKEN: secrets.token_hex(32), "PYTHONIOENCODING": "utf-8:replace"} | _terminal()
        self._name = secrets.token_hex(4)
        self._is_active.set()
        _spawn(self._count_silence)

    @property
    def workers(self) -> list[int]:
        return list(self._lines)

    def start(self, worker: int, role: RankInfo) -> None:
        line = self._lines[worker] = _Line()
        line.threads += [_spawn(self._listen, worker, line, role), _spawn(self._feel, worker, line)]

    def wake(self) -> bool:
        """Listen again, for another run, if all workers are still there."""
        if not self.provider.is_connected() or set(self.provider.call(self.workers, "condition")) != {"running"}:
            return False
        self._is_active.set()
        for line in self._lines.values():
            line.silence = 0.0
            line.is_due.set()
        return True

    def rest(self) -> None:
        """Between runs no call of Ray is open, so the script is free to shut Ray down."""
        self._is_active.clear()
        deadline = time.monotonic() + _FAREWELL
        for line in self._lines.values():
            line.is_sent.wait(max(deadline - time.monotonic(), 0))
            if line.asking.acquire(timeout=max(deadline - time.monotonic(), 0)):
                line.asking.release()
        for thread in self._dismissals:
            thread.join(max(deadline - time.monotonic(), 0))

    def send(self, workers: Sequence[int], message: Payload) -> None:
        """Returns at once, since a worker may have to be heard before it can listen. Keep the tensors unchanged."""
        lines = {worker: self._lines[worker] for worker in workers}
        earlier, is_sent = [line.is_sent for line in lines.values()], threading.Event()
        for line in lines.values():
            line.is_sent = is_sent
        _spawn(self._send, lines, message, earlier, is_sent)

    def notify(self, workers: Sequence[int], message: Any) -> None:
        """Send what a worker acts on at once. One that is frozen does not hold up the others' copies."""
        packed = serialization.pack(message)._replace(is_urgent=True)
        for worker in workers:
            self.send([worker], packed)

    def signal(self, number: int) -> None:
        self.provider.call(self.workers, "signal", number)

    def hear(self, timeout: float) -> Event | None:
        """The next message or loss, if one comes in time. What workers have printed is printed here."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if event[0] not in self._lines:
            return None
        if isinstance(event, Event):
            return event
        stream = getattr(sys, event[1])
        stream.write(event[2])
        stream.flush()
        return None

    def listen_again(self, worker: int) -> None:
        """To a worker that has said its last."""
        self._lines[worker].is_due.set()

    def dismiss(self, worker: int) -> None:
        """Returns at once. Nothing more is heard from that worker, whatever it still does."""
        line = self._lines.pop(worker, None) or _Line()
        line.is_gone.set()
        line.is_due.set()
        self._dismissals = [*(each for each in self._dismissals if each.is_alive()), _spawn(self._end, worker, line)]

    def close(self) -> None:
        self._is_closing.set()
        try:
            for worker in self.workers:
                self.dismiss(worker)
            self.rest()
        finally:
            self.provider.release()

    def _end(self, worker: int, line: _Line) -> None:
        if self.provider.is_local and line.threads:
            line.is_started.wait()
        self.provider.dismiss(worker)
        for thread in line.threads:
            thread.join()
            line.is_sent.wait()
        self.provider.forget(worker)

    def _send(
        self, lines: dict[int, _Line], message: Payload, earlier: list[threading.Event], is_sent: threading.Event
    ) -> None:
        try:
            for each in earlier:
                each.wait()
            for piece in message.pieces():
                lines = {worker: line for worker, line in lines.items() if not line.is_gone.is_set()}
                for worker, result in zip(list(lines), self.provider.call(list(lines), "send", piece), strict=True):
                    # With a piece missing, nothing that follows would be read rightly.
                    if isinstance(result, RankFailure):
                        self._tell(Event(worker, result), lines.pop(worker))
                if len(piece) > _LARGE:
                    self.last_data = time.monotonic()
        except Exception as error:
            for worker, line in lines.items():
                self._tell(Event(worker, RankFailure(f"could not be sent a message: {error!r}.")), line)
        finally:
            is_sent.set()

    def _listen(self, worker: int, line: _Line, role: RankInfo) -> None:
        placement, fill = self.provider.placements[worker], serialization.filler(self._stream(worker, line))
        try:
            try:
                environment = self._shared | role.variables() | dict(placement.environment)
                self._call(worker, "start", f"{self._name}-{placement.slot}", environment, placement.defaults)
            finally:
                line.is_started.set()
            while True:
                message = serialization.read(fill)
                is_last = message.is_last
                line.is_due.clear()
                self._tell(Event(worker, message), line)
                del message
                if is_last and not line.is_gone.is_set():
                    line.is_due.wait()
        except Exception as error:
            failure = error if isinstance(error, RankFailure) else RankFailure(f"could not be heard: {error!r}.")
            self._tell(Event(worker, failure), line)

    def _stream(self, worker: int, line: _Line) -> Iterator[bytes]:
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        while not line.is_gone.is_set():
            *texts, data, code = self._call(worker, "receive", _LONG_POLL)
            for (name, decoder), text in zip(decoders.items(), texts, strict=True):
                if text:
                    self._tell((worker, name, decoder.decode(text)), line)
            if code is not None:
                raise (RankFailure if code < 0 else WorkerExited)(describe_ending(code))
            if len(data) > _LARGE:
                self.last_data = time.monotonic()
            yield data

    def _feel(self, worker: int, line: _Line) -> None:
        line.is_started.wait()
        suspended = -_PULSE
        while not line.is_gone.wait(_PULSE):
            with line.asking:
                (condition,) = self.provider.call([worker], "condition") if self._is_active.is_set() else ("resting",)
            # If Ray has lost the keeper, the listener says so.
            line.silence = line.silence if isinstance(condition, RankFailure) else 0.0
            suspended = suspended + _PULSE if condition == "suspended" else -_PULSE
            if suspended >= _FROZEN:
                self._tell(Event(worker, RankFailure(f"has been frozen for {suspended:.0f} s.")), line)

    def _count_silence(self) -> None:
        # In ticks and not by the clock, which would also count the time for which this process was suspended.
        while not self._is_closing.wait(_POLL):
            for worker, line in list(self._lines.items()) if self._is_active.is_set() else ():
                line.silence += _POLL
                if line.silence > _SILENCE:
                    why = f"has not answered for {_SILENCE:.0f} s: its machine is frozen, or has left the network."
                    self._tell(Event(worker, RankFailure(why)), line)

    def _call(self, worker: int, method: str, *args: Any) -> Any:
        (result,) = self.provider.call([worker], method, *args)
        if isinstance(result, RankFailure):
            raise result
        return result

    def _tell(self, event: Event | tuple[int, str, str], line: _Line) -> None:
        while not line.is_gone.is_set():
            with suppress(queue.Full):
                return self._events.put(event, timeout=_POLL)
        return None


def _spawn(work: Callable[..., object], *args: Any) -> threading.Thread:
    (thread := threading.Thread(target=work, args=args, name="hetero-crew", daemon=True)).start()
    return thread


def _terminal() -> dict[str, str]:
    """What a progress bar needs to draw for the driver's screen, when all it sees is a pipe."""
    size = shutil.get_terminal_size((120, 40))
    live = {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": os.environ.get("TERM", "xterm")}
    return {"COLUMNS": str(size.columns), "LINES": str(size.lines)} | (live if sys.stdout.isatty() else {})
