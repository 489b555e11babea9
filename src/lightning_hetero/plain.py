"""This module trains a plain PyTorch model on unequal devices, through the API of the distributed-hetero-ml project.

The calling process is a driver, so the script runs once and needs no ``__main__`` guard.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_hetero.base.log import logger
from lightning_hetero.data import sampler_state
from lightning_hetero.data.sketches import digest
from lightning_hetero.devices import choice, rng
from lightning_hetero.elastic import checkpoints
from lightning_hetero.launchers.ray.placement import ANY_GPU
from lightning_hetero.lightning.remote.driver import DriverLauncher
from lightning_hetero.lightning.strategy import HeteroStrategy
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


class _Loader(Protocol):
    def get_batch(self, batch_size: int, device: torch.device) -> tuple[Any, Any]: ...

    def get_dataset_size(self) -> int: ...


class DistributedTrainer:
    """This trainer runs on workers that start at the first `train`, and end with the ``with`` block or the process.

    Args:
        cluster_address: The address of a `RayCluster`. By default, the workers run on this machine, without Ray.
    """

    def __init__(
        self, model_factory: _Factory, data_loader: _Loader, config: TrainingConfig, cluster_address: str | None = None
    ) -> None:
        _check_methods("model_factory", model_factory, _Factory)
        _check_methods("data_loader", data_loader, _Loader)
        if not config.num_gpu_workers + config.num_cpu_workers:
            raise ValueError("num_gpu_workers and num_cpu_workers are both 0. Ask for at least one worker.")
        self.config = config
        self._default_iterations: int | None = None
        self._is_training = False
        self._state = _PlainModule(model_factory, data_loader, config)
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
        return self._module.model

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
        module, config = self._module, self.config
        module.config = config
        module.num_iterations = self._default_iterations if num_iterations is None else num_iterations
        if module.num_iterations is not None:
            _check_number("num_iterations", module.num_iterations, whole=True)
        # The caller may have put the model in eval mode since the last call.
        for name, part in self.model.named_modules():
            part.training = name not in self._in_eval
        module.checkpoint_path = checkpoint_path and Path(checkpoint_path).absolute()
        is_sum = getattr(module.criterion, "reduction", None) == "sum"
        strategy = _DriverStrategy(loss_reduction="sum" if is_sum else "mean", sharding="none", cluster=self._cluster)
        trainer = L.Trainer(
            strategy=strategy,
            accelerator="hetero",
            devices=self._devices,
            precision="16-mixed" if config.use_mixed_precision else "32-true",
            gradient_clip_val=config.gradient_clipping,
            max_epochs=1,
            logger=(history := _HistoryLogger(progress_callback, config.num_gpu_workers if self._cluster else 0)),
            default_root_dir="lightning_logs",
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            self._is_training = True
            trainer.fit(module)
        finally:
            self._is_training = False
            if strategy.fit_optimizers:
                (module.optimizer_state,) = strategy.fit_optimizers()["optimizer_states"]
                module.scaler_state = trainer.precision_plugin.state_dict()
        return history.results

    def save_checkpoint(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with checkpoints.atomic_write(path) as unfinished:
            torch.save(self._module.checkpoint(self._module.optimizer_state, self._module.scaler_state), unfinished)

    def load_checkpoint(self, path: str | Path) -> None:
        saved = checkpoints.read(path, lambda: torch.load(path, "cpu", weights_only=True))
        if saved.get("plain_format") != _FORMAT:
            raise ValueError(
                f"{path} is not a DistributedTrainer's checkpoint of format {_FORMAT}. If a later release wrote it, "
                "upgrade. For other weights, call trainer.model.load_state_dict."
            )
        module, shapes = self._module, {name: each.shape for name, each in self.model.state_dict().items()}
        if shapes != {name: each.shape for name, each in saved["model_state_dict"].items()}:
            raise ValueError(f"{path} holds another model than the factory makes. Use the factory that trained it.")
        module.model.load_state_dict(saved["model_state_dict"])
        module.optimizer_state, module.iteration = saved["optimizer_state_dict"], saved["iteration"]
        module.seed, module.scaler_state = saved["seed"], saved["scaler"]

    @property
    def _module(self) -> "_PlainModule":
        if self._is_training:
            raise RuntimeError(
                "The weights are on the workers until `train` returns, so progress_callback cannot use or save them. "
                "Pass checkpoint_path, or call train(n) in a loop and do that between the calls."
            )
        return self._state

    def __enter__(self) -> "DistributedTrainer":
        return self

    def __exit__(self, *_: object) -> None:
        session.close(only=self._cluster)


def quick_start(model_factory: _Factory, data_loader: _Loader, num_iterations: int = 10) -> DistributedTrainer:
    """Return a trainer on this machine's GPUs, or else its CPU, whose ``train()`` takes ``num_iterations`` steps."""
    gpus = len(choice.present()) - 1
    trainer = DistributedTrainer(
        model_factory, data_loader, TrainingConfig(num_gpu_workers=gpus, num_cpu_workers=int(not gpus))
    )
    trainer._default_iterations = num_iterations
    return trainer


class _DriverStrategy(HeteroStrategy):
    """This strategy always makes the calling process a driver, even on one machine."""

    @override
    def make_launcher(self) -> DriverLauncher:
        super().make_launcher()
        self.is_driver = True
        return DriverLauncher(self)


class _PlainModule(L.LightningModule):
    """This module wraps the user's model. A fit's changes to it, such as the loader's position, reach the driver."""

    def __init__(self, factory: _Factory, loader: _Loader, config: TrainingConfig) -> None:
        super().__init__()
        self.model, self.criterion = factory.create_model(), factory.create_criterion()
        self.factory, self.loader, self.config = factory, loader, config
        self.iteration, self.seed = 0, int(torch.randint(1 << 31, ()))
        self.optimizer_state: dict[str, Any] | None = None
        self.scaler_state: dict[str, Any] = {}
        self.num_iterations: int | None = None
        self.checkpoint_path: Any = None
        self._labels: list[tuple[str, str]] = []
        self._norm: Tensor | None = None

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.factory.create_optimizer(self.model, self.config)
        if self.optimizer_state:
            rates = [group["lr"] for group in optimizer.param_groups]
            optimizer.load_state_dict(self.optimizer_state)
            if (earlier := [group["lr"] for group in optimizer.param_groups]) != rates:
                self.print(f"hetero: the learning rate was {earlier}, and the factory and the config make it {rates}.")
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        return optimizer

    @override
    def train_dataloader(self) -> DataLoader[Any]:
        strategy: Any = self.trainer.strategy
        # The global batch stays as it was, even if an earlier call has lost a worker.
        size, workers = self.config.batch_size, strategy.run.membership.default_loader_batches
        steps = self.num_iterations or math.ceil(
            self.config.num_epochs * self.loader.get_dataset_size() / (size * workers)
        )
        iterations = range(self.iteration, self.iteration + steps)
        return DataLoader(_SampleStream(self.loader, size * workers, iterations, self.seed), size)

    @override
    def training_step(self, batch: list[Any]) -> dict[str, Any]:
        inputs, targets = batch
        outputs = self.model(inputs)
        result: dict[str, Any] = {"loss": self.criterion(outputs, targets)}
        if isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss) and not targets.is_floating_point():
            counted, weights = targets != self.criterion.ignore_index, self.criterion.weight
            right = (outputs.argmax(1) == targets).sum() / counted.sum().clamp(min=1)
            self.log("accuracy", right, batch_size=int(counted.sum()), logger=False)
            if self.criterion.reduction == "mean":
                result["loss_weight"] = counted.sum() if weights is None else weights[targets[counted]].sum()
        return result

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [each.grad for each in self.parameters() if each.grad is not None and not each.grad.is_sparse]
        self._norm = nn.utils.get_total_norm(gradients) / math.sqrt(len(gradients) or 1)

    @override
    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.iteration += 1
        strategy: Any = self.trainer.strategy
        history: Any = self.logger
        if (labels := [(label.host, label.device) for label in strategy.run.display.labels]) != self._labels:
            history.set_ranks(labels)
            self._labels = labels
        optimizer, times = self.trainer.optimizers[0], [each.timing.working for each in strategy.run.step_timings]
        result = {
            "iteration": self.iteration,
            "avg_loss": float(outputs.get("loss", math.nan)),
            "avg_accuracy": float(self.trainer.callback_metrics.get("accuracy", math.nan)),
            "avg_grad_norm": float(math.nan if self._norm is None else self._norm),
            "learning_rate": float(optimizer.param_groups[0]["lr"]),
            "avg_worker_time": sum(times) / len(times) if times else math.nan,
            "max_worker_time": max(times, default=math.nan),
        }
        history.log_metrics(result, step=self.iteration)
        if self.checkpoint_path and self.iteration % self.config.checkpoint_interval == 0 and strategy.is_global_zero:
            path = f"{self.checkpoint_path}_iter_{self.iteration}.pt"
            checkpoint = self.checkpoint(optimizer.state_dict(), strategy.precision_plugin.state_dict())
            strategy.checkpoint_io.save_checkpoint(checkpoint, path)

    @override
    def on_train_start(self) -> None:
        self._labels = []
        if self.scaler_state:
            self.trainer.precision_plugin.load_state_dict(self.scaler_state)

    def checkpoint(self, optimizer_state: dict[str, Any] | None, scaler_state: dict[str, Any]) -> dict[str, Any]:
        state = {"model_state_dict": self.model.state_dict(), "optimizer_state_dict": optimizer_state}
        return {
            "plain_format": _FORMAT,
            **state,
            "scaler": scaler_state,
            "iteration": self.iteration,
            "seed": self.seed,
        }


class _SampleStream(IterableDataset[Any]):
    """Each worker draws whole global batches from this stream, so a loader with a position repeats no sample."""

    def __init__(self, loader: _Loader, size: int, iterations: range, seed: int) -> None:
        self._loader, self._size, self._iterations, self._seed = loader, size, iterations, seed
        self._start = sampler_state.capture([loader])
        self._digests: dict[int, int] = {}

    def __iter__(self) -> Iterator[Any]:
        # When the workers change, the stream is iterated again from its start.
        sampler_state.restore([self._loader], self._start)
        for iteration in self._iterations:
            rng.seed_host(rng.derive_seed(self._seed, iteration))
            inputs, targets = self._loader.get_batch(self._size, torch.device("cpu"))
            if not len(inputs) == len(targets) == self._size:
                raise ValueError(
                    f"get_batch was asked for {self._size} samples, and gave {len(inputs)} inputs and {len(targets)} "
                    "targets. At the end of the data, go on from its start."
                )
            if self._digests.setdefault(iteration, checksum := digest([inputs, targets])) != checksum:
                raise ValueError(
                    "The workers have changed, and get_batch does not give the same batches again. Keep its position "
                    "as a number in the loader's own attributes. The steps so far are kept, so `train` can go on."
                )
            yield from zip(inputs, targets, strict=True)


class _HistoryLogger(Logger):
    """This logger collects each step's results. It stays in the driver, and so can call the user's callback."""

    name, version = "history", 0

    def __init__(self, callback: Callable[[int, Result], None] | None, gpus_asked: int) -> None:
        super().__init__()
        self.results: list[Result] = []
        self._callback, self._gpus_asked = callback, gpus_asked
        self._workers: Result = {}
        self._started = self._last = time.monotonic()

    def set_ranks(self, labels: list[tuple[str, str]]) -> None:
        if not self._workers:
            _warn_of_missing_gpus(self._gpus_asked, sum(device != "cpu" for _, device in labels))
        hosts, devices = (sorted(set(names)) for names in zip(*labels, strict=True))
        self._workers = {"num_workers": len(labels), "devices_used": devices, "hostnames_used": hosts}

    @override
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        if "iteration" in metrics:
            before, self._last = self._last, time.monotonic()
            times = {"total_step_time": self._last - before, "elapsed_time": self._last - self._started}
            self.results.append(metrics | times | self._workers)
            if self._callback:
                self._callback(len(self.results), self.results[-1])

    @override
    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Log nothing, since the module has no hyperparameters."""


def _local_devices(config: TrainingConfig) -> Any:
    sharing = max(int(1 / config.gpus_per_worker), 1)
    gpus = (choice.present()[:-1] * sharing)[: config.num_gpu_workers]
    if not gpus and not config.num_cpu_workers:
        raise ValueError("This machine has no GPU, and num_cpu_workers is 0. Raise that, or pass a cluster_address.")
    _warn_of_missing_gpus(config.num_gpu_workers, len(gpus))
    return [*gpus, *["cpu"] * config.num_cpu_workers]


def _warn_of_missing_gpus(asked: int, found: int) -> None:
    if found < asked:
        logger.warning(f"num_gpu_workers is {asked}, but there are GPUs for {found}, so {asked - found} are left out.")


def _check_number(name: str, value: Any, whole: bool) -> None:
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or (value == 0 and name not in _MAY_BE_ZERO):
        least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
        raise ValueError(f"{name} must be a {'whole ' * whole}number, {least}, but it is {value!r}.")


def _check_methods(name: str, value: object, protocol: type) -> None:
    if missing := [each for each in vars(protocol) if each[0] != "_" and not callable(getattr(value, each, None))]:
        raise TypeError(f"{name} has no {' or '.join(missing)}. Pass an object with such a method.")
