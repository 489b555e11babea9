"""The same classes, for projects that import `pytorch_lightning` and not `lightning`."""

from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from lightning_hetero.strategy import Hooks, register

__all__ = ["HeteroStrategy"]


class HeteroStrategy(Hooks, DDPStrategy):  # type: ignore[misc]
    """Data-parallel training in which each rank's batch is sized by its measured speed."""


register(StrategyRegistry, HeteroStrategy)
