"""The memory that a model's gradients and optimizer state need, and the memory that a rank has for them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.balance.ownership import Ownership, RankBudget, TensorCost, plan_ownership, state_bytes
from lightning_hetero.comm.world import World
from lightning_hetero.devices import device_for
from lightning_hetero.parallel.sharding.gradients import ShardedGradient
from lightning_hetero.parallel.sharding.optimizers import parameters_of, splits_rows, state_copies
from lightning_hetero.parallel.sharding.state import ShardedState, all_rows


class ModelMemory:
    """The bytes that training needs beside the weights.

    Args:
        optimizers: Those that can be sharded. The size of another's state is unknown.
        dense: The parameters whose gradients are dense.
        is_trained: Returns whether a parameter that has no state yet will get some.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], dense: Sequence[Tensor], is_trained: Callable[[Tensor], bool]
    ) -> None:
        self.gradient_bytes = sum(each.nbytes for each in dense if is_trained(each))
        """The bytes of the gradients. Any rank holds them all while it accumulates them."""
        self.parameters: list[tuple[Optimizer, Tensor]] = []
        """The parameters that could be sharded, each with its optimizer."""
        self.costs: list[TensorCost] = []
        for number, optimizer in enumerate(optimizers):
            for group, parameter in parameters_of(optimizer):
                state = optimizer.state.get(parameter)
                if is_trained(parameter) or (state.updates != 0 if isinstance(state, ShardedState) else state):
                    rows = all_rows(parameter)[1] if splits_rows(optimizer) else 1
                    size, copies = parameter.nbytes // rows, state_copies(optimizer, group)
                    self.parameters.append((optimizer, parameter))
                    self.costs.append(TensorCost(rows, max(size, 1), copies * size, number))

    def fits_whole(self, budget: RankBudget) -> bool:
        """Return whether a whole replica fits, with the gradients' size once more for activations and temporaries."""
        return 2 * self.gradient_bytes + state_bytes(self.costs) <= budget.memory

    def plan(self, budgets: Sequence[RankBudget]) -> Ownership:
        return plan_ownership(self.costs, self.gradient_bytes, budgets)


def measure_budget(
    world: World,
    limit: int | None,
    optimizers: Sequence[Optimizer],
    parameters: Sequence[Tensor],
    checkpoint_bytes: int,
) -> RankBudget:
    """Return the memory that this rank would have if it held no gradients and no optimizer state.

    Args:
        limit: The most bytes that the rank may use. By default, ranks that share a device divide what is free.
        checkpoint_bytes: The host memory that a loaded checkpoint takes, which will be free before the next step.
    """
    device, place = device_for(world.device), world.places[world.rank]
    tensors = [each.grad for each in parameters if each.grad is not None and not isinstance(each.grad, ShardedGradient)]
    for state in (each for optimizer in optimizers for each in getattr(optimizer, "state", {}).values()):
        values = state.tensors() if isinstance(state, ShardedState) else state.values() if type(state) is dict else ()
        tensors += [each for each in values if isinstance(each, Tensor)]

    def held(kind: str) -> int:
        dense = (each for each in tensors if each.device.type == kind and each.layout == torch.strided)
        return sum(each.nbytes for each in dense) + checkpoint_bytes * (kind == "cpu")

    is_cpu, neighbours = device.kind == "cpu", [each for each in world.places if each.node == place.node]
    sharers = sum(each.device == place.device if is_cpu else each.gpu == place.gpu for each in neighbours)
    spare = device.available_memory(sharers) if limit is None else limit - device.allocated_memory()
    on_host = device_for(torch.device("cpu")).available_memory(len(neighbours))
    return RankBudget(spare + held(device.kind), on_host + held("cpu"), place.node, is_cpu)
