"""The strategy that makes the calling process a driver, and sends the function of ``fabric.launch`` to its workers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from typing_extensions import override

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.devices import rng
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.elastic import checkpoints
from lightning_hetero.fabric.remote.run import LoopState, WorkerRun
from lightning_hetero.fabric.remote.steps import ReplayableSteps
from lightning_hetero.fabric.strategy import HeteroAccelerator, HeteroStrategy
from lightning_hetero.lightning import precision
from lightning_hetero.lightning.execution import is_termination
from lightning_hetero.lightning.ranks import check_can_drive
from lightning_hetero.lightning.remote.worker_launcher import failure_of
from lightning_hetero.remote.cluster import RayCluster
from lightning_hetero.remote.driver import call
from lightning_hetero.remote.driver.services import DriverServices
from lightning_hetero.remote.messages import CallResult
from lightning_hetero.remote.shared_objects import candidates
from lightning_hetero.remote.state_diff import StateDiff
from lightning_hetero.remote.worker.call import WorkerCall, WorkerContext

_FOLDER, _RESCUE = "lightning_logs", "interrupted.pt"


class ElasticStrategy(HeteroStrategy):
    """This strategy runs ``fabric.launch(function, state)`` on workers, where ``state`` is a `LoopState`.

    Whenever the ranks change or a step has to be repeated, it unwinds the function and calls it again. So the function
    must go on from ``state``, take its batches from `steps`, and make each update with ``optimizer.step(closure)``.
    The changes to ``state`` come back to the caller, even after an error.
    """

    def __init__(self, cluster: RayCluster | None, is_loss_summed: bool) -> None:
        super().__init__(loss_reduction="sum" if is_loss_summed else "mean", sharding="none")
        self.cluster = cluster

    @property
    def steps(self) -> ReplayableSteps:
        assert isinstance(self.run.steps, ReplayableSteps)
        return self.run.steps

    @override
    def make_launcher(self) -> "_FunctionLauncher":
        check_can_drive(self)
        assert isinstance(self.accelerator, HeteroAccelerator)
        self.accelerator.has_strategy = True
        return _FunctionLauncher(self)

    @override
    def setup_environment(self) -> None:
        """Do nothing, since the worker has connected the ranks."""

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None) -> Any:
        """Move a batch, and widen its 16-bit floats if this rank computes in float32 under mixed precision."""
        batch = super().batch_to_device(batch, device)
        return batch if self.run.precision.autocast_dtype else self.precision.convert_input(batch)

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        super().backward(tensor, module, *args, **kwargs)
        self.steps.on_gradients()

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self.steps.before_update(optimizer)
        if getattr(self.precision, "scaler", None):
            kwargs.pop("closure")()  # A loss scaler takes no closure.
        result = super().optimizer_step(optimizer, **kwargs)
        self.steps.after_update()
        return result

    @override
    def _global_loss(self, loss: Tensor) -> Tensor:
        return torch.tensor(self.steps.loss, dtype=torch.float64, device="cpu")

    @override
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Save on the driver. If rank 0 is lost meanwhile, the next one saves again."""
        save = super().save_checkpoint
        with self.run.in_strategy():
            self.steps.commits.atomically(lambda: save(*args, **kwargs))


class _FunctionLauncher:
    is_interactive_compatible = True

    def __init__(self, strategy: ElasticStrategy) -> None:
        self._strategy = strategy

    def launch(self, function: Callable[..., None], fabric: Fabric, state: LoopState) -> None:
        """Block until ``function`` has ended on the workers. If a failure stops it, save a checkpoint here."""
        strategy, folder, start = self._strategy, Path(_FOLDER).absolute(), state.iteration
        precision.reenable_scaler(strategy.precision)
        with staying_awake(), DriverServices(lambda: folder, is_fit=True) as services:
            keys = call.lend(services, fabric.loggers, strategy.checkpoint_io)
            try:
                packed = call.pack(_FabricCall(state, fabric, function), candidates([state]), keys)
            except Exception as error:
                raise TypeError(
                    f"{serialization.find_unpicklable(vars(state)) or 'A part of this call'}, cannot be pickled, so it "
                    f"cannot go to the workers ({error}). Make it on first use, or leave it out in `__getstate__`."
                ) from error
            wanted = call.WantedWorkers(strategy.cluster, strategy.parallel_devices or [])
            with call.running(packed, services, wanted, strategy.settings) as ending:
                ending.apply()
                if ending.error and state.iteration > start and _is_failure(ending.error):
                    logger.warning(_save(state, str(folder / _RESCUE)))


@dataclass
class _FabricCall(WorkerCall):
    state: LoopState
    fabric: Fabric
    function: Callable[..., None]

    @property
    @override
    def is_global_zero(self) -> bool:
        membership = self._worker.membership
        return membership.quorum.rank == 0 and not membership.is_joining

    @override
    def open(self, worker: WorkerContext) -> None:
        self._worker, self._diff = worker, StateDiff(worker.changeable, worker.key)
        strategy: Any = self.fabric.strategy
        strategy.parallel_devices = [torch.device(worker.placement.device)]
        self._run = strategy._run = WorkerRun(strategy, worker, self._diff, self.fabric.loggers)

    @override
    def run(self) -> None:
        membership = self._worker.membership
        try:
            self._run.call(lambda: self.function(self.fabric, self.state))
        except BaseException as error:
            if membership.rescue_path and self._run.commits.is_training:
                logger.warning(_save(self.state, os.path.join(os.path.dirname(membership.rescue_path), _RESCUE)))
            # After SIGTERM all ranks stop by themselves.
            if not is_termination(error):
                membership.report_failure(failure := failure_of(error))
                self._worker.link.send("failed", failure)
            raise
        finally:
            self.quorum_request = self._run.commits.quorum_request()

    @override
    def outcome(self, result: None) -> CallResult:
        return CallResult(None, self._diff.changes(), rng.capture())


def _is_failure(error: BaseException) -> bool:
    """Return whether a script is unlikely to expect ``error``, and so to save its model."""
    return isinstance(error, RankFailure | PeerTimeout | MemoryError | torch.OutOfMemoryError) or is_termination(error)


def _save(state: LoopState, path: str) -> str:
    """Save the checkpoint of a loop that has had to stop, and return what to tell the user."""
    try:
        with checkpoints.locked(os.path.dirname(path)), checkpoints.atomic_write(path) as unfinished:
            torch.save(state.checkpoint(), unfinished)
    except OSError as error:
        return f"a checkpoint could not be saved: {error!r}"
    return f"a checkpoint of iteration {state.iteration} is saved. To go on, call load_checkpoint({path!r})."
