"""The driver's workers: starting them, and exchanging messages with them through the coordinator."""

import codecs
import os
import secrets
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.serialization import Payload, PayloadReader
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control.secret import TOKEN
from lightning_hetero.control.wire import ACKNOWLEDGE_AFTER, BULK, WINDOW, Frame, FrameReader
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers.provider import ResourceProvider

_QUIET = 2.0  # Seconds without a frame, after which the coordinator is asked for one.
_SLOWEST_LINK = 1 << 16  # Bytes a second. The answer may be behind what is still being uploaded.
# Collecting garbage while torch is imported finds nothing, and takes a fifth of the time.
_PROGRAM = """
import gc; gc.disable()
from lightning_hetero.lightning.remote.worker import main
gc.freeze(); gc.enable(); main()
"""


class WorkerMessage(NamedTuple):
    worker: int
    payload: Payload


@dataclass
class _WorkerStream:
    reader: PayloadReader = field(default_factory=PayloadReader)
    decoders: dict[str, codecs.IncrementalDecoder] = field(default_factory=dict)
    unacknowledged: int = 0
    """The bytes that the worker has sent since the driver last acknowledged any."""
    in_flight: int = 0
    """The bytes that it has been sent, and has not acknowledged."""


class WorkerGroup:
    """Starts a driver's workers and exchanges messages with them, which move only while the driver calls `receive`."""

    def __init__(self, provider: ResourceProvider) -> None:
        self.provider = provider
        self.last_data = 0.0
        """When a large message, such as a checkpoint, last made progress."""
        self._streams: dict[int, _WorkerStream] = {}
        self._reader, self._inbox = FrameReader(), deque[Frame]()
        self._outbox: list[tuple[Sequence[int], Iterator[bytes]]] = []
        self._shared = {TOKEN: secrets.token_hex(32), "PYTHONIOENCODING": "utf-8:replace"} | _terminal()
        self._silence = 0.0
        self._name = secrets.token_hex(4)

    @property
    def workers(self) -> list[int]:
        return list(self._streams)

    def start(self, worker: int, role: RankInfo) -> None:
        """Have a worker's process started. Returns at once."""
        placement = self.provider.placements[worker]
        is_local = placement.is_local
        self._streams[worker] = _WorkerStream()
        self.tell(
            "start",
            client=worker,
            agent=self.provider.agent_of(worker),
            arguments=["-P", "-u", "-c", _PROGRAM],
            cwd=os.getcwd() if is_local else None,
            folder=f"{self._name}-{placement.slot}",
            defaults=placement.defaults,
            inherits=not is_local,
            environment={
                **(os.environ if is_local else {}),
                **self._shared,
                **role.variables(),
                **placement.environment,
            },
        )

    def find_lost(self) -> set[int]:
        """Between calls, return the workers for which no agent vouches. Blocks for some seconds if there are any."""
        silent, lost, deadline = set(self.workers), set[int](), time.monotonic() + timeouts().frozen_worker
        if not self.provider.is_connected():
            return silent
        with suppress(RankFailure):
            self.tell("ping", self.workers)
            while silent - lost and time.monotonic() < deadline:
                if isinstance(frame := self.receive(0.1), Frame):
                    lost |= {frame.fields["worker"]} if frame.op == "lost" else set()
                    silent -= {frame.sender} if frame.op == "pong" else set()
        return silent | lost

    def tell(self, op: str, workers: Sequence[int] | None = None, **fields: Any) -> None:
        """Send a frame to ``workers``, or to the coordinator. It may overtake the payloads that are being sent."""
        if workers is None or workers:
            self._send(Frame(op, fields, to=workers or ()))

    def send(self, workers: Sequence[int], payload: Payload) -> None:
        """Start sending ``payload``, whose tensors must stay unchanged. Payloads arrive in order."""
        self._outbox.append((list(workers), payload.chunks()))
        self._send_pieces()

    def receive(self, timeout: float) -> WorkerMessage | Frame | None:
        """Return a worker's next message or the coordinator's next frame, if one comes in time.

        What workers have printed is printed here. Raises `RankFailure` if the coordinator has gone.
        """
        if not self._inbox:
            self._read(timeout)
        if not self._inbox:
            return None
        frame = self._inbox.popleft()
        worker = frame.fields.get("worker", frame.sender)
        if (stream := self._streams.get(worker)) is None:
            return frame if worker < 0 and frame.op != "echo" else None
        if frame.op == "output":
            name = frame.fields["stream"]
            decoder = stream.decoders.setdefault(name, codecs.getincrementaldecoder("utf-8")("replace"))
            getattr(sys, name).write(decoder.decode(frame.body))
            getattr(sys, name).flush()
        elif frame.op == "acknowledge":
            stream.in_flight -= frame.fields["count"]
            self._send_pieces()
        elif frame.op == "data":
            return self._receive_piece(worker, stream, frame.body)
        else:
            return frame
        return None

    def dismiss(self, worker: int) -> None:
        """End a worker. Returns at once, and nothing more is heard from that worker."""
        self._streams.pop(worker, None)
        del self.provider.placements[worker]
        with suppress(RankFailure):
            self.tell("dismiss", worker=worker)
            self._send_pieces()

    def _read(self, timeout: float) -> None:
        """Fill the inbox. While nothing comes, keep asking the coordinator whether it is there."""
        try:
            data = self.provider.transport.receive(timeout)
        except OSError as error:
            raise _disconnected(error) from None
        self._inbox += self._reader.feed(data)
        # Counted in waits, since a clock would go on while the driver is suspended.
        self._silence = 0.0 if data else self._silence + timeout
        if self._silence > timeouts().no_route + sum(each.in_flight for each in self._streams.values()) / _SLOWEST_LINK:
            raise _disconnected(TimeoutError("The coordinator's machine is frozen, or has left the network."))
        if self._silence > _QUIET:
            self.tell("echo")

    def _receive_piece(self, worker: int, stream: _WorkerStream, piece: bytes) -> WorkerMessage | None:
        self._note_progress(piece)
        stream.unacknowledged += len(piece)
        if stream.unacknowledged >= ACKNOWLEDGE_AFTER:
            self.tell("acknowledge", [worker], count=stream.unacknowledged)
            stream.unacknowledged = 0
        payload = stream.reader.feed(piece)
        return WorkerMessage(worker, payload) if payload else None

    def _send_pieces(self) -> None:
        """Send as much as the workers have room for. One that is slow holds up only what is also for it."""
        outbox, self._outbox, blocked = self._outbox, [], set[int]()
        for wanted, pieces in outbox:
            streams = {worker: self._streams[worker] for worker in wanted if worker in self._streams}
            while streams and blocked.isdisjoint(streams) and all(each.in_flight < WINDOW for each in streams.values()):
                if (piece := next(pieces, None)) is None:
                    streams = {}
                    break
                self._send(Frame("data", body=piece, to=list(streams)))
                self._note_progress(piece)
                for each in streams.values():
                    each.in_flight += len(piece)
            if streams:
                blocked.update(streams)
                self._outbox.append((wanted, pieces))

    def _note_progress(self, piece: bytes) -> None:
        if len(piece) > BULK:
            self.last_data = time.monotonic()

    def _send(self, frame: Frame) -> None:
        try:
            self.provider.transport.send(frame.encode())
        except OSError as error:
            raise _disconnected(error) from None


def _disconnected(error: OSError) -> RankFailure:
    return RankFailure(f"The connection to the workers has ended: {error}")


def _terminal() -> dict[str, str]:
    """Return what a progress bar needs to draw for the driver's screen, when all it sees is a pipe."""
    size = shutil.get_terminal_size((120, 40))
    live = {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": os.environ.get("TERM", "xterm")}
    return {"COLUMNS": str(size.columns), "LINES": str(size.lines)} | (live if sys.stdout.isatty() else {})
