"""Repairing replicas that have come apart.

Different hardware rounds the optimizer's arithmetic differently, and its generators draw other numbers from one seed.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.world import World
from lightning_hetero.parallel import replicas

INTERVAL = 500
"""In optimizer steps, so that a pinned run repeats exactly. A repair sends about three steps' gradients."""

_SAMPLED = 256  # Elements of each weight by which a difference is measured.
_ROUNDING, _ROUNDING_IN_UNITS = 1e-4, 8  # Of a weight's largest element, and in units of its last place.
_LEAST_SCALE = 0.1


class RandomDraws(IntEnum):
    """What hooks and optimizers have drawn from torch's generators on one rank."""

    NONE = 0
    ON_HOST = 1
    UNLIKE = 2
    """From a generator that the other ranks do not share."""


def may_have_diverged(draws: Sequence[RandomDraws]) -> bool:
    """Given every rank's. What only some ranks draw, such as samples for a logger, leaves the weights alone."""
    return all(draws) and RandomDraws.UNLIKE in draws


class DriftRepair(Stateful):
    """Compares the replicas at intervals of 1, 2, 4... steps, from 1 again whenever they differ by more than rounding.

    Every method is called on all ranks together.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(self, world: World, module: nn.Module, say: Callable[[str], None]) -> None:
        self._world, self._module, self._say = world, module, say
        self.must_resync = True
        """Whether the next comparison is due at once, and repairs any bit."""
        self._period: int | None = None
        self._next, self._gap = 0, 1

    def start_pass(self) -> None:
        self._next = 0

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._period, self._next, self._gap, self.must_resync = None, 0, 1, True

    def is_due(self, global_step: int) -> bool:
        """Asked before each window's first forward pass."""
        before, self._period = self._period, global_step // INTERVAL
        self.must_resync |= before not in (None, self._period)
        return self.must_resync or global_step >= self._next

    @torch.no_grad()
    def compare(self, optimizers: Iterable[Optimizer], global_step: int, draws: RandomDraws) -> bool:
        """Give all ranks rank 0's weights and optimizer states, if they need them. Blocks.

        Returns whether the ranks have drawn numbers that other tensors than these may hold.
        """
        weights = replicas.named_parameters(self._module, optimizers)
        tensors = {name: each for each, name in (weights | _states(optimizers, weights)).items()}
        checksums = dict(zip(tensors, replicas.checksums(tensors.values()), strict=True))
        everyone, drawn = zip(*self._world.channel.exchange("comparing replicas", (checksums, draws)), strict=True)
        # A sharded optimizer has each state on one rank.
        shared = [name for name in everyone[0] if all(name in each for each in everyone)]
        odd = {tensors[name]: name for name in shared if len({each[name] for each in everyone}) > 1}
        far = self._beyond_rounding({each: name for each, name in odd.items() if each in weights}) if odd else None
        rounds_alike = self._world.has_only_cpus and self._world.is_one_node
        if odd and (far or self.must_resync or rounds_alike or may_have_diverged(drawn)):
            moved = self._repair(odd, weights)
            far = far or moved
        if far:
            self._say(
                f"{far} differed between ranks by more than rounding explains, and all now have rank 0's. Check for "
                "code that changes weights or learning rates on only some ranks, or by random numbers that are drawn "
                "on a GPU, in a step, or in a hook that uses its batch. Each repair costs a copy of the weights."
            )
        self._gap = 1 if far else min(2 * self._gap, INTERVAL)
        self._next, self.must_resync = global_step + max(1, self._gap // 2), False
        return may_have_diverged(drawn)

    def _beyond_rounding(self, weights: dict[Tensor, str]) -> str | None:
        """Name the first of ``weights`` whose sampled elements differ by more than rounding."""
        own = [_dense(each).reshape(-1)[:: 1 + each.numel() // _SAMPLED] for each in weights]
        everyone = self._world.channel.exchange("comparing replicas", own)
        for name, (first, *others) in zip(weights.values(), zip(*everyone, strict=True), strict=True):
            if any(_are_far(first, other) for other in others):
                return name
        return None

    def _repair(self, tensors: dict[Tensor, str], weights: dict[Tensor, str]) -> str | None:
        """Returns a weight that some rank has had to move by more than rounding, if only in one element."""
        moved: list[str] = []

        def note(tensor: Tensor, value: Tensor) -> None:
            if not moved and tensor in weights and _are_far(value.to(tensor.device), tensor):
                moved.append(weights[tensor])

        replicas.copy_from_first(self._world, tensors, note)
        return next((each[0] for each in self._world.channel.exchange("comparing replicas", moved) if each), None)


def _states(optimizers: Iterable[Optimizer], names: dict[Tensor, str]) -> dict[Tensor, str]:
    return {
        leaf: f"optimizer {number}'s {key} {index} for {name}"
        for number, optimizer in enumerate(optimizers)
        for parameter, name in names.items()
        for key, value in (optimizer.state.get(parameter) or {}).items()
        for index, leaf in enumerate(tree_leaves(value))
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf not in names
    }


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def _are_far(first: Tensor, other: Tensor) -> bool:
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return not torch.equal(first, other)
    tolerance = max(_ROUNDING, _ROUNDING_IN_UNITS * torch.finfo(first.dtype).eps)
    return bool((first - other).abs().max() > tolerance * first.abs().max().clamp(min=_LEAST_SCALE))
