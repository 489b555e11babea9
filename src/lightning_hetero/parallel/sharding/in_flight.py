"""New weights that are still being broadcast while the next forward pass runs.

Until its broadcast has ended, a parameter belongs to a subclass that waits before any torch function uses it.
TorchScript and compiled extensions do not heed such a subclass, so taking a parameter from its module waits too. A
tensor that shares the parameter's memory would bypass both, so `can_guard` refuses a parameter that has one.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from lightning_hetero.comm.world import World
from lightning_hetero.parallel.buckets import owns_storage

_PROPERTIES: tuple[str, ...] = (
    "device",
    "dtype",
    "grad",
    "grad_fn",
    "layout",
    "nbytes",
    "ndim",
    "requires_grad",
    "shape",
)
_PROPERTIES += ("is_meta", "is_nested", "is_quantized")
_READS_NO_VALUES = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {Tensor.numel, Tensor.grad.__set__}  # type: ignore[union-attr]

WatchReads = Callable[[Callable[[Any], None]], AbstractContextManager[None]]
"""Returns a context in which the given function sees every parameter that is taken from a module."""


class Broadcast(NamedTuple):
    number: int
    parameters: list[Tensor]
    wait: Callable[[], None]


def can_guard(parameter: Tensor) -> bool:
    """Return whether every read of ``parameter`` would wait for its broadcast."""
    return type(parameter) is nn.Parameter and owns_storage(parameter)


class WeightsInFlight:
    """Holds this rank's unfinished broadcasts, in order. Waiting for one needs no call from any other rank."""

    def __init__(self, world: World, watch_reads: WatchReads) -> None:
        self._world, self._watch_reads = world, watch_reads
        self._queue: deque[Broadcast] = deque()
        self._last: dict[int, int] = {}
        """The number of each guarded parameter's last broadcast, by the parameter's ``id``."""
        self._on_arrival: list[tuple[set[int], Callable[[list[Tensor]], None]]] = []
        self._watching, self._lock = ExitStack(), RLock()
        wait_for = self._wait_for

        class ParameterInFlight(nn.Parameter):
            @classmethod
            def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if func in _READS_NO_VALUES:
                    with torch._C.DisableTorchFunctionSubclass():
                        return func(*args, **kwargs or {})
                for each in tree_leaves((args, kwargs)):
                    wait_for(each)
                return func(*args, **kwargs or {})

        self._guarded: type[nn.Parameter] = ParameterInFlight

    def guard(self, broadcasts: Sequence[Broadcast]) -> None:
        """Take over ``broadcasts`` that have started, whose parameters `can_guard` has accepted."""
        if broadcasts:
            self._watching.enter_context(self._watch_reads(self._wait_for))
        self._queue.extend(broadcasts)
        for each in broadcasts:
            for parameter in each.parameters:
                self._last[id(parameter)], parameter.__class__ = each.number, self._guarded

    def when_arrived(self, tensors: list[Tensor], use: Callable[[list[Tensor]], None]) -> None:
        """Pass ``use`` those ``tensors`` that are complete now, and later each of the others before it is read."""
        use([each for each in tensors if id(each) not in self._last] if self._last else tensors)
        if self._last:
            self._on_arrival.append((set(map(id, tensors)), use))

    def wait(self) -> None:
        """Block until all weights are in place."""
        while self._queue:
            self._finish_first()

    def abandon(self) -> list[int]:
        """After a failure, stop guarding the parameters, and return the numbers of the broadcasts that have failed."""
        failed = []
        self._on_arrival.clear()
        while self._queue:
            try:
                self._finish_first()
            except Exception:
                failed.append(self._queue[0].number)
                self._release_first()
        return failed

    def _wait_for(self, value: Any) -> None:
        if type(value) is self._guarded:
            while id(value) in self._last:
                self._finish_first()
            value.__class__ = nn.Parameter  # It may be a copy of a guarded parameter.

    def _finish_first(self) -> None:
        # This runs inside the user's step, which may be traced.
        with self._lock, torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            if self._queue:
                self._world.finish(self._queue[0].wait)
                self._release_first()

    def _release_first(self) -> None:
        first = self._queue.popleft()
        arrived = [each for each in dict.fromkeys(first.parameters) if self._last[id(each)] == first.number]
        for each in arrived:
            each.__class__ = nn.Parameter
            del self._last[id(each)]
        for wanted, use in self._on_arrival:
            use([each for each in arrived if id(each) in wanted])
        if not self._queue:
            self._on_arrival.clear()
            self._watching.close()
