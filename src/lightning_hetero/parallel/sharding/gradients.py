"""Gradients that only their owners have, and the operations on them that need all ranks."""

import math
from collections.abc import Callable, Container
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.parallel.sharding import optimizers
from lightning_hetero.parallel.sharding.optimizers import StepInput, parameters_of
from lightning_hetero.parallel.sharding.state import Holders, Rows, ShardedState, rows_of, sharded_states


class ShardedGradient(Tensor):
    """Takes the place of a parameter's ``grad``, and raises if it is used. It takes no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, parameter: Tensor) -> "ShardedGradient":
        return Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype, device=parameter.device)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"ShardedGradient(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "This gradient was summed only on the rank that steps it. To have whole gradients on every rank, define "
            "on_before_optimizer_step in the LightningModule, even as an empty method, or pass "
            "HeteroStrategy(sharding='none')."
        )


class OwnedGradients:
    """Holds the gradients of this rank's shards, from their sum until the optimizer's step."""

    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._owned: dict[tuple[Tensor, Rows], Tensor] = {}
        self._hidden: list[Tensor] = []
        self.is_split = False
        """Whether the present step's gradients are here, and not on the parameters."""

    def destinations(self, optimizer: Optimizer, parameter: Tensor) -> list[tuple[int, int]] | None:
        """Return the number of elements and the owner's rank for each shard, or ``None`` if there are no shards."""
        if not isinstance(state := optimizer.state.get(parameter), ShardedState):
            return None
        row = parameter.numel() // state.shards[-1].rows[1]
        return [(row * (each.rows[1] - each.rows[0]), self._holders.source(each)) for each in state.shards]

    def take(self, optimizer: Optimizer, elsewhere: Container[Tensor]) -> None:
        """Keep the owned rows of the summed gradients, and set each ``grad`` to a `ShardedGradient`. This is local.

        Args:
            elsewhere: The parameters that have a gradient of which this rank has kept nothing.
        """
        own, self._owned, self._hidden, self.is_split = self._holders.own, {}, [], True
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
        if not self.is_split:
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
        if self._owned or not self.is_split:
            clip(self.local(optimizer))

    def clip_by_norm(self, clip: Callable[[Optimizer], None], optimizer: Optimizer, max_norm: float) -> None:
        """Clip by the norm of all ranks' gradients. All ranks call this, and it blocks if the gradients are split."""
        if not self.is_split:
            return clip(optimizer)
        own = float(torch.nn.utils.get_total_norm(self._owned.values()))
        norm = math.hypot(*self._holders.world.channel.exchange("clipping gradients", own))
        weights = [each for _, each in parameters_of(self.local(optimizer))]
        return torch.nn.utils.clip_grads_with_norm_(weights, max_norm, torch.tensor(norm, dtype=torch.float32))

    def unscale(
        self, unscale: Callable[[Optimizer], dict[torch.device, Tensor]], optimizer: Optimizer, found_inf: Tensor
    ) -> dict[torch.device, Tensor]:
        """Call a loss scaler's ``unscale``, and return whether any rank has found an overflow, as it would.

        All ranks call this, and it blocks if the gradients are split.
        """
        found = unscale(self.local(optimizer))
        if not self.is_split:
            return found
        everyone = self._holders.world.channel.exchange("unscaling gradients", any(map(bool, found.values())))
        return {found_inf.device: found_inf.fill_(any(everyone))}

    def end_step(self) -> None:
        self._owned, self.is_split = {}, False

    def clear(self) -> None:
        """Free the gradients, and remove every `ShardedGradient`."""
        self.end_step()
        while self._hidden:
            if isinstance((parameter := self._hidden.pop()).grad, ShardedGradient):
                parameter.grad = None
