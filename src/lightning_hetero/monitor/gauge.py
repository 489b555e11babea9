"""Readings of how much of a device's memory is in use, and how much more a step could take."""

import math
import time
from typing import NamedTuple

from lightning_hetero.devices import Device

_PERIOD = 1.0  # Seconds between readings. A reading would be a noticeable part of a short step.


class MemoryReading(NamedTuple):
    """A device's memory, in bytes. Each field holds the result of the `Device` method of that name."""

    memory: int
    activation_memory: int
    free_memory: int | None


class MemoryGauge:
    """Reads a device's memory at most once in `_PERIOD`, and returns the last reading in between."""

    def __init__(self, device: Device) -> None:
        self._device, self._due, self._reading = device, -math.inf, MemoryReading(0, 0, None)

    def read(self) -> MemoryReading:
        if (now := time.monotonic()) >= self._due:
            device, self._due = self._device, now + _PERIOD
            self._reading = MemoryReading(device.memory(), device.activation_memory(), device.free_memory())
        return self._reading
