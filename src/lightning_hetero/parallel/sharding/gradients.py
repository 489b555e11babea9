"""Gradients that only their owners have, and the operations on them that need all ranks."""

import math
from collections.abc import Callable, Container
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.parallel.sharding import optimizers
from lightning_hetero.parallel.sharding.optimizers import StepInput, parameters_of
from lightning_hetero.parallel.sharding.state import MemberRanks, Rows, ShardedState, rows_of, sharded_states


class ShardedGradient(Tensor):
    """Takes the place of a parameter's ``grad``, and raises if it is used. It takes no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parameter: Tensor) -> "ShardedGradient":
        return Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype, device=parameter.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "This gradient was summed only on the rank that steps it. To have whole gradients on every rank, define "
            "on_before_optimizer_step in the LightningModule, even as an empty method, or pass "
            "HeteroStrategy(sharding='none')."
        )


class OwnedGradients:
    """Holds the gradients of this rank's shards, from their sum until the optimizer's step."""

    def __init__(self, ranks: MemberRanks) -> None:
        self._ranks = ranks
        self._owned: dict[tuple[Tensor, Rows], Tensor] = {}
        self._hidden: list[Tensor] = []
        self.is_sharded = False
        """Whether this object holds the step's gradients, while each ``grad`` is a placeholder."""

    def destinations(self, optimizer: Optimizer, parameter: Tensor) -> list[tuple[int, int]] | None:
        """Return the number of elements and the owner's rank for each shard, or ``None`` if there are no shards."""
        if not isinstance(state := optimizer.state.get(parameter), ShardedState):
            return None
        row = parameter.numel() // state.shards[-1].rows[1]
        return [(row * (each.rows[1] - each.rows[0]), self._ranks.sending_rank(each)) for each in state.shards]

    def take(self, optimizer: Optimizer, elsewhere: Container[Tensor]) -> None:
        """Keep the owned rows of the summed gradients, and set each ``grad`` to a `ShardedGradient`. This is local.

        Args:
            elsewhere: The parameters whose gradients were summed on other ranks, and freed here.
        """
        own, self._owned, self._hidden, self.is_sharded = self._ranks.own_member, {}, [], True
        for parameter, state in sharded_states(optimizer).items():
            if (gradient := parameter.grad) is not None:
                owned = (each.rows for each in state.shards if own in each.holders)
                self._owned |= {(parameter, rows): rows_of(gradient, rows) for rows in owned}
            if gradient is not None or parameter in elsewhere:
                parameter.grad = ShardedGradient(parameter)
                self._hidden.append(parameter)

    def of(self, parameter: Tensor, rows: Rows) -> Tensor:
        """Return the gradient of a shard that this rank holds."""
        assert parameter.grad is not None
        is_hidden = isinstance(parameter.grad, ShardedGradient)
        return self._owned[parameter, rows] if is_hidden else rows_of(parameter.grad, rows)

    def local(self, optimizer: Optimizer) -> Optimizer:
        """Return an optimizer whose parameters have the gradients that this rank is to step with."""
        if not self.is_sharded:
            return optimizer
        groups = {parameter: number for number, parameter in parameters_of(optimizer)}
        inputs = []
        for (parameter, rows), gradient in self._owned.items():
            weights = rows_of(parameter.detach(), rows)
            weights.grad = gradient
            inputs.append(StepInput(weights, {}, groups[parameter]))
        return optimizers.restricted(optimizer, inputs)

    def clip_by_value(self, clip: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        """Clip with the framework's own function, ``clip``. This is local."""
        if self._owned or not self.is_sharded:
            clip(self.local(optimizer))

    def clip_by_norm(self, clip: Callable[[Optimizer], None], optimizer: Optimizer, max_norm: float) -> None:
        """Clip by the norm of all ranks' gradients. All ranks call this, and it blocks if they are sharded."""
        if not self.is_sharded:
            return clip(optimizer)
        own = float(torch.nn.utils.get_total_norm(self._owned.values()))
        norm = math.hypot(*self._ranks.world.channel.exchange("clipping gradients", own))
        weights = [each for _, each in parameters_of(self.local(optimizer))]
        return torch.nn.utils.clip_grads_with_norm_(weights, max_norm, torch.tensor(norm, dtype=torch.float32))

    def unscale(
        self, unscale: Callable[[Optimizer], dict[torch.device, Tensor]], optimizer: Optimizer, found_inf: Tensor
    ) -> dict[torch.device, Tensor]:
        """Call a loss scaler's ``unscale``, and return its ``found_inf`` by device, set if any rank has an overflow.

        All ranks call this, and it blocks if the gradients are sharded.
        """
        found = unscale(self.local(optimizer))
        if not self.is_sharded:
            return found
        everyone = self._ranks.world.channel.exchange("unscaling gradients", any(map(bool, found.values())))
        return {found_inf.device: found_inf.fill_(any(everyone))}

    def end_step(self) -> None:
        self._owned, self.is_sharded = {}, False

    def clear(self) -> None:
        """Free the gradients, and remove every `ShardedGradient`."""
        self.end_step()
        while self._hidden:
            if isinstance((parameter := self._hidden.pop()).grad, ShardedGradient):
                parameter.grad = None
