"""What a step or a validation changes, noted beforehand so that it can be run again after a loss."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_hetero import compat
from lightning_hetero.engine.holdings import Holdings, savepoint
from lightning_hetero.sync.lists import OutputLists
from lightning_hetero.sync.replicas import checksums

if TYPE_CHECKING:
    from lightning_hetero.run.parts import Run

TakeBack = Callable[[], None]

_FIRST = 3  # Steps. A moving average of weights may not move in the first, when both copies are equal.
_AVERAGES = 2  # The copies of its trained weights that a model may keep as moving averages.


class Savepoints:
    """Taken between steps, with the gradients reduced. No other rank takes part.

    Copying every tensor at every step would cost too much. So the first steps, and ever fewer later ones, show
    which tensors change before a step counts, such as a teacher's weights. Only those and small ones are copied.
    """

    def __init__(self, trainer: compat.Trainer, run: "Run") -> None:
        self._trainer, self._run = trainer, run
        self._found = Holdings([])
        self._moving: dict[int, Tensor] = {}
        self._watched: tuple[list[Tensor], list[tuple[int, ...]]] | None = None
        self._taken = self._taken_in_epoch = 0
        self._epoch: int | None = None

    def before_step(self, in_parts: bool) -> TakeBack:
        """``in_parts`` says that optimizers step before the ranks have agreed that the work counts."""
        trainer = self._trainer
        self._run.loops["train"].lists.take_back()
        self._taken_in_epoch = self._taken_in_epoch + 1 if self._epoch == trainer.current_epoch else 1
        self._taken, self._epoch = self._taken + 1, trainer.current_epoch
        watches = self._taken <= _FIRST or self._taken.bit_count() == 1
        if watches or self._taken_in_epoch <= _FIRST:
            self._found = Holdings(self._owners())
            self._moving = {id(each): each for each in self._found.large if id(each) in self._moving}
        kept = self._moving | {id(each): each for each in (_trained(trainer) if in_parts else ())}
        unknown = [each for each in self._changeable(self._found) if id(each) not in kept] if watches else []
        self._watched = (unknown, checksums(unknown)) if unknown else None
        parts = [_tensors(kept.values(), on_host=False), _tensors(unknown if self._taken <= _FIRST else (), True)]
        return self._take(self._found, [*parts, *([_optimizer_states(trainer)] if in_parts else [])])

    def before_validation(self) -> TakeBack:
        """Its hooks may swap averaged weights in."""
        found, self._watched = Holdings(self._owners()), None
        return self._take(found, [_tensors(self._changeable(found), on_host=True)])

    def on_commit(self) -> None:
        (tensors, before), self._watched = self._watched or ([], []), None
        changes = zip(tensors, before, checksums(tensors), strict=True)
        self._moving |= {id(each): each for each, old, new in changes if old != new}

    def _take(self, found: Holdings, parts: list[TakeBack]) -> TakeBack:
        trainer, run, owners = self._trainer, self._run, self._owners()
        assert run.training is not None
        loop, seen = run.loops["train"], run.loops["train"].seen
        parts += [
            OutputLists(lambda: owners).savepoint(),
            savepoint(found.holders),
            _small_tensors(found.small),
            optimizer_settings(trainer),
            run.metrics.long_savepoint(),
            compat.loop_savepoint(trainer),
            run.reports.long_savepoint(),
            run.resume.progress.savepoint(),
            run.training.savepoint(),
        ]

        def take_back() -> None:
            run.abandon_step()
            loop.seen, self._watched = seen, None
            for part in parts:
                part()

        return take_back

    def _owners(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.lightning_module, *(e for e in trainer.callbacks if e is not trainer.progress_bar_callback)]

    def _changeable(self, found: Holdings) -> list[Tensor]:
        """All large tensors, but for a frozen backbone."""
        trained = set(_trained(self._trainer))
        frozen = set(self._trainer.lightning_module.parameters()) - trained
        is_backbone = sum(each.numel() for each in frozen) > _AVERAGES * sum(each.numel() for each in trained)
        return [each for each in found.large if not (is_backbone and each in frozen)]


def _tensors(tensors: Iterable[Tensor], on_host: bool) -> TakeBack:
    # With its memory, since a swap may trade that between two tensors.
    saved = [(each, each.data, each.detach().to("cpu" if on_host else each.device, copy=True)) for each in tensors]

    def take_back() -> None:
        for tensor, memory, value in saved:
            _overwrite(memory, value)
            with suppress(RuntimeError):
                tensor.data = memory

    return take_back


def _small_tensors(tensors: list[Tensor]) -> TakeBack:
    """Joined, since a kernel for each would show in a step's time."""
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for each in tensors:
        groups[each.device, each.dtype].append(each.data)
    saved = [(group, torch.cat([each.reshape(-1) for each in group])) for group in groups.values()]

    def take_back() -> None:
        for group, flat in saved:
            for each, value in zip(group, flat.split([each.numel() for each in group]), strict=True):
                _overwrite(each, value.view(each.shape))

    return take_back


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    # One that is expanded, or was made for inference, cannot have been written to either.
    with suppress(RuntimeError):
        tensor.copy_(value)


def optimizer_settings(trainer: compat.Trainer) -> TakeBack:
    """Learning rates and the like, which hooks may change."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    holders = [*groups, *(vars(each.scheduler) for each in trainer.lr_scheduler_configs)]
    holders += [vars(inner) for each in holders for inner in each.get("_schedulers", ())]
    tensors = [value for holder in holders for value in holder.values() if isinstance(value, Tensor)]
    parts = [savepoint(holders), _small_tensors(tensors)]
    learning = [(each, each.requires_grad) for group in groups for each in group["params"]]

    def take_back() -> None:
        for part in parts:
            part()
        for parameter, requires_grad in learning:
            parameter.requires_grad_(requires_grad)

    return take_back


def _optimizer_states(trainer: compat.Trainer) -> TakeBack:
    states = [
        (optimizer, {key: tree_map_only(Tensor, torch.clone, state) for key, state in optimizer.state.items()})
        for optimizer in trainer.optimizers
    ]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    scale = copy.deepcopy({name: vars(scaler).get(name) for name in ("_scale", "_growth_tracker")}) if scaler else {}

    def take_back() -> None:
        for optimizer, state in states:
            optimizer.state.clear()
            optimizer.state.update(state)
        if scaler:
            vars(scaler).update(scale)
            scaler._per_optimizer_states.clear()

    return take_back


def _trained(trainer: compat.Trainer) -> list[Tensor]:
    return [each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]]
