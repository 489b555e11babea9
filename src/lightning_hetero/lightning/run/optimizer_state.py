"""Savepoints of a Trainer's weights, optimizers and schedulers."""

import copy
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_hetero.base.reachable import savepoint
from lightning_hetero.base.state import Rollback, chain_rollbacks
from lightning_hetero.base.tensor_savepoints import overwrite, save_small_tensors, save_tensors
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.parallel.replicas import named_buffers
from lightning_hetero.parallel.sharding.state import ShardedState


def training_state_savepoint(trainer: Trainer) -> Rollback:
    """Save the weights, the buffers, and the optimizers' states and settings, with the copies in host memory."""
    module = trainer.lightning_module
    weights = {name: each.detach().to("cpu", copy=True) for name, each in _named_tensors(module).items()}
    states = [state for optimizer in trainer.optimizers for state in optimizer.state.values()]
    states = [each for each in states if not isinstance(each, ShardedState) and each]
    parts = [
        savepoint([*(optimizer.state for optimizer in trainer.optimizers), *states]),
        save_tensors((each for each in tree_leaves(states) if isinstance(each, Tensor)), on_host=True),
        optimizer_settings_savepoint(trainer, with_frozen=False),
    ]

    def rollback() -> None:
        # Tensors are matched by name, since a hook may have replaced a tensor.
        for name, tensor in _named_tensors(module).items():
            if name in weights and weights[name].shape == tensor.shape:
                overwrite(tensor.data, weights[name])

    return chain_rollbacks(rollback, *parts)


def optimizer_settings_savepoint(trainer: Trainer, with_frozen: bool = True) -> Rollback:
    """Save the optimizer and scheduler settings that hooks may change, and ``requires_grad`` if ``with_frozen``."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    holders = [*groups, *(vars(each.scheduler) for each in trainer.lr_scheduler_configs)]
    holders += [vars(inner) for each in holders for inner in each.get("_schedulers", ())]
    tensors = [value for holder in holders for value in holder.values() if isinstance(value, Tensor)]
    parameters = [each for group in groups for each in group["params"] if with_frozen]
    flags = [partial(each.requires_grad_, each.requires_grad) for each in parameters]
    return chain_rollbacks(savepoint(holders), save_small_tensors(tensors), *flags)


def _named_tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    buffers = {name: each for each, name in named_buffers(module).items()}
    return dict(module.named_parameters()) | buffers


def optimizer_states_savepoint(trainer: Trainer) -> Rollback:
    """Save the optimizers' states and the gradient scaler's, with the copies on their own devices."""
    states = [
        (optimizer, tree_map_only((Tensor, ShardedState), lambda each: each.clone(), dict(optimizer.state)))
        for optimizer in trainer.optimizers
    ]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    scale = copy.deepcopy({name: vars(scaler).get(name) for name in ("_scale", "_growth_tracker")}) if scaler else {}

    def rollback() -> None:
        for optimizer, state in states:
            optimizer.state.clear()
            optimizer.state.update(state)
        if scaler:
            vars(scaler).update(scale)
            scaler._per_optimizer_states.clear()

    return rollback
