"""The base class of CUDA and XPU devices, which have streams, and events that time them without stalling them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hetero.devices.base import SAFE_FILL, Device


class StreamDevice(Device):
    pins_memory = True

    @cached_property
    def _api(self) -> Any:
        return torch.get_device_module(self.kind)

    @override
    def prepare(self) -> None:
        self._api.set_device(self.device)

    @override
    def release(self) -> None:
        self._api.empty_cache()

    @override
    def stats(self) -> dict[str, Any]:
        return dict(self._api.memory_stats(self.device))

    @override
    def memory(self) -> int:
        return int(self._api.memory_reserved(self.device))

    @override
    def allocated_memory(self) -> int:
        return int(self._api.memory_allocated(self.device))

    @override
    def available_memory(self, sharers: int = 1) -> int:
        free, _ = self._api.mem_get_info(self.device)
        return int(free) // sharers + self.memory() - self.allocated_memory()

    @override
    def headroom(self) -> float:
        free, _ = self._api.mem_get_info(self.device)
        available = free + self._api.memory_reserved(self.device)
        return float(SAFE_FILL * available / max(self._api.max_memory_allocated(self.device), 1))

    @override
    def activation_memory(self) -> int:
        return int(self._api.max_memory_allocated(self.device) - self._api.memory_allocated(self.device))

    @override
    def mark(self) -> Any:
        return self._event(enable_timing=True)

    @override
    def seconds_between(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    @override
    def copy_to_host(self, source: Tensor, target: Tensor) -> Callable[[], None]:
        target.copy_(source, non_blocking=True)
        event = self._event()

        def wait_for_copy() -> None:
            # Another thread starts out on the first device, and would open a context there.
            with self._api.device(self.device):
                event.synchronize()

        return wait_for_copy

    @override
    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        host = torch.empty(scalar.shape, dtype=scalar.dtype, device="cpu", pin_memory=True)
        wait_for_copy = self.copy_to_host(scalar.detach(), host)

        def read() -> float:
            wait_for_copy()
            return host.item()

        return read

    @override
    def side_stream(self) -> AbstractContextManager[Any]:
        self._side_stream.wait_stream(self._api.current_stream(self.device))
        context: AbstractContextManager[Any] = self._api.stream(self._side_stream)
        return context

    @override
    def seed(self, seed: int) -> None:
        self._api.manual_seed(seed)

    @override
    def rng_state(self) -> Tensor:
        state: Tensor = self._api.get_rng_state(self.device)
        return state

    @override
    def set_rng_state(self, state: Tensor) -> None:
        self._api.set_rng_state(state, self.device)

    @cached_property
    def _side_stream(self) -> Any:
        return self._api.Stream(self.device)

    def _event(self, **options: bool) -> Any:
        event = self._api.Event(**options)
        event.record(self._api.current_stream(self.device))
        return event
