"""What a step or a validation changes, noted beforehand so that it can be undone after a loss."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_hetero import compat
from lightning_hetero.engine.holdings import Holdings, chain_rollbacks, savepoint
from lightning_hetero.sync.lists import OutputLists
from lightning_hetero.sync.replicas import bit_sums, named_buffers

if TYPE_CHECKING:
    from lightning_hetero.run.parts import Run

Rollback = Callable[[], None]

_FIRST = 3  # Steps. A moving average of weights may not move in the first, when both copies are equal.
_AVERAGES = 2  # The copies of its trained weights that a model may keep as moving averages.
_CHEAP = 4 << 20  # Bytes that are copied whatever they are.
_VALIDATION_STARTS = ("on_validation_start", "on_validation_epoch_start")


class Savepoints:
    """Taken between steps, with the gradients reduced. No other rank takes part.

    Copying every tensor at every step would double the model's memory. So a step's savepoint holds the small ones,
    the untrained ones up to the size of two moving averages, and those that earlier steps were seen to change. Of the
    others it holds the norms, by which a rollback tells whether it has put everything back.
    """

    def __init__(self, trainer: compat.Trainer, run: "Run") -> None:
        self._trainer, self._run = trainer, run
        self.unrestored: str | None = None
        """The name of a tensor that the latest rollback could not put back."""
        self._found: Holdings | None = None
        self._seen_changing: dict[int, Tensor] = {}
        self._uncopied: tuple[list[Tensor], list[Tensor]] = ([], [])
        """With their norms."""
        self._taken = 0

    def before_step(self, in_parts: bool) -> Rollback:
        """``in_parts`` says that optimizers step before the ranks have agreed that the work counts."""
        self._run.loops["train"].lists.take_back()
        self._taken += 1
        if self._found is None or self._found.is_stale():
            self._found = Holdings(self._owners())
            self._seen_changing = {id(each): each for each in self._found.large if id(each) in self._seen_changing}
        found, trained = self._found, _trained(self._trainer)
        kept = self._seen_changing | {
            id(each): each for each in (*_affordable(found.large, trained), *trained * in_parts)
        }
        others = [each for each in found.large if id(each) not in kept]
        self._uncopied = (others, _norms(others))
        parts = [_tensors(kept.values(), on_host=False), *([_optimizer_states(self._trainer)] if in_parts else [])]
        if self._taken <= _FIRST:
            parts.append(_tensors(self._changeable(others), on_host=True))
        return self._whole(found, parts)

    def before_validation(self, survives_loss: bool) -> Rollback:
        """Its hooks may swap averaged weights in. ``survives_loss`` says whether the run survives a loss."""
        trainer, found = self._trainer, Holdings(self._owners())
        may_swap = survives_loss or any(compat.may_swap_weights(trainer, hook) for hook in _VALIDATION_STARTS)
        parts = [_tensors(self._changeable(found.large) if may_swap else (), on_host=True)]
        self._uncopied = (found.large, _norms(found.large)) if survives_loss else ([], [])
        return self._whole(found, parts, survives_loss)

    def before_window(self) -> Rollback:
        """For a run that a loss ends: enough that its checkpoint does not count a window's samples twice.

        It is taken before every window, so it copies no weights and leaves to the step's own savepoint what that has.
        """
        loop, owners = self._run.loops["train"], self._run.user_state.model_and_callbacks()
        parts = [savepoint(map(vars, owners))]
        if self._trainer.accumulate_grad_batches > 1 or loop.host.has_start_hooks or loop.caller.is_manual:
            parts += [loop.inspector.effects.savepoint(), *self._counts(owners)]
        return chain_rollbacks(loop.runner.rollback, self._with_step(parts))

    def on_commit(self) -> None:
        """Comparing the norms waits for the device, so it is done ever more rarely."""
        if self._trainer.training and (self._taken <= _FIRST or self._taken.bit_count() == 1):
            self._seen_changing |= {id(each): each for each in self._changed()}
        self._uncopied = ([], [])

    def _whole(self, found: Holdings, parts: list[Rollback], survives_loss: bool = True) -> Rollback:
        assert self._run.training is not None

        def check() -> None:
            self.unrestored = next((found.names.get(id(each), "a tensor") for each in self._changed()), None)

        parts += [
            savepoint(found.holders),
            found.generators_savepoint(),
            _small_tensors(found.small),
            optimizer_settings(self._trainer),
        ]
        parts += self._counts(self._owners())
        return self._with_step(parts + ([self._run.training.savepoint(), check] if survives_loss else []))

    def _counts(self, owners: list[Any]) -> list[Rollback]:
        run = self._run
        return [
            OutputLists(lambda: owners).savepoint(),
            run.metrics.long_savepoint(),
            compat.loop_savepoint(self._trainer),
            run.reports.long_savepoint(),
            run.resume.progress.savepoint(),
        ]

    def _with_step(self, parts: list[Rollback]) -> Rollback:
        loop = self._run.loops["train"]
        return chain_rollbacks(self._run.abandon_step, partial(setattr, loop, "seen", loop.seen), *parts)

    def _changed(self) -> list[Tensor]:
        tensors, before = self._uncopied
        pairs = zip(tensors, before, _norms(tensors), strict=True)
        return [each for each, old, new in pairs if not torch.equal(old.nan_to_num(), new.nan_to_num().to(old.device))]

    def _owners(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.lightning_module, *(e for e in trainer.callbacks if e is not trainer.progress_bar_callback)]

    def _changeable(self, tensors: list[Tensor]) -> list[Tensor]:
        """All but a frozen backbone."""
        trained = set(_trained(self._trainer))
        frozen = set(self._trainer.lightning_module.parameters()) - trained
        is_backbone = sum(each.numel() for each in frozen) > _AVERAGES * sum(each.numel() for each in trained)
        return [each for each in tensors if not (is_backbone and each in frozen)]


def training_state_savepoint(trainer: compat.Trainer) -> Rollback:
    """The weights, the buffers, and the optimizers' states and settings, copied to the host."""
    module = trainer.lightning_module
    weights = {name: each.detach().to("cpu", copy=True) for name, each in _named_tensors(module).items()}
    states = [state for optimizer in trainer.optimizers for state in optimizer.state.values() if state]
    parts = [
        savepoint([*(optimizer.state for optimizer in trainer.optimizers), *states]),
        _tensors((each for each in tree_leaves(states) if isinstance(each, Tensor)), on_host=True),
        optimizer_settings(trainer, with_frozen=False),
    ]

    def rollback() -> None:
        # By name, since a hook may have replaced a tensor.
        for name, tensor in _named_tensors(module).items():
            if name in weights and weights[name].shape == tensor.shape:
                _overwrite(tensor.data, weights[name])
        for part in parts:
            part()

    return rollback


def optimizer_settings(trainer: compat.Trainer, with_frozen: bool = True) -> Rollback:
    """Learning rates and the like, which hooks may change, and perhaps which parameters are frozen."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    holders = [*groups, *(vars(each.scheduler) for each in trainer.lr_scheduler_configs)]
    holders += [vars(inner) for each in holders for inner in each.get("_schedulers", ())]
    tensors = [value for holder in holders for value in holder.values() if isinstance(value, Tensor)]
    parts = [savepoint(holders), _small_tensors(tensors)]
    learning = [(each, each.requires_grad) for group in groups for each in group["params"] if with_frozen]

    def rollback() -> None:
        for part in parts:
            part()
        for parameter, requires_grad in learning:
            parameter.requires_grad_(requires_grad)

    return rollback


def _named_tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    buffers = {name: each for each, name in named_buffers(module).items()}
    return dict(module.named_parameters()) | buffers


def _affordable(tensors: list[Tensor], trained: list[Tensor]) -> list[Tensor]:
    """The smallest first, since the average of an adapter may sit among a frozen backbone."""
    is_trained = set(map(id, trained))
    chosen, total, room = [], 0, max(_CHEAP, _AVERAGES * sum(each.nbytes for each in trained))
    for each in sorted(tensors, key=lambda each: (id(each) in is_trained, each.nbytes)):
        if total + each.nbytes <= (_CHEAP if id(each) in is_trained else room):
            chosen.append(each)
            total += each.nbytes
    return chosen


@torch.no_grad()
def _norms(tensors: list[Tensor]) -> list[Tensor]:
    """They stay on the device. That of a 16-bit tensor would round most changes away, so it is summed as integers."""
    wide = [each for each in tensors if each.dtype in (torch.float32, torch.float64)]
    norms = dict(zip(map(id, wide), torch._foreach_norm(wide, 1) if wide else (), strict=True))
    return [norms[id(each)] if id(each) in norms else bit_sums(each) for each in tensors]


def _tensors(tensors: Iterable[Tensor], on_host: bool) -> Rollback:
    # With its memory, since a swap may trade that between two tensors.
    saved = [(each, each.data, each.detach().to("cpu" if on_host else each.device, copy=True)) for each in tensors]

    def rollback() -> None:
        for tensor, memory, value in saved:
            _overwrite(memory, value)
            with suppress(RuntimeError):
                tensor.data = memory

    return rollback


def _small_tensors(tensors: list[Tensor]) -> Rollback:
    """Joined, since a kernel for each would show in a step's time."""
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for each in tensors:
        groups[each.device, each.dtype].append(each.data)
    saved = [(group, torch.cat([each.reshape(-1) for each in group])) for group in groups.values()]

    def rollback() -> None:
        for group, flat in saved:
            for each, value in zip(group, flat.split([each.numel() for each in group]), strict=True):
                _overwrite(each, value.view(each.shape))

    return rollback


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    # One that is expanded, or was made for inference, cannot have been written to either.
    with suppress(RuntimeError):
        tensor.copy_(value)


def _optimizer_states(trainer: compat.Trainer) -> Rollback:
    states = [
        (optimizer, {key: tree_map_only(Tensor, torch.clone, state) for key, state in optimizer.state.items()})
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


def _trained(trainer: compat.Trainer) -> list[Tensor]:
    return [each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]]
