"""The optimizer state of a sharded parameter, and the ranks that hold it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.balance.ownership import Shard
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.comm.world import World
from lightning_hetero.parallel.sharding.optimizers import parameters_of

Rows = tuple[int, int]


def refuse_access(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "This optimizer's state is divided between the ranks, so one rank cannot read or change it. To save it, call "
        "trainer.save_checkpoint on every rank. Otherwise pass HeteroStrategy(sharding='none')."
    )


class ShardedState:
    """Takes the place of a parameter's entry in ``optimizer.state``, and raises if it is used as one.

    Args:
        shards: The parameter's shards. Their holders are member numbers, which stay the same when ranks change. There
            are no shards once the fit has ended.
        run_id: A random number that is the same on all ranks of this run.
        updates: This is 0 while the state is empty, and grows with each step. It is ``None`` during a step, so that a
            half-stepped state is never saved.
    """

    __slots__ = ("held", "run_id", "shards", "updates")

    def __init__(self, shards: Sequence[Shard], run_id: int, updates: int | None = 0) -> None:
        self.shards, self.run_id, self.updates = tuple(shards), run_id, updates
        self.held: dict[Rows, dict[str, Any]] = {}
        """The state of each shard that this rank holds."""

    def clone(self) -> "ShardedState":
        clone = ShardedState(self.shards, self.run_id, self.updates)
        clone.held = copy.deepcopy(self.held)
        return clone

    def tensors(self) -> Iterator[Tensor]:
        return (each for state in self.held.values() for each in state.values() if isinstance(each, Tensor))

    def __reduce__(self) -> Any:
        # A spawned loader worker may get a pickle of the whole Trainer.
        return ShardedState, ((), self.run_id)

    __getitem__ = __setitem__ = __contains__ = __len__ = get = items = keys = values = refuse_access


class NotGathered(dict[int, Any]):
    """The empty ``"state"`` of an optimizer's ``state_dict`` on a rank that lacks the whole of it."""


class MemberRanks:
    """Translates between the holders of shards and the present ranks.

    Args:
        members: Returns each rank's member number.
    """

    def __init__(self, world: World, members: Callable[[], Sequence[int]]) -> None:
        self.world, self.members = world, members

    @property
    def own_member(self) -> int:
        return self.members()[self.world.rank]

    def sending_rank(self, shard: Shard) -> int:
        """Return the rank of the shard's owner, or of its backup if the owner is lost. Raise if both are lost."""
        members = self.members()
        for holder in shard.holders:
            if holder in members:
                return members.index(holder)
        raise RankFailure(
            "A rank was lost that held the only copy of a part of the optimizer's state. Resume from the last "
            "checkpoint, with trainer.fit(..., ckpt_path=...)."
        )

    def device(self, parameter: Tensor, shard: Shard) -> torch.device:
        """Return where this rank keeps a shard's state: an owner beside the parameter, and a backup on the host."""
        return parameter.device if shard.holders[0] == self.own_member else torch.device("cpu")


def sharded_states(optimizer: Optimizer) -> dict[Tensor, ShardedState]:
    """Return the sharded parameters with their states, in the same order on all ranks."""
    states = ((each, optimizer.state.get(each)) for _, each in parameters_of(optimizer))
    return {parameter: state for parameter, state in states if isinstance(state, ShardedState)}


def is_sharded(optimizer: Optimizer) -> bool:
    return any(isinstance(each, ShardedState) for each in getattr(optimizer, "state", {}).values())


def unshard(optimizer: Optimizer, parameter: Tensor, whole: dict[str, Any]) -> None:
    """Give a parameter its ``whole`` state back. One that has never been stepped gets no entry, as in torch."""
    del optimizer.state[parameter]
    optimizer.state.update({parameter: whole} if whole else {})


def all_rows(parameter: Tensor) -> Rows:
    """Return the range that stands for the whole parameter. A scalar or an empty tensor has one row."""
    return 0, len(parameter) if parameter.ndim and parameter.numel() else 1


def rows_of(tensor: Tensor, rows: Rows) -> Tensor:
    """Return those rows of a parameter, its gradient or its state. They are a view, unless the tensor is sparse."""
    return tensor if rows == all_rows(tensor) else tensor.to_dense()[rows[0] : rows[1]]


def has_rows(value: Any, weights: Tensor) -> bool:
    """Return whether a value in the state of ``weights`` has one number for each element, unlike a step count."""
    return isinstance(value, Tensor) and value.shape == weights.shape and bool(value.ndim and value.numel())


def cut(whole: Mapping[str, Any], parameter: Tensor, rows: Rows, device: torch.device) -> dict[str, Any]:
    """Return a copy of the part of a parameter's ``whole`` state that belongs to ``rows``."""
    weights = rows_of(parameter.detach(), rows)
    return {
        key: torch.empty_like(weights, device=device).copy_(rows_of(value, rows).to_dense())
        if has_rows(value, parameter)
        else copy.deepcopy(value)
        for key, value in whole.items()
    }


def state_dict_with(optimizer: Optimizer, whole: Mapping[Tensor, dict[str, Any]] | None) -> dict[str, Any]:
    """Return the optimizer's ``state_dict`` with its sharded states ``whole``, or with `NotGathered` for ``None``."""
    own = optimizer.state
    optimizer.state = {} if whole is None else {key: each for key, each in {**own, **whole}.items() if each}  # type: ignore[assignment]
    try:
        return optimizer.state_dict() | ({"state": NotGathered()} if whole is None else {})
    finally:
        optimizer.state = own


def saved_states(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[Tensor, dict[str, Any]]:
    """Return the states in an optimizer's ``state_dict`` by parameter."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    pairs = zip(keys, parameters_of(optimizer), strict=False)
    return {each: state_dict["state"][key] for key, (_, each) in pairs if key in state_dict["state"]}


def is_incomplete(state_dicts: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether any of these results of `state_dict_with` lacks its state."""
    return any(isinstance(each.get("state"), NotGathered) for each in state_dicts)
