"""This package provides the strategy and the accelerator for Lightning Fabric. See `docs/fabric.md`."""

from lightning_hetero.fabric.strategy import HeteroAccelerator, HeteroStrategy

__all__ = ["HeteroAccelerator", "HeteroStrategy"]
