"""A driver's connection to the coordinator. Only one thread uses it, and only during a call of the Trainer."""

import select
import socket
from typing import Protocol


class Transport(Protocol):
    """Carries encoded frames. Both methods raise ``ConnectionError`` once the coordinator has gone."""

    def send(self, data: bytes) -> None: ...

    def receive(self, timeout: float) -> bytes:
        """Return what has come, after waiting up to ``timeout`` seconds for anything."""


class SocketTransport:
    """The transport to an agent on this machine."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The script may have set a default.
        self._socket, self._poll = connection, select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self, timeout: float) -> bytes:
        if not self._poll.poll(1000 * timeout):
            return b""
        if not (data := self._socket.recv(1 << 18)):
            raise ConnectionError("The coordinator's process has ended.")
        return data
