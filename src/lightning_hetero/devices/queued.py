"""Devices that queue their work, such as CUDA."""

import torch


class Queued:
    def __init__(self, device: torch.device) -> None:
        self.kind = device.type
        self._device = device
        self._module = torch.get_device_module(device.type)

    def prepare(self) -> None:
        """Lightning's accelerator has done all that is needed."""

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
