"""Apple GPUs."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hetero.devices.base import SAFE_FILL, Device

_RATIO = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
_MAX_FRACTION = 2.0  # torch allows no larger multiple of the recommended working set.


class Mps(Device):
    relative_speed = 0.2
    has_scaler_kernels = False
    out_of_memory_phrases = (*Device.out_of_memory_phrases, "MPS backend out of memory", "Invalid buffer size")

    @property
    def _api(self) -> Any:
        return torch.get_device_module(self.kind)

    @classmethod
    @override
    def count(cls) -> int:
        # These are the conditions that Lightning's MPS accelerator checks.
        wanted = os.environ.get("DISABLE_MPS") != "1" and platform.machine() == "arm64"
        return int(wanted and torch.backends.mps.is_available())

    @override
    def prepare(self) -> None:
        # By default torch gives up only at 1.7 times the recommended working set, when the machine is swapping.
        if _RATIO not in os.environ:
            self._api.set_per_process_memory_fraction(1.0)

    @override
    def release(self) -> None:
        self._api.empty_cache()

    @override
    def stats(self) -> dict[str, Any]:
        names = ("current_allocated_memory", "driver_allocated_memory", "recommended_max_memory")
        return {name: getattr(self._api, name)() for name in names}

    @override
    def memory(self) -> int:
        return int(self._api.driver_allocated_memory())

    @override
    def allocated_memory(self) -> int:
        return int(self._api.current_allocated_memory())

    @override
    def available_memory(self, sharers: int = 1) -> int:
        return int(_memory_fraction() * self._api.recommended_max_memory()) // sharers - self.allocated_memory()

    @override
    @contextmanager
    def memory_limit(self, limit: int) -> Iterator[None]:
        self._api.set_per_process_memory_fraction(min(limit / self._api.recommended_max_memory(), _MAX_FRACTION))
        try:
            yield
        finally:
            self._api.set_per_process_memory_fraction(_memory_fraction())

    @override
    def has(self, dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            return bool(getattr(torch.backends, self.kind).is_macos_or_newer(14, 0))
        return dtype not in (torch.float64, torch.complex128)

    @override
    def is_fast_in(self, dtype: torch.dtype) -> bool:
        return self.has(dtype)

    @override
    def headroom(self) -> float:
        return float(SAFE_FILL * self._api.recommended_max_memory() / max(self._api.driver_allocated_memory(), 1))

    @override
    def activation_memory(self) -> int:
        return int(self._api.driver_allocated_memory() - self._api.current_allocated_memory())

    @override
    def mark(self) -> float:
        # Timing with MPS events can hang.
        self._api.synchronize()
        return time.perf_counter()

    @override
    def seed(self, seed: int) -> None:
        self._api.manual_seed(seed)

    @override
    def rng_state(self) -> Tensor:
        state: Tensor = self._api.get_rng_state()
        return state

    @override
    def set_rng_state(self, state: Tensor) -> None:
        self._api.set_rng_state(state)


def _memory_fraction() -> float:
    """Return the multiple of the recommended working set that this process may use. A ratio of 0 means no limit."""
    return float(os.environ.get(_RATIO, 1.0)) or _MAX_FRACTION
