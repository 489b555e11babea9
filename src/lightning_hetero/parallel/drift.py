"""Detection and repair of replicas whose weights have drifted apart.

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
from lightning_hetero.parallel.sharding.state import ShardedState

INTERVAL = 500
"""Any difference is repaired once in this many optimizer steps. A repair sends about three steps' gradients.

The interval counts steps and not time, so that a run with a pinned plan repeats exactly."""

_SAMPLED_ELEMENTS = 256  # A difference is measured on about this many elements of each weight.
_TOLERANCE, _TOLERANCE_IN_EPS = 1e-4, 8  # The larger of the two applies, relative to a weight's largest element.
_MIN_SCALE = 0.1


class RandomDraws(IntEnum):
    """The kind of random numbers that hooks and optimizers have drawn from torch's generators on one rank."""

    NONE = 0
    ON_HOST = 1
    PER_RANK = 2
    """The rank has drawn from a generator whose numbers differ between ranks."""


def may_have_diverged(draws: Sequence[RandomDraws]) -> bool:
    """Return whether the ranks' ``draws`` may have made their weights differ.

    Numbers that only some ranks draw, such as samples for a logger, are taken to leave the weights alone.
    """
    return all(draws) and RandomDraws.PER_RANK in draws


class DriftRepair(Stateful):
    """Compares the replicas after 1, 2, 4... steps, and starts again from 1 if they differ by more than rounding.

    All ranks call every method together.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(self, world: World, module: nn.Module, say: Callable[[str], None]) -> None:
        self._world, self._module, self._say = world, module, say
        self.must_resync = True
        """If this is set, the next comparison is due at once, and repairs even a difference of one bit."""
        self._period: int | None = None
        self._next_step, self._gap = 0, 1

    def start_pass(self) -> None:
        """Make a comparison due at the first step of the epoch that is starting."""
        self._next_step = 0

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        self._period, self._next_step, self._gap, self.must_resync = None, 0, 1, True

    def is_due(self, global_step: int) -> bool:
        """Return whether to call `compare`. Call this before each window's first forward pass."""
        before, self._period = self._period, global_step // INTERVAL
        self.must_resync |= before not in (None, self._period)
        return self.must_resync or global_step >= self._next_step

    @torch.no_grad()
    def compare(self, optimizers: Iterable[Optimizer], global_step: int, draws: RandomDraws) -> bool:
        """Compare weights and optimizer states, and copy rank 0's if they need a repair. Block for all ranks.

        Return whether the ranks have drawn different random numbers, which other tensors than these may hold.
        """
        weights = replicas.named_parameters(self._module, optimizers)
        tensors = {name: each for each, name in (weights | _optimizer_states(optimizers, weights)).items()}
        checksums = dict(zip(tensors, replicas.checksums(tensors.values()), strict=True))
        everyone, drawn = zip(*self._world.channel.exchange("comparing replicas", (checksums, draws)), strict=True)
        # torch's ZeroRedundancyOptimizer has each state on one rank.
        shared = [name for name in everyone[0] if all(name in each for each in everyone)]
        differing = {tensors[name]: name for name in shared if len({each[name] for each in everyone}) > 1}
        differing_weights = {each: name for each, name in differing.items() if each in weights}
        drifted = self._find_drifted(differing_weights) if differing else None
        rounds_alike = self._world.has_only_cpus and self._world.is_one_node
        if differing and (drifted or self.must_resync or rounds_alike or may_have_diverged(drawn)):
            moved = self._repair(differing, weights)
            drifted = drifted or moved
        if drifted:
            self._say(
                f"{drifted} differed between ranks by more than rounding explains, and all now have rank 0's. Check "
                "for code that changes weights or learning rates on only some ranks, or by random numbers that are "
                "drawn on a GPU, in a step, or in a hook that uses its batch. Each repair costs a copy of the weights."
            )
        self._gap = 1 if drifted else min(2 * self._gap, INTERVAL)
        self._next_step, self.must_resync = global_step + max(1, self._gap // 2), False
        return may_have_diverged(drawn)

    def _find_drifted(self, weights: dict[Tensor, str]) -> str | None:
        """Return the name of the first of ``weights`` whose sampled elements differ by more than rounding."""
        own = [_dense(each).reshape(-1)[:: 1 + each.numel() // _SAMPLED_ELEMENTS] for each in weights]
        everyone = self._world.channel.exchange("comparing replicas", own)
        for name, (first, *others) in zip(weights.values(), zip(*everyone, strict=True), strict=True):
            if any(_differ_beyond_rounding(first, other) for other in others):
                return name
        return None

    def _repair(self, tensors: dict[Tensor, str], weights: dict[Tensor, str]) -> str | None:
        """Copy rank 0's ``tensors``, and return the name of a weight in which any element moved beyond rounding."""
        moved: list[str] = []

        def record_move(tensor: Tensor, value: Tensor) -> None:
            if not moved and tensor in weights and _differ_beyond_rounding(value.to(tensor.device), tensor):
                moved.append(weights[tensor])

        replicas.copy_from_rank_zero(self._world, tensors, record_move)
        return next((each[0] for each in self._world.channel.exchange("comparing replicas", moved) if each), None)


def _optimizer_states(optimizers: Iterable[Optimizer], names: dict[Tensor, str]) -> dict[Tensor, str]:
    """Return the optimizers' dense state tensors for the parameters in ``names``, each with a name."""
    return {
        leaf: f"optimizer {number}'s {key} {index} for {name}"
        for number, optimizer in enumerate(optimizers)
        for parameter, name in names.items()
        if not isinstance(state := optimizer.state.get(parameter), ShardedState)
        for key, value in (state or {}).items()
        for index, leaf in enumerate(tree_leaves(value))
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf not in names
    }


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def _differ_beyond_rounding(first: Tensor, other: Tensor) -> bool:
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return not torch.equal(first, other)
    tolerance = max(_TOLERANCE, _TOLERANCE_IN_EPS * torch.finfo(first.dtype).eps)
    return bool((first - other).abs().max() > tolerance * first.abs().max().clamp(min=_MIN_SCALE))
