"""A connection that carries frames, for an asyncio loop."""

import asyncio
from collections.abc import Callable
from typing import cast

from lightning_hetero.control.wire import Frame, FrameReader


class FrameConnection(asyncio.Protocol):
    """Calls ``on_frame`` for each frame, and ``on_close`` once. It never stops reading, and buffers what it sends.

    Senders of bulk data limit that buffer by waiting for acknowledgements.
    """

    def __init__(self, on_frame: Callable[[Frame], None], on_close: Callable[[], object]) -> None:
        self.on_frame, self.on_close = on_frame, on_close
        self.on_bytes: Callable[[], None] = lambda: None
        self.is_closed = False
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._backlog: list[Frame] = []

    def send(self, frame: Frame) -> None:
        if self._transport is None:
            self._backlog.append(frame)
        elif not self._transport.is_closing():
            self._transport.write(frame.encode())

    def close(self) -> None:
        """Close the connection, after what has been sent."""
        if self._transport is not None:
            self._transport.close()

    def abort(self) -> None:
        """Close the connection at once, and drop what has not been sent."""
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        while self._backlog:
            self.send(self._backlog.pop(0))

    def data_received(self, data: bytes) -> None:
        self.on_bytes()
        try:
            frames = self._reader.feed(data)
        except ValueError:
            return self.close()
        for frame in frames:
            self.on_frame(frame)
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True
        self.on_close()
