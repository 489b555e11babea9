"""What differs between kinds of device, behind one protocol."""

import torch

from lightning_hetero.devices.base import Device
from lightning_hetero.devices.cpu import Cpu
from lightning_hetero.devices.queued import Queued

__all__ = ["Device", "device_for"]


def device_for(device: torch.device) -> Device:
    return Cpu() if device.type == "cpu" else Queued(device)
