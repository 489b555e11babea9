"""A worker's line to its driver."""

import itertools
import os
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.serialization import Payload


class DriverConnection:
    """Threads of its own move the bytes, so that a signal cannot cut a message in two.

    Args:
        on_end: Called when the driver has gone.
    """

    def __init__(self, descriptor: int, on_end: Callable[[], None]) -> None:
        self.key: serialization.Key | None = None
        """For the arguments of calls."""
        self.find: Callable[[Any], Any] | None = None
        self.on_urgent: Callable[[Any], None] = lambda _: None
        """Called by the thread that listens."""
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._process = os.getpid()
        self._inbox: queue.Queue[Payload] = queue.Queue()
        self._sender = ThreadPoolExecutor(1, "hetero-send")
        self._numbers, self._asking = itertools.count(1), threading.RLock()
        self._owed: BaseException | None = None
        threading.Thread(target=self._listen, args=[on_end], name="hetero-hear", daemon=True).start()

    def next_payload(self) -> Payload:
        return self._inbox.get()

    def receive(self) -> Any:
        return serialization.unpacker(self.next_payload(), self.find)()

    def send(self, *message: Any, key: serialization.Key | None = None, is_last: bool = False) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("A loader's worker cannot reach the driver's loggers. Log from a hook or a step.")
        packed = serialization.pack(message, key or self.key)._replace(is_last=is_last)
        self._sender.submit(self._send, packed).result()

    def tell(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call the driver's `Desk` without waiting. If that fails, a later call raises."""
        with self._asking:
            while not self._inbox.empty():
                self._answer(0)
            self._raise_owed()
            self.send("call", 0, method, args, kwargs)

    def ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._asking:
            self.send("call", number := next(self._numbers), method, args, kwargs)
            while (answer := self._answer(number)) is None:
                pass
            self._raise_owed()
            if answer[1] is not None:
                raise answer[1]
            return answer[0]

    def _answer(self, awaited: int) -> tuple[Any, BaseException | None] | None:
        number, result, error = self.receive()
        if number == 0:
            self._owed = self._owed or error
        return (result, error) if number and number == awaited else None

    def _raise_owed(self) -> None:
        error, self._owed = self._owed, None
        if error is not None:
            raise error

    def _send(self, message: Payload) -> None:
        for piece in message.pieces():
            self._socket.sendall(piece)

    def _listen(self, on_end: Callable[[], None]) -> None:
        try:
            while True:
                if (message := serialization.read(self._fill)).is_urgent:
                    self.on_urgent(serialization.unpacker(message)())
                else:
                    self._inbox.put(message)
                del message
        except (EOFError, OSError):
            on_end()

    def _fill(self, target: memoryview) -> None:
        while len(target):
            if not (count := self._socket.recv_into(target)):
                raise EOFError
            target = target[count:]
