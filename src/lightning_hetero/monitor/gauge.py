"""A device's memory: how much is in use, and how much more a step could take."""

import math
import time
from typing import NamedTuple

from lightning_hetero.devices import Device

_PERIOD = 1.0  # Seconds. A reading would be a noticeable part of a short step.


class Memory(NamedTuple):
    """A reading, in bytes. Each field is the device's method of that name."""

    memory: int
    activation_memory: int
    free_memory: int | None


class Gauge:
    def __init__(self, device: Device) -> None:
        self._device, self._due, self._reading = device, -math.inf, Memory(0, 0, None)

    def read(self) -> Memory:
        if (now := time.monotonic()) >= self._due:
            device, self._due = self._device, now + _PERIOD
            self._reading = Memory(device.memory(), device.activation_memory(), device.free_memory())
        return self._reading
