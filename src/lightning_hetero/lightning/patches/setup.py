"""This module uses the private names through which a Trainer sets up its strategy."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_hetero.lightning.patches.state import module
from lightning_hetero.lightning.patches.wrapping import replaced


class StrategyInternals:
    """This mixin overrides the private methods and attributes through which a Trainer sets up a ``DDPStrategy``."""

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
    """Set the rank in the cluster environment and in ``rank_zero_only``, which do not ask the strategy for it."""
    if strategy.cluster_environment is not None:
        strategy.cluster_environment.set_global_rank(strategy.global_rank)
        strategy.cluster_environment.set_world_size(strategy.world_size)
    rank_zero_only.rank = strategy.global_rank or int(not strategy.is_global_zero)  # type: ignore[attr-defined]


def devices_flag(trainer: Any) -> object:
    """Return the Trainer's ``devices``, as the accelerator parsed them."""
    return trainer._accelerator_connector._devices_flag


def asked_precision(trainer: Any) -> object:
    """Return the ``precision`` that the user passed. Without a GPU, Lightning turns "16-mixed" into "bf16-mixed"."""
    return trainer._accelerator_connector.asked_precision


def sees_slurm(strategy: object) -> bool:
    """Return whether Lightning's own detection takes this process for a SLURM task."""
    return "SLURM_NTASKS" in os.environ and module(strategy, "plugins.environments").SLURMEnvironment.detect()


def allow_unequal_slurm_jobs(strategy: type) -> None:
    """Let a Trainer be created in a SLURM job with unequal tasks per node, and record its `asked_precision`.

    Lightning refuses such a job before it creates or calls the strategy, so this is the only permanent patch. It
    affects only Trainers that use this package's strategy.
    """
    connector = module(strategy, "trainer.connectors.accelerator_connector")
    original: Callable[[Any], Any] = connector._AcceleratorConnector._choose_and_init_cluster_environment

    @wraps(original)
    def choose(self: Any) -> Any:
        if self._strategy_flag != "hetero" and not isinstance(self._strategy_flag, StrategyInternals):
            return original(self)
        self.asked_precision = self._precision_flag
        # The check raises if the job has several tasks and no --ntasks-per-node.
        with replaced(connector.SLURMEnvironment, "_validate_srun_variables", lambda _: None):
            return original(self)

    connector._AcceleratorConnector._choose_and_init_cluster_environment = choose
