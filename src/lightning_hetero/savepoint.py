"""What a step or a validation changes, noted beforehand so that it can be run again after a loss."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from lightning_hetero import attributes, compat
from lightning_hetero.sync.lists import OutputLists

if TYPE_CHECKING:
    from lightning_hetero.run import Run

_AVERAGES = 2  # The copies of its trained weights that a model may keep as moving averages.


def take(trainer: compat.Trainer, run: "Run", with_weights: bool) -> Callable[[], None]:
    """Called between steps, with the gradients reduced. The result goes back there. No other rank takes part.

    Args:
        with_weights: Whether weights may change before the ranks have agreed that the work counts.
    """
    assert run.training is not None
    loop, owners = run.loops["train"], [trainer.lightning_module, *compat.stateful_callbacks(trainer)]
    if trainer.training:
        loop.lists.take_back()
    seen = loop.seen
    parts = [
        OutputLists(lambda: owners).savepoint(),
        attributes.savepoint(owners),
        run.metrics.long_savepoint(),
        compat.loop_savepoint(trainer),
        run.reports.long_savepoint(),
        run.resume.progress.savepoint(),
        run.training.savepoint(),
        *([_weights(trainer)] if with_weights else []),
    ]

    def take_back() -> None:
        run.abandon_step()
        loop.seen = seen
        for part in parts:
            part()

    return take_back


def _weights(trainer: compat.Trainer) -> Callable[[], None]:
    """It costs a copy of the trained weights and of the optimizers' state."""
    optimizers, plugin = list(trainer.optimizers), trainer.precision_plugin
    trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    others = set(trainer.lightning_module.parameters()) - trained
    is_backbone = sum(each.numel() for each in others) > _AVERAGES * sum(each.numel() for each in trained)
    values = {each: each.detach().clone() for each in (trained if is_backbone else trained | others)}
    learning = {each: each.requires_grad for each in trained | others}
    states = [
        ({each: _copy(state) for each, state in one.state.items()}, _groups(one.param_groups)) for one in optimizers
    ]
    schedulers = [(each.scheduler, _copy(each.scheduler.state_dict())) for each in trainer.lr_scheduler_configs]
    scaler = getattr(plugin, "scaler", None)
    scale = copy.deepcopy({name: vars(scaler).get(name) for name in ("_scale", "_growth_tracker")}) if scaler else {}

    def take_back() -> None:
        for parameter, value in values.items():
            parameter.data.copy_(value)
        for parameter, requires_grad in learning.items():
            parameter.requires_grad_(requires_grad)
        for optimizer, (state, groups) in zip(optimizers, states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(state)
            optimizer.param_groups[:] = groups
        for scheduler, state in schedulers:
            scheduler.load_state_dict(state)
        if scaler:
            vars(scaler).update(scale)
            scaler._per_optimizer_states.clear()

    return take_back


def _groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: value if name == "params" else _copy(value) for name, value in each.items()} for each in groups]


def _copy(value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), value)
