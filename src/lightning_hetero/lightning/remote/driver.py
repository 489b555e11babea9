"""Lightning's launcher hook on a driver. It sends each call of the Trainer to workers, and applies the result."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.control import versions
from lightning_hetero.devices import choice, rng
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import shared_run, start
from lightning_hetero.lightning import patches, precision
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.ranks import launch_env_of
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.remote import state_diff
from lightning_hetero.lightning.remote.driver_loop import DriverLoop
from lightning_hetero.lightning.remote.services import DriverServices, SavedOptimizerState
from lightning_hetero.lightning.remote.shared_objects import candidates
from lightning_hetero.lightning.strategy_base import StrategyBase
from lightning_hetero.monitor import record
from lightning_hetero.remote import process_state, sources
from lightning_hetero.remote.driver import session
from lightning_hetero.remote.driver.joining import JoiningWorkers
from lightning_hetero.remote.messages import CallResult, CallSetup, MembershipRules, TrainerCall
from lightning_hetero.remote.shared_objects import SharedObjects

_SETUP_AGAIN = (
    "so `setup` has to make that data again. A random split comes out the same only if it has a seed of its own."
)
_FIXED_RANKS = (
    "other machines cannot join, because `shares`, or a list for `max_batch_size` or `max_memory`, has a value for "
    "each rank. Leave it unset, or pass one value for all ranks."
)
_COMPARED_AT_START = ("torch", "lightning", "torchmetrics", "numpy")


class _OptimizerStateLost(Exception):
    """Ends an attempt at a fit that is to resume from the checkpoint at ``path``."""

    def __init__(self, path: str) -> None:
        self.path = path


class DriverLauncher:
    is_interactive_compatible = True

    def __init__(self, strategy: StrategyBase) -> None:
        self._strategy = strategy
        self._silenced: tuple[Trainer, list[Any], Any] | None = None
        if strategy.cluster and (start.has_job() or ((launch_env := launch_env_of(strategy)) and launch_env.size != 1)):
            raise ValueError(
                "This process is one of several ranks, and each would start its own workers on the Ray cluster. "
                "Run the script once, with plain `python`, or leave `cluster` unset."
            )
        if strategy.cluster and shared_run.runs:
            raise ValueError("The script names a Ray cluster, which `hetero launch --share` cannot use. Choose one.")
        strategy.role = RankInfo(0, 1 if strategy.cluster else strategy.num_processes, 0, 0)
        strategy.set_world_ranks()

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        """Run ``function`` on the workers, and wait. A failure there ends them, after a rank's state has come back."""
        try:
            with staying_awake(), DriverServices(trainer) as services:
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
        self, trainer: Trainer, services: DriverServices, function: Callable[..., Any], args: Any, kwargs: Any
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
        self, trainer: Trainer, services: DriverServices, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        strategy = self._strategy
        datamodule = patches.attach(trainer, [*args, *kwargs.values()])
        has_other_machines = bool(strategy.cluster or shared_run.runs)
        if has_other_machines:
            precision.restore_float16(trainer)
        precision.reenable_scaler(trainer.precision_plugin)
        patches.save_cli_config(trainer)
        payload, shared_objects, packages = self._pack(trainer, services, function, args, kwargs, datamodule)
        found, settings = sources.collect(with_data=has_other_machines), strategy.settings
        devices = list(map(str, strategy.parallel_devices or []))
        current = session.open_for(strategy.cluster, devices, found, settings.has_per_rank_values)
        worker_group, owners = current.worker_group, [trainer.lightning_module, datamodule]
        try:
            settings.check_world(current.starting_size)
            claim, lost = session.ledger.claim(owners, current.number)
            if lost:
                logger.warning(f"the workers that held {', '.join(lost)} have ended, {_SETUP_AGAIN}")
            grows = strategy.cluster.workers is None if strategy.cluster else has_other_machines
            if shared_run.runs and settings.has_per_rank_values:
                self._warn_once(current, _FIXED_RANKS)
            extra_cpus = int(not strategy.cluster and choice.adds_cpu(patches.devices_flag(trainer)))
            keeps_order = settings.has_per_rank_values and not shared_run.runs
            rules = MembershipRules(current.starting_size, extra_cpus, current.fewest, keeps_order)
            environment = process_state.capture_environment(same_machine=False)
            setup, earlier = (
                CallSetup(current.new_sources(found), environment, packages, claim, rules),
                worker_group.workers,
            )
            local_environment = process_state.capture_environment(same_machine=True)

            def send_call(workers: list[int], setup: CallSetup = setup) -> None:
                local = [each for each in workers if worker_group.provider.placements[each].is_local]
                worker_group.send(local, serialization.pack(setup._replace(environment=local_environment)))
                worker_group.send([each for each in workers if each not in local], serialization.pack(setup))
                worker_group.send(workers, payload)

            def send_to_newcomer(worker: int, prepares: bool) -> None:
                if worker not in earlier and (held := session.ledger.claim(owners, None)[1]):
                    logger.warning(f"a new worker lacks {', '.join(held)} from an earlier call, {_SETUP_AGAIN}")
                send_call(
                    [worker], setup._replace(sources=found, rules=rules._replace(is_joining=True, prepares=prepares))
                )

            joining = JoiningWorkers(
                current, trainer.state.fn == "fit", grows and not settings.has_per_rank_values, send_to_newcomer
            )
            loop = DriverLoop(
                current, services, shared_objects, joining, send_call, partial(self._check_setup, current, packages)
            )
            outcome, error = loop.run(settings.timeout.total_seconds())
            is_loss = isinstance(error, RankFailure | PeerTimeout | MemoryError) and not isinstance(
                error, rescue.TooFewRanks
            )
            is_lost_fit = is_loss and outcome and outcome.is_fit and loop.has_trained
            if is_lost_fit and isinstance(error, RankFailure) and not services.optimizers:
                # The outcome is not applied, since a checkpoint does not undo what a fit has changed after it.
                strategy.checkpoint_io.teardown()
                if path := services.take_restart_checkpoint():
                    raise _OptimizerStateLost(path)
            strategy.role = RankInfo(0, max(len(current.required), 1), 0, 0)
            if outcome:
                self._apply(trainer, outcome, services, loop.missing)
            session.ledger.record(owners, loop.kept, current.number)
            if error:
                if is_lost_fit:
                    error.add_note(
                        f"hetero: {rescue.save(trainer) if services.optimizers else rescue.save_weights(trainer)}"
                    )
                raise error
        except BaseException:
            session.close()
            raise
        assert outcome is not None
        if loop.missing and serialization.contains(outcome.result, serialization.is_missing):
            raise loop.missing[0]
        return outcome.result

    def _pack(
        self, trainer: Any, services: DriverServices, function: Any, args: Any, kwargs: Any, datamodule: Any
    ) -> tuple[serialization.Payload, SharedObjects, list[str]]:
        """Return the pickled call, its shared objects, and the packages that it uses whose versions are unchecked."""
        model, plugin = trainer.lightning_module, self._strategy.checkpoint_io
        keys: dict[int, Any] = {id(each): ("logger", services.lend(each), type(each)) for each in trainer.loggers}
        keys[id(plugin)] = ("disk", services.lend(plugin), type(plugin).__name__ == "TorchCheckpointIO")
        packed: list[Any] = []

        def key(value: Any) -> Any:
            if id(value) in unseen:
                packed.append(unseen.pop(id(value)))
            return keys.get(id(value))

        packer = serialization.Pickler(key)
        with patches.uncompiled(model) as compiler:
            unseen = candidates(trainer, datamodule)
            notebook = "ipykernel" in sys.modules
            try:
                packer.pack(
                    TrainerCall(
                        trainer, function, args, kwargs, datamodule, compiler, process_state.capture(), notebook
                    )
                )
            except Exception as error:
                raise _unpicklable(trainer, args, datamodule, keys, error) from error
            unseen.clear()
            copied = list(packer.copied)
            payload = packer.pack(packed, copied)
        packages = sorted(packer.packages.difference(_COMPARED_AT_START, sys.stdlib_module_names))
        return payload, SharedObjects([*packed, *copied]), packages

    def _check_setup(self, current: session.Session, packages: list[str], worker: int, theirs: dict[str, str]) -> None:
        """Warn, once for each session, of differing package versions and of device settings that a cluster ignores."""
        strategy, placements = self._strategy, current.worker_group.provider.placements
        own = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in packages}
        for name, clause in versions.differences({"the driver": own, placements[worker].host: theirs}).items():
            command = versions.install_command(name)
            remark = f"{clause}." + (f" For the same results, run `{command}` there." if command else "")
            if self._warn_once(current, remark):
                current.notify(worker, remark)
        unchosen = (
            isinstance(strategy.accelerator, HeteroAcceleratorMixin) and strategy.parallel_devices == choice.usable()
        )
        if strategy.cluster and not unchosen:
            self._warn_once(
                current,
                "on a Ray cluster, RayCluster(workers=...) picks the devices, and not the Trainer's `accelerator` or "
                "`devices`. Pass accelerator='hetero' alone.",
            )

    @staticmethod
    def _warn_once(current: session.Session, remark: str) -> bool:
        """Warn, and return True, unless this session already has."""
        if is_new := remark not in current.warnings_shown:
            current.warnings_shown.add(remark)
            logger.warning(remark)
        return is_new

    def _apply(self, trainer: Trainer, outcome: CallResult, services: DriverServices, missing: list[Exception]) -> None:
        """Apply a worker's result to the driver's objects, and warn of the attributes that did not come back."""
        left = state_diff.apply(outcome.changes, incomplete=bool(missing))
        for name, value in outcome.strategy.items():
            setattr(self._strategy, name, value)
        if outcome.precision:
            trainer.precision_plugin.load_state_dict(outcome.precision)
        if outcome.is_fit:
            self._strategy.fit_optimizers = SavedOptimizerState(services.optimizers)
        rng.restore(outcome.random)
        self._strategy.checkpoint_io.teardown()
        if left:
            why = f"cannot be pickled or opened here ({missing[0]})" if missing else "cannot be pickled, or is data"
            logger.warning(f"{', '.join(left)} {why}, and did not come back from the workers.")


def _unpicklable(trainer: Any, args: Any, datamodule: Any, keys: dict[int, Any], error: Exception) -> TypeError:
    given = {type(each).__name__: each for each in (trainer.lightning_module, *trainer.callbacks, datamodule)}
    given |= dict(zip(("loaders", "val_dataloaders"), args[1:], strict=False))
    path = serialization.find_unpicklable(given, lambda value: 0 if value is trainer else keys.get(id(value)))
    path = path or serialization.find_unpicklable({"trainer": trainer}, lambda value: keys.get(id(value)))
    return TypeError(
        f"{path + ',' if path else 'Part of this call'} cannot be pickled, so it cannot go to the workers ({error}). "
        "Make it in `setup()`, which runs there, or leave it out in `__getstate__`."
    )
