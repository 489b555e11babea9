"""Plain sockets between the ranks of one node, for exchanges and small sums.

Gloo passes a collective through two more threads. If the ranks occupy all cores, each of those threads waits to be
scheduled, which costs milliseconds. Here the calling thread writes and reads the sockets itself.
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
_POLL_SECONDS = 0.5  # Short waits let Python run signal handlers, so that Ctrl-C works while a peer is stuck.
_GRACE_SECONDS = 2.0  # This bounds accepting a connection, and sending the remaining data at close.


class _ListenerInfo(NamedTuple):
    network: str
    port: int
    secret: bytes


class Loopback:
    """One rank's sockets to all others. All ranks post in the same order, and may collect in any order."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket], timeout: timedelta) -> None:
        self._rank, self._timeout = rank, timeout
        self._connections = {peer: _PeerSocket(peer, sock) for peer, sock in sorted(sockets.items())}
        self._unread: deque[list[memoryview]] = deque()
        self.close = weakref.finalize(self, _close, list(self._connections.values()))

    def abort(self) -> None:
        """Make every wait fail. Another thread calls this."""
        for connection in self._connections.values():
            connection.abort()

    def post(self, message: bytes) -> Callable[[], list[bytes]]:
        """Send ``message`` without blocking, and return a function that blocks for every rank's message."""
        collect = self._post(memoryview(message))
        return lambda: list(map(bytes, collect()))

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Send a flat CPU tensor. The returned function blocks and sums it in place, to the same bits on all ranks."""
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
        for connection in self._connections.values():
            connection.send(data)
        theirs: list[memoryview] = []
        self._unread.append(theirs)

        def collect() -> list[memoryview]:
            deadline = time.monotonic() + self._timeout.total_seconds()
            try:
                while not theirs:
                    received = [connection.receive(deadline) for connection in self._connections.values()]
                    self._unread.popleft().extend(received)
            except TimeoutError:
                raise PeerTimeout(f"waited more than {self._timeout} for the other ranks") from None
            return [*theirs[: self._rank], data, *theirs[self._rank :]]

        return collect


class _PeerSocket:
    """The connection to one rank. After a wait on it has failed, all later ones fail."""

    def __init__(self, peer: int, sock: socket.socket) -> None:
        self._peer, self._socket = peer, sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(_POLL_SECONDS)
        self._unsent: deque[bytes] = deque()
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._is_reading = False

    def send(self, data: memoryview) -> None:
        """Send ``data``, and leave what would block to a thread, since the peer may wait for this rank elsewhere."""
        header, sent = _LENGTH.pack(len(data)), 0
        with self._lock:
            if not self._unsent:
                # A connection that has ended is reported by `receive`.
                with suppress(OSError):
                    sent = os.writev(self._socket.fileno(), [header, data])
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
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._sender:
            self._sender.join(_GRACE_SECONDS)
        self._socket.close()

    def _read(self, length: int, deadline: float) -> memoryview:
        whole = rest = np.empty(length, np.uint8).data
        while rest:
            try:
                count = self._socket.recv_into(rest)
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
                        rest = rest[self._socket.send(rest) :]
            with self._lock:
                self._unsent.popleft()
                more = bool(self._unsent)


def connect(rank: int, all_gather: Callable[[Any], list[Any]], timeout: timedelta) -> Loopback | None:
    """Connect all ranks, or return ``None`` if they do not share a loopback interface, as in separate containers.

    All ranks call it, and it blocks until all have.

    Args:
        all_gather: Sends a value, and blocks for every rank's.
    """
    with socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN) as listener, ExitStack() as stack:
        infos = all_gather(_ListenerInfo(_network_id(), listener.getsockname()[1], secrets.token_bytes(16)))
        if any(info.network != infos[0].network for info in infos):
            return None
        sockets = {}
        listener.settimeout(_GRACE_SECONDS)
        try:
            for peer, info in enumerate(infos[:rank]):
                sockets[peer] = stack.enter_context(socket.create_connection((_HOST, info.port)))
                sockets[peer].sendall(_HELLO.pack(info.secret, rank))
            # After this barrier every rank has connected, so `accept` never waits for a rank that has died.
            all_gather(None)
            while len(sockets) < len(infos) - 1:
                if (sender := _authenticate(sock := listener.accept()[0], infos[rank].secret)) is None:
                    sock.close()
                else:
                    sockets[sender] = stack.enter_context(sock)
        except (ConnectionError, TimeoutError) as error:
            if isinstance(error, PeerTimeout):
                raise
            raise PeerLost(f"A rank left while the ranks were connecting ({error}).") from None
        stack.pop_all()
    return Loopback(rank, sockets, timeout)


def _authenticate(sock: socket.socket, secret: bytes) -> int | None:
    """Return the rank that an accepted connection comes from, or ``None`` if it does not send ``secret``."""
    sock.settimeout(_GRACE_SECONDS)
    try:
        given, rank = _HELLO.unpack(sock.recv(_HELLO.size))
    except (OSError, struct.error):
        return None
    return int(rank) if hmac.compare_digest(given, secret) else None


def _network_id() -> str:
    """Return a name that is equal for processes that share a loopback interface."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/net") + socket.gethostname()
    return socket.gethostname()


def _close(connections: list[_PeerSocket]) -> None:
    for connection in connections:
        connection.close()
