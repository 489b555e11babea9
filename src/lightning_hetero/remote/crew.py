"""The driver's workers: starting them, hearing from them and stopping them."""

import codecs
import os
import queue
import secrets
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from lightning_hetero.comm.bridge import TOKEN
from lightning_hetero.devices import threads
from lightning_hetero.launch.children import describe_exit
from lightning_hetero.launch.job import Role
from lightning_hetero.launch.watch import RankFailure
from lightning_hetero.remote import parcel
from lightning_hetero.remote.keeper import Keeper
from lightning_hetero.remote.parcel import Parcel

_POLL = 0.5
_LONG_POLL = 10.0
_LARGE = 1 << 14


class Post(NamedTuple):
    """Where a worker runs."""

    node: int
    host: str
    address: str
    device: str
    environment: Mapping[str, str]
    defaults: Mapping[str, str]


class Ground(Protocol):
    """Where workers run. It has one `Keeper` for each of its posts."""

    posts: Sequence[Post]
    is_local: bool
    has_folder: bool
    """Whether workers start in a working folder that the user chose for them."""

    def call(self, ranks: Iterable[int], method: str, *args: Any) -> list[Any]:
        """Call those keepers and block. Raises `RankFailure` if one is lost."""

    def is_connected(self) -> bool: ...

    def release(self) -> None: ...


class ThisMachine:
    is_local, has_folder = True, False

    def __init__(self, devices: Sequence[str]) -> None:
        budgets = threads.budgets([device.partition(":")[0] for device in devices], threads.usable_cores())
        path = {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}
        self.posts: Sequence[Post] = [
            Post(0, socket.gethostname(), "", device, path, {"OMP_NUM_THREADS": str(budget)})
            for device, budget in zip(devices, budgets, strict=True)
        ]
        self._keepers = [Keeper() for _ in devices]

    def call(self, ranks: Iterable[int], method: str, *args: Any) -> list[Any]:
        return [getattr(self._keepers[rank], method)(*args) for rank in ranks]

    def is_connected(self) -> bool:
        return True

    def release(self) -> None:
        for keeper in self._keepers:
            keeper.close()


class Event(NamedTuple):
    rank: int
    content: Parcel | RankFailure


class Crew:
    """One worker for each post. Only the thread that made it may call it."""

    def __init__(self, ground: Ground) -> None:
        self.ground, self.ranks = ground, range(len(ground.posts))
        self.last_data = 0.0
        """When a large message, such as a checkpoint, last made progress."""
        self._events: queue.Queue[Event | tuple[str, str]] = queue.Queue(8)
        self._closing = threading.Event()
        self._due = [threading.Event() for _ in self.ranks]
        self._listeners: list[threading.Thread] = []
        self._sender = ThreadPoolExecutor(1, "hetero-send")

    def role(self, rank: int) -> Role:
        posts = self.ground.posts
        return Role(rank, len(posts), sum(post.node == posts[rank].node for post in posts[:rank]), posts[rank].node)

    def start(self) -> None:
        shared = {TOKEN: secrets.token_hex(32), "PYTHONIOENCODING": "utf-8:replace"} | _terminal()
        for rank, post in enumerate(self.ground.posts):
            numbers = zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK"), map(str, self.role(rank)), strict=True)
            self.ground.call([rank], "start", {**shared, **dict(numbers), **post.environment}, post.defaults)
            self._listeners.append(threading.Thread(target=self._listen, args=[rank], name="hetero-hear", daemon=True))
            self._listeners[-1].start()

    def wake(self) -> bool:
        """Listen again, for another run, if all workers are still there."""
        try:
            whole = self.ground.is_connected() and all(self.ground.call(self.ranks, "is_running"))
        except RankFailure:
            return False
        for due in self._due if whole else ():
            due.set()
        return whole

    def send(self, ranks: Sequence[int], message: Parcel) -> None:
        """Returns at once, since a worker may have to be heard before it can listen. Keep the tensors unchanged."""
        self._sender.submit(self._send, ranks, message)

    def signal(self, number: int) -> None:
        with suppress(RankFailure):
            self.ground.call(self.ranks, "signal", number)

    def hear(self, timeout: float) -> Event | None:
        """The next message or loss, if one comes in time. What workers have printed is printed here."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(event, Event):
            return event
        stream = getattr(sys, event[0])
        stream.write(event[1])
        stream.flush()
        return None

    def close(self) -> None:
        self._closing.set()
        for due in self._due:
            due.set()
        try:
            with suppress(RankFailure):
                self.ground.call(self.ranks if self.ground.is_connected() else [], "stop")
            self._sender.shutdown(wait=False, cancel_futures=True)
            deadline = time.monotonic() + 4 * _POLL
            for listener in self._listeners:
                listener.join(max(deadline - time.monotonic(), 0))
        finally:
            self.ground.release()

    def _send(self, ranks: Sequence[int], message: Parcel) -> None:
        try:
            for piece in message.pieces():
                if self._closing.is_set():
                    return
                self.ground.call(ranks, "send", piece)
                if len(piece) > _LARGE:
                    self.last_data = time.monotonic()
        except Exception as error:
            # With a piece missing, nothing that follows would be read rightly.
            self._tell(Event(ranks[0], RankFailure(f"Sending to the workers failed: {error}")))

    def _listen(self, rank: int) -> None:
        fill = _filler(self._stream(rank))
        try:
            while True:
                message = parcel.read(fill)
                is_last = message.is_last
                self._due[rank].clear()
                self._tell(Event(rank, message))
                del message
                # Between runs no call of Ray is open, so the script is free to shut Ray down.
                if is_last and not self._closing.is_set():
                    self._due[rank].wait()
        except Exception as error:
            self._tell(Event(rank, error if isinstance(error, RankFailure) else RankFailure(f"rank {rank}: {error!r}")))

    def _stream(self, rank: int) -> Iterator[bytes]:
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        while not self._closing.is_set():
            ((*texts, data, code),) = self.ground.call([rank], "receive", _LONG_POLL)
            for (name, decoder), text in zip(decoders.items(), texts, strict=True):
                if text:
                    self._tell((name, decoder.decode(text)))
            if code is not None:
                raise RankFailure(f"On {self.ground.posts[rank].host}, {describe_exit(rank, code)}")
            if len(data) > _LARGE:
                self.last_data = time.monotonic()
            yield data

    def _tell(self, event: Event | tuple[str, str]) -> None:
        while not self._closing.is_set():
            with suppress(queue.Full):
                return self._events.put(event, timeout=_POLL)
        return None


def _filler(chunks: Iterator[bytes]) -> Callable[[memoryview], None]:
    rest = memoryview(b"")

    def fill(target: memoryview) -> None:
        nonlocal rest
        while len(target):
            rest = rest or memoryview(next(chunks))
            count = min(len(rest), len(target))
            target[:count] = rest[:count]
            target, rest = target[count:], rest[count:]

    return fill


def _terminal() -> dict[str, str]:
    """What a progress bar needs to draw for the driver's screen, when all it sees is a pipe."""
    size = shutil.get_terminal_size((120, 40))
    live = {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": os.environ.get("TERM", "xterm")}
    return {"COLUMNS": str(size.columns), "LINES": str(size.lines)} | (live if sys.stdout.isatty() else {})
