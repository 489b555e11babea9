"""An all-gather of small Python values between the ranks, which can be repeated if a rank is lost."""

import pickle
from collections.abc import Callable, Iterator, Sequence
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
    """An ordered sequence of exchanges, in each of which every rank sends a value and receives every rank's.

    All ranks make the same exchanges in the same order. Each exchange names its purpose, so that ranks which have
    taken different paths get an error instead of each other's data. Tensors arrive on the CPU. Until `attach` gives
    it a group, the channel has only this rank.

    A rank sends a value only when its previous exchange has completed. So after a rank is lost, no survivor is more
    than one exchange behind another, and it can catch up from that one's `last_messages`.

    Args:
        timeout: How long to wait for the other ranks.
        waiting: Returns a context that is entered while this rank waits.
    """

    def __init__(self, timeout: timedelta, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        self.rank, self.size, self.exchanges = 0, 1, 0
        self.before_post: Callable[[], None] = lambda: None
        """This callback runs before each exchange with other ranks, and may raise to prevent it."""
        self.completed = 0
        """This counts the exchanges that have completed in the current group."""
        self.last_messages: list[bytes] = []
        """This holds every rank's message of the latest completed exchange."""
        self.on_failure: Callable[[Exception], None] | None = None
        """This callback gets an exchange's error. If it returns, the exchange is complete or repeats in a new group."""
        self.uncommitted = False
        """This is true during work that is rolled back if a rank is lost. Its pending exchange is then dropped."""
        self.optional_ranks: Sequence[int] = ()
        """The others go on without one of these ranks if it raises an error."""
        self._transport: BridgeProcessGroup | Loopback | GlooTransport | None = None
        self._timeout, self._waiting = timeout, waiting
        self._pending: PendingExchange[Any] | None = None

    def attach(self, group: dist.ProcessGroup | None, loopback: Loopback | None = None) -> None:
        """Switch to a Gloo or bridge group that nothing else uses, or with ``None`` to this rank alone."""
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._transport = (
            group
            if group is None or isinstance(group, BridgeProcessGroup)
            else loopback or GlooTransport(group, self._timeout)
        )
        self.completed, self.last_messages = 0, []
        if self._pending is not None:
            self._pending.receive = None
            self._pending = None if self._pending.uncommitted else self._pending

    def abandon(self) -> None:
        """Forget the pending exchange, so that it is not repeated in the next group."""
        self._pending = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Act as if this were the only rank. Enter the context between two exchanges."""
        saved, self.rank, self.size, self._transport = (self.rank, self.size, self._transport), 0, 1, None
        try:
            yield
        finally:
            self.rank, self.size, self._transport = saved

    def blame(self, rank: int, error: Exception) -> None:
        """Raise ``error``, for which ``rank`` is to blame. If that rank is optional, the others return instead.

        Their next exchange then finds that it has gone.
        """
        if rank == self.rank or rank not in self.optional_ranks:
            raise error

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Send ``value``, block until every rank has sent one, and return them in rank order."""
        return self.post(purpose, value, background=False).result()

    def broadcast(self, purpose: str, value: T, source: int = 0) -> T:
        """Block for all ranks, and return the value of ``source``, or of the new rank 0 if ``source`` is lost."""
        while not (received := self.try_broadcast(purpose, value, source)):
            source = 0
        return received[0]

    def try_broadcast(self, purpose: str, value: T, source: int) -> list[T]:
        """Block for all ranks, and return a list of the value of ``source``, which is empty if that rank is lost."""
        is_source = self.rank == source
        everyone = self.exchange(purpose, [value] if is_source else [])
        return [value] if is_source else [each for received in everyone for each in received]

    def post(self, purpose: str, value: T, background: bool = True) -> "PendingExchange[T]":
        """Start an exchange of ``value``. This blocks only to complete the previous exchange."""
        if self._transport is not None:
            self.before_post()
        if self._pending is not None:
            self._pending.result()
        if self._transport is None:
            return PendingExchange(purpose, b"", self._collect, False, [value])
        self.exchanges += 1
        pending = self._pending = PendingExchange(purpose, dumps((purpose, value)), self._collect, self.uncommitted)
        if background:
            try:
                pending.receive = self._send(pending.message, background)
            except Exception as error:
                # Collecting it will fail in the same way, at a point where the ranks can recover.
                if self.on_failure is None or not lost_contact(error):
                    raise
        return pending

    def complete(self, messages: list[bytes]) -> None:
        """Complete the pending exchange with every rank's message."""
        pending, self._pending = self._pending, None
        assert pending is not None
        self.completed, self.last_messages = self.completed + 1, messages
        pending.values = self._values([pickle.loads(message) for message in messages])

    def _send(self, message: bytes, background: bool) -> Callable[[], list[bytes]]:
        if self._transport is None:
            return lambda: [message]
        if isinstance(self._transport, BridgeProcessGroup):
            return self._transport.share(message, background).result
        return self._transport.post(message)

    def _collect(self, pending: "PendingExchange[Any]") -> None:
        """Block until ``pending`` has completed, or until `on_failure` has handled its failure."""
        try:
            with self._waiting():
                messages = (pending.receive or self._send(pending.message, False))()
        except Exception as error:
            if isinstance(error, PeerTimeout):
                error.args = (f"while {pending.purpose}, {error}",)
            if self.on_failure is None:
                raise
            self.on_failure(error)
        else:
            self.complete(messages)

    def close(self) -> None:
        """Block until every rank has called this, and so has received everything that was sent to it."""
        self.exchange("finishing", None)

    @staticmethod
    def _values(messages: list[tuple[str, T]]) -> list[T]:
        for rank, (purpose, _) in enumerate(messages):
            if purpose != messages[0][0]:
                raise OutOfStep(
                    f"The ranks are out of step: rank 0 is {messages[0][0]} while rank {rank} is {purpose}. "
                    "Whatever involves all ranks (saving a checkpoint, computing a metric, gathering, "
                    "reading `trainer.log_dir`, ending an epoch early) must be called on every rank. So must "
                    "a loop over one of Fabric's loaders, `fabric.backward`, `manual_backward` and each optimizer's "
                    "step, equally often: pad ragged rows to one length, or take the number of calls from "
                    "`self.all_gather(count).max()`."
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
    """This function blocks for every rank's message. It is set once this rank's message has been sent."""

    def result(self) -> list[T]:
        """Block until every rank has sent its value, and return the values in rank order."""
        while self.values is None:
            self.collect(self)
        return self.values
