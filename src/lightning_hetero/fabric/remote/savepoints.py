"""Savepoints of what a forward pass changes, and of what an optimizer's step changes."""

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

from lightning_hetero.base.reachable import ReachableState, savepoint
from lightning_hetero.base.state import Rollback, chain_rollbacks
from lightning_hetero.base.tensor_savepoints import save_small_tensors, save_tensors
from lightning_hetero.parallel.sharding.optimizers import parameters_of


def save_model_state(reachable: ReachableState, with_large: bool) -> Rollback:
    """Return a rollback for a model's attributes and buffers, but not for its parameters."""
    large = [each for each in reachable.large if with_large and not isinstance(each, nn.Parameter)]
    return chain_rollbacks(
        savepoint(reachable.holders),
        save_small_tensors(reachable.small),
        save_tensors(large, on_host=True),
        reachable.generators_savepoint(),
    )


def save_optimizer(optimizer: Optimizer, on_host: bool) -> Rollback:
    """Return a rollback for an optimizer's parameters and state."""
    parameters = [each for _, each in parameters_of(optimizer)]
    states = [tree_map(lambda leaf: leaf, optimizer.state.get(each, {})) for each in parameters]

    def restore_states() -> None:
        # This restores in place, because a `state_dict` that was taken since the savepoint refers to the same dicts.
        for parameter, saved in zip(parameters, states, strict=True):
            if (state := optimizer.state.get(parameter)) is not None:
                state.clear()
                state.update(saved)

    tensors = [each for each in tree_leaves(states) if isinstance(each, Tensor)]
    return chain_rollbacks(save_tensors([*parameters, *tensors], on_host), restore_states)
