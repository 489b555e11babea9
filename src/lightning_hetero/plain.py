"""This module trains a plain PyTorch model on unequal devices, through the API of the distributed-hetero-ml project.

The calling process is a driver, so the script runs once and needs no ``__main__`` guard.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers.logger import Logger
from torch import Tensor, nn
from typing_extensions import override

from lightning_hetero.base.log import logger
from lightning_hetero.data.batch_source import BatchLoader, BatchSource
from lightning_hetero.devices import choice
from lightning_hetero.elastic import checkpoints
from lightning_hetero.fabric.remote.findings import StepFindings
from lightning_hetero.fabric.remote.losses import BatchResult
from lightning_hetero.fabric.remote.strategy import ElasticStrategy
from lightning_hetero.launchers.ray.placement import ANY_GPU
from lightning_hetero.remote.cluster import RayCluster
from lightning_hetero.remote.driver import session

__all__ = ["DistributedTrainer", "TrainingConfig", "quick_start"]

_FORMAT = 1
_MAY_BE_ZERO = ("learning_rate", "num_gpu_workers", "num_cpu_workers")

Result = dict[str, Any]


@dataclass
class TrainingConfig:
    """This class holds the settings of a `DistributedTrainer`.

    Args:
        batch_size: The samples for each worker. The global batch is that times the workers, and is split by speed.
        learning_rate: The rate for the factory's ``create_optimizer`` to use.
        num_epochs: How long to train if no number of iterations is given.
        gradient_clipping: The largest norm of the gradient.
        checkpoint_interval: Iterations between the checkpoints of ``train(checkpoint_path=...)``.
        num_gpu_workers: The number of GPU workers. Any for which there is no GPU are left out, with a warning.
        cpus_per_worker: The CPUs that a worker reserves on a cluster. By default a node's workers divide its CPUs.
        gpus_per_worker: The GPUs that a worker reserves. Below 1, workers share a GPU.
    """

    batch_size: int = 64
    learning_rate: float = 0.01
    num_epochs: int = 10
    gradient_clipping: float | None = None
    use_mixed_precision: bool = False
    checkpoint_interval: int = 100
    num_gpu_workers: int = 2
    num_cpu_workers: int = 1
    cpus_per_worker: float | None = None
    gpus_per_worker: float = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is not bool and (field.default is not None or getattr(self, field.name) is not None):
                _check_number(field.name, getattr(self, field.name), whole=field.type is int)


class _Factory(Protocol):
    def create_model(self) -> nn.Module: ...

    def create_optimizer(self, model: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer: ...

    def create_criterion(self) -> Callable[[Any, Any], Tensor]: ...


class DistributedTrainer:
    """This trainer runs on workers that start at the first `train`, and end with the ``with`` block or the process.

    Args:
        cluster_address: The address of a `RayCluster`. By default, the workers run on this machine, without Ray.
    """

    def __init__(
        self,
        model_factory: _Factory,
        data_loader: BatchLoader,
        config: TrainingConfig,
        cluster_address: str | None = None,
    ) -> None:
        _check_methods("model_factory", model_factory, _Factory)
        _check_methods("data_loader", data_loader, BatchLoader)
        if not config.num_gpu_workers + config.num_cpu_workers:
            raise ValueError("num_gpu_workers and num_cpu_workers are both 0. Ask for at least one worker.")
        self.config = config
        self._default_iterations: int | None = None
        self._is_training = False
        self._trained = _PlainState(model_factory, data_loader)
        self._in_eval = {name for name, part in self.model.named_modules() if not part.training}
        self._cluster, self._devices = None, _local_devices(config) if cluster_address is None else "auto"
        if cluster_address is not None:
            self._cluster = RayCluster(
                cluster_address, cpus_per_worker=config.cpus_per_worker, gpus_per_worker=config.gpus_per_worker
            )
            self._cluster.workers = {ANY_GPU: config.num_gpu_workers, "cpu": config.num_cpu_workers}

    @property
    def model(self) -> nn.Module:
        """Return the model, on the CPU, with the weights of the latest `train` or `load_checkpoint`."""
        return self._state.model

    def train(
        self,
        num_iterations: int | None = None,
        progress_callback: Callable[[int, Result], None] | None = None,
        checkpoint_path: str | Path | None = None,
    ) -> list[Result]:
        """Train for ``num_iterations`` more steps, block until they are done, and return a dict of results for each.

        Args:
            progress_callback: This process calls it after each step, with the step's number in this call and its dict.
            checkpoint_path: Checkpoints are saved as ``{checkpoint_path}_iter_{iteration}.pt``.
        """
        state, config = self._state, self.config
        steps = self._default_iterations if num_iterations is None else num_iterations
        if steps is not None:
            _check_number("num_iterations", steps, whole=True)
        # The caller may have put the model in eval mode since the last call.
        for name, part in state.model.named_modules():
            part.training = name not in self._in_eval
        history = _HistoryLogger(progress_callback, config.num_gpu_workers if self._cluster else 0)
        fabric = Fabric(
            strategy=ElasticStrategy(self._cluster, getattr(state.criterion, "reduction", None) == "sum"),
            accelerator="hetero",
            devices=self._devices,
            precision="16-mixed" if config.use_mixed_precision else "32-true",
            loggers=history,
        )
        loop = _TrainingLoop(config, state.iteration, steps, checkpoint_path and Path(checkpoint_path).absolute())
        try:
            self._is_training = True
            fabric.launch(loop.run, state)  # type: ignore[arg-type]
        finally:
            self._is_training = False
        return history.results

    def save_checkpoint(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with checkpoints.atomic_write(path) as unfinished:
            torch.save(self._state.checkpoint(), unfinished)

    def load_checkpoint(self, path: str | Path) -> None:
        saved = checkpoints.read(path, lambda: torch.load(path, "cpu", weights_only=True))
        if saved.get("plain_format") != _FORMAT:
            raise ValueError(
                f"{path} is not a DistributedTrainer's checkpoint of format {_FORMAT}. If a later release wrote it, "
                "upgrade. For other weights, call trainer.model.load_state_dict."
            )
        state, shapes = self._state, {name: each.shape for name, each in self.model.state_dict().items()}
        if shapes != {name: each.shape for name, each in saved["model_state_dict"].items()}:
            raise ValueError(
                f"The tensors in {path} do not match the factory's model. Use the factory that trained it."
            )
        state.model.load_state_dict(saved["model_state_dict"])
        state.optimizer, state.scaler = saved["optimizer_state_dict"], saved["scaler"]
        state.batches = BatchSource(state.batches.loader, saved["seed"], saved["iteration"])

    @property
    def _state(self) -> "_PlainState":
        if self._is_training:
            raise RuntimeError(
                "The weights are on the workers until `train` returns, so progress_callback cannot use or save them. "
                "Pass checkpoint_path, or call train(n) in a loop and do that between the calls."
            )
        return self._trained

    def __enter__(self) -> "DistributedTrainer":
        return self

    def __exit__(self, *_: object) -> None:
        session.close(only=self._cluster)


def quick_start(model_factory: _Factory, data_loader: BatchLoader, num_iterations: int = 10) -> DistributedTrainer:
    """Return a trainer on this machine's GPUs, or else its CPU, whose ``train()`` takes ``num_iterations`` steps."""
    gpus = len(choice.present()) - 1
    trainer = DistributedTrainer(
        model_factory, data_loader, TrainingConfig(num_gpu_workers=gpus, num_cpu_workers=int(not gpus))
    )
    trainer._default_iterations = num_iterations
    return trainer


class _PlainState:
    """This class implements `LoopState`. It holds the optimizer and the loss scaler as their ``state_dict``."""

    def __init__(self, factory: _Factory, loader: BatchLoader) -> None:
        self.factory, self.model, self.criterion = factory, factory.create_model(), factory.create_criterion()
        self.batches = BatchSource(loader, int(torch.randint(1 << 31, ())))
        self.findings = StepFindings()
        self.optimizer: dict[str, Any] | None = None
        self.scaler: dict[str, Any] = {}

    @property
    def iteration(self) -> int:
        return self.batches.iteration

    def checkpoint(self) -> dict[str, Any]:
        state = {"model_state_dict": self.model.state_dict(), "optimizer_state_dict": self.optimizer}
        position = {"iteration": self.iteration, "seed": self.batches.seed}
        return {"plain_format": _FORMAT, **state, "scaler": self.scaler, **position}


@dataclass
class _TrainingLoop:
    """This class runs one call of `DistributedTrainer.train` on a worker, which calls `run` for each group of ranks."""

    config: TrainingConfig
    start: int
    num_iterations: int | None
    checkpoint_path: Any
    optimizer: Any = None

    def run(self, fabric: Any, state: _PlainState) -> None:
        config, steps, plugin = self.config, fabric.strategy.steps, fabric.strategy.precision
        # The strategy rolls back the counters of whatever this module holds.
        parts: Any = nn.Module()
        parts.model, parts.criterion, parts.factory = state.model, state.criterion, state.factory
        fabric.setup_module(parts)
        if self.optimizer is None:
            self.optimizer = self._make_optimizer(fabric, state)
            plugin.load_state_dict(state.scaler or plugin.state_dict())
        optimizer, total = fabric.setup_optimizers(self.optimizer), steps.total_for(config.batch_size)
        count = self.num_iterations or math.ceil(config.num_epochs * state.batches.loader.get_dataset_size() / total)
        try:
            for batch in steps.batches(state.batches, config.batch_size, self.start + count):
                optimizer.step(partial(self._backward, fabric, state, batch))
                state.batches.advance()
                self._log(fabric, state.iteration)
                if self.checkpoint_path and state.iteration % config.checkpoint_interval == 0:
                    state.optimizer, state.scaler = self.optimizer.state_dict(), plugin.state_dict()
                    fabric.save(f"{self.checkpoint_path}_iter_{state.iteration}.pt", state.checkpoint())
        finally:
            state.optimizer, state.scaler = self.optimizer.state_dict(), plugin.state_dict()

    def _make_optimizer(self, fabric: Fabric, state: _PlainState) -> torch.optim.Optimizer:
        optimizer = state.factory.create_optimizer(state.model, self.config)
        rates = [group["lr"] for group in optimizer.param_groups]
        if state.optimizer:
            optimizer.load_state_dict(state.optimizer)
        if state.iteration == self.start and (earlier := [group["lr"] for group in optimizer.param_groups]) != rates:
            fabric.print(f"hetero: using the learning rate {rates} from create_optimizer, and not the saved {earlier}.")
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        return optimizer

    def _backward(self, fabric: Any, state: _PlainState, batch: list[Any]) -> Tensor:
        self.optimizer.zero_grad()
        loss: Tensor = fabric.strategy.steps.loss_of(partial(_forward, fabric.strategy, state), batch)
        fabric.backward(loss)
        gradients = [each.grad for each in state.model.parameters() if each.grad is not None]
        gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        scale = fabric.strategy.precision.state_dict().get("scale", 1)
        self._norm = nn.utils.get_total_norm(gradients) / scale / math.sqrt(len(gradients) or 1)
        if limit := self.config.gradient_clipping:
            fabric.clip_gradients(state.model, self.optimizer, max_norm=limit, error_if_nonfinite=False)
        return loss

    def _log(self, fabric: Any, iteration: int) -> None:
        steps = fabric.strategy.steps
        (right, counted), times = steps.counts or (math.nan, 1), [each.working for each in steps.timings]
        result = {
            "iteration": iteration,
            "avg_loss": steps.loss,
            "avg_accuracy": right / counted if counted else math.nan,
            "avg_grad_norm": float(self._norm),
            "learning_rate": float(self.optimizer.param_groups[0]["lr"]),
            "avg_worker_time": sum(times) / len(times),
            "max_worker_time": max(times),
        }
        fabric.log_dict(result, iteration)


def _forward(strategy: ElasticStrategy, state: _PlainState, batch: list[Any]) -> BatchResult:
    inputs, targets = strategy.batch_to_device(batch)
    criterion: Any = state.criterion
    with strategy.precision.forward_context():
        loss = criterion(outputs := state.model(inputs), targets)
    is_classifier = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and isinstance(outputs, Tensor)
    if not is_classifier or targets.is_floating_point():
        return BatchResult(loss)
    counted = targets != criterion.ignore_index
    weight = counted.sum() if criterion.weight is None else (criterion.weight[targets * counted] * counted).sum()
    return BatchResult(loss, weight, torch.stack([((outputs.argmax(1) == targets) & counted).sum(), counted.sum()]))


class _HistoryLogger(Logger):
    """This logger collects each step's results. It stays in the driver, and so can call the user's callback."""

    name, version = "history", 0

    def __init__(self, callback: Callable[[int, Result], None] | None, gpus_asked: int) -> None:
        self.results: list[Result] = []
        self._callback, self._gpus_asked = callback, gpus_asked
        self._workers: Result = {}
        self._started = self._last = time.monotonic()

    @override
    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        hosts, devices = params["hosts"], params["devices"]
        if not self._workers:
            _warn_of_missing_gpus(self._gpus_asked, sum(each != "cpu" for each in devices))
        used = {"devices_used": sorted(set(devices)), "hostnames_used": sorted(set(hosts))}
        self._workers = {"num_workers": len(devices), **used}

    @override
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        before, self._last = self._last, time.monotonic()
        times = {"total_step_time": self._last - before, "elapsed_time": self._last - self._started}
        self.results.append(metrics | times | self._workers)
        if self._callback:
            self._callback(len(self.results), self.results[-1])


def _local_devices(config: TrainingConfig) -> Any:
    sharing = max(int(1 / config.gpus_per_worker), 1)
    gpus = (choice.present()[:-1] * sharing)[: config.num_gpu_workers]
    if not gpus and not config.num_cpu_workers:
        raise ValueError("This machine has no GPU, and num_cpu_workers is 0. Set it to 1, or pass a cluster_address.")
    _warn_of_missing_gpus(config.num_gpu_workers, len(gpus))
    return [*gpus, *["cpu"] * config.num_cpu_workers]


def _warn_of_missing_gpus(asked: int, found: int) -> None:
    if found < asked:
        logger.warning(f"num_gpu_workers is {asked}, but there are GPUs for {found}, so only those workers start.")


def _check_number(name: str, value: Any, whole: bool) -> None:
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or (value == 0 and name not in _MAY_BE_ZERO):
        least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
        raise ValueError(f"{name} must be a {'whole ' * whole}number, {least}, but it is {value!r}.")


def _check_methods(name: str, value: object, protocol: type) -> None:
    if missing := [each for each in vars(protocol) if each[0] != "_" and not callable(getattr(value, each, None))]:
        raise TypeError(f"{name} has no {' or '.join(missing)}. Pass an object with such a method.")
