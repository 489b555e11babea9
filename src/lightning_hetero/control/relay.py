"""The coordinator's relay, which carries a link between two ranks that cannot connect to each other.

Both ranks dial the coordinator's port with the same ticket. The relay copies their bytes, which they have encrypted.
"""

import asyncio
import socket
from typing import cast


class Relay:
    """Joins pairs of connections.

    Args:
        timeout: Seconds for which a connection waits for its partner, or for a partner that has stopped reading.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._unpaired: dict[str, tuple[socket.socket, asyncio.TimerHandle]] = {}
        self._ends: set[_RelayEnd] = set()
        self._tasks: set[asyncio.Task[object]] = set()

    def add(self, connection: socket.socket, ticket: str) -> None:
        loop = asyncio.get_running_loop()
        if ticket not in self._unpaired:
            self._unpaired[ticket] = connection, loop.call_later(self._timeout, lambda: self._take(ticket).close())
            return
        self._tasks.add(task := loop.create_task(self._join(self._take(ticket), connection)))
        task.add_done_callback(self._tasks.discard)

    @property
    def is_idle(self) -> bool:
        return not self._ends

    def tick(self, seconds: float) -> None:
        """End the links to ranks that have stopped reading. TCP would retry for a quarter of an hour."""
        for end in list(self._ends):
            end.blocked_seconds = (end.blocked_seconds + seconds) * end.is_blocked
            if end.blocked_seconds > self._timeout:
                end.transport.abort()

    def _take(self, ticket: str) -> socket.socket:
        connection, timer = self._unpaired.pop(ticket)
        timer.cancel()
        return connection

    async def _join(self, *connections: socket.socket) -> None:
        first, second = ends = _RelayEnd(self._ends), _RelayEnd(self._ends)
        first.partner, second.partner = second, first
        loop = asyncio.get_running_loop()
        # Both transports are made in one turn of the loop, so each exists before the other reads anything.
        await asyncio.gather(*map(loop.connect_accepted_socket, (lambda: ends[0], lambda: ends[1]), connections))


class _RelayEnd(asyncio.Protocol):
    """Writes what it reads to its partner, and stops reading while the partner's buffer is full."""

    partner: "_RelayEnd"
    transport: asyncio.Transport

    def __init__(self, open_ends: "set[_RelayEnd]") -> None:
        self.blocked_seconds = 0.0
        self._open_ends = open_ends
        self._is_full = False

    @property
    def is_blocked(self) -> bool:
        return self._is_full or self.transport.is_closing()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._open_ends.add(self)

    def data_received(self, data: bytes) -> None:
        if not self.partner.transport.is_closing():
            self.partner.transport.write(data)

    def pause_writing(self) -> None:
        self._is_full = True
        self.partner.transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_full, self.blocked_seconds = False, 0.0
        self.partner.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._open_ends.discard(self)
        self.partner.transport.close()
