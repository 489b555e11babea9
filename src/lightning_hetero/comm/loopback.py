"""Plain sockets between the ranks of one machine, for exchanges and small sums.

Gloo passes a collective through two more threads. Where ranks fill the cores, each of those waits for a turn, which
costs milliseconds. Here the calling thread writes and reads for itself.
"""

import hmac
import os
import secrets
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.comm.errors import PeerLost, ProtocolError

_HOST = "127.0.0.1"
_LENGTH = struct.Struct("<q")
_HELLO = struct.Struct("<16sq")
_POLL = 0.5  # Seconds. Short waits let Python run signal handlers, so that Ctrl-C works while a peer is stuck.
_LAST_WORDS = 2.0  # Seconds for what is still unsent at the end.


class _ListenerInfo(NamedTuple):
    network: str
    port: int
    secret: bytes


class Loopback:
    """Every rank posts the same messages in the same order, and may collect them in any."""

    def __init__(self, rank: int, ends: dict[int, socket.socket], timeout: timedelta) -> None:
        self._rank, self._timeout = rank, timeout
        self._lines = {peer: _PeerSocket(peer, end) for peer, end in sorted(ends.items())}
        self._unread: deque[list[memoryview]] = deque()
        self.close = weakref.finalize(self, _close, list(self._lines.values()))

    def abort(self) -> None:
        """From another thread, make every wait fail."""
        for line in self._lines.values():
            line.abort()

    def post(self, message: bytes) -> Callable[[], list[bytes]]:
        """Does not block. The result blocks for every rank's message."""
        collect = self._post(memoryview(message))
        return lambda: list(map(bytes, collect()))

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """The result blocks, and sums a flat CPU tensor in place, to the same bits on every rank."""
        collect = self._post(tensor.view(torch.uint8).numpy().data)

        def wait() -> None:
            messages = collect()
            if len(lengths := {len(each) for each in messages}) > 1:
                raise ProtocolError(f"The ranks are out of step: they are summing {sorted(lengths)} bytes.")
            if tensor.numel():
                parts = [torch.frombuffer(each, dtype=tensor.dtype) for each in messages]
                earlier = [reduce(torch.Tensor.add_, parts[: self._rank])] if self._rank else []
                reduce(torch.Tensor.add_, earlier + parts[self._rank + 1 :], tensor)

        return wait

    def _post(self, data: memoryview) -> Callable[[], list[memoryview]]:
        for line in self._lines.values():
            line.send(data)
        theirs: list[memoryview] = []
        self._unread.append(theirs)

        def collect() -> list[memoryview]:
            deadline = time.monotonic() + self._timeout.total_seconds()
            try:
                while not theirs:
                    received = [line.receive(deadline) for line in self._lines.values()]
                    self._unread.popleft().extend(received)
            except TimeoutError:
                raise PeerTimeout(f"waited more than {self._timeout} for the other ranks") from None
            return [*theirs[: self._rank], data, *theirs[self._rank :]]

        return collect


class _PeerSocket:
    """The connection to one rank. After a wait on it has failed, all later ones fail."""

    def __init__(self, peer: int, end: socket.socket) -> None:
        self._peer, self._end = peer, end
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.settimeout(_POLL)
        self._unsent: deque[bytes] = deque()
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._is_reading = False

    def send(self, data: memoryview) -> None:
        """A thread sends what the kernel has no room for, since the peer may be waiting for this rank elsewhere."""
        header, sent = _LENGTH.pack(len(data)), 0
        with self._lock:
            if not self._unsent:
                # A connection that has ended is reported by `receive`.
                with suppress(OSError):
                    sent = os.writev(self._end.fileno(), [header, data])
            if sent < len(header) + len(data):
                self._unsent.append(header[sent:] + data[max(sent - len(header), 0) :])
                if len(self._unsent) == 1:
                    self._sender = threading.Thread(target=self._send_rest, name="hetero-loopback", daemon=True)
                    self._sender.start()

    def receive(self, deadline: float) -> memoryview:
        if self._is_reading:
            raise PeerLost(f"An earlier wait for rank {self._peer} failed.")
        self._is_reading = True
        message = self._read(_LENGTH.unpack(self._read(_LENGTH.size, deadline))[0], deadline)
        self._is_reading = False
        return message

    def abort(self) -> None:
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._sender:
            self._sender.join(_LAST_WORDS)
        self._end.close()

    def _read(self, length: int, deadline: float) -> memoryview:
        whole = rest = np.empty(length, np.uint8).data
        while rest:
            try:
                count = self._end.recv_into(rest)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
                continue
            except OSError:
                count = 0
            if not count:
                raise PeerLost(f"The connection to rank {self._peer} has ended.")
            rest = rest[count:]
        return whole

    def _send_rest(self) -> None:
        more = True
        while more:
            rest = memoryview(self._unsent[0])
            with suppress(OSError):
                while rest:
                    with suppress(TimeoutError):
                        rest = rest[self._end.send(rest) :]
            with self._lock:
                self._unsent.popleft()
                more = bool(self._unsent)


def connect(rank: int, swap: Callable[[Any], list[Any]], timeout: timedelta) -> Loopback | None:
    """Called on all ranks together. ``None`` if they have different loopbacks, as containers do.

    Args:
        swap: Gives a value, and blocks for every rank's.
    """
    with socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN) as listener, ExitStack() as stack:
        cards = swap(_ListenerInfo(_network(), listener.getsockname()[1], secrets.token_bytes(16)))
        if any(card.network != cards[0].network for card in cards):
            return None
        ends = {}
        listener.settimeout(_LAST_WORDS)
        try:
            for peer, card in enumerate(cards[:rank]):
                ends[peer] = stack.enter_context(socket.create_connection((_HOST, card.port)))
                ends[peer].sendall(_HELLO.pack(card.secret, rank))
            # Every rank has then knocked, so that nobody waits here for one that has died.
            swap(None)
            while len(ends) < len(cards) - 1:
                if (caller := _caller(end := listener.accept()[0], cards[rank].secret)) is None:
                    end.close()
                else:
                    ends[caller] = stack.enter_context(end)
        except (ConnectionError, TimeoutError) as error:
            if isinstance(error, PeerTimeout):
                raise
            raise PeerLost(f"A rank left while the ranks were connecting ({error}).") from None
        stack.pop_all()
    return Loopback(rank, ends, timeout)


def _caller(end: socket.socket, secret: bytes) -> int | None:
    end.settimeout(_LAST_WORDS)
    try:
        given, rank = _HELLO.unpack(end.recv(_HELLO.size))
    except (OSError, struct.error):
        return None
    return int(rank) if hmac.compare_digest(given, secret) else None


def _network() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/net") + socket.gethostname()
    return socket.gethostname()


def _close(lines: list[_PeerSocket]) -> None:
    for line in lines:
        line.close()
