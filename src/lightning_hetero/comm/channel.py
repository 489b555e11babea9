"""Small Python values, exchanged between all ranks in one collective."""

import io
import pickle
import struct
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_LENGTH = struct.Struct("<q")
_FIRST_SLOT = 512
_LARGEST_SLOT = 32 * 1024
_POLL = timedelta(seconds=0.5)


class PeerTimeout(TimeoutError):
    """Other ranks kept this one waiting for too long."""


class Channel:
    """An ordered sequence of exchanges, in each of which every rank gives a value and gets everyone's.

    Every exchange names its purpose, so that ranks which have taken different paths get an error
    instead of each other's data. Tensors arrive on the CPU.

    Values travel in fixed slots of one all-gather. A value that overflows its slot is also sent point
    to point, and the slots grow. A second collective would not do: ranks may collect an
    exchange at different times, and the first would block until the last got there.

    Args:
        group: A Gloo group that nothing else uses, or ``None`` for a lone rank.
        timeout: How long to wait for the other ranks.
        waiting: Entered while this rank waits.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        timeout: timedelta,
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1
        self._group = group
        self._timeout = timeout
        self._waiting = waiting
        self._slot = _FIRST_SLOT
        self._open: Pending[Any] | None = None
        self._sends: list[dist.Work] = []

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Give ``value`` and block for every rank's, in rank order."""
        return self.post(purpose, value).result()

    def broadcast(self, purpose: str, value: T, source: int = 0) -> T:
        values: list[Any] = self.exchange(purpose, value if self.rank == source else None)
        return value if self.rank == source else values[source]

    def post(self, purpose: str, value: T) -> "Pending[T]":
        """Give ``value`` without waiting. Blocks only to finish the exchange before this one."""
        if self._group is None:
            return Pending(lambda: [value])
        if self._open is not None:
            self._open.result()
        message = _encode((purpose, value))
        slots = torch.empty(self.size, self._slot, dtype=torch.uint8)
        own = (_LENGTH.pack(len(message)) + message[: self._slot - _LENGTH.size]).ljust(self._slot, b"\0")
        work = dist.all_gather(list(slots), _as_tensor(own), group=self._group, async_op=True)
        earlier_sends, self._sends = self._sends, []
        if overflow := message[self._slot - _LENGTH.size :]:
            tensor = _as_tensor(overflow)
            self._sends = [self._group.send([tensor], peer, 0) for peer in range(self.size) if peer != self.rank]

        def collect() -> list[T]:
            with self._waiting():
                self._wait(work, purpose)
                # Every rank has posted this exchange, so it has taken what was sent for the last one.
                for send in earlier_sends:
                    send.wait()
                messages = [message if peer == self.rank else self._read(slots[peer], peer) for peer in ranks]
            self._fit_slot(max(map(len, messages)))
            return self._values([pickle.loads(message) for message in messages])

        ranks = range(self.size)
        self._open = Pending(collect)
        return self._open

    def close(self) -> None:
        """Wait until every rank has taken everything that was sent to it."""
        self.exchange("finishing", None)

    def _wait(self, work: dist.Work, purpose: str) -> None:
        # Short waits let Python run signal handlers, so that Ctrl-C works while a peer is stuck.
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise PeerTimeout(f"waited more than {self._timeout} for the other ranks while {purpose}")
            with suppress(RuntimeError):
                work.wait(_POLL)
        work.wait()

    def _read(self, slot: torch.Tensor, peer: int) -> bytes:
        assert self._group is not None
        data = slot.numpy().tobytes()
        (length,) = _LENGTH.unpack_from(data)
        head = data[_LENGTH.size : _LENGTH.size + length]
        if len(head) == length:
            return head
        rest = torch.empty(length - len(head), dtype=torch.uint8)
        self._group.recv([rest], peer, 0).wait()
        return head + rest.numpy().tobytes()

    def _fit_slot(self, longest: int) -> None:
        if self._slot < longest + _LENGTH.size <= _LARGEST_SLOT:
            self._slot = 1 << (longest + _LENGTH.size - 1).bit_length()

    @staticmethod
    def _values(messages: list[tuple[str, T]]) -> list[T]:
        for rank, (purpose, _) in enumerate(messages):
            if purpose != messages[0][0]:
                raise RuntimeError(
                    f"The ranks are out of step: rank 0 is {messages[0][0]} while rank {rank} is {purpose}. "
                    "Whatever involves all ranks (saving a checkpoint, computing a metric, gathering, "
                    "reading `trainer.log_dir`, ending an epoch early) must be called on every rank."
                )
        return [value for _, value in messages]


class Pending(Generic[T]):
    """An exchange that has been posted."""

    def __init__(self, collect: Callable[[], list[T]]) -> None:
        self._collect = collect
        self._values: list[T] | None = None

    def result(self) -> list[T]:
        """Block for every rank's value."""
        if self._values is None:
            self._values = self._collect()
        return self._values


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # torch would pickle a view's whole storage and its device, which the receiver may not have.
        if type(obj) is torch.Tensor and obj.layout == torch.strided:
            flat = obj.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
            return _rebuild_tensor, (flat.view(torch.uint8).numpy().tobytes(), obj.dtype, tuple(obj.shape))
        return NotImplemented


def _encode(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def _rebuild_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return _as_tensor(data).view(dtype).reshape(shape).clone() if data else torch.empty(shape, dtype=dtype)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
