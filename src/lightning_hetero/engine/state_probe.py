"""Finds out what a step function leaves on its model, which a `ReplayProbe` with a ``reset`` does not see."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import Tensor, nn

from lightning_hetero.base.fingerprint import are_close, fingerprint
from lightning_hetero.base.reachable import ReachableState
from lightning_hetero.comm.world import World
from lightning_hetero.engine.effects import Snapshot
from lightning_hetero.engine.replay_probe import sandboxed
from lightning_hetero.parallel.batchnorm import batchnorm_in_eval_mode


class CarriedState(IntEnum):
    """The state that one step passes to the next, besides the weights and BatchNorm's statistics."""

    NONE = 0
    SAME_ON_ALL_RANKS = 1
    """It does not depend on earlier samples, as a count of the calls does not. Every rank must run every step."""
    FROM_SAMPLES = 2
    """It depends on the earlier samples of a rank, so the split must stay the same."""
    IN_LOSS = 3
    """The loss depends on it too, so the ranks must stay the same."""


def find_carried_state(
    world: World, module: nn.Module, loss_of: Callable[[Any], Tensor], load: Callable[[int], Any], is_compiled: bool
) -> CarriedState:
    """Run one step after each of two different ones, on this rank alone, and undo them all.

    Args:
        load: Returns the first or the second of two batches.
    """
    reachable, outcomes = ReachableState([module]), []
    for earlier in (0, 1):
        with sandboxed(world, reachable, is_compiled) as sandbox, batchnorm_in_eval_mode(module):
            before = Snapshot(reachable)
            with sandbox:
                loss_of(load(earlier))
            if not (before.changes() or sandbox.written()):
                return CarriedState.NONE
            with sandbox:
                loss = loss_of(load(0))
            values = [each.value for each in before.changes().values() if not each.is_appended]
            outcomes.append((fingerprint(loss), fingerprint([*values, *(each for each, _ in sandbox.written())])))
    (first_loss, first_state), (second_loss, second_state) = outcomes
    if not are_close(first_loss, second_loss):
        return CarriedState.IN_LOSS
    return CarriedState.SAME_ON_ALL_RANKS if are_close(first_state, second_state) else CarriedState.FROM_SAMPLES
