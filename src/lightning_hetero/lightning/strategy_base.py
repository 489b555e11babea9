"""This module implements Lightning's strategy hooks by passing them to the `Run` in progress."""

import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hetero.balance.plan import Plan
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.comm.world import broadcast_over_bridge
from lightning_hetero.data.batches import leaves
from lightning_hetero.elastic import checkpoints
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.engine.settings import Settings, explain_unknown_arguments
from lightning_hetero.launchers.failure_detector import FailureDetector
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.ranks import RankRole
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.run.run import Run
from lightning_hetero.parallel.fused import fusing
from lightning_hetero.parallel.sharding.state import is_incomplete, is_sharded, state_dict_with
from lightning_hetero.remote.cluster import RayCluster

T = TypeVar("T")

if TYPE_CHECKING:
    _Base = DDPStrategy
else:
    _Base = object


class StrategyBase(patches.StrategyInternals, RankRole, _Base):
    """This class implements all of the strategy except its choice of launcher."""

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
        compression: Literal["bf16", "powersgd", "none"] | None = None,
        sharding: Literal["auto", "optimizer", "none"] = "auto",
        max_memory: float | str | Sequence[float | str | None] | None = None,
        local_steps: int | Literal["auto"] = 1,
        cluster: RayCluster | None = None,
    ) -> None:
        """Create a data-parallel strategy that sizes each rank's batch by its measured speed.

        Args:
            global_batch_size: The samples in a training step, over all ranks. By default the loader's
                ``batch_size`` times the starting number of ranks, as under "ddp", not counting the CPU that
                ``devices="auto"`` adds beside GPUs. A resumed run keeps it.
            shares: Relative shares, one for each rank, such as ``[3, 1]``. They pin the split, so that a run
                repeats exactly. By default the split follows the ranks' speeds.
            max_batch_size: The most samples that a rank holds at once: one number, or one for each rank. A
                larger share runs as micro-batches. Running out of memory lowers it.
            loss_reduction: "sum" if ``training_step`` sums its loss over samples.
            stream: "shared" if an ``IterableDataset`` gives every rank the same samples, which are then
                divided. "sharded" if it divides itself.
            timeout: How long a live rank may keep the others waiting, as a ``timedelta`` or in seconds. A dead rank is
                noticed sooner.
            process_group_backend: By default NCCL where each rank has a CUDA device, on one machine or a trusted
                network, Gloo for other CPU and CUDA ranks on one machine, and otherwise the encrypted bridge.
            compression: How to compress gradients on slow links. "bf16" halves their size. "powersgd" sends low-rank
                factors of the matrices, with error feedback. Either departs from a single process's result.
            sharding: "optimizer" divides the optimizer's state and its step between the ranks, by their memory and
                speed. "none" keeps whole replicas. "auto" shards if some rank lacks the memory for a whole one.
            max_memory: The most memory that a rank may use on its device, such as "6GB": one value, or a value or
                ``None`` for each rank. By default, what the device has free.
            local_steps: The optimizer steps in a round, for a very slow link. Each rank steps its own optimizer, and
                each weight is sent once in a round. "auto" picks the fewest steps during which they can all be sent.
                Any number above 1 departs from a single process's result.
            cluster: The Ray cluster to train on. By default this machine, or the ranks that a launcher started.
        """
        if cluster is not None and not isinstance(cluster, RayCluster):
            raise ValueError(f"cluster must be a RayCluster, such as RayCluster('auto'), but it is {cluster!r}.")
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
            local_steps,
        )
        super().__init__(timeout=self.settings.timeout, process_group_backend=process_group_backend)
        self.cluster = cluster
        self.is_driver = False
        """This flag is set if the process sends its runs to workers, and is not a rank itself."""
        self.has_driver = False
        self.is_joining = False
        """This flag is set until the worker has joined the ranks. Until then, `role` is a placeholder."""
        self.lacks_rank_zero = False
        """This flag is set while rank 0 sits out. The first of the other ranks then does not count as global zero."""
        self.has_run_failed = False
        """This flag is set once the worker's run has failed, so that no collective waits for other ranks."""
        self.broadcast_from_any_rank = False
        """This flag is set if every rank has the value of the next `broadcast`, which then survives a lost source."""
        self.fit_optimizers: Callable[[], dict[str, Any]] | None = None
        """On a driver, this function returns the checkpoint entries of the last fit's optimizers and schedulers."""
        self.add_to_record: Callable[[dict[str, Any]], None] | None = None
        """During a run, this function appends a line to its record, which is on the driver if there is one."""
        self.run: Run | None = None
        self.detector: FailureDetector | None = None
        self.fit_state: dict[str, Any] | None = None
        self._finished = False
        self.last_plan: Plan | None = None
        self._compiled = False

    @property
    def plan(self) -> Plan | None:
        """Return the current plan, or after a run its last one. It is ``None`` before a run and without balancing."""
        return self.run.plan if self.run and not self._finished else self.last_plan

    @property
    def batch_is_borrowed(self) -> bool:
        """Return whether this rank has no share of the step, and runs other ranks' samples at weight zero."""
        return bool(
            self.run and self.run.step and not (self.run.call.samples if self.run.call else self.run.step.count)
        )

    @property
    def batch_offset(self) -> int:
        """Inside a step, return the row at which this rank's batch starts in ``self.all_gather(x).flatten(0, 1)``.

        The offset replaces ``rank * batch_size`` under "ddp". It is 0 for a borrowed batch, which a gather leaves out.
        """
        if not (self.run and self.run.step):
            raise RuntimeError("batch_offset is known only inside a training, validation, test or predict step.")
        step, call = self.run.step, self.run.call
        return 0 if self.batch_is_borrowed else call.offset if call else step.offset_of(step.micro_batches[0])

    @property
    @override
    def is_global_zero(self) -> bool:
        return self.role.rank == 0 and not (self.is_joining or self.lacks_rank_zero)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """After a failure, make this rank act as rank 0 and skip barriers, so that it can save a checkpoint alone."""
        before = (self.role, self.has_run_failed, self.lacks_rank_zero)
        self.role, self.has_run_failed, self.lacks_rank_zero = self.role._replace(rank=0), True, False
        try:
            yield
        finally:
            self.role, self.has_run_failed, self.lacks_rank_zero = before

    def apply_quorum(self, membership: Membership) -> None:
        """Take this process's rank, its node's devices and the number of nodes from the membership's quorum."""
        self.role, places = membership.quorum.role, membership.quorum.places
        self.is_joining, self.lacks_rank_zero = membership.is_joining, membership.lacks_rank_zero
        self.parallel_devices = [torch.device(place.device) for place in places if place.node == self.role.node]
        self.num_nodes = len({place.node for place in places})
        self.set_world_ranks()

    def atomically(self, work: Callable[[], T]) -> T:
        """Run ``work``, and repeat it if a rank is lost meanwhile. All ranks call it, and wait for its commit."""
        return self.run.commits.atomically(work) if self.run else work()

    @override
    def setup_distributed(self) -> None:
        """Create no process group, because the launcher has already connected the ranks."""
        self._finished = False

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.run is not None
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.model = self.precision_plugin.convert_module(self.model)
        self.run.precision.check_model(self.model)
        self.model_to_device()
        fitting = trainer.state.fn == "fit"
        self.run.setup_model(self.sync_batchnorm, fitting)
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self._compiled = patches.is_compiled(self.lightning_module)

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self.run:
            batch = self.run.precision.downcast_float64(batch)
        return super().batch_to_device(batch, device, dataloader_idx)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().training_step, args, kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().predict_step, args, kwargs)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        if not (self.run and self.run.training and self.run.training.in_step):
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        plugin, module = self.precision_plugin, self.lightning_module
        assert module is not None
        if (call := self.run.call) and not call.part:
            call.note_backward(closure_loss, self.run.summed)
            return closure_loss
        scaled = plugin.pre_backward(closure_loss, module)
        self.run.training.backward(
            scaled, lambda loss: plugin.backward(loss, module, optimizer, *args, **kwargs), closure_loss
        )
        if not self.run.call:
            self.run.randomness.leave_shared()
        with self.run.training.placeholder_gradients():
            loss: Tensor = plugin.post_backward(scaled, module)
        return loss

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.run.training.accumulating() if self.run and self.run.training else nullcontext():
            yield

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self.run and (call := self.run.call) and not call.part:
            return closure()
        if not (self.run and self.run.training):
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        step = partial(super().optimizer_step, optimizer, partial(self.run.closure, closure), model, **kwargs)
        fuses = self.root_device.type == "cpu" and self._has_peers and not self.run.sharding.is_active
        try:
            with self.run.randomness.shared_seed(), fusing(optimizer) if fuses else nullcontext():
                return self.run.training.optimizer_step(optimizer, step)
        finally:
            self.run.sharding.gradients.end_step()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's ``state_dict``. In a sharded fit, all ranks call this, and only rank 0 gets state."""
        if not is_sharded(optimizer):
            return super().optimizer_state(optimizer)
        optimizer = getattr(optimizer, "optimizer", optimizer)  # It may be a `LightningOptimizer`.
        if self.run and not self._finished:
            return self.run.sharding.state_dict(optimizer)
        return state_dict_with(optimizer, None)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the optimizers' state, or this rank's shards of it. All ranks call this, and it may block."""
        if self.run and not self.is_joining and self.run.sharding.needs_replan():
            self.run.sharding.plan_to_load(checkpoint["optimizer_states"], checkpoints.resident_bytes(checkpoint))
        super().load_optimizer_state_dict(checkpoint)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.run:
            self.run.world.channel.exchange("at a barrier", None)
        elif self._connected:
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank ``src``'s ``obj``. All ranks call it, and it blocks until the value has arrived."""
        if not self.run and self._connected:
            # Gloo and NCCL authenticate no one, so a pickle from another node must come over the bridge.
            is_open = self.num_nodes > 1 and torch.distributed.get_backend() != "bridge"
            return broadcast_over_bridge(obj, src) if is_open else super().broadcast(obj, src)
        if not self.run:
            return obj
        if self.broadcast_from_any_rank:
            self.broadcast_from_any_rank = False
            return self.run.world.channel.broadcast("broadcasting", obj, src)
        if given := self.run.world.channel.try_broadcast("broadcasting", obj, src):
            return given[0]
        if self.is_joining:
            return obj
        raise RankFailure(f"rank {src} was lost while a hook was broadcasting from it, so the others lack that value.")

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self._is_alone or not isinstance(tensor, Tensor):
            return tensor
        # Under mixed precision, another rank may hold the same value in float32.
        dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
        original = super().reduce
        with (
            self.run.world.waiting() if self.run else nullcontext(),
            self.run.world.guard.strategy_collective() if self.run else nullcontext(),
        ):
            reduced = self.atomically(lambda: original(tensor.detach().to(dtype, copy=True), group, reduce_op))
        tensor.data.copy_(reduced)
        return tensor

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self.run:
            return super().reduce_boolean_decision(decision, all) if self._connected else decision
        decisions = self.run.world.channel.exchange("taking a decision", bool(decision))
        return False not in decisions if all else True in decisions

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Gather all ranks' rows, except borrowed ones. All ranks call it, and it blocks until they all have.

        ``flatten(0, 1)`` puts the rows in the order of the global batch.
        """
        if self._is_alone:
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        if self.run and group in (None, torch.distributed.group.WORLD):
            gathered: Tensor = torch.compiler.disable(self.run.gather)(tensor, sync_grads)
            return gathered
        return super().all_gather(tensor, group, sync_grads)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        """Add this strategy's state, and write on rank 0. In a fit, all ranks call it and wait for each other."""
        fitting = self.run is not None and self.run.training is not None and not self._finished
        if self.run:
            self.run.recovery.commit_gradients()
        state = None
        if "optimizer_states" in checkpoint:
            state = self.run.checkpoint(together=True) if self.run and fitting else self.fit_state
        if state is not None:
            checkpoint[checkpoints.KEY] = state
            checkpoint |= self.fit_optimizers() if self.fit_optimizers else {}
        if not fitting and self.lightning_module and is_incomplete(checkpoint.get("optimizer_states", ())):
            filepath = rescue.complete_checkpoint(self.lightning_module.trainer, checkpoint, filepath)
        self.atomically(partial(self._write, checkpoint, filepath, storage_options))

    def _write(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any) -> None:
        states = checkpoint.get("optimizer_states") if self.run and self.run.sharding.is_active else None
        # The rank that gathered the state may have been lost since.
        if self.run and states and self.run.world.channel.broadcast("saving a checkpoint", is_incomplete(states)):
            states[:] = map(self.optimizer_state, self.optimizers)
        if self.lacks_rank_zero and self.global_rank == 0:
            logger.warning(f"rank 0 sits out, so another rank, on {socket.gethostname()}, writes {filepath}.")
            return self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        if not (self.is_global_zero and self._is_plain_file(filepath) and storage_options is None):
            return super().save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        # Lightning's write keeps two copies of the file in memory, and is not atomic across file systems.
        Path(filepath).parent.mkdir(parents=True, exist_ok=True)
        with checkpoints.atomic_write(filepath) as unfinished:
            return checkpoints.save(checkpoint, unfinished)

    def _is_plain_file(self, path: str | Path) -> bool:
        return type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and "://" not in str(path)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        load = partial(super().load_checkpoint, checkpoint_path, *args, **kwargs)
        if self._is_plain_file(checkpoint_path) and checkpoints.is_large(checkpoint_path):
            load = partial(checkpoints.load, checkpoint_path, *args, **kwargs)
        read = partial(checkpoints.read, checkpoint_path, load)
        loaded = self.run.checkpoint_reader.read(read) if self.run else read()
        trainer = self.lightning_module.trainer if self.run and self.lightning_module else None
        # A callback may read some other checkpoint.
        if self.run and trainer and trainer.state.fn == "fit" and str(trainer.ckpt_path) == str(checkpoint_path):
            self.run.resume.load(loaded)
        return loaded

    @override
    def teardown(self) -> None:
        if self.is_driver:
            return
        self.finish_run(together=True)
        super().teardown()
        if self.detector:
            self.detector.acknowledge()

    def finish_run(self, together: bool) -> None:
        """Keep the state for a checkpoint saved after the run. With ``together``, all ranks call it and it blocks."""
        if self.run and not self._finished:
            self.last_plan, self._finished = self.run.plan, True
            self.run.sharding.gradients.clear()
            if self.run.training:
                self.fit_state = self.run.checkpoint(together)
                if together:
                    self.run.sharding.finish()

    def _run_step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.run and self.run.step and args):
            return step(*args, **kwargs)
        return self.run.run_step(args[0], self._bind_step(step, args[1:], kwargs))

    def _bind_step(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], Any]:
        """Return a function that calls the user's ``step`` on a micro-batch, with the other arguments bound."""

        def run(batch: Any) -> Any:
            if self._compiled and self._has_peers:
                # One compiled graph then serves every split.
                for leaf in leaves(batch):
                    if isinstance(leaf, Tensor) and leaf.ndim:
                        torch._dynamo.maybe_mark_dynamic(leaf, 0)
            with patches.in_hook(self.lightning_module, step.__name__):
                return step(batch, *args, **kwargs)

        return run

    @property
    def _has_peers(self) -> bool:
        """Return whether the run has several ranks, or had at its start."""
        return max(self.world_size, self.run.membership.starting_size if self.run else 1) > 1

    @property
    def _connected(self) -> bool:
        """Return whether there are other ranks to wait for. After a failure there are none, yet hooks may save."""
        return not (self._is_alone or self.has_run_failed or (self.detector and self.detector.cause))

    @property
    def _is_alone(self) -> bool:
        return self.is_driver or (self.run.world.size if self.run else self.world_size) == 1

    @override
    def __getstate__(self) -> dict[str, Any]:
        # These two entries are as large as the model and, like optimizer state, are needed only for a save.
        fit_state = self.fit_state and self.fit_state | {"powersgd": None, "local_steps": None}
        unsent = dict.fromkeys(["run", "detector", "fit_optimizers", "add_to_record"])
        return {**super().__getstate__(), **unsent, "fit_state": fit_state}
