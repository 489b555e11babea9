"""This module implements Fabric's strategy hooks by passing them to the `FabricRun`, and registers "hetero"."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from lightning.fabric.accelerators import ACCELERATOR_REGISTRY
from lightning.fabric.accelerators.accelerator import Accelerator
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.strategy import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hetero.balance.plan import Plan
from lightning_hetero.devices import choice
from lightning_hetero.engine.settings import Settings, explain_unknown_arguments
from lightning_hetero.fabric.run import FabricRun
from lightning_hetero.fabric.script_run import ScriptRun
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.ranks import RankLocator, RankRole

T = TypeVar("T")


class HeteroStrategy(patches.FabricStrategyInternals, RankRole, DDPStrategy):
    """This data-parallel strategy sizes each rank's batch by its measured speed, in a hand-written loop."""

    @explain_unknown_arguments
    def __init__(
        self,
        *,
        global_batch_size: int | None = None,
        shares: Sequence[float] | None = None,
        max_batch_size: int | Sequence[int | None] | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
        stream: Literal["shared", "sharded"] = "shared",
        timeout: timedelta | float = timedelta(minutes=30),
        process_group_backend: Literal["gloo", "nccl", "bridge"] | None = None,
        compression: Literal["bf16", "none"] | None = None,
        sharding: Literal["auto", "optimizer", "none"] = "auto",
        max_memory: float | str | Sequence[float | str | None] | None = None,
    ) -> None:
        """The arguments are those of `lightning_hetero.HeteroStrategy`. `docs/fabric.md` says where they differ."""
        self.settings = Settings.of(
            global_batch_size,
            shares,
            max_batch_size,
            loss_reduction,
            stream,
            timeout,
            process_group_backend,
            compression,
            sharding,
            max_memory,
        )
        if self.settings.compression == "powersgd":
            raise ValueError("compression='powersgd' needs a Trainer. With Fabric, pass 'bf16' or leave it unset.")
        if not all(self.settings.shares or ()):
            raise ValueError(
                "A share is 0, but every rank of a hand-written loop needs a batch. Leave that device out."
            )
        super().__init__(timeout=self.settings.timeout, process_group_backend=process_group_backend)
        self.set_backward_sync_control(_NoBackwardSync(self))
        self._run: FabricRun | None = None

    @property
    def plan(self) -> Plan | None:
        """Return the split of the latest training step, or ``None`` if its batch did not come from a split loader."""
        return self._run.steps.plan if self._run else None

    @property
    def run(self) -> FabricRun:
        if self._run is None:
            raise RuntimeError("strategy='hetero' has not started its ranks yet. Call `fabric.launch()` first.")
        return self._run

    @override
    def make_launcher(self) -> object:
        if isinstance(self.accelerator, HeteroAcceleratorMixin):
            self.accelerator.has_strategy = True
        self._locator = RankLocator(self)
        return _FabricLauncher(self)

    @override
    def setup_environment(self) -> None:
        """Start the other ranks, and block until all are connected."""
        if self._run is None or self._run.has_ended:
            self._run = ScriptRun(self, self._locator)

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """Always initialise the weights. With several ranks, LitGPT expects a sharded strategy to do that later."""
        return super().module_init_context(empty_init=False)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        with self.run.in_strategy():
            self.run.training.add_module(module)
        return module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        with self.run.in_strategy():
            self.run.training.add_optimizer(optimizer)
        return optimizer

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        with self.run.in_strategy():
            self.run.training.backward(tensor, lambda root: Strategy.backward(self, root, module, *args, **kwargs))

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        run = self.run

        def with_global_loss(closure: Callable[[], Any]) -> Any:
            """A line search must see the same loss on all ranks."""
            with run.steps.recording(True), run.training.randomness.rank_seed():
                loss = closure()
                return self._global_loss(loss.detach()) if isinstance(loss, Tensor) else loss

        if "closure" in kwargs:
            kwargs["closure"] = partial(with_global_loss, kwargs["closure"])
        with run.in_strategy(), run.training.updating(optimizer):
            return super().optimizer_step(optimizer, **kwargs)

    def _global_loss(self, loss: Tensor) -> Tensor:
        return self.all_reduce(loss.clone())

    @override
    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.run.in_strategy():
            self.run.training.reduce_now()
            return super().clip_gradients_norm(*args, **kwargs)

    @override
    def clip_gradients_value(self, *args: Any, **kwargs: Any) -> None:
        with self.run.in_strategy():
            self.run.training.reduce_now()
            super().clip_gradients_value(*args, **kwargs)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self.run.in_strategy():
            self.run.world.channel.exchange("at a barrier", None)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        with self.run.in_strategy():
            return self.run.world.channel.broadcast("broadcasting", obj, src)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stack the ranks' tensors, or concatenate them under a first dimension of 1 if their lengths differ."""
        if group not in (None, torch.distributed.group.WORLD):
            return self.run.collective(super().all_gather, tensor, group, sync_grads)
        return self.run.collective(self.run.collectives.gather, tensor, sync_grads)

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """Reduce ``tensor`` in place. A scalar that is a mean over the batch gives the mean over the global batch."""
        original, run = super().all_reduce, self.run
        name = str(getattr(reduce_op, "name", reduce_op)).lower()

        def reduce(tensor: Tensor) -> Tensor:
            mean = run.steps.global_mean(tensor) if group in (None, torch.distributed.group.WORLD) else None
            if mean is not None and name in ("mean", "avg", "sum"):
                tensor.data.fill_(mean * (self.world_size if name == "sum" else 1))
                return tensor
            # Under mixed precision, another rank may hold the same value in float32.
            dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
            with run.world.waiting(), run.world.guard.strategy_collective():
                tensor.data.copy_(original(tensor.detach().to(dtype, copy=True), group, reduce_op))
            return tensor

        if not isinstance(tensor, Tensor):
            return tensor
        if tensor.requires_grad and tensor.numel() == 1:
            with run.in_strategy():
                return reduce(tensor)  # A loss that is reduced for logging keeps its graph, and its place on the tape.
        return run.collective(reduce, tensor)

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's ``state_dict``. If it is sharded, all ranks call this, and only rank 0 gets state."""
        with self.run.in_strategy():
            return self.run.training.sharded_state(optimizer) or super().get_optimizer_state(optimizer)

    @override
    def teardown(self) -> None:
        """End the run, as the end of the script does. All ranks call this, and it blocks."""
        if isinstance(self._run, ScriptRun):
            self._run.end(None)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}


class HeteroAccelerator(HeteroAcceleratorMixin, Accelerator):
    """This accelerator mixes CUDA, XPU, MPS and CPU ranks, as in ``Fabric(devices="cuda:0,cuda:1,cpu")``."""

    @staticmethod
    @override
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        chosen = HeteroAcceleratorMixin.get_parallel_devices(devices)
        # No rank can sit out of a hand-written loop, so a CPU is not added beside GPUs on the chance that it helps.
        return chosen[:-1] if choice.adds_cpu(chosen) else chosen


class _FabricLauncher:
    """Calls the function that the user has passed to ``fabric.launch``. The strategy starts the ranks."""

    def __init__(self, strategy: HeteroStrategy) -> None:
        self._strategy = strategy
        self.is_interactive_compatible = strategy.world_size == 1

    def launch(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self._strategy.setup_environment()
        run = self._strategy.run
        assert isinstance(run, ScriptRun)
        with run.ending_on(BaseException):
            return function(*args, **kwargs)


class _NoBackwardSync(patches.BackwardSyncControl):
    def __init__(self, strategy: HeteroStrategy) -> None:
        self._strategy = strategy

    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return self._strategy.run.training.accumulating(module) if enabled else nullcontext()


STRATEGY_REGISTRY.register("hetero", HeteroStrategy, description="Batches sized by each rank's speed", override=True)
HeteroAccelerator.register_accelerators(ACCELERATOR_REGISTRY)
