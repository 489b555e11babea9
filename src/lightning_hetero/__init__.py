"""Train on unequal devices with ``strategy="hetero"``. Importing this package registers that name."""

from importlib import import_module
from importlib.util import find_spec

from lightning_hetero import fabric as fabric
from lightning_hetero.lightning.accelerator import HeteroAccelerator
from lightning_hetero.lightning.strategy import HeteroStrategy
from lightning_hetero.remote.cluster import RayCluster

__all__ = ["HeteroAccelerator", "HeteroStrategy", "RayCluster"]

# `pytorch_lightning` is a second copy of Lightning with its own registry, and may be imported later.
if find_spec("pytorch_lightning") is not None:
    import_module("lightning_hetero.pytorch_lightning")
