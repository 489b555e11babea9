"""How a Trainer sets up its strategy."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_hetero.lightning.patches.state import module
from lightning_hetero.lightning.patches.wrapping import replaced


class StrategyInternals:
    """The private methods and attributes through which a Trainer sets up a ``DDPStrategy``."""

    sync_batchnorm = False

    def make_launcher(self) -> object:
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        self._launcher: Any = self.make_launcher()

    def _setup_model(self, model: Any) -> Any:
        return model

    @property
    def _layer_sync(self) -> Any:
        return None

    @_layer_sync.setter
    def _layer_sync(self, plugin: Any) -> None:
        if plugin is not None and type(plugin).__name__ != "TorchSyncBatchNorm":
            raise ValueError(
                f"strategy='hetero' cannot use {type(plugin).__name__}, which would count borrowed samples. "
                "Pass Trainer(sync_batchnorm=True) instead."
            )
        self.sync_batchnorm = plugin is not None


def announce_rank(strategy: Any) -> None:
    """Tell the parts of Lightning that do not ask the strategy."""
    if strategy.cluster_environment is not None:
        strategy.cluster_environment.set_global_rank(strategy.global_rank)
        strategy.cluster_environment.set_world_size(strategy.world_size)
    rank_zero_only.rank = strategy.global_rank or int(not strategy.is_global_zero)  # type: ignore[attr-defined]


def devices_flag(trainer: Any) -> object:
    """What the accelerator made of the Trainer's ``devices``."""
    return trainer._accelerator_connector._devices_flag


def asked_precision(trainer: Any) -> object:
    """The Trainer's ``precision``, before Lightning has turned "16-mixed" into "bf16-mixed" for lack of a GPU."""
    return trainer._accelerator_connector.asked_precision


def sees_slurm(strategy: object) -> bool:
    """Whether Lightning, left to choose, takes this process for a SLURM task."""
    return "SLURM_NTASKS" in os.environ and module(strategy, "plugins.environments").SLURMEnvironment.detect()


def admit_unequal_slurm_jobs(strategy: type) -> None:
    """Lightning refuses them as a Trainer is made, before it makes or asks the strategy.

    So this is the one patch that lasts. It acts only on Trainers whose strategy is ours, and also notes their
    `asked_precision`.
    """
    connector = module(strategy, "trainer.connectors.accelerator_connector")
    stock: Callable[[Any], Any] = connector._AcceleratorConnector._choose_and_init_cluster_environment

    @wraps(stock)
    def choose(self: Any) -> Any:
        if self._strategy_flag != "hetero" and not isinstance(self._strategy_flag, StrategyInternals):
            return stock(self)
        self.asked_precision = self._precision_flag
        with replaced(connector.SLURMEnvironment, "_validate_srun_variables", lambda _: None):
            return stock(self)

    connector._AcceleratorConnector._choose_and_init_cluster_environment = choose
