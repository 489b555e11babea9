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
    """Reads a device's memory at most once in `_PERIOD`, and returns the last reading in between.

    Args:
        limit: The most bytes that this rank may use, which then replaces what the device has.
    """

    def __init__(self, device: Device, limit: int | None = None) -> None:
        self._limit = limit
        self._device, self._due, self._reading = device, -math.inf, MemoryReading(0, 0, None)

    def read(self) -> MemoryReading:
        if (now := time.monotonic()) >= self._due:
            device, self._due = self._device, now + _PERIOD
            used, free = device.memory(), device.free_memory()
            free = free if free is None or self._limit is None else max(self._limit - used, 0)
            self._reading = MemoryReading(used, device.activation_memory(), free)
        return self._reading
