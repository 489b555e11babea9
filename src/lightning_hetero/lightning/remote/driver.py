"""Lightning's launcher hook on a driver. It sends each call of the Trainer to workers, and applies the result."""

import sys
from collections.abc import Callable
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.devices import choice, rng
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import shared_run
from lightning_hetero.lightning import patches, precision
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.ranks import check_can_drive
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.remote.services import SavedOptimizerState, TrainerServices
from lightning_hetero.lightning.remote.trainer_call import TrainerCall, TrainerExtras
from lightning_hetero.lightning.strategy_base import StrategyBase
from lightning_hetero.monitor import record
from lightning_hetero.remote.driver import call
from lightning_hetero.remote.shared_objects import candidates

_SETUP_AGAIN = (
    "so `setup` has to make that data again. A random split comes out the same only if it has a seed of its own."
)
_DEVICES_IGNORED = (
    "on a Ray cluster, RayCluster(workers=...) picks the devices, and not the Trainer's `accelerator` or `devices`. "
    "Pass accelerator='hetero' alone."
)


class _OptimizerStateLost(Exception):
    """Ends an attempt at a fit that is to resume from the checkpoint at ``path``."""

    def __init__(self, path: str) -> None:
        self.path = path


class DriverLauncher:
    is_interactive_compatible = True

    def __init__(self, strategy: StrategyBase) -> None:
        self._strategy = strategy
        self._silenced: tuple[Trainer, list[Any], Any] | None = None
        check_can_drive(strategy)
        strategy.role = RankInfo(0, 1 if strategy.cluster else strategy.num_processes, 0, 0)
        strategy.set_world_ranks()

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        """Run ``function`` on the workers, and wait. A failure there ends them, after a rank's state has come back."""
        try:
            with staying_awake(), TrainerServices(trainer) as services:
                return self._run_from_checkpoints(trainer, services, function, args, kwargs)
        except BaseException:
            # The workers have called the exception hooks. Here they would save over the workers' checkpoint.
            self._silenced = (trainer, trainer.callbacks, trainer.datamodule)
            trainer.callbacks, trainer.datamodule = [], None
            raise

    def after_exception(self) -> None:
        """Restore the callbacks and data module that `launch` hid from Lightning's exception hooks."""
        if self._silenced:
            (trainer, callbacks, datamodule), self._silenced = self._silenced, None
            trainer.callbacks, trainer.datamodule = callbacks, datamodule

    def _run_from_checkpoints(
        self, trainer: Trainer, services: TrainerServices, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run the call. If a fit loses a part of the optimizer's state, resume it from its last checkpoint."""
        random_state, path = rng.capture(), None
        while True:
            try:
                return self._run(trainer, services, function, args, kwargs)
            except _OptimizerStateLost as lost:
                path = lost.path
            except Exception as error:
                if path and (latest := services.last_checkpoint()):
                    error.add_note(f"hetero: to resume from the last checkpoint: {rescue.resume_command(latest)}")
                raise
            logger.warning(message := f"restarting from {path}, because a part of the optimizer's state is lost.")
            services.add_to_record(record.event("ranks", message))
            services.note_restart()
            rng.restore(random_state)
            args, kwargs = patches.resume_arguments(function, args, kwargs, path, path in services.checkpoints)

    def _run(
        self, trainer: Trainer, services: TrainerServices, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        strategy = self._strategy
        datamodule = patches.attach(trainer, [*args, *kwargs.values()])
        if strategy.cluster or shared_run.runs:
            precision.restore_float16(trainer)
        precision.reenable_scaler(trainer.precision_plugin)
        patches.save_cli_config(trainer)
        packed, owners = (
            self._pack(trainer, services, function, args, kwargs, datamodule),
            [trainer.lightning_module, datamodule],
        )
        with call.running(packed, services, self._wanted(trainer), strategy.settings, owners, _SETUP_AGAIN) as ending:
            outcome, error = ending.outcome, ending.error
            is_loss = isinstance(error, RankFailure | PeerTimeout | MemoryError) and not isinstance(
                error, rescue.TooFewRanks
            )
            is_lost_fit = is_loss and outcome and outcome.extras.is_fit and ending.has_trained
            if is_lost_fit and isinstance(error, RankFailure) and not services.optimizers:
                # The outcome is not applied, since a checkpoint does not undo what a fit has changed after it.
                strategy.checkpoint_io.teardown()
                if path := services.take_restart_checkpoint():
                    raise _OptimizerStateLost(path)
            strategy.role = RankInfo(0, max(ending.size, 1), 0, 0)
            ending.apply()
            if outcome:
                self._apply(trainer, outcome.extras, services)
            if error and is_lost_fit:
                error.add_note(
                    f"hetero: {rescue.save(trainer) if services.optimizers else rescue.save_weights(trainer)}"
                )
        return ending.result()

    def _wanted(self, trainer: Trainer) -> call.WantedWorkers:
        strategy, devices = self._strategy, self._strategy.parallel_devices or []
        if not strategy.cluster:
            return call.WantedWorkers(None, devices, int(choice.adds_cpu(patches.devices_flag(trainer))))
        is_unchosen = isinstance(strategy.accelerator, HeteroAcceleratorMixin) and devices == choice.usable()
        return call.WantedWorkers(strategy.cluster, devices, remark="" if is_unchosen else _DEVICES_IGNORED)

    def _pack(
        self, trainer: Any, services: TrainerServices, function: Any, args: Any, kwargs: Any, datamodule: Any
    ) -> call.PackedCall:
        model, keys = (
            trainer.lightning_module,
            call.register_proxies(services, trainer.loggers, self._strategy.checkpoint_io),
        )
        with patches.uncompiled(model) as compiler:
            parts = [*patches.loop_parts(trainer), trainer.strategy, datamodule]
            shared = candidates([model, *trainer.callbacks], parts, [*trainer.loggers, self._strategy.checkpoint_io])
            unpacked = TrainerCall(trainer, function, args, kwargs, datamodule, compiler, "ipykernel" in sys.modules)
            try:
                return call.pack(unpacked, shared, keys)
            except Exception as error:
                raise _unpicklable(trainer, args, datamodule, keys, error) from error

    def _apply(self, trainer: Trainer, extras: TrainerExtras, services: TrainerServices) -> None:
        for name, value in extras.strategy.items():
            setattr(self._strategy, name, value)
        if extras.precision:
            trainer.precision_plugin.load_state_dict(extras.precision)
        if extras.is_fit:
            self._strategy.fit_optimizers = SavedOptimizerState(services.optimizers)
        self._strategy.checkpoint_io.teardown()


def _unpicklable(trainer: Any, args: Any, datamodule: Any, keys: dict[int, Any], error: Exception) -> TypeError:
    given = {type(each).__name__: each for each in (trainer.lightning_module, *trainer.callbacks, datamodule)}
    given |= dict(zip(("loaders", "val_dataloaders"), args[1:], strict=False))
    path = serialization.find_unpicklable(given, lambda value: 0 if value is trainer else keys.get(id(value)))
    path = path or serialization.find_unpicklable({"trainer": trainer}, lambda value: keys.get(id(value)))
    return TypeError(
        f"{path + ',' if path else 'Part of this call'} cannot be pickled, so it cannot go to the workers ({error}). "
        "Make it in `setup()`, which runs there, or leave it out in `__getstate__`."
    )
