"""The strategy that makes the calling process a driver, and sends the function of ``fabric.launch`` to its workers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from typing_extensions import override

from lightning_hetero.base import serialization
from lightning_hetero.base.log import logger
from lightning_hetero.data.batch_source import BatchSource
from lightning_hetero.devices import rng
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.elastic import checkpoints
from lightning_hetero.fabric.remote.findings import StepFindings
from lightning_hetero.fabric.remote.run import WorkerRun
from lightning_hetero.fabric.remote.steps import RepeatableSteps
from lightning_hetero.fabric.strategy import HeteroAccelerator, HeteroStrategy
from lightning_hetero.lightning import precision
from lightning_hetero.lightning.ranks import check_can_drive
from lightning_hetero.lightning.remote.worker_launcher import announce_failure
from lightning_hetero.remote.cluster import RayCluster
from lightning_hetero.remote.driver import call
from lightning_hetero.remote.driver.services import DriverServices
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import AttributeChange, CallResult
from lightning_hetero.remote.shared_objects import candidates
from lightning_hetero.remote.state_diff import StateDiff
from lightning_hetero.remote.worker.call import WorkerCall, WorkerContext

_FOLDER, _RESCUE = "lightning_logs", "interrupted.pt"
_STARTS_AGAIN = "so the loader has to make that again, and may start its data from the beginning."


class LoopState(Protocol):
    """This protocol describes a loop's state. All that the loop changes must be reachable from its attributes."""

    batches: BatchSource
    findings: StepFindings

    def checkpoint(self) -> dict[str, Any]: ...


class ElasticStrategy(HeteroStrategy):
    """This strategy runs ``fabric.launch(function, state)`` on workers, where ``state`` is a `LoopState`.

    Whenever the ranks change or a step has to be repeated, it exits the function and calls it again. So the function
    must go on from ``state``, take its batches from `steps`, and make each update with ``optimizer.step(closure)``.
    The changes to ``state`` come back to the caller, even after an error.
    """

    def __init__(self, cluster: RayCluster | None, is_loss_summed: bool) -> None:
        super().__init__(loss_reduction="sum" if is_loss_summed else "mean", sharding="none")
        self.cluster = cluster

    @property
    def steps(self) -> RepeatableSteps:
        assert isinstance(self.run.steps, RepeatableSteps)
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
        try:
            result = super().optimizer_step(optimizer, **kwargs)
        except Exception as error:
            if self.steps.is_updating and not self.steps.commits.rollback:
                error.add_note("hetero: the model may hold a part of this step's update.")
            raise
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
        """Block until ``function`` has ended on the workers. If it fails, save a checkpoint here."""
        strategy, folder = self._strategy, Path(_FOLDER).absolute()
        precision.reenable_scaler(strategy.precision)
        try:
            with staying_awake(), DriverServices(lambda: folder, is_fit=True) as services:
                wanted = call.WantedWorkers(strategy.cluster, strategy.parallel_devices or [])
                packed, owners = self._pack(_FabricCall(state, fabric, function), services), _owners(state)
                with call.running(packed, services, wanted, strategy.settings, owners, _STARTS_AGAIN) as ending:
                    ending.apply()
        except BaseException:
            state.findings = StepFindings()  # The error may have been mistaken for a reason not to slice.
            if state.batches.iteration:
                logger.warning(_save(state, str(folder / _RESCUE)))
            raise

    def _pack(self, unpacked: "_FabricCall", services: DriverServices) -> call.PackedCall:
        state = unpacked.state
        keys = call.register_proxies(services, unpacked.fabric.loggers, self._strategy.checkpoint_io)
        try:
            return call.pack(unpacked, candidates([state, *_owners(state)]), keys)
        except Exception as error:
            raise TypeError(
                f"{serialization.find_unpicklable(vars(state)) or 'A part of this call'}, cannot be pickled, so it "
                f"cannot go to the workers ({error}). Create it on first use, or omit it in `__getstate__`."
            ) from error


class _LoopDiff(StateDiff):
    """Leaves on the worker what its loader has opened and cannot pickle, such as an iterator, for the next call."""

    def __init__(self, worker: WorkerContext, loader: object) -> None:
        super().__init__(worker.changeable, worker.key)
        self._loader = loader

    @override
    def _is_kept(self, change: AttributeChange, obstacle: Exception | None) -> bool:
        return change.owner is self._loader and obstacle is not None


@dataclass
class _FabricCall(WorkerCall):
    state: LoopState
    fabric: Fabric
    function: Callable[..., None]

    @property
    @override
    def is_global_zero(self) -> bool:
        return self._worker.membership.is_rank_zero

    @override
    def open(self, worker: WorkerContext) -> None:
        self._worker, self._diff = worker, _LoopDiff(worker, self.state.batches.loader)
        worker.restore_kept(_owners(self.state))
        strategy: Any = self.fabric.strategy
        strategy.parallel_devices = [torch.device(worker.placement.device)]
        self._run = strategy._run = WorkerRun(strategy, worker, self._diff, self.fabric.loggers, self.state.findings)

    @override
    def run(self) -> None:
        membership = self._worker.membership
        try:
            self._run.call(lambda: self.function(self.fabric, self.state))
        except BaseException as error:
            if membership.rescue_path and self._run.commits.is_training:
                logger.warning(_save(self.state, os.path.join(os.path.dirname(membership.rescue_path), _RESCUE)))
            announce_failure(error, membership, self._worker.link.send)
            raise
        finally:
            self.quorum_request = self._run.commits.quorum_request()

    @override
    def close(self, has_failed: bool) -> list[Kept]:
        return self._worker.store_kept(_owners(self.state), self._diff)

    @override
    def outcome(self, result: None) -> CallResult:
        return CallResult(None, self._diff.changes(), rng.capture())


def _owners(state: LoopState) -> list[Any]:
    """Return the loader, which is followed attribute by attribute even if it is a dataset, unless it has slots."""
    loader = state.batches.loader
    return [loader] if hasattr(loader, "__dict__") and hasattr(loader, "__weakref__") else []


def _save(state: LoopState, path: str) -> str:
    """Save the checkpoint of a loop that has had to stop, and return what to tell the user."""
    try:
        with checkpoints.locked(os.path.dirname(path)), checkpoints.atomic_write(path) as unfinished:
            torch.save(state.checkpoint(), unfinished)
    except OSError as error:
        return f"a checkpoint could not be saved: {error!r}"
    return f"a checkpoint of iteration {state.batches.iteration} is saved. To go on, call load_checkpoint({path!r})."
