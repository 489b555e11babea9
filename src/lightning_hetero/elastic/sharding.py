"""Decides whether a fit shards its optimizers, and plans the owners again when parameters, ranks or speeds change."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hetero.balance import ownership
from lightning_hetero.balance.ownership import Ownership, RankBudget, Shard, TensorCost
from lightning_hetero.base.sizes import format_bytes
from lightning_hetero.base.state import Stateful
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.engine.settings import Settings
from lightning_hetero.parallel.protocol import ReplicaSync
from lightning_hetero.parallel.sharding import memory, transfer
from lightning_hetero.parallel.sharding.broadcasts import WeightBroadcasts
from lightning_hetero.parallel.sharding.gradients import OwnedGradients
from lightning_hetero.parallel.sharding.memory import ModelMemory
from lightning_hetero.parallel.sharding.optimizers import measure_speed, parameters_of, why_unshardable
from lightning_hetero.parallel.sharding.state import (
    MemberRanks,
    ShardedState,
    all_rows,
    is_sharded,
    saved_states,
    sharded_states,
    state_dict_with,
    unshard,
)
from lightning_hetero.parallel.sharding.update import ShardedUpdate

_REPLAN_STEPS = 1000  # The owners are timed again after this many optimizer steps.
_MIN_GAIN = 0.2  # The state then moves only if that shortens the update by this fraction.
_MIN_SPEED = 1e-6


class ShardingInputs(Protocol):
    """What `OptimizerSharding` needs to know from the framework."""

    def optimizers(self) -> Sequence[Optimizer]:
        """Return each optimizer once."""

    def dense_parameters(self) -> Sequence[Tensor]:
        """Return all parameters, except those that are known to get sparse gradients."""

    def reads_gradients(self) -> bool:
        """Return whether the user's code may read or change gradients."""

    def may_overlap(self, survives: bool) -> bool:
        """Return whether the next step may start before the new weights arrive. ``survives`` is `Membership`'s."""

    def watch_reads(self, on_read: Callable[[Any], None]) -> AbstractContextManager[None]:
        """Return a context in which ``on_read`` sees every parameter that is taken from a module."""

    def scratch_folder(self) -> str | None:
        """Return the folder in which to collect the optimizers' state, or ``None`` for the system's temporary one."""


class _MemoryReport(NamedTuple):
    budget: RankBudget
    is_leaving: bool
    has_earlier_fits_state: bool
    run_id: int
    obstacles: list[str | None]
    """For each optimizer, the reason why it cannot be sharded. Ranks may differ in that."""


class OptimizerSharding(Stateful):
    """Shards a fit's optimizers. All ranks call each method together, and it blocks, unless it is marked as local.

    Args:
        say: Shows a message to the user, once.
        on_owners: Gets each rank's available bytes, and the bytes of state that it owns, whenever those are planned.
    """

    def __init__(
        self,
        inputs: ShardingInputs,
        settings: Settings,
        commits: CommitProtocol,
        say: Callable[[str], None],
        on_owners: Callable[[Sequence[int], Sequence[int]], None],
    ) -> None:
        self._inputs, self._settings, self._commits = inputs, settings, commits
        self._say, self._on_owners = say, on_owners
        self._world, self._membership = commits.world, commits.membership
        self._ranks = MemberRanks(self._world, lambda: self._membership.quorum.numbers)
        self.gradients = OwnedGradients(self._ranks)
        self.broadcasts = WeightBroadcasts(self._ranks, inputs.watch_reads)
        commits.complete_weights = self.broadcasts.complete
        self._update = ShardedUpdate(self._ranks, self.gradients, self.broadcasts, commits.atomically)
        self._update.may_overlap = lambda: inputs.may_overlap(self._membership.survives)
        self.sync: ReplicaSync | None = None
        self._planned_optimizers: list[Optimizer] | None = None
        """The optimizers of the latest plan, or ``None`` if the next plan is due."""
        self._shardable: list[Optimizer] = []
        self._trained: set[Tensor] = set()
        """The parameters that any plan for these ranks has counted. A GAN freezes some of them in every step."""
        self._budgets: dict[int, RankBudget] = {}
        """The budget of each member at the latest plan."""
        self._plan: Ownership | None = None
        self._steps = 0
        self._has_stepped = self._may_not_fit = self._omits_state = False

    @property
    def is_active(self) -> bool:
        """Whether any optimizer is sharded. This is local."""
        return bool(self._update.attached)

    def needs_replan(self) -> bool:
        """Return whether to call `replan` before the next window. This is local, and the same on all ranks."""
        return self._has_changed() or (self.is_active and self._steps >= _REPLAN_STEPS)

    def replan(self, is_leaving: bool = False) -> None:
        """Compare the ranks' memory with the model's, shard if that is called for, and move state to new owners.

        Args:
            is_leaving: Whether this rank is about to leave, and so is to hold nothing.
        """
        self._commits.atomically(partial(self._replan, is_leaving))
        if not self._has_stepped and (shortage := self._shortage(self._needs())):
            self._may_not_fit = True
            self._say(f"the model may not fit. {shortage}")

    def plan_to_load(self, state_dicts: Sequence[Mapping[str, Any]], checkpoint_bytes: int) -> None:
        """Choose owners for the state that is about to be loaded. The plan is made again before the next step.

        Args:
            checkpoint_bytes: The bytes of host memory that the checkpoint takes until then.
        """
        for optimizer, saved in zip(self._inputs.optimizers(), state_dicts, strict=False):
            if type(optimizer).state_dict is Optimizer.state_dict:
                self._trained.update(saved_states(optimizer, saved))
        self._commits.atomically(partial(self._replan, False, checkpoint_bytes))
        self._planned_optimizers = None

    def can_spare(self, ranks: Sequence[int]) -> bool:
        """Return whether the other ranks have the memory to take over the shards of ``ranks``. This is local."""
        if not self.is_active:
            return True
        leaving = {self._membership.quorum.numbers[rank] for rank in ranks}
        budgets = [each for member, each in self._budgets.items() if member not in leaving]
        needs = self._needs()
        return bool(budgets) and needs.plan(budgets).fill == ownership.FILLS[0]

    def on_gradients(self) -> None:
        """Take the owned rows of the gradients that have just been summed, if they went to owners. This is local."""
        self.broadcasts.in_flight.wait()
        if self.sync and self.sync.destinations and not self.gradients.is_sharded:
            (optimizer,) = self._inputs.optimizers()
            for _, parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    self._update.ensure_sharded(optimizer, parameter)
            self.gradients.take(optimizer, self.sync.summed_elsewhere)

    def before_update(self) -> None:
        """Raise before the first update if the state of the parameters that have gradients cannot fit. This is local.

        The plan cannot tell that, since a parameter may require a gradient and never get one.
        """
        may_not_fit, self._may_not_fit, self._has_stepped = self._may_not_fit, False, True
        self._steps += 1
        if may_not_fit and (shortage := self._shortage(self._needs(lambda each: each.grad is not None))):
            raise MemoryError(f"The model does not fit. {shortage}")

    def state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return a sharded optimizer's ordinary ``state_dict`` on rank 0. On the other ranks it has no state."""
        return state_dict_with(optimizer, None if self._omits_state else self._gather(optimizer, 0))

    @contextmanager
    def omitting_state(self) -> Iterator[None]:
        """Have `state_dict` leave the state out, since a joining rank gets only its shards. This is local."""
        self._omits_state = True
        try:
            yield
        finally:
            self._omits_state = False

    def finish(self) -> None:
        """End a fit by giving rank 0 the whole state. Where rank 0 may be lost, rank 1 gets it too."""
        for optimizer in filter(is_sharded, self._inputs.optimizers()):
            gathered = []
            for rank in range(1 + self._membership.has_driver):
                try:
                    gathered.append(self._gather(optimizer, rank))
                except transfer.NoDiskSpace as error:
                    # The trained weights must still reach the caller.
                    self._say(f"the optimizer's state is not kept after this fit. {error}")
            whole = next(filter(None, gathered), None)
            for parameter, state in sharded_states(optimizer).items():
                state.shards, state.held = (), {}
                if whole is not None:
                    unshard(optimizer, parameter, whole[parameter])

    def close(self) -> None:
        """Remove the hooks and the gradients' placeholders. This is local."""
        self._update.detach()
        self.gradients.clear()
        self.broadcasts.forget_update()

    def on_error(self) -> None:
        """Await the weights in flight, and mark the state of any that never arrive as unfit to save. This is local."""
        for each in self.broadcasts.abandon():
            each.state.updates = None

    @override
    def synchronize(self) -> None:
        if self.is_active:
            self._commits.atomically(lambda: None)

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        if self.is_active:
            self.replan(is_leaving)

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._planned_optimizers, self._trained = None, set()
        self._has_stepped |= bool(self._membership.quorum.newcomers)
        if not self._membership.quorum.newcomers:
            return
        optimizers = self._inputs.optimizers()
        own = [
            {number: (state.shards, state.updates) for number, state in _numbered(optimizer).items()}
            for optimizer in optimizers
        ]
        self._update.run_id, plans = self._world.channel.broadcast("sharing the owners", (self._update.run_id, own))
        for optimizer, plan in zip(optimizers, plans, strict=True):
            if is_new and plan:
                self._update.attach(optimizer)
                parameters = [each for _, each in parameters_of(optimizer)]
                for number, (shards, updates) in plan.items():
                    optimizer.state[parameters[number]] = ShardedState(shards, self._update.run_id, updates)

    def _has_changed(self) -> bool:
        if self._update.has_unplanned or self._planned_optimizers != (optimizers := list(self._inputs.optimizers())):
            return True
        return any(
            each.requires_grad and each not in self._trained
            for optimizer in optimizers
            for group in optimizer.param_groups
            for each in group["params"]
        )

    def _present_settings(self) -> Settings:
        return self._settings.for_slots(self._membership.quorum.slots)

    def _needs(self, is_trained: Callable[[Tensor], bool] | None = None) -> ModelMemory:
        is_trained = is_trained or (lambda each: each.requires_grad or each in self._trained)
        return ModelMemory(self._shardable, self._inputs.dense_parameters(), is_trained)

    def _replan(self, is_leaving: bool, checkpoint_bytes: int = 0) -> None:
        world, members, optimizers = self._world, self._ranks.members(), self._inputs.optimizers()
        settings = self._present_settings()
        self._update.detach(keep=optimizers)
        for optimizer in optimizers:
            for parameter, state in sharded_states(optimizer).items():
                # An empty state need not move, and is no loss if its owner has gone.
                if state.updates == 0:
                    del optimizer.state[parameter]
        states = [state for optimizer in optimizers for state in sharded_states(optimizer).values()]
        for shard in {each for state in states for each in state.shards}:
            self._ranks.sending_rank(shard)
        limit = settings.memory_limits(world.size)[world.rank]
        budget = memory.measure_budget(world, limit, optimizers, self._inputs.dense_parameters(), checkpoint_bytes)
        is_foreign = any(not state.shards or state.run_id != self._update.run_id for state in states)
        run_id = self._update.run_id or secrets.randbits(63)
        own = _MemoryReport(budget, is_leaving, is_foreign, run_id, [*map(why_unshardable, optimizers)])
        reports = world.channel.exchange("planning memory for the parameters that require gradients", own)
        if any(each.has_earlier_fits_state for each in reports):
            raise ValueError(
                "An earlier fit has sharded this optimizer, and not every rank has its state. Make a new one in "
                "configure_optimizers, and pass ckpt_path to go on from the earlier state."
            )
        self._shardable = self._without_obstacles(optimizers, reports)
        self._update.run_id, needs = reports[0].run_id, self._needs()
        self._budgets = {members[rank]: each.budget for rank, each in enumerate(reports) if not each.is_leaving}
        is_tight = not all(needs.fits_whole(each) for each in self._budgets.values())
        is_wanted = settings.sharding == "optimizer" or (
            settings.sharding == "auto" and is_tight and not settings.has_local_steps
        )
        if needs.parameters and (self.is_active or states or (is_wanted and world.size > 1)):
            self._shard(needs, settings, is_tight)
        elif self.sync:
            self.sync.destinations = None
        self._trained.update(p for each in optimizers for _, p in parameters_of(each) if p.requires_grad)
        self._planned_optimizers, self._update.has_unplanned, self._steps = list(optimizers), False, 0

    def _without_obstacles(self, optimizers: Sequence[Optimizer], reports: Sequence[_MemoryReport]) -> list[Optimizer]:
        """Return the optimizers that every rank can shard. Raise for another one, if it has to be sharded."""
        shardable = []
        for optimizer, *obstacles in zip(optimizers, *(each.obstacles for each in reports), strict=False):
            if not (obstacle := next(filter(None, obstacles), None)):
                shardable.append(optimizer)
            elif self._settings.sharding == "optimizer":
                raise ValueError(f"sharding='optimizer' cannot be used, because {obstacle}. Leave `sharding` unset.")
            elif is_sharded(optimizer):
                raise ValueError(f"The optimizer is sharded, and now {obstacle}. Pass HeteroStrategy(sharding='none').")
        return shardable

    def _shard(self, needs: ModelMemory, settings: Settings, is_tight: bool) -> None:
        world, members, update = self._world, self._ranks.members(), self._update
        # With pinned shares a run repeats exactly, so its owners must not depend on a timing.
        largest = max(needs.parameters, key=lambda each: each[1].numel())
        speed = settings.shares[world.rank] if settings.shares else measure_speed(*largest)
        everyone = world.channel.exchange("timing the optimizer", (speed, self._inputs.reads_gradients()))
        speeds = {member: max(each, _MIN_SPEED) for member, (each, _) in zip(members, everyone, strict=True)}
        staying = list(self._budgets)
        self._budgets = {member: each._replace(speed=speeds[member]) for member, each in self._budgets.items()}
        budgets = list(self._budgets.values())
        plan = needs.plan(budgets)
        if self._membership.survives:
            plan = ownership.add_backups(plan, needs.costs, needs.gradient_bytes, budgets)
        if self._plan and self._steps >= _REPLAN_STEPS and not self._has_changed() and len(staying) == world.size:
            old, new = (
                ownership.relative_step_time(each, needs.costs, [*speeds.values()]) for each in (self._plan, plan)
            )
            if new > (1 - _MIN_GAIN) * old or (self._plan.has_backups and not plan.has_backups):
                return
        changes = []
        for (optimizer, parameter), cost, shards in zip(needs.parameters, needs.costs, plan.shards, strict=True):
            update.attach(optimizer)
            named = [_as_held(each, parameter, cost, staying) for each in shards]
            changes.append((parameter, update.ensure_held_by_all(optimizer, parameter), named))
        transfer.move(self._ranks, changes)
        update.remember_shards()
        roomiest = max(range(len(budgets)), key=lambda rank: (plan.owned[rank] > 0, budgets[rank].memory))
        others = [rank for rank in range(len(budgets)) if rank != roomiest and plan.has_backups]
        others.sort(key=lambda rank: budgets[rank].node == budgets[roomiest].node)
        update.default_holders, self._plan = tuple(staying[rank] for rank in (roomiest, *others[:1])), plan
        # Backups need the gradients too. Ranks that first sum within their node already send only one copy from it.
        needs_all_reduce = any(reads for _, reads in everyone) or plan.has_backups or world.teams or world.size == 1
        if self.sync:
            to_owners = partial(self.gradients.destinations, needs.parameters[0][0])
            self.sync.destinations = None if needs_all_reduce or not self.sync.can_sum_to_owners else to_owners
            self.sync.frees_early = is_tight or world.sends_in_background
        if len(staying) == world.size:
            self._announce(plan, needs, is_tight and settings.sharding == "auto")

    def _announce(self, plan: Ownership, needs: ModelMemory, is_forced: bool) -> None:
        total = sum(plan.owned)
        self._on_owners([each.memory for each in self._budgets.values()], plan.owned)
        if is_forced:
            self._say(
                f"sharding the optimizer, because a rank lacks room for {format_bytes(needs.gradient_bytes + total)} "
                f"of gradients and state, plus {format_bytes(needs.gradient_bytes)} for activations."
            )
        if not plan.has_backups and self._world.size > 1:
            why = ", which do not fit in host memory" * self._membership.survives
            then = "stops, and can be resumed only from its last checkpoint"
            if self._membership.has_driver:
                then = "restarts from its last checkpoint, or stops if it has none"
            self._say(f"the optimizer's shards have no backups{why}. If a rank that owns some is lost, the run {then}.")

    def _shortage(self, needs: ModelMemory) -> str | None:
        """Describe what each rank needs and has, with the remedies, if some rank has too little."""
        budgets = list(self._budgets.values())
        owned = needs.plan(budgets).owned if self.is_active else [ownership.state_bytes(needs.costs)] * len(budgets)
        if all(needs.gradient_bytes + own <= each.memory for own, each in zip(owned, budgets, strict=True)):
            return None
        ranks, limits = [], self._present_settings().memory_limits(self._world.size)
        for rank, (place, own, each, limit) in enumerate(zip(self._world.places, owned, budgets, limits, strict=False)):
            need, has = format_bytes(needs.gradient_bytes + own), format_bytes(each.memory)
            if limit:
                has += f", as its max_memory is {format_bytes(limit)} and it uses {format_bytes(limit - each.memory)}"
            ranks.append(f"rank {rank} ({place.device}) needs {need} and has {has}")
        remedies = ["Train fewer parameters, as LoRA does", "use an optimizer with less state"]
        remedies += ["leave `sharding` unset"] * (self._settings.sharding == "none" and len(budgets) > 1)
        remedies += ["leave `local_steps` unset, so that the state can be sharded"] * self._settings.has_local_steps
        remedies += ["add a rank that has more memory, such as a CPU beside a GPU"] * (
            not self._settings.has_local_steps
        )
        return (
            f"Gradients and optimizer state need more memory than the weights leave free: {'; '.join(ranks)}. "
            f"{', '.join(remedies[:-1])}, or {remedies[-1]}. To let a rank use more, even swap space, raise "
            "HeteroStrategy(max_memory=...)."
        )

    def _gather(self, optimizer: Optimizer, rank: int) -> dict[Tensor, dict[str, Any]] | None:
        def gather() -> dict[Tensor, dict[str, Any]] | None:
            target = min(rank, self._world.size - 1)
            return transfer.gather(self._ranks, sharded_states(optimizer), target, self._inputs.scratch_folder())

        return self._commits.atomically(gather)


def _numbered(optimizer: Optimizer) -> dict[int, ShardedState]:
    states = sharded_states(optimizer)
    return {number: states[each] for number, (_, each) in enumerate(parameters_of(optimizer)) if each in states}


def _as_held(shard: Shard, parameter: Tensor, cost: TensorCost, members: Sequence[int]) -> Shard:
    """Return the planner's ``shard`` with the parameter's real rows, and with member numbers for its ranks."""
    return Shard(all_rows(parameter) if cost.rows == 1 else shard.rows, tuple(members[rank] for rank in shard.holders))
