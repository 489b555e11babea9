"""A device's memory in use."""

import math
import time

from lightning_hetero.devices import Device

_PERIOD = 1.0  # Seconds. A reading would be a noticeable part of a short step.


class Gauge:
    def __init__(self, device: Device) -> None:
        self._device, self._due, self._bytes = device, -math.inf, 0

    def read(self) -> int:
        if (now := time.monotonic()) >= self._due:
            self._due, self._bytes = now + _PERIOD, self._device.memory()
        return self._bytes
