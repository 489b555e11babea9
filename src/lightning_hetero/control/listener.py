"""Accepts connections at the coordinator's port, and passes on only those whose first request is signed."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from lightning_hetero.base.log import logger
from lightning_hetero.control import preauth
from lightning_hetero.control.preauth import Purpose

_MAX_WAITING = 128  # macOS starts a process with room for 256 open files.
_PAUSE = 0.001  # Seconds after each connection, which bounds the processor time that a flood can take.
_REMEMBERED_NAMES = 4096
_REPORTED_CALLERS = 8
_START = preauth.GREETING + preauth.REQUEST_START
_SIZE = len(preauth.GREETING) + preauth.REQUEST_SIZE
_REMEDY = "If that machine is yours, paste the line that this run printed, or give it the same HETERO_TOKEN."


class PreauthListener:
    """Holds one socket and under 100 bytes for each caller until its request is complete. The oldest makes room.

    Args:
        admit: Takes over a connection, given its purpose and its ticket.
        timeout: Seconds within which a caller must send its request.
    """

    def __init__(self, key: str, admit: Callable[[socket.socket, Purpose, str], None], timeout: float) -> None:
        self._key, self._admit, self._timeout = key, admit, timeout
        self._waiting: dict[socket.socket, tuple[bytearray, asyncio.TimerHandle]] = {}
        self._used_names: dict[str, None] = {}
        self._reported: set[str] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Accept connections until this task is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        try:
            while True:
                with suppress(OSError):  # Such as when no descriptor is free.
                    end, (caller, *_) = await loop.sock_accept(listener)
                    if len(self._waiting) == _MAX_WAITING:
                        self._close(next(iter(self._waiting)))
                    self._waiting[end] = bytearray(), loop.call_later(self._timeout, self._close, end)
                    loop.add_reader(end, self._read, end, caller.removeprefix("::ffff:"))
                await asyncio.sleep(_PAUSE)
        finally:
            for end in list(self._waiting):
                self._close(end)

    def _read(self, end: socket.socket, caller: str) -> None:
        received = self._waiting[end][0]
        try:
            had_greeted = len(received) >= len(preauth.GREETING)
            received += (data := end.recv(_SIZE - len(received)))
            if not data or not _START.startswith(received[: len(_START)]):
                self._close(end)
                return
            if not had_greeted and len(received) >= len(preauth.GREETING):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.send(preauth.GREETING_REPLY)
            if len(received) == _SIZE:
                self._answer(end, preauth.verified_name(self._key, bytes(received[len(preauth.GREETING) :])), caller)
        except BlockingIOError:
            pass
        except OSError:
            self._close(end)

    def _answer(self, end: socket.socket, name: str | None, caller: str) -> None:
        # An eavesdropper could repeat a name.
        if name is None or name in self._used_names:
            if caller not in self._reported and len(self._reported) < _REPORTED_CALLERS:
                self._reported.add(caller)
                logger.warning(f"refused a connection from {caller}. {_REMEDY}")
            end.send(preauth.REFUSAL)
            self._close(end)
            return
        end.send(preauth.reply(self._key, name))
        if (purpose := preauth.purpose_of(name)) in (None, Purpose.PROBE):
            self._close(end)
            return
        assert purpose is not None
        self._used_names[name] = None
        if len(self._used_names) > _REMEMBERED_NAMES:
            del self._used_names[next(iter(self._used_names))]
        self._release(end)
        self._admit(end, purpose, preauth.ticket_of(name))

    def _release(self, end: socket.socket) -> None:
        self._waiting.pop(end)[1].cancel()
        asyncio.get_running_loop().remove_reader(end)

    def _close(self, end: socket.socket) -> None:
        self._release(end)
        end.close()
