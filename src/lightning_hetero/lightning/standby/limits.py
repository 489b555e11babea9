"""Finds out which ranks the user's code can do without, and for how long. `docs/sitting-out.md` has the rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from typing_extensions import override

from lightning_hetero.balance.trials import Ranks
from lightning_hetero.base import attributes
from lightning_hetero.base.code_search import CodeUse, search
from lightning_hetero.base.fingerprint import differing_paths, fingerprint
from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.world import World
from lightning_hetero.data.loaders import LoaderKind
from lightning_hetero.elastic.accumulators import UserAccumulators
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.elastic.sharding import OptimizerSharding
from lightning_hetero.engine.user_state import UserState
from lightning_hetero.launchers.job_membership import JobMembership
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loading import LoaderManager
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.metrics.sync import MetricSync

_STEP_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_before_zero_grad"),
)
_STEP_METHODS = (
    *(*_STEP_HOOKS, "training_step", "forward", "__call__", "backward", "optimizer_step", "optimizer_zero_grad"),
    *("configure_gradient_clipping", "lr_scheduler_step"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")
_VALIDATION_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")
_COLLECTIVES = {
    *("all_reduce", "all_gather", "all_gather_object", "all_gather_into_tensor", "gather_object", "barrier"),
    *(
        "broadcast",
        "broadcast_object_list",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "all_to_all",
        "all_to_all_single",
    ),
}
_SIZE_NAMES = {"world_size", "get_world_size", "WORLD_SIZE", "num_devices", "num_nodes"}
_RANK_NAMES = {
    *("is_global_zero", "global_rank", "local_rank", "node_rank", "get_rank", "RANK", "LOCAL_RANK"),
    *("rank_zero_only", "logger", "loggers", "log_dir", "save_checkpoint"),
}


class _Needs(NamedTuple):
    """What one rank has found in its code. Each text is a reason why ranks cannot sit out."""

    all_ranks: str | None = None
    rank_zero: str | None = None
    attendance: bool = False
    """Whether absent ranks must come back for each epoch's end, validation and checkpoint."""
    collects: bool = False
    """Whether the step or its hooks may keep something of their rank's samples."""


class TrainerLimits(Stateful):
    """Implements `Limits` for a Trainer.

    Args:
        is_pinned: Whether the user has set ``shares``.
    """

    def __init__(
        self,
        trainer: Trainer,
        world: World,
        membership: Membership,
        loop: Loop,
        loading: LoaderManager,
        user_state: UserState,
        accumulators: UserAccumulators,
        metrics: MetricSync,
        sharding: OptimizerSharding,
        is_pinned: bool,
    ) -> None:
        self._trainer, self._world, self._membership, self._loop = trainer, world, membership, loop
        self._loading, self._user, self._metrics, self._is_pinned = loading, user_state, metrics, is_pinned
        self.can_spare, self._accumulators = sharding.can_spare, accumulators
        self.step_calls_distributed = False
        """Whether a step of this rank has called ``torch.distributed``, as an optimizer or a library may."""
        self._needs: _Needs | None = None
        self._epoch, self._has_own_sums = -1, False

    @property
    def collects(self) -> bool:
        return self._needs is not None and self._needs.collects

    def obstacles(self) -> list[str | None]:
        size = self._world.size
        if reason := self.fixed_reason():
            return [reason] * size
        if self._needs is None or self._epoch != self._trainer.current_epoch:
            self._needs, self._epoch = self._find_needs(), self._trainer.current_epoch
        self._has_own_sums, trainer = self._find_own_sums(), self._trainer
        left_in_epoch = trainer.num_training_batches - patches.batches_done(trainer)
        if self._has_own_sums and patches.batches_until_end(trainer) <= left_in_epoch:
            return ["each rank sums numbers over its own samples of this epoch, which is the last"] * size
        first_is_zero = self._membership.survives or self._membership.quorum.slots[0] == 0
        return [
            self._needs.all_ranks or (self._needs.rank_zero if first_is_zero and not rank else None)
            for rank in range(size)
        ]

    def fixed_reason(self) -> str | None:
        """Return why no rank can leave whatever the user's hooks do, or ``None``. Blocks for all ranks."""
        return self.pinned_reason() or self._loading.fixed_ranks_reason

    def pinned_reason(self) -> str | None:
        """Return why the group cannot change even before the first step, or ``None``. Blocks for all ranks."""
        membership = self._membership
        if self._is_pinned:
            return "`shares` pins the ranks"
        has_groups = isinstance(membership, JobMembership) and (
            membership.has_foreign_default_group or self._world.has_foreign_groups
        )
        if any(self._world.channel.exchange("looking for process groups", has_groups)):
            return "the script has made process groups of its own"
        return None

    def waits_for_epoch_end(self) -> bool:
        """Return whether a driver's worker holds sums over this epoch's samples, which would be lost. This is local."""
        return self._has_own_sums and patches.batches_done(self._trainer) > 0

    def _find_own_sums(self) -> bool:
        if not (self._membership.survives and self._needs and self._needs.collects and self._needs.attendance):
            return False
        effects, hooks_read_batch = self._loop.inspector.effects, self._loop.framework.hooks_read_batch
        changed = [path for path, each in self._accumulators.changed().items() if not isinstance(each, list)]
        own = any(hooks_read_batch or (owner == 0 and effects.keeps(name)) for owner, name in changed)
        return any(self._world.channel.exchange("comparing attributes", own))

    def must_attend(self, absent: Ranks) -> bool:
        """Return whether these absent ranks must come back for each epoch's end, validation and checkpoint."""
        needs = self._needs
        return bool(absent and not self._membership.survives and needs and (0 in absent or needs.attendance))

    def remaining_batches(self, absent: Ranks, batch_seconds: float) -> float:
        until_end = patches.batches_until_end(self._trainer)
        if not self.must_attend(absent):
            return until_end
        return min(until_end, patches.batches_until_pause(self._trainer, batch_seconds))

    def replays_stream(self) -> bool:
        steps = self._loop.steps
        is_stream = steps is not None and any(each.kind is LoaderKind.SHARED for each in steps.sources)
        return is_stream and patches.batches_done(self._trainer) > 0

    @override
    def transfer_state(self) -> Any:
        return self._needs, self._epoch, self._has_own_sums

    @override
    def finish_transfer(self, state: Any) -> None:
        self._needs, self._epoch, self._has_own_sums = state

    def _find_needs(self) -> _Needs:
        """Search every rank's code, and return what any of them needs. Blocks for all ranks."""
        trainer, module = self._trainer, self._trainer.lightning_module
        layers = [each for each in module.modules() if each is not module and not attributes.is_library(type(each))]
        objects = [module, *trainer.callbacks, *{type(each): each for each in layers}.values()]
        anywhere = search(objects, attributes.is_framework)
        loads = patches.user_hook_owners(trainer, "on_load_checkpoint")
        in_step = search(objects, attributes.is_framework, (*_STEP_METHODS, *["on_save_checkpoint"] * bool(loads)))
        own = self._own_needs(anywhere, in_step)
        used = {(name,): fingerprint(each) for name, each in in_step.variables.items() if _is_setting(each)}
        used |= {
            path: fingerprint(each)
            for path, each, _ in attributes.walk(self._user.model_and_callbacks())
            if path[-1] in in_step.names
            and _is_setting(each)
            and not self._user.objects.is_framework_attribute(path[1])
        }
        kinds = [type(each).__name__ for each in trainer.callbacks]
        needs, settings, callbacks = zip(
            *self._world.channel.exchange("searching the code", (own, used, kinds)), strict=True
        )
        # Earlier findings stay, since they may be those of a rank that has left.
        found = _Needs(
            *(next(filter(None, each), each[0]) for each in zip(self._needs or _Needs(), *needs, strict=True))
        )
        if any(each != callbacks[0] for each in callbacks):
            return found._replace(all_ranks="the ranks have different callbacks")
        if differing := sorted(str(path[-1]).rpartition(".")[2] for path in differing_paths(settings)):
            reason = f"the training step or its hooks use `{differing[0]}`, which differs between the ranks"
            return found._replace(rank_zero=found.rank_zero or reason)
        return found

    def _own_needs(self, anywhere: CodeUse, in_step: CodeUse) -> _Needs:
        trainer, loop, steps = self._trainer, self._loop, self._loop.steps
        collects = loop.inspector.effects.keeps_samples or loop.framework.hooks_read_batch
        collects = collects or loop.framework.hooks_read_outputs
        has_epoch_hooks = bool(patches.hook_owners(trainer, _EPOCH_HOOKS))
        reads_own = collects and bool(patches.hook_owners(trainer, _VALIDATION_HOOKS))
        attendance = any(
            (
                _has_collectives(anywhere) or self._world.guard.direct_calls,
                has_epoch_hooks or reads_own or self._metrics.has_unmovable(),
                patches.will_set_up_loaders(trainer) or (anywhere.names & _SIZE_NAMES and trainer.enable_validation),
            )
        )
        # A driver's workers cannot come back for an epoch's end, so any of the code may run without them.
        unattended = anywhere if self._membership.survives else in_step
        held = (each for _, each, _ in attributes.walk(self._user.model_and_callbacks()))
        all_ranks = None
        if self.step_calls_distributed or any(isinstance(each, dist.ProcessGroup) for each in held):
            all_ranks = "the training step, its hooks or the optimizer use torch.distributed"
        elif names := sorted(
            (unattended if trainer.reload_dataloaders_every_n_epochs else in_step).names & _SIZE_NAMES
        ):
            all_ranks = f"the code uses `{names[0]}` while it trains, which would then change"
        elif _has_collectives(unattended) and unattended.names & {"all_reduce", *_SIZE_NAMES}:
            all_ranks = (
                "the code calls collectives, and may divide their result by a number of ranks that it has stored"
            )
        elif _has_collectives(in_step) and collects:
            all_ranks = "the training step or its hooks call collectives, and keep values from each rank's samples"
        elif steps:
            all_ranks = steps.why_not_repeatable(draws=self._world.rank == 0)
        rank_zero = None
        if names := sorted(unattended.names & _RANK_NAMES):
            where = "the code uses" if self._membership.survives else "the training step or its hooks use"
            rank_zero = f"{where} `{names[0]}`, and so may have work for rank 0"
        elif others := [each for each in patches.hook_owners(trainer, _STEP_HOOKS) if patches.is_stock(each)]:
            rank_zero = f"{type(others[0]).__name__} may have work for rank 0 in every step"
        return _Needs(all_ranks, rank_zero, attendance, collects)


def _has_collectives(code: CodeUse) -> bool:
    return bool(code.names & _COLLECTIVES) or {"strategy", "reduce"} <= code.names


def _is_setting(value: Any) -> bool:
    """Return whether ``value`` could be a flag or a handle that only rank 0 has, as opposed to a running figure."""
    return not (isinstance(value, Sequence | dict | set) or hasattr(value, "shape") or type(value) in (int, float))
