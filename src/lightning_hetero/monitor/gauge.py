"""A device's memory: how much is in use, and how much more a step could take."""

import math
import time
from typing import NamedTuple

from lightning_hetero.devices import Device

_PERIOD = 1.0  # Seconds. A reading would be a noticeable part of a short step.


class MemoryReading(NamedTuple):
    """A reading, in bytes. Each field is the device's method of that name."""

    memory: int
    activation_memory: int
    free_memory: int | None


class MemoryGauge:
    def __init__(self, device: Device) -> None:
        self._device, self._due, self._reading = device, -math.inf, MemoryReading(0, 0, None)

    def read(self) -> MemoryReading:
        if (now := time.monotonic()) >= self._due:
            device, self._due = self._device, now + _PERIOD
            self._reading = MemoryReading(device.memory(), device.activation_memory(), device.free_memory())
        return self._reading
