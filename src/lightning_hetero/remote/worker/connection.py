"""A worker's connection to its driver, through the control plane."""

import itertools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.serialization import Payload, PayloadReader
from lightning_hetero.control.client import ControlClient, inherited_socket
from lightning_hetero.control.wire import ACKNOWLEDGE_AFTER, WINDOW, Frame

ORPHANED = "The machine that launched the run does not answer."


class DriverConnection:
    """Carries pickled messages, and calls of the driver's `DriverServices`.

    Args:
        on_end: Called by another thread when the agent has gone.

    Once the agent has said that the driver is out of reach, messages are dropped and waits raise `RankFailure`.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.key: serialization.Key | None = None
        """For the arguments of calls."""
        self.find: Callable[[Any], Any] | None = None
        self.on_frame: Callable[[Frame], None] = lambda _: None
        """Called by another thread with each frame that is not about payloads."""
        self._on_end, self._process, self._driver = on_end, os.getpid(), -1
        self._reader, self._inbox = PayloadReader(), queue.Queue[Payload | None]()
        self._is_orphaned = False
        self._unacknowledged = self._in_flight = 0
        self._window = threading.Condition()
        # A signal in the main thread could otherwise cut a payload in two.
        self._sender = ThreadPoolExecutor(1, "hetero-send")
        self._numbers, self._asking = itertools.count(1), threading.RLock()
        self._deferred_error: BaseException | None = None
        self._is_ready = threading.Event()
        self.client = ControlClient(inherited_socket(), self._on_frame)
        self._is_ready.set()

    def next_payload(self) -> Payload:
        if self._is_orphaned or (payload := self._inbox.get()) is None:
            raise RankFailure(ORPHANED)
        return payload

    def receive(self) -> Any:
        return serialization.unpacker(self.next_payload(), self.find)()

    def send(self, *message: Any, key: serialization.Key | None = None) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("A loader's worker cannot reach the driver's loggers. Log from a hook or a step.")
        packed = serialization.pack(message, key or self.key)
        self._sender.submit(self._send, packed).result()

    def tell(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call the driver's `DriverServices` without waiting. If that fails, a later call raises."""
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
            self._deferred_error = self._deferred_error or error
        return (result, error) if number and number == awaited else None

    def _raise_owed(self) -> None:
        error, self._deferred_error = self._deferred_error, None
        if error is not None:
            raise error

    def _send(self, payload: Payload) -> None:
        for piece in payload.chunks():
            with self._window:
                self._window.wait_for(lambda: self._in_flight < WINDOW or self._is_orphaned)
                if self._is_orphaned:
                    return
                self._in_flight += len(piece)
            self.client.send(Frame("data", body=piece, to=[self._driver]))

    def _on_frame(self, frame: Frame) -> None:
        self._is_ready.wait()  # The client's thread may call before `client` is set.
        if frame.op == "data":
            self._driver, self._unacknowledged = frame.sender, self._unacknowledged + len(frame.body)
            if self._unacknowledged >= ACKNOWLEDGE_AFTER:
                self.client.send(Frame("acknowledge", {"count": self._unacknowledged}, to=[self._driver]))
                self._unacknowledged = 0
            if payload := self._reader.feed(frame.body):
                self._inbox.put(payload)
        elif frame.op == "acknowledge":
            with self._window:
                self._in_flight -= frame.fields["count"]
                self._window.notify()
        elif frame.op == "agent_lost":
            self._on_end()
        elif frame.op == "orphaned":
            with self._window:
                self._is_orphaned = True
                self._window.notify()
            self.on_frame(frame)
            self._inbox.put(None)
        else:
            self.on_frame(frame)
