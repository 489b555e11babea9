"""One node's end of the link tests. It travels by value, so the node needs nothing but Python."""

import hmac
import socket
import statistics
import threading
import time
from contextlib import suppress

_PATIENCE = 5.0
_PINGS = 21
_SECONDS = 0.5  # Of sending.
_CHUNK = 1 << 16


class LinkTester:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def listen(self, address: str) -> int:
        """Answer `measure` until this process ends."""
        listener = socket.create_server((address, 0))
        threading.Thread(target=self._answer, args=[listener], daemon=True).start()
        return int(listener.getsockname()[1])

    def measure(self, address: str, port: int) -> tuple[float, float] | str:
        """The seconds of a round trip and the bits sent in a second, or what went wrong."""
        try:
            with socket.create_connection((address, port), _PATIENCE) as line:
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line.sendall(self._secret)
                latency = statistics.median(_ping(line) for _ in range(_PINGS))
                # The kernel may hold many seconds of a slow link's data.
                line.settimeout(12 * _PATIENCE)
                started, sent = time.perf_counter(), 0
                while time.perf_counter() - started < _SECONDS:
                    sent += line.send(bytes(_CHUNK))
                line.shutdown(socket.SHUT_WR)
                line.recv(1)
                return latency, 8 * sent / (time.perf_counter() - started - latency)
        except OSError as error:
            return error.strerror or str(error)

    def _answer(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as line:
                line.settimeout(_PATIENCE)
                if hmac.compare_digest(line.recv(len(self._secret)), self._secret):
                    for _ in range(_PINGS):
                        line.sendall(line.recv(1))
                    while line.recv(_CHUNK):
                        pass


def _ping(line: socket.socket) -> float:
    started = time.perf_counter()
    line.sendall(b".")
    if not line.recv(1):
        raise ConnectionError("another machine answered")
    return time.perf_counter() - started
