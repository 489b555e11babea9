"""This module adds the choice of launcher to `StrategyBase`, and registers the strategy as "hetero"."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from typing_extensions import override

from lightning_hetero.launchers import shared_run
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.launcher import RankLauncher, needs_workers
from lightning_hetero.lightning.remote.driver import DriverLauncher
from lightning_hetero.lightning.strategy_base import StrategyBase


class HeteroStrategyMixin(StrategyBase):
    """This mixin implements the strategy, for the ``DDPStrategy`` base class of either Lightning package."""

    @override
    def make_launcher(self) -> RankLauncher | DriverLauncher:
        if isinstance(self.accelerator, HeteroAcceleratorMixin):
            self.accelerator.has_strategy = True
        self.is_driver = self.cluster is not None or bool(shared_run.runs) or needs_workers(self)
        return DriverLauncher(self) if self.is_driver else RankLauncher(self)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if isinstance(launcher := self.launcher, DriverLauncher):
            launcher.after_exception()


class HeteroStrategy(HeteroStrategyMixin, DDPStrategy):
    """This data-parallel strategy sizes each rank's batch by its measured speed."""


def register(registry: Any, strategy: type) -> None:
    registry.register("hetero", strategy, description="Batches sized by each rank's speed", override=True)
    patches.allow_unequal_slurm_jobs(strategy)


register(StrategyRegistry, HeteroStrategy)
