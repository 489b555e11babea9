"""Small Python values, exchanged between all ranks in one collective."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.serialization import dumps
from lightning_hetero.comm.bridge import BridgeProcessGroup
from lightning_hetero.comm.errors import OutOfStep, lost_contact
from lightning_hetero.comm.gloo_transport import GlooTransport
from lightning_hetero.comm.loopback import Loopback

T = TypeVar("T")


class Channel:
    """An ordered sequence of exchanges, in each of which every rank gives a value and gets everyone's.

    Every exchange names its purpose, so that ranks which have taken different paths get an error
    instead of each other's data. Tensors arrive on the CPU. It is a lone rank's until it is given a group.

    A rank gives a value only when it has the last exchange's. So after a loss, no survivor is more than one
    exchange behind another, whose `last` brings it level.

    Args:
        timeout: How long to wait for the other ranks.
        waiting: Entered while this rank waits.
    """

    def __init__(self, timeout: timedelta, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        self.rank, self.size, self.exchanges = 0, 1, 0
        self.before_post: Callable[[], None] = lambda: None
        """Called before an exchange with other ranks, which it may refuse by raising."""
        self.completed = 0
        """The exchanges that have ended in this group."""
        self.last: list[bytes] = []
        """The messages of the latest of them."""
        self.mend: Callable[[Exception], None] | None = None
        """Given why an exchange failed. If it returns, that is settled, or is made again in a new group."""
        self.uncommitted = False
        """Whether the work in hand is done again if a rank is lost. Its open exchange is then dropped."""
        self._carrier: BridgeProcessGroup | Loopback | GlooTransport | None = None
        self._timeout, self._waiting = timeout, waiting
        self._open: PendingExchange[Any] | None = None

    def attach(self, group: dist.ProcessGroup | None, shortcut: Loopback | None = None) -> None:
        """Go on in a Gloo or bridge group that nothing else uses, or with ``None`` alone."""
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._carrier = (
            group
            if group is None or isinstance(group, BridgeProcessGroup)
            else shortcut or GlooTransport(group, self._timeout)
        )
        self.completed, self.last = 0, []
        if self._open is not None:
            self._open.receive = None
            self._open = None if self._open.uncommitted else self._open

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Leave the other ranks out, between two exchanges."""
        together, self.rank, self.size, self._carrier = (self.rank, self.size, self._carrier), 0, 1, None
        try:
            yield
        finally:
            self.rank, self.size, self._carrier = together

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Give ``value`` and block for every rank's, in rank order."""
        return self.post(purpose, value, background=False).result()

    def broadcast(self, purpose: str, value: T, source: int = 0) -> T:
        """If the source is lost on the way, the new rank 0 gives its own value."""
        while not (given := self.offer(purpose, value, source)):
            source = 0
        return given[0]

    def offer(self, purpose: str, value: T, source: int) -> list[T]:
        """The value of ``source``, or nothing if that rank was lost."""
        gives = self.rank == source
        everyone = self.exchange(purpose, [value] if gives else [])
        return [value] if gives else [each for given in everyone for each in given]

    def post(self, purpose: str, value: T, background: bool = True) -> "PendingExchange[T]":
        """Give ``value`` without waiting. Blocks only to finish the exchange before this one."""
        if self._carrier is not None:
            self.before_post()
        if self._open is not None:
            self._open.result()
        if self._carrier is None:
            return PendingExchange(purpose, b"", self._collect, False, [value])
        self.exchanges += 1
        pending = self._open = PendingExchange(purpose, dumps((purpose, value)), self._collect, self.uncommitted)
        if background:
            try:
                pending.receive = self._send(pending.message, background)
            except Exception as error:
                # Collecting it will fail in the same way, at a point where the ranks can recover.
                if self.mend is None or not lost_contact(error):
                    raise
        return pending

    def settle(self, messages: list[bytes]) -> None:
        """End the open exchange."""
        pending, self._open = self._open, None
        assert pending is not None
        self.completed, self.last = self.completed + 1, messages
        pending.values = self._values([pickle.loads(message) for message in messages])

    def _send(self, message: bytes, background: bool) -> Callable[[], list[bytes]]:
        if self._carrier is None:
            return lambda: [message]
        if isinstance(self._carrier, BridgeProcessGroup):
            return self._carrier.share(message, background).result
        return self._carrier.post(message)

    def _collect(self, pending: "PendingExchange[Any]") -> None:
        try:
            with self._waiting():
                messages = (pending.receive or self._send(pending.message, False))()
        except Exception as error:
            if isinstance(error, PeerTimeout):
                error.args = (f"while {pending.purpose}, {error}",)
            if self.mend is None:
                raise
            self.mend(error)
        else:
            self.settle(messages)

    def close(self) -> None:
        """Wait until every rank has taken everything that was sent to it."""
        self.exchange("finishing", None)

    @staticmethod
    def _values(messages: list[tuple[str, T]]) -> list[T]:
        for rank, (purpose, _) in enumerate(messages):
            if purpose != messages[0][0]:
                raise OutOfStep(
                    f"The ranks are out of step: rank 0 is {messages[0][0]} while rank {rank} is {purpose}. "
                    "Whatever involves all ranks (saving a checkpoint, computing a metric, gathering, "
                    "reading `trainer.log_dir`, ending an epoch early) must be called on every rank. So must "
                    "`manual_backward` and each optimizer's step, equally often: pad ragged rows to one length, or "
                    "take the number of calls from `self.all_gather(count).max()`."
                )
        return [value for _, value in messages]


@dataclass
class PendingExchange(Generic[T]):
    """An exchange that has been posted."""

    purpose: str
    message: bytes
    collect: Callable[["PendingExchange[T]"], None]
    uncommitted: bool
    values: list[T] | None = None
    receive: Callable[[], list[bytes]] | None = None
    """Set once the message is on its way."""

    def result(self) -> list[T]:
        """Block for every rank's value."""
        while self.values is None:
            self.collect(self)
        return self.values
