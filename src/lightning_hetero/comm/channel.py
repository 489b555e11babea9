"""Small Python values, exchanged between all ranks in one collective."""

import io
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Generic, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from lightning_hetero.comm.bridge import Bridge
from lightning_hetero.comm.errors import PeerTimeout
from lightning_hetero.comm.slots import Slots, as_tensor

T = TypeVar("T")


class Channel:
    """An ordered sequence of exchanges, in each of which every rank gives a value and gets everyone's.

    Every exchange names its purpose, so that ranks which have taken different paths get an error
    instead of each other's data. Tensors arrive on the CPU.

    Args:
        group: A Gloo or bridge group that nothing else uses, or ``None`` for a lone rank.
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
        self.exchanges = 0
        self._carrier = group if group is None or isinstance(group, Bridge) else Slots(group, timeout)
        self._waiting = waiting
        self._open: Pending[Any] | None = None

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Give ``value`` and block for every rank's, in rank order."""
        return self.post(purpose, value, background=False).result()

    def broadcast(self, purpose: str, value: T, source: int = 0) -> T:
        values: list[Any] = self.exchange(purpose, value if self.rank == source else None)
        return value if self.rank == source else values[source]

    def post(self, purpose: str, value: T, background: bool = True) -> "Pending[T]":
        """Give ``value`` without waiting. Blocks only to finish the exchange before this one."""
        carrier = self._carrier
        if carrier is None:
            return Pending(lambda: [value])
        if self._open is not None:
            self._open.result()
        self.exchanges += 1
        message = _encode((purpose, value))
        receive: Callable[[], list[bytes]]
        if isinstance(carrier, Slots):
            receive = carrier.post(message)
        else:
            receive = carrier.share(message, True).result if background else lambda: carrier.share(message).result()

        def collect() -> list[T]:
            try:
                with self._waiting():
                    messages = receive()
            except PeerTimeout as error:
                raise PeerTimeout(f"while {purpose}, {error}") from None
            return self._values([pickle.loads(message) for message in messages])

        self._open = Pending(collect)
        return self._open

    def close(self) -> None:
        """Wait until every rank has taken everything that was sent to it."""
        self.exchange("finishing", None)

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
        return _reduce_tensor(obj) or NotImplemented


class _CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        return _reduce_tensor(obj) or super().reducer_override(obj)


def _encode(value: object) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO(), protocol=5).dump(value)
    except (pickle.PicklingError, AttributeError):
        # For local classes. It is not the default, because it would also copy those of the main script.
        _CloudPickler(buffer := io.BytesIO(), protocol=5).dump(value)
    return buffer.getvalue()


def _reduce_tensor(obj: Any) -> Any:
    """torch would pickle a view's whole storage and its device, which the receiver may not have."""
    if isinstance(obj, torch.Tensor) and obj.layout == torch.strided and (type(obj) is torch.Tensor or not obj.is_cpu):
        flat = obj.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
        return _rebuild_tensor, (flat.view(torch.uint8).numpy().tobytes(), obj.dtype, tuple(obj.shape))
    return None


def _rebuild_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(data).view(dtype).reshape(shape).clone() if data else torch.empty(shape, dtype=dtype)
