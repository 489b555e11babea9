"""One interface, `Device`, for all that differs between kinds of device."""

import torch

from lightning_hetero.devices.base import Device
from lightning_hetero.devices.cpu import Cpu
from lightning_hetero.devices.cuda import Cuda
from lightning_hetero.devices.mps import Mps
from lightning_hetero.devices.xpu import Xpu

__all__ = ["KINDS", "Device", "device_for"]

KINDS: dict[str, type[Device]] = {"cuda": Cuda, "xpu": Xpu, "mps": Mps, "cpu": Cpu}
"""The class for each ``torch.device.type``, with the fastest kind first."""


def device_for(device: torch.device) -> Device:
    if device.type not in KINDS:
        raise ValueError(f"strategy='hetero' runs on {', '.join(KINDS)} devices, but a rank is on {device}.")
    return KINDS[device.type](device)
