"""This module is one node's end of the link tests. It is pickled by value, so the node needs only Python."""

import hmac
import socket
import statistics
import threading
import time
from contextlib import suppress

_TIMEOUT = 5.0
_PINGS = 21
_SEND_SECONDS = 0.5
_CHUNK = 1 << 16


class LinkTester:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def listen(self, address: str) -> int:
        """Answer other nodes' `measure` calls in a thread until this process ends, and return the port."""
        listener = socket.create_server((address, 0))
        threading.Thread(target=self._answer, args=[listener], daemon=True).start()
        return int(listener.getsockname()[1])

    def measure(self, address: str, port: int) -> tuple[float, float] | str:
        """Return the round-trip time in seconds and the bandwidth in bit/s, or an error message."""
        try:
            with socket.create_connection((address, port), _TIMEOUT) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(self._secret)
                latency = statistics.median(_ping(connection) for _ in range(_PINGS))
                # The kernel may buffer many seconds of a slow link's data.
                connection.settimeout(12 * _TIMEOUT)
                started, sent = time.perf_counter(), 0
                while time.perf_counter() - started < _SEND_SECONDS:
                    sent += connection.send(bytes(_CHUNK))
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
                return latency, 8 * sent / (time.perf_counter() - started - latency)
        except OSError as error:
            return error.strerror or str(error)

    def _answer(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(_TIMEOUT)
                if hmac.compare_digest(connection.recv(len(self._secret)), self._secret):
                    for _ in range(_PINGS):
                        connection.sendall(connection.recv(1))
                    while connection.recv(_CHUNK):
                        pass


def _ping(connection: socket.socket) -> float:
    started = time.perf_counter()
    connection.sendall(b".")
    if not connection.recv(1):
        raise ConnectionError("another machine answered")
    return time.perf_counter() - started
