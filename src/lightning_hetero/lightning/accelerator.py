"""This accelerator lets each rank use a different kind of device."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from typing_extensions import override

from lightning_hetero.devices import Device, choice, device_for

if TYPE_CHECKING:
    _Base = Accelerator
else:
    _Base = object


class HeteroAcceleratorMixin(_Base):
    """This mixin implements the accelerator, for the ``Accelerator`` base class of either Lightning package."""

    def __init__(self) -> None:
        self.has_strategy = False
        self._device: Device | None = None

    @override
    def setup_device(self, device: torch.device) -> None:
        if not self.has_strategy:
            raise ValueError("accelerator='hetero' works only with its strategy. Pass strategy='hetero' too.")
        self._device = device_for(device)
        self._device.prepare()

    @override
    def teardown(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            device.release()

    @override
    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return device_for(torch.device(device)).stats()

    @staticmethod
    @override
    def parse_devices(devices: Any) -> list[torch.device]:
        return choice.parse(devices)

    @staticmethod
    @override
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        # Lightning knows only its own accelerators, and is about to give two warnings that are false for this one.
        for message in ("GPU available but not used", "torch.cuda.amp.GradScaler is enabled, but CUDA is not"):
            warnings.filterwarnings("ignore", message)
        return choice.parse(devices)

    @staticmethod
    @override
    def auto_device_count() -> int:
        return choice.AutoCount(len(choice.usable()))

    @staticmethod
    @override
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "hetero"

    @classmethod
    @override
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register("hetero", cls, description="Devices of every kind", override=True)


class HeteroAccelerator(HeteroAcceleratorMixin, Accelerator):
    """This accelerator mixes CUDA, XPU, MPS and CPU ranks, as in ``Trainer(devices="cuda:0,cuda:1,cpu")``."""


HeteroAccelerator.register_accelerators(AcceleratorRegistry)
