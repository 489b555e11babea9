"""Repairing replicas that have drifted apart. Unlike hardware rounds the optimizer's arithmetic differently."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_hetero.comm.world import World
from lightning_hetero.sync import replicas

INTERVAL = 500
"""In optimizer steps, so that a pinned run repeats exactly. A repair sends about three steps' gradients."""

_BEYOND_ROUNDING = 0.01


class Drift:
    """Every method is called on all ranks together.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(self, world: World, module: nn.Module, say: Callable[[str], None]) -> None:
        self._world, self._module, self._say = world, module, say
        self.period: int | None = None

    def is_due(self, global_step: int) -> bool:
        """Asked after every step."""
        before, self.period = self.period, global_step // INTERVAL
        return before not in (None, self.period)

    @torch.no_grad()
    def repair(self, optimizers: Iterable[Optimizer]) -> None:
        """If the ranks' weights or optimizer states differ in any bit, give all of them rank 0's. Blocks."""
        if self._world.size == 1:
            return
        weights = replicas.named_parameters(self._module, optimizers)
        tensors = weights | _states(optimizers, weights)
        everyone = self._world.channel.exchange("comparing replicas", replicas.checksums(tensors))
        if all(each == everyone[0] for each in everyone):
            return
        sizes = _norms(weights)
        replicas.copy_from_first(self._world, tensors)
        moves = [abs(new - old) / max(new, old, 1.0) for new, old in zip(_norms(weights), sizes, strict=True)]
        own = max(zip(moves, weights.values(), strict=True))
        move, name = max(self._world.channel.exchange("comparing replicas", own))
        if move > _BEYOND_ROUNDING:
            self._say(
                f"{name} differed between ranks by more than rounding explains, and all now have rank 0's. "
                "Check for code that changes weights or learning rates on only some ranks."
            )


def _states(optimizers: Iterable[Optimizer], names: dict[Tensor, str]) -> dict[Tensor, str]:
    return {
        leaf: f"the optimizer's {key} for {name}"
        for optimizer in optimizers
        for parameter, name in names.items()
        for key, value in sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided
    }


def _norms(tensors: Iterable[Tensor]) -> list[float]:
    return [float(tensor.detach().abs().float().norm()) for tensor in tensors]
