"""Keeps the replicas of a hand-written loop equal: it sums gradients, synchronises buffers, and shards optimizers."""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.sharding import OptimizerSharding
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.engine.settings import Settings
from lightning_hetero.fabric.losses import equal_batches, sketch
from lightning_hetero.fabric.reporting import Reporter
from lightning_hetero.fabric.rescue import CannotContinue
from lightning_hetero.fabric.steps import StepTracker
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.precision import RankPrecision
from lightning_hetero.parallel import batchnorm, replicas
from lightning_hetero.parallel.buffers import BufferSync
from lightning_hetero.parallel.collectives import StepCollectives
from lightning_hetero.parallel.drift import DriftRepair
from lightning_hetero.parallel.methods import SYNC_METHODS
from lightning_hetero.parallel.sharding.optimizers import parameters_of
from lightning_hetero.parallel.sharding.state import is_sharded

_CHECKED_UPDATES = 64  # Once the ranks' slices have differed, this many updates are compared before they are made.
_SAME, _SAME_IN_16_BITS = 1e-3, 2e-2


class FabricTraining:
    """Holds all that the script has set up, and implements `ShardingInputs`. Its methods may block for all ranks.

    Args:
        stack: Holds patches and hooks until the run ends.
    """

    plugin: Any
    randomness: RngManager

    def __init__(
        self,
        collectives: StepCollectives,
        commits: CommitProtocol,
        settings: Settings,
        modules: nn.ModuleList,
        steps: StepTracker,
        reporter: Reporter,
        precision: RankPrecision,
        stack: ExitStack,
    ) -> None:
        world = self._world = collectives.world
        self.modules, self._steps, self._reporter, self._stack = modules, steps, reporter, stack
        self._collectives, self._precision, self._may_change = collectives, precision, commits.membership.may_change
        self._sync = SYNC_METHODS[settings.compression](world, commits.atomically)
        self._sharding = OptimizerSharding(self, settings, commits, reporter.say, reporter.on_owners)
        self._buffers, self._drift = (
            BufferSync(world, modules, synchronised=False),
            DriftRepair(world, modules, reporter.say),
        )
        self._optimizers: list[Optimizer] = []
        self._ids: list[int] = []
        self._checked_updates = 0
        self._accumulating: list[nn.Module] = []
        self._samples, self._in_backward, self._syncs_batchnorm = 0, False, False
        self.updates, self.is_updating = 0, False
        """The steps that the first optimizer has taken, and whether an optimizer is in a step."""

    def add_module(self, module: nn.Module) -> None:
        world, precision = self._world, self._precision
        self._release_unused()
        precision.check_model(module)
        if hasattr(self.plugin, "scaler"):
            patches.set_fabric_autocast(self.plugin, precision.autocast_dtype)
        replicas.refuse_ignored_parameters(module)
        replicas.copy_from_rank_zero(world, replicas.named_parameters(module, ()) | replicas.named_buffers(module))
        replicas.copy_non_persistent_buffers(world, module)
        self.modules.append(module)
        if (world.size > 1 or self._may_change) and batchnorm.has_sync_batchnorm(module) and not self._syncs_batchnorm:
            self._syncs_batchnorm = True
            self._stack.enter_context(patches.synchronise_batchnorm(self._collectives, lambda: True))
        trained = [each for each in module.parameters() if each.requires_grad] if world.size > 1 else []
        for parameter in trained[:1] + trained[-1:]:
            self._stack.callback(parameter.register_post_accumulate_grad_hook(self._refuse_direct_backward).remove)
        self._buffers.before_step()
        self._reporter.recorder.start()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        known = set(replicas.named_parameters(self.modules, self._optimizers))
        self._optimizers.append(optimizer)
        names = replicas.named_parameters(self.modules, self._optimizers)
        replicas.copy_from_rank_zero(self._world, {each: name for each, name in names.items() if each not in known})
        self._stack.callback(optimizer.register_step_pre_hook(self._before_update).remove)
        self._stack.callback(
            optimizer.register_step_post_hook(partial(self._after_update, len(self._optimizers) == 1)).remove
        )
        self._sharding.replan()

    def backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """Run backward on ``loss`` at this rank's weight. Unless accumulating, gradients are then the global ones."""
        if not self.modules:
            return run(loss)  # Such a script shares its gradients itself, as it must under "ddp".
        if (ids := replicas.parameter_ids(self.modules, self._optimizers)) != self._ids:
            self._ids = ids
            self._sync.track(
                replicas.named_parameters(self.modules, self._optimizers), replicas.sparse_parameters(self.modules)
            )
        # One sum covers all modules, so it can wait only if none of them expects it.
        reduces = not self._accumulating or any(
            each.requires_grad
            for module in self.modules
            if module not in self._accumulating
            for each in module.parameters()
        )
        root, self._samples = self._steps.before_backward(loss, reduces), self._samples + self._steps.count
        self._in_backward = True
        try:
            self._sync.backward(lambda: run(loss if root is None else root), overlap=reduces, discard=root is None)
        finally:
            self._in_backward = False
        return self._reduce() if reduces else None

    def reduce_now(self) -> None:
        """Sum the gradients, if the last backward pass was under ``no_backward_sync``."""
        if self._world.size > 1:
            self._sync.check_direct_backward()
        if not self._sync.is_reduced:
            self._reduce()

    @contextmanager
    def accumulating(self, module: nn.Module) -> Iterator[None]:
        self._accumulating.append(module)
        try:
            yield
        finally:
            self._accumulating.remove(module)

    @contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        """Prepare for an optimizer's step, which runs inside the block on random numbers that all ranks share."""
        self.reduce_now()
        if self._steps.was_unequal and self._checked_updates < _CHECKED_UPDATES:
            self._check_update(optimizer)
        if self._sharding.needs_replan():
            self._sharding.replan()
        self._sharding.before_update()
        with self.randomness.shared_seed():
            yield

    def sharded_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        return self._sharding.state_dict(optimizer) if is_sharded(optimizer) else None

    def close(self) -> None:
        """Remove the hooks. This is local."""
        self._sync.reset()
        self._sharding.close()

    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    def dense_parameters(self) -> Sequence[Tensor]:
        sparse = set(replicas.sparse_parameters(self.modules))
        return [each for each in replicas.named_parameters(self.modules, self._optimizers) if each not in sparse]

    def reads_gradients(self) -> bool:
        return True

    def may_overlap(self, survives: bool) -> bool:
        return False

    def watch_reads(self, on_read: Callable[[Any], None]) -> AbstractContextManager[None]:
        return nullcontext()

    def scratch_folder(self) -> str:
        return "."

    def _reduce(self) -> None:
        world, samples, self._samples = self._world, self._samples, 0
        own = (self._sync.start(), self._buffers.start(samples), samples)
        usages, changes, counts = zip(*world.channel.exchange("summing gradients", own), strict=True)
        self._sync.finish(usages)
        self._buffers.finish(changes, counts)
        world.wait_for_nccl()
        if world.size > 1 and self._drift.is_due(self._reporter.step):
            self._drift.compare(self._optimizers, self._reporter.step, self.randomness.take_draws())
        self._reporter.step += 1
        self._buffers.before_step()

    def _check_update(self, optimizer: Optimizer) -> None:
        """Raise if the loop has scaled the gradients or the learning rate by its own rank's samples."""
        self._checked_updates += 1
        gradients = [each.grad for _, each in parameters_of(optimizer) if each.grad is not None]
        sizes = [math.hypot(*sketch(each)) for each in gradients[:1] + gradients[-1:]]
        own = [*sizes, *(float(group.get("lr", 0)) for group in optimizer.param_groups)]
        everyone = self._world.channel.exchange("stepping the optimizer", own)
        tolerance = _SAME_IN_16_BITS if any(each.element_size() < 4 for each in gradients) else _SAME
        if not all(math.isclose(min(each), max(each), rel_tol=tolerance) for each in zip(*everyone, strict=False)):
            raise CannotContinue(
                "The ranks are about to step with different gradients or learning rates, so the loop seems to scale "
                "those by the samples that each rank has had. Count the samples of all ranks with "
                f"`fabric.all_reduce(count, reduce_op='sum')`, or {equal_batches(self._world.size)}."
            )

    def _release_unused(self) -> None:
        """Forget the modules that the script has let go of, as after each fold of a cross-validation."""
        if not self.modules:
            return
        references = list(map(weakref.ref, self.modules))
        del self.modules[:]
        gc.collect()
        modules = [each() for each in references]
        everyone = self._world.channel.exchange("setting up a module", [each is not None for each in modules])
        self.modules.extend(
            each for each, *alive in zip(modules, *everyone, strict=True) if each is not None and all(alive)
        )
        if len(self.modules) < len(modules):
            kept = set(self.modules.parameters())
            self._optimizers = [e for e in self._optimizers if any(p in kept for _, p in parameters_of(e))]
            self.updates *= bool(self._optimizers)
            self._sync.reset()
            self._sharding.on_ranks_changed(is_new=False)
            self._ids = []

    def _before_update(self, *_: Any) -> None:
        self.is_updating = True

    def _after_update(self, is_first: bool, *_: Any) -> None:
        self.updates, self.is_updating = self.updates + is_first, False

    def _refuse_direct_backward(self, _: Tensor) -> None:
        if not self._in_backward:
            raise RuntimeError(
                "`loss.backward()` would leave each rank with its own gradients. Call `fabric.backward(loss)` instead."
            )
