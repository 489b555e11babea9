"""Finds out which ranks the user's code can do without, and for how long. `docs/sitting-out.md` has the rules."""

from collections.abc import Collection, Iterator, Sequence
from io import IOBase
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_hetero.balance.trials import Ranks
from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.code_search import CodeUse, search
from lightning_hetero.base.fingerprint import differing_paths, fingerprint, leaves
from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.world import World
from lightning_hetero.data.loaders import LoaderKind
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.elastic.selection import why_rank_zero_stays
from lightning_hetero.elastic.sharding import OptimizerSharding
from lightning_hetero.elastic.variables import Variables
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
_EDITING_NAMES = {
    *("register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook", "register_hook"),
    *("register_post_accumulate_grad_hook", "register_step_pre_hook", "register_step_post_hook"),
    *("register_parametrization", "l1_unstructured", "global_unstructured", "random_unstructured", "ln_structured"),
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
    needs_return: bool = False
    """Whether absent ranks must come back for each epoch's end, validation and checkpoint."""
    keeps_samples: bool = False
    """Whether the step or its hooks may keep something of their rank's samples."""
    uses_variables: bool = False
    """Whether they name globals, closure variables or class attributes that could hold such a thing."""
    named_ranks: str | None = None
    """A reason that holds for all ranks but the CPUs that "auto" has added, which bring no loader batch."""


class TrainerConstraints(Stateful):
    """Implements `Constraints` for a Trainer.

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
        variables: Variables,
        metrics: MetricSync,
        sharding: OptimizerSharding,
        is_pinned: bool,
    ) -> None:
        self._trainer, self._world, self._membership, self._loop = trainer, world, membership, loop
        self._loading, self._user, self._metrics, self._is_pinned = loading, user_state, metrics, is_pinned
        self.can_spare, self._variables = sharding.can_spare, variables
        self.step_calls_distributed = False
        """Whether a step of this rank has called ``torch.distributed``, as an optimizer or a library may."""
        self._needs: _Needs | None = None
        self._epoch = -1

    @property
    def idles_first(self) -> bool:
        needs = self._needs
        return needs is not None and not self._membership.has_driver and (needs.keeps_samples or needs.uses_variables)

    def obstacles(self) -> list[str | None]:
        if reason := self.why_no_rank_can_leave():
            return [reason] * self._world.size
        if self._needs is None or self._epoch != self._trainer.current_epoch:
            self._needs, self._epoch = self._find_needs(), self._trainer.current_epoch
        self._variables.start_watching()
        self._find_per_rank_state()
        return self._reasons()

    def why_no_rank_can_leave(self) -> str | None:
        """Return why no rank can leave whatever the user's hooks do, or ``None``. Blocks for all ranks."""
        return self.why_group_cannot_change() or self._loading.fixed_ranks_reason

    def why_group_cannot_change(self) -> str | None:
        """Return why the group cannot change even before the first step, or ``None``. Blocks for all ranks."""
        membership = self._membership
        if self._is_pinned:
            return "you have set `shares`"
        has_groups = isinstance(membership, JobMembership) and (
            membership.has_foreign_default_group or self._world.has_foreign_groups
        )
        if any(self._world.channel.exchange("looking for process groups", has_groups)):
            return "the script has made process groups of its own"
        return None

    def would_lose_state(self, ranks: Collection[int]) -> bool:
        """Return whether per-rank state keeps one of ``ranks`` in. Blocks for all ranks.

        This is the last check before ranks leave. The step in which they had no share makes even equal counts differ.
        """
        if self._needs is None:
            return False
        self._find_per_rank_state()
        if paths := self._variables.per_rank():
            reason = f"training gives `{_name(min(paths, key=str)[:2])}` a different value on each rank"
            self._needs = self._needs._replace(all_ranks=self._needs.all_ranks or reason)
        reasons = self._reasons()
        return any(reasons[rank] for rank in ranks)

    def _reasons(self) -> list[str | None]:
        needs, membership = self._needs, self._membership
        assert needs is not None
        first_is_zero = membership.has_driver or membership.quorum.slots[0] == 0
        rank_zero = why_rank_zero_stays(membership.quorum) or needs.rank_zero
        return [
            needs.all_ranks
            or (None if membership.extra_cpus and place.device == "cpu" else needs.named_ranks)
            or (rank_zero if first_is_zero and not rank else None)
            for rank, place in enumerate(self._world.places)
        ]

    def _find_per_rank_state(self) -> None:
        """Look for attributes that hold something of each rank's samples. Blocks for all ranks.

        A rank without samples would divide its sums by zero. A figure for each step, such as a list of losses, changes
        its meaning when a rank takes over another's batch. Counts and per-sample results in a list stay right.
        """
        needs, framework, user = self._needs, self._loop.framework, self._user
        if needs is None or needs.all_ranks:
            return
        owners, hooks_read = len(user.model_and_callbacks()), framework.hooks_read_batch or framework.hooks_read_outputs
        values = {path: each for path, each in user.values().items() if path[0] < owners}
        values = {path: each for path, each in values.items() if _is_scalar(each) or isinstance(each, Sequence)}
        # The step's known effects leave out a tensor that it changes in place.
        compared = {path: each for path, each in values.items() if hooks_read or isinstance(each, Tensor)}
        differing, found = user.differing(user.changed(compared)), _Needs()
        for path, value in values.items():
            is_kept = not path[0] and self._loop.inspector.effects.keeps(".".join(map(str, path[1:])))
            if not (is_kept or path in differing):
                continue
            reason = f"each rank keeps figures from its own samples in `{_name(path)}`"
            if _is_scalar(value):
                found = found._replace(all_ranks=reason)
            elif value and any(map(_is_fraction, leaves(value[-1]))):
                found = found._replace(named_ranks=reason)
        self._needs = _merged(needs, *self._world.channel.exchange("comparing attributes", found))

    def must_return(self, absent: Ranks) -> bool:
        """Return whether these absent ranks must come back for each epoch's end, validation and checkpoint."""
        needs = self._needs
        return bool(absent and not self._membership.has_driver and needs and (0 in absent or needs.needs_return))

    def remaining_batches(self, absent: Ranks, batch_seconds: float) -> float:
        until_end = patches.batches_until_end(self._trainer)
        if not self.must_return(absent):
            return until_end
        return min(until_end, patches.batches_until_boundary(self._trainer, batch_seconds))

    def replays_stream(self) -> bool:
        steps = self._loop.steps
        is_stream = steps is not None and any(each.kind is LoaderKind.SHARED for each in steps.sources)
        return is_stream and patches.batches_done(self._trainer) > 0

    @override
    def transfer_state(self) -> Any:
        return self._needs, self._epoch

    @override
    def finish_transfer(self, state: Any) -> None:
        self._needs, self._epoch = state

    def _find_needs(self) -> _Needs:
        """Search every rank's code, and return what any of them needs. Blocks for all ranks."""
        trainer, module = self._trainer, self._trainer.lightning_module
        objects = [module, *trainer.callbacks, *attributes.own_layers(module)]
        anywhere = search(objects, attributes.is_framework)
        loads = patches.user_hook_owners(trainer, "on_load_checkpoint")
        in_step = search(objects, attributes.is_framework, (*_STEP_METHODS, *["on_save_checkpoint"] * bool(loads)))
        # A driver's new worker has run none of the fit's earlier hooks, but a rank of a script comes back for those.
        missed = (
            (*_STEP_METHODS, *patches.EPOCH_HOOKS, *_VALIDATION_HOOKS) if self._membership.has_driver else _STEP_METHODS
        )
        own = self._own_needs(anywhere, in_step, search(objects, attributes.is_framework, missed))
        values = {name: each.get() for name, each in in_step.variables.items()}
        used = {(name,): fingerprint(each) for name, each in values.items() if _is_setting(each)}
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
        found = _merged(self._needs or _Needs(), *needs)
        if any(each != callbacks[0] for each in callbacks):
            return found._replace(all_ranks="the ranks have different callbacks")
        if differing := sorted(str(path[-1]).rpartition(".")[2] for path in differing_paths(settings)):
            reason = f"the training step or its hooks use `{differing[0]}`, which differs between the ranks"
            return found._replace(rank_zero=found.rank_zero or reason)
        return found

    def _own_needs(self, anywhere: CodeUse, in_step: CodeUse, missed: CodeUse) -> _Needs:
        trainer, loop, steps = self._trainer, self._loop, self._loop.steps
        keeps_samples = loop.inspector.effects.keeps_samples or loop.framework.hooks_read_batch
        keeps_samples = keeps_samples or loop.framework.hooks_read_outputs
        has_epoch_hooks = bool(patches.hook_owners(trainer, patches.EPOCH_HOOKS))
        reads_own = keeps_samples and bool(patches.hook_owners(trainer, _VALIDATION_HOOKS))
        needs_return = any(
            (
                _has_collectives(anywhere) or self._world.guard.direct_calls,
                anywhere.names & _EDITING_NAMES,
                has_epoch_hooks or reads_own or self._metrics.has_unmovable(),
                patches.will_set_up_loaders(trainer) or (anywhere.names & _SIZE_NAMES and trainer.enable_validation),
            )
        )
        # A driver's workers cannot come back for an epoch's end, so any of the code may run without them.
        unattended = anywhere if self._membership.has_driver else in_step
        values = [each.get() for each in in_step.variables.values() if not each.is_of_library]
        held = [each for _, each, _ in attributes.walk([*self._user.model_and_callbacks(), values])]
        all_ranks = None
        if self.step_calls_distributed or any(isinstance(each, dist.ProcessGroup) for each in held):
            all_ranks = "the training step, its hooks or the optimizer use torch.distributed"
        elif names := sorted(
            (unattended if trainer.reload_dataloaders_every_n_epochs else in_step).names & _SIZE_NAMES
        ):
            all_ranks = f"your code reads `{names[0]}` during training, and its value changes when a rank leaves"
        elif _has_collectives(unattended) and (names := sorted(unattended.names & {"all_reduce", *_SIZE_NAMES})):
            all_ranks = f"your code calls collectives and uses `{names[0]}`, so it may depend on the number of ranks"
        elif names := sorted(missed.names & _EDITING_NAMES):
            all_ranks = f"your hooks use `{names[0]}` during training, whose effect cannot be sent to another rank"
        elif "next" in anywhere.names and any(
            isinstance(each, Iterator) and not isinstance(each, IOBase) for each in held
        ):
            all_ranks = "your code holds an iterator, whose position cannot be sent to another rank"
        elif _has_collectives(in_step) and keeps_samples:
            all_ranks = "the training step or its hooks call collectives, and keep values from each rank's samples"
        elif steps:
            all_ranks = steps.why_not_repeatable(draws=self._world.rank == 0)
        rank_zero = None
        if names := sorted(unattended.names & _RANK_NAMES):
            where = "your code uses" if self._membership.has_driver else "the training step or its hooks use"
            rank_zero = f"{where} `{names[0]}`, and so may run on rank 0 only"
        elif others := [each for each in patches.hook_owners(trainer, _STEP_HOOKS) if patches.is_stock(each)]:
            rank_zero = f"{type(others[0]).__name__} may run code on rank 0 only in every step"
        uses_variables = not all(callable(each) or isinstance(each, ModuleType | str) for each in values)
        return _Needs(all_ranks, rank_zero, needs_return, keeps_samples, uses_variables)


def _merged(*needs: _Needs) -> _Needs:
    return _Needs(*(next(filter(None, each), each[0]) for each in zip(*needs, strict=True)))


def _name(path: Path) -> str:
    return ".".join(map(str, path[1:])).removeprefix("__main__.").rpartition("<locals>.")[2]


def _is_fraction(value: Any) -> bool:
    """Return whether ``value`` is one floating-point number, which unlike a count may be a mean over a batch."""
    return _is_scalar(value) and "float" in str(getattr(value, "dtype", type(value)))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _has_collectives(code: CodeUse) -> bool:
    return bool(code.names & _COLLECTIVES) or {"strategy", "reduce"} <= code.names


def _is_setting(value: Any) -> bool:
    """Return whether ``value`` could be rank 0's own flag or handle. Numbers and containers change anyway."""
    return not (isinstance(value, Sequence | dict | set) or hasattr(value, "shape") or type(value) in (int, float))
