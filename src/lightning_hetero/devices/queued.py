"""Devices that queue their work, such as CUDA."""

import gc
import os
from functools import cache

import torch


class Queued:
    def __init__(self, device: torch.device) -> None:
        self.kind = device.type
        self._device = device
        self._module = torch.get_device_module(device.type)

    def prepare(self) -> None:
        _keep_garbage_in_forks()

    def synchronize(self) -> None:
        # Only the compute stream: the whole device would include reductions that wait for other ranks.
        if hasattr(self._module, "current_stream"):
            self._module.current_stream(self._device).synchronize()
        else:
            self._module.synchronize()

    def rng_state(self) -> torch.Tensor:
        state: torch.Tensor = self._module.get_rng_state(self._device)
        return state

    def set_rng_state(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state, self._device)


@cache
def _keep_garbage_in_forks() -> None:
    """A forked loader worker aborts if it collects an earlier model: freeing a reduced gradient calls the device."""
    os.register_at_fork(after_in_child=gc.freeze)
