"""A rank's or a worker's connection to the control plane."""

import itertools
import json
import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from typing import Any

from lightning_hetero.control.child import AGENT_SOCKET
from lightning_hetero.control.wire import Frame, FrameReader, split

_FOR_THE_AGENT = ("wait_for_ranks", "kill_ranks", "find_relay")


class ControlClient:
    """A process's connection to its agent, which any thread may use.

    Its own threads move the bytes, so that a signal cannot cut a frame in two.

    Args:
        on_frame: Called by the reading thread with each frame that is not a reply. "closed" says that the coordinator
            has gone, and "agent_lost" is the last.
    """

    def __init__(self, connection: socket.socket, on_frame: Callable[[Frame], None] = lambda _: None) -> None:
        connection.settimeout(None)  # The script may have set a default.
        self.on_frame = on_frame
        self.closed: Future[str] = Future()
        """Done once the coordinator has gone, with the reason if it gave one."""
        self._agent_lost: Future[None] = Future()
        self._socket, self._pid, self._ids = connection, os.getpid(), itertools.count()
        self._pending: dict[int, Future[Frame]] = {}
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="hetero-control", daemon=True)
        self._writer = threading.Thread(target=self._write, name="hetero-control-send", daemon=True)
        self._writer.start()
        self._reader.start()

    def send(self, frame: Frame) -> None:
        """Queue ``frame``. Frames arrive in the order in which they were sent."""
        self.send_encoded(frame.encode())

    def send_encoded(self, data: bytes) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("A forked process, such as a loader's worker, cannot reach the other ranks.")
        self._outbox.put(data)

    def request(self, frame: Frame, timeout: float | None = None, cancel: Future[Any] | None = None) -> Frame:
        """Send ``frame``, and block for the reply.

        Raises:
            CancelledError: If ``cancel`` is done first.
            ConnectionError: If the coordinator has gone.
            TimeoutError: After ``timeout`` seconds.
        """
        reply = self._pending[number := next(self._ids)] = Future[Frame]()
        ended: Future[Any] = self._agent_lost if frame.op in _FOR_THE_AGENT else self.closed
        try:
            self.send(frame._replace(fields={**frame.fields, "id": number}))
            wait([reply, ended, *filter(None, [cancel])], timeout, FIRST_COMPLETED)
        finally:
            del self._pending[number]
        if reply.done():
            return reply.result()
        if cancel and cancel.done():
            raise CancelledError
        if ended.done():
            raise ConnectionError(ended.result() or "The coordinator has gone.")
        raise TimeoutError(f"The coordinator has not answered within {timeout:.0f} s.")

    def all_gather(
        self,
        topic: str,
        rank: int,
        ranks: Sequence[int],
        value: Any,
        timeout: float | None,
        cancel: Future[Any] | None = None,
    ) -> list[Any]:
        """Store a JSON ``value`` under ``topic``, and block for those of all ``ranks``. Raises as `request`."""
        self.contribute(topic, rank, value)
        reply = self.request(Frame("get", {"keys": _keys(topic, ranks)}), timeout, cancel)
        return [json.loads(each) for each in split(reply.body)]

    def contribute(self, topic: str, rank: int, value: Any) -> None:
        """Give this rank's value to an `all_gather`, without waiting for the others'."""
        self.send(Frame("set", {"key": f"{topic}/{rank}"}, json.dumps(value).encode()))

    def absent(self, topic: str, ranks: Sequence[int], timeout: float) -> list[int]:
        """Return those of ``ranks`` that have given no value to `all_gather` under ``topic``."""
        found = self.request(Frame("check", {"keys": _keys(topic, ranks)}), timeout).fields["result"]
        return [rank for rank, is_set in zip(ranks, found, strict=True) if not is_set]

    def flush(self, timeout: float) -> None:
        """Block until all frames so far are with the agent. No more can be sent."""
        self._outbox.put(None)
        self._writer.join(timeout)

    def _write(self) -> None:
        with suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self._socket.sendall(data)
                del data

    def _read(self) -> None:
        reader = FrameReader()
        try:
            with suppress(OSError):
                while data := self._socket.recv(1 << 18):
                    self._dispatch(reader.feed(data))
        finally:
            self._agent_lost.set_result(None)
            self._dispatch([Frame("agent_lost")])

    def _dispatch(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            if frame.op != "reply":
                self.on_frame(frame)
            elif reply := self._pending.get(frame.fields["id"]):
                reply.set_result(frame)
            if frame.op in ("closed", "agent_lost") and not self.closed.done():
                self.closed.set_result(frame.fields.get("why", ""))


def inherited_socket() -> socket.socket:
    """Return the connection to the agent that started this process. Programs that it starts do not inherit that."""
    connection = socket.socket(fileno=int(os.environ.pop(AGENT_SOCKET)))
    connection.set_inheritable(False)
    return connection


def _keys(topic: str, ranks: Sequence[int]) -> list[str]:
    return [f"{topic}/{rank}" for rank in ranks]
