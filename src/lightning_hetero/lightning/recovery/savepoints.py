"""Saves what a step or a validation changes, so that it can be rolled back if a rank is lost."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_hetero.base.reachable import ReachableState, savepoint
from lightning_hetero.base.state import Rollback, Scope, StateRegistry, chain_rollbacks
from lightning_hetero.base.tensor_savepoints import save_small_tensors, save_tensors
from lightning_hetero.engine.user_state import UserState
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.lightning.run.optimizer_state import optimizer_settings_savepoint, optimizer_states_savepoint
from lightning_hetero.metrics.output_lists import OutputLists
from lightning_hetero.parallel import replicas
from lightning_hetero.parallel.sharding.in_flight import WeightsInFlight

_FIRST_STEPS = 3  # One is too few: a moving average may not move in the first step, when both copies are equal.
_AVERAGES = 2  # The copies of its trained weights that a model may keep as moving averages.
_CHEAP_BYTES = 4 << 20  # Up to this many bytes of tensors are copied, even trained ones.
_VALIDATION_STARTS = ("on_validation_start", "on_validation_epoch_start")


class Savepoints:
    """Takes savepoints between steps, when the gradients are reduced. No other rank takes part.

    Copying every tensor at every step would double the model's memory. So a step's savepoint holds the small ones,
    the untrained ones up to the size of two moving averages, and those that earlier steps were seen to change. Of the
    others it holds the norms, by which a rollback tells whether it has put everything back.
    """

    def __init__(
        self,
        trainer: Trainer,
        state: StateRegistry,
        loop: Loop,
        user_state: UserState,
        abandon_step: Rollback,
        in_flight: WeightsInFlight,
    ) -> None:
        self._trainer, self._state, self._loop, self._user = trainer, state, loop, user_state
        self._abandon_step, self._in_flight = abandon_step, in_flight
        self.unrestored: str | None = None
        """The name of a tensor that the latest rollback could not put back."""
        self._reachable: ReachableState | None = None
        self._seen_changing: dict[int, Tensor] = {}
        self._uncopied: tuple[list[Tensor], list[Tensor]] = ([], [])
        """The tensors that the latest savepoint did not copy, and their norms."""
        self._taken = 0

    def before_step(self, updates_mid_step: bool) -> Rollback:
        """Save what a step may change. ``updates_mid_step`` says that optimizers step before the commit."""
        self._loop.lists.rollback()
        self._taken += 1
        if self._reachable is None or self._reachable.is_stale():
            self._reachable = ReachableState(self._owners())
            self._seen_changing = {id(each): each for each in self._reachable.large if id(each) in self._seen_changing}
        found, trained = self._reachable, _trained_parameters(self._trainer)
        kept = self._seen_changing | {
            id(each): each for each in (*_within_budget(found.large, trained), *trained * updates_mid_step)
        }
        is_changeable = set(map(id, self._changeable(found.large) if self._taken <= _FIRST_STEPS else ()))
        uncopied, norms = self._uncopied = ([], [])
        copies: list[Rollback] = []

        def save(tensors: list[Tensor]) -> None:
            others = [each for each in tensors if id(each) not in kept]
            uncopied.extend(others)
            norms.extend(_norms(others))
            copies.append(save_tensors((each for each in tensors if id(each) in kept), on_host=False))
            copies.append(save_tensors((each for each in others if id(each) in is_changeable), on_host=True))

        self._in_flight.when_arrived([*kept.values(), *(each for each in found.large if id(each) not in kept)], save)
        parts: list[Rollback] = [lambda: chain_rollbacks(*copies)()]
        if updates_mid_step:
            parts.append(optimizer_states_savepoint(self._trainer))
        return self._full_rollback(found, parts)

    def before_validation(self, survives_loss: bool) -> Rollback:
        """Save what a validation may change, such as swapped weights. With ``survives_loss``, it can be run again."""
        trainer, found = self._trainer, ReachableState(self._owners())
        may_swap = survives_loss or any(patches.may_swap_weights(trainer, hook) for hook in _VALIDATION_STARTS)
        parts = [save_tensors(self._changeable(found.large) if may_swap else (), on_host=True)]
        self._uncopied = (found.large, _norms(found.large)) if survives_loss else ([], [])
        return self._full_rollback(found, parts, survives_loss)

    def before_window(self) -> Rollback:
        """Save enough that the checkpoint of a run that a lost rank ends does not count a window's samples twice.

        This runs before every window, so it copies no weights, and nothing that the step's own savepoint holds.
        """
        loop, owners = self._loop, self._user.model_and_callbacks()
        parts = [savepoint(map(vars, owners))]
        if self._trainer.accumulate_grad_batches > 1 or loop.framework.has_start_hooks or loop.caller.is_manual:
            parts += [loop.inspector.effects.savepoint(), *self._loop_savepoints(owners, Scope.COUNTS)]
        return chain_rollbacks(loop.runner.rollback, self._chain_after_abandoning(parts))

    def on_commit(self) -> None:
        """Note which uncopied tensors have changed. That waits for the device, so it is done ever more rarely."""
        if self._trainer.training and (self._taken <= _FIRST_STEPS or self._taken.bit_count() == 1):
            self._seen_changing |= {id(each): each for each in self._changed()}
        self._uncopied = ([], [])

    def _full_rollback(self, found: ReachableState, parts: list[Rollback], survives_loss: bool = True) -> Rollback:
        """Add the small tensors, attributes and settings to ``parts``, and return one rollback for them all."""

        def check() -> None:
            self.unrestored = next((found.names.get(id(each), "a tensor") for each in self._changed()), None)

        parts += [
            savepoint(found.holders),
            found.generators_savepoint(),
            save_small_tensors(found.small),
            optimizer_settings_savepoint(self._trainer),
        ]
        parts += self._loop_savepoints(self._owners(), Scope.UNCOMMITTED if survives_loss else Scope.COUNTS)
        return self._chain_after_abandoning(parts + [check] * survives_loss)

    def _loop_savepoints(self, owners: list[Any], scope: Scope) -> list[Rollback]:
        lists = OutputLists(lambda: owners)
        return [lists.savepoint(), patches.loop_savepoint(self._trainer), self._state.savepoint(scope)]

    def _chain_after_abandoning(self, parts: list[Rollback]) -> Rollback:
        return chain_rollbacks(self._abandon_step, partial(setattr, self._loop, "seen", self._loop.seen), *parts)

    def _changed(self) -> list[Tensor]:
        """Return the uncopied tensors whose norms differ from those at the savepoint."""
        tensors, before = self._uncopied
        pairs = zip(tensors, before, _norms(tensors), strict=True)
        return [each for each, old, new in pairs if not torch.equal(old.nan_to_num(), new.nan_to_num().to(old.device))]

    def _owners(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.lightning_module, *(e for e in trainer.callbacks if e is not trainer.progress_bar_callback)]

    def _changeable(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return ``tensors`` without the parameters of a frozen backbone."""
        trained = set(_trained_parameters(self._trainer))
        frozen = set(replicas.parameters(self._trainer.lightning_module)) - trained
        is_backbone = sum(each.numel() for each in frozen) > _AVERAGES * sum(each.numel() for each in trained)
        return [each for each in tensors if not (is_backbone and each in frozen)]


def _within_budget(tensors: list[Tensor], trained: list[Tensor]) -> list[Tensor]:
    """Choose the tensors to copy, smallest first, since an adapter's average may sit among a frozen backbone."""
    is_trained = set(map(id, trained))
    chosen, total, room = [], 0, max(_CHEAP_BYTES, _AVERAGES * sum(each.nbytes for each in trained))
    for each in sorted(tensors, key=lambda each: (id(each) in is_trained, each.nbytes)):
        if total + each.nbytes <= (_CHEAP_BYTES if id(each) in is_trained else room):
            chosen.append(each)
            total += each.nbytes
    return chosen


@torch.no_grad()
def _norms(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's norm, on its device. A 16-bit norm would round changes away, so such bits are summed."""
    wide = [each for each in tensors if each.dtype in (torch.float32, torch.float64)]
    norms = dict(zip(map(id, wide), torch._foreach_norm(wide, 1) if wide else (), strict=True))
    return [norms[id(each)] if id(each) in norms else replicas.bit_sums(each) for each in tensors]


def _trained_parameters(trainer: Trainer) -> list[Tensor]:
    return [each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]]
