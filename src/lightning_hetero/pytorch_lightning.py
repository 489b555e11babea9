"""This module provides the public classes for projects that import `pytorch_lightning` rather than `lightning`."""

from pytorch_lightning.accelerators import Accelerator, AcceleratorRegistry
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.strategy import HeteroStrategyMixin, register
from lightning_hetero.remote.cluster import RayCluster

__all__ = ["HeteroAccelerator", "HeteroStrategy", "RayCluster"]


class HeteroStrategy(HeteroStrategyMixin, DDPStrategy):  # type: ignore[misc]
    """This data-parallel strategy sizes each rank's batch by its measured speed."""


class HeteroAccelerator(HeteroAcceleratorMixin, Accelerator):  # type: ignore[misc]
    """This accelerator mixes CUDA, XPU, MPS and CPU ranks, as in ``Trainer(devices="cuda:0,cuda:1,cpu")``."""


register(StrategyRegistry, HeteroStrategy)
HeteroAccelerator.register_accelerators(AcceleratorRegistry)
