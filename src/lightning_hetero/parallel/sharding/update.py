"""The step of a sharded optimizer: the holders step their shards, and each owner sends its new weights to all.

The user's optimizer object stays in place, with its groups, schedulers and hooks. Its ``step`` runs the closure as
usual, and then this update in place of its own arithmetic. A shard's holders are its owner and its backup, if any.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_hetero.balance.ownership import Shard
from lightning_hetero.base.interrupts import deferred_interrupt
from lightning_hetero.parallel.sharding import optimizers
from lightning_hetero.parallel.sharding.broadcasts import Bucket, ShardView, WeightBroadcasts, make_buckets
from lightning_hetero.parallel.sharding.gradients import OwnedGradients
from lightning_hetero.parallel.sharding.in_flight import Broadcast, can_guard
from lightning_hetero.parallel.sharding.optimizers import StepInput, parameters_of
from lightning_hetero.parallel.sharding.state import (
    MemberRanks,
    NotGathered,
    ShardedState,
    all_rows,
    cut,
    is_sharded,
    refuse_access,
    rows_of,
    saved_states,
    sharded_states,
)


class ShardedUpdate:
    """Replaces the step of each optimizer that is attached. All ranks step it together, and block for each other.

    Args:
        atomically: Runs work that needs all ranks, and repeats it if a rank is lost meanwhile.
    """

    def __init__(
        self,
        ranks: MemberRanks,
        gradients: OwnedGradients,
        broadcasts: WeightBroadcasts,
        atomically: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._broadcasts = broadcasts
        self.may_overlap: Callable[[], bool] = lambda: False
        """Returns whether this rank can run the next forward pass while weights arrive."""
        self._ranks, self._world, self._gradients, self._atomically = ranks, ranks.world, gradients, atomically
        self.run_id = 0
        """The `ShardedState.run_id` of this run."""
        self.default_holders: tuple[int, ...] = ()
        """The holders of a parameter that has a gradient before it has been planned for."""
        self.has_unplanned = False
        self.attached: dict[Optimizer, list[RemovableHandle]] = {}
        self._last_shards: dict[tuple[Optimizer, Tensor], tuple[Shard, ...]] = {}
        self._guarded: set[Optimizer] = set()
        """The optimizers whose ``state_dict`` refuses a partial state. That outlasts `detach`."""
        self._loading: dict[Tensor, Any] = {}

    def attach(self, optimizer: Optimizer) -> None:
        if optimizer not in self.attached:
            if optimizer not in self._guarded:
                self._guarded.add(optimizer)
                optimizer.register_state_dict_pre_hook(_refuse_partial_state)
            self.attached[optimizer] = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_load_state_dict_pre_hook(self._before_load),
                optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
            ]

    def detach(self, keep: Container[Optimizer] = ()) -> None:
        for optimizer in [each for each in self.attached if each not in keep]:
            for handle in self.attached.pop(optimizer):
                handle.remove()

    def remember_shards(self) -> None:
        """Note the present shards, which a parameter gets again if a hook clears or loads its state."""
        self._last_shards = {
            (optimizer, parameter): state.shards
            for optimizer in self.attached
            for parameter, state in sharded_states(optimizer).items()
        }

    def ensure_sharded(self, optimizer: Optimizer, parameter: Tensor) -> ShardedState:
        """Return a parameter's state. If it is an ordinary one, keep only this rank's shards of it. This is local."""
        if not isinstance(state := optimizer.state.get(parameter), ShardedState):
            whole, shards = state or {}, self._last_shards.get((optimizer, parameter))
            self.has_unplanned |= shards is None
            shards = shards or (Shard(all_rows(parameter), self.default_holders),)
            optimizer.state[parameter] = state = ShardedState(shards, self.run_id, int(bool(whole)))
            state.held = {
                each.rows: cut(whole, parameter, each.rows, self._ranks.device(parameter, each))
                for each in shards
                if self._ranks.own_member in each.holders
            }
        return state

    def ensure_held_by_all(self, optimizer: Optimizer, parameter: Tensor) -> ShardedState:
        """Return a parameter's state. An ordinary one becomes a single shard that every rank holds. This is local."""
        if not isinstance(state := optimizer.state.get(parameter), ShardedState):
            whole, shard = state or {}, Shard(all_rows(parameter), tuple(self._ranks.members()))
            optimizer.state[parameter] = state = ShardedState([shard], self.run_id, int(bool(whole)))
            state.held = {shard.rows: whole}
        return state

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Have torch step an empty optimizer, with a closure that calls the given one and then updates the shards."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def closure_and_update() -> Any:
            loss = closure() if closure else None
            with torch.no_grad():
                self._update(optimizer)
            return loss

        return (optimizers.restricted(optimizer, []),), {"closure": closure_and_update}

    def _update(self, optimizer: Optimizer) -> None:
        # A loss scaler expects a fused optimizer's step, which this replaces, to unscale and to skip an overflow.
        if getattr(optimizer, "found_inf", None):
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for _, each in parameters_of(self._gradients.local(optimizer)):
                if each.grad is not None:
                    each.grad.div_(scale.to(each.device))
        self._broadcasts.forget_update()
        # On one node the broadcasts are short, and NCCL's would have to be confirmed before the step is committed.
        overlaps = self._world.backend == "bridge" and self._world.size > 1
        trained = [(group, each) for group, each in parameters_of(optimizer) if each.grad is not None]
        guardable = {each for _, each in trained if can_guard(each)} if overlaps and self.may_overlap() else set()
        views = [
            ShardView(parameter, group, state, shard, rows_of(parameter.detach(), shard.rows))
            for group, parameter in trained
            for state in [self.ensure_sharded(optimizer, parameter)]
            for shard in state.shards
        ]
        updates = {each.state: each.state.updates or 0 for each in views}
        buckets, stepped = make_buckets(views, overlaps), set[int]()
        # Autograd uses version counters to refuse an old graph. Broadcasts and fused kernels leave them alone.
        increment_version([each.parameter for each in views])

        def step(bucket: Bucket) -> None:
            if id(bucket) not in stepped:
                self._step(optimizer, bucket)
                stepped.add(id(bucket))

        def attempt() -> list[Broadcast]:
            # This exchange also keeps a rank from starting a step that another has failed to reach.
            self._adopt_settings(optimizer)
            for state in updates:
                state.updates = None
            return self._broadcasts.send(buckets, step, guardable)

        with deferred_interrupt():
            self._broadcasts.in_flight.guard(self._atomically(attempt))
            for state, count in updates.items():
                state.updates = count + 1

    def _adopt_settings(self, optimizer: Optimizer) -> None:
        """Take rank 0's learning rates and other settings. The replica check cannot see that those differ."""
        own = optimizers.group_settings(optimizer)
        first = self._world.channel.broadcast("stepping the optimizer", own)
        for group, ours, theirs in zip(optimizer.param_groups, own, first, strict=True):
            group.update({name: each for name, each in theirs.items() if ours.get(name) != each})

    def _step(self, optimizer: Optimizer, bucket: Bucket) -> None:
        by_device = defaultdict(list)
        for each in bucket:
            weights = each.weights.to(self._ranks.device(each.parameter, each.shard))
            weights.grad = self._gradients.of(each.parameter, each.shard.rows).to(weights.device)
            by_device[weights.device].append((each, StepInput(weights, each.state.held[each.shard.rows], each.group)))
        for pairs in by_device.values():
            optimizers.step(optimizer, [given for _, given in pairs])
            for each, (weights, _, _) in pairs:
                weights.grad = None
                if weights is not each.weights:
                    each.weights.copy_(weights)

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Take the state out of ``state_dict`` before torch copies it all to the device. `_after_load` loads shards."""
        if isinstance(state_dict["state"], NotGathered):
            raise ValueError(
                "This state_dict was taken from a sharded optimizer, whose state only rank 0 collects. Save it with "
                "trainer.save_checkpoint and load that file on every rank, or pass HeteroStrategy(sharding='none')."
            )
        self._loading = saved_states(optimizer, state_dict)
        return state_dict | {"state": {}}

    def _after_load(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        optimizer.state.update(loaded)
        for parameter in loaded:
            self.ensure_sharded(optimizer, parameter)


def _refuse_partial_state(optimizer: Optimizer) -> None:
    if is_sharded(optimizer):
        refuse_access()
