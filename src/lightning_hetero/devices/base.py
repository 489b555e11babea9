"""The device protocol."""

from typing import Protocol

import torch


class Device(Protocol):
    kind: str

    def prepare(self) -> None:
        """Tune this process for training on the device."""

    def synchronize(self) -> None:
        """Block until the computation queued so far has run."""

    def rng_state(self) -> torch.Tensor | None:
        """The state of the device's own generator, if it has one besides the CPU's."""

    def set_rng_state(self, state: torch.Tensor) -> None: ...
