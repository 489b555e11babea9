"""Saves what Lightning's checkpoint lacks: the user's attributes, and an epoch's metrics and logged values."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import leaves
from lightning_hetero.base.generators import GeneratorState
from lightning_hetero.base.tree import COLLECTIONS
from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.sketches import digest
from lightning_hetero.elastic import encoding
from lightning_hetero.elastic.per_rank import PerRankState
from lightning_hetero.engine.user_state import type_name
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.metrics.sync import MetricSync

_UNSTORABLE = "value"
_UNNAMED = ("<lambda>", "partial")
"""These names from `type_name` do not tell one object from another."""


class EpochState:
    """Saves and restores the user's state. All ranks call each method together, and it may block for the others.

    A checkpoint cannot hold an object such as a function. For one that ``on_train_epoch_start`` has set, it holds the
    epoch, whose hook is called again.
    """

    def __init__(
        self, trainer: Trainer, channel: Channel, loop: Loop, per_rank: PerRankState, metrics: MetricSync
    ) -> None:
        self._trainer, self._channel, self._loop, self._per_rank = trainer, channel, loop, per_rank
        self._user, self._metrics = per_rank.user_state, metrics
        self._initial_requires_grad: dict[str, bool] | None = None
        self._before_hooks: dict[Path, Any] = {}
        self._before_loaders: dict[Path, Any] = {}
        self._objects: dict[Path, Any] = {}
        self._set_in: dict[Path, int] = {}
        """The epoch whose start hooks have last put an object at each of these paths."""

    def start_training(self) -> None:
        self._user.set_baseline()
        self._initial_requires_grad = self._requires_grad()

    def before_loaders(self) -> None:
        """Save the attributes before the dataloader hook, which a resume calls again and which may count its calls."""
        if self._trainer.reload_dataloaders_every_n_epochs:
            self._before_loaders = self._user.values(plain=True)

    def values_before_loaders(self) -> dict[Path, Any]:
        """Return the values that `before_loaders` saved, for the attributes that the fit has changed."""
        before, changed = self._before_loaders, self._user.changed(self._user.values(plain=True))
        return self._user.changed(before) | {path: before[path] for path in before if path in changed}

    def prepare_loaders(self, state: dict[str, Any]) -> None:
        """Restore the attributes to what the dataloader hook last saw, before it is called again."""
        self._user.set(self._decode(state["before_loaders"], self._missing_objects(state["objects"])))

    def before_start_hooks(self, is_repeat: bool) -> None:
        """Save the attributes that ``on_train_epoch_start`` sees, since a resume inside this epoch calls it again."""
        if not is_repeat:
            self._before_hooks = self._encode(self._user.changed(self._user.values(plain=True)))[0]
        self._objects = self._user.new_objects()

    def after_start_hooks(self, epoch: int) -> None:
        before, self._objects = self._objects, {}
        self._set_in |= {path: epoch for path, each in self._user.new_objects().items() if before.get(path) is not each}

    def state_dict(self, is_mid_epoch: bool, ranks: int, together: bool) -> dict[str, Any] | None:
        """Return the state of a fit that ``ranks`` ranks have trained. Blocks only if they all call it ``together``."""
        if self._initial_requires_grad is None:
            return None
        trainer, user, present = self._trainer, self._user, self._channel.size if together else 1
        values, names = user.changed(user.values()), encoding.names_of(user.owners())
        differing = user.differing(values) if present > 1 else {each for each in values if self._is_own(each, values)}
        shared, unstorable = self._encode({path: each for path, each in values.items() if path not in differing})
        # A rank's own arrays and lists hold its samples, which go into a file only if the fit will read them again.
        is_read = is_mid_epoch and patches.user_hook_owners(trainer, "on_train_epoch_end")
        keeps_samples = is_read or self._loop.inspector.findings.stateful
        own = {path: values[path] for path in values if path in differing}
        own = own if keeps_samples else {path: each for path, each in own.items() if _holds_no_samples(each)}
        part = {
            "attributes": self._encode(own)[0],
            "metrics": self._metric_states(is_mid_epoch),
            "samples": self._loop.seen,
        }
        objects = {
            (names[path[0]], *path[1:]): (_kind(each), self._set_in.get(path))
            for path, each in user.new_objects().items()
        }
        return {
            "attributes": shared,
            "before_hooks": self._before_hooks if is_mid_epoch else {},
            "before_loaders": self._encode(self.values_before_loaders())[0] if self._before_loaders else {},
            "objects": dict.fromkeys(unstorable, (_UNSTORABLE, None)) | objects,
            "requires_grad": {
                name: now for name, now in self._requires_grad().items() if now != self._initial_requires_grad.get(name)
            },
            "logged": patches.dump_logged(trainer, with_epoch=is_mid_epoch),
            "ranks": self._channel.exchange("saving a checkpoint", part) if together else [part],
            "has_all_ranks": present == ranks,
        }

    def repeat_earlier_hooks(self, state: dict[str, Any], epoch: int, before_each: Callable[[int], None]) -> None:
        """Run the start hooks of epochs before ``epoch`` again, to recreate the objects that they set."""
        earlier = {path: each for path, each in state["objects"].items() if each[1] is not None and each[1] < epoch}
        for number in sorted({number for _, number in earlier.values()}):
            self.before_start_hooks(is_repeat=True)
            before_each(number)
            patches.repeat_start_hooks(self._trainer, number)
            self.after_start_hooks(number)

    def prepare_start_hooks(self, state: dict[str, Any]) -> None:
        """Restore the attributes to what ``on_train_epoch_start`` saw, before it is called again."""
        self._before_hooks = state["before_hooks"]
        missing = self._missing_objects({path: each for path, each in state["objects"].items() if each[1] is None})
        self._user.set(self._decode(state["before_hooks"], missing))

    def load_state_dict(self, state: dict[str, Any], is_mid_epoch: bool) -> None:
        rank, size, parts = self._channel.rank, self._channel.size, state["ranks"]
        missing = self._missing_objects(state["objects"])
        self._per_rank.adopt(self._decode(state["attributes"], missing), rank >= len(parts), size > len(parts))
        if rank < len(parts):
            self._user.set(self._decode(parts[rank]["attributes"], missing))
            self._loop.seen = parts[rank]["samples"]
        partial = self._merge_absent_ranks(parts[size:], missing)
        self._load_metrics(parts, state["has_all_ranks"])
        for name, parameter in self._trainer.lightning_module.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))
        patches.load_logged(self._trainer, state["logged"])
        partial |= set() if state["has_all_ranks"] else set(map(_name, parts[0]["attributes"]))
        if partial and is_mid_epoch:
            self._warn(
                f"in this epoch, the samples of ranks that are gone are missing from {', '.join(sorted(partial))}."
            )
        for owner in {path[0] for path in (*state["attributes"], *parts[0]["attributes"])} & missing.keys():
            self._warn(
                f"the attributes of {owner.removesuffix(' 0')} start afresh, because the fit had also set "
                f"{missing[owner]}, which a checkpoint cannot hold. Create it in `setup`, or use `state_dict`."
            )
        for path, (kind, epoch) in state["objects"].items():
            is_here = (found := self._find(path)) is not None and found is not ...
            if kind == _UNSTORABLE or (is_here and (_kind(found) != kind or (epoch is None and kind in _UNNAMED))):
                self._warn(
                    f"the fit had set {_name(path)} to a {kind}, which a checkpoint cannot hold, so it starts afresh. "
                    "Set it in on_train_epoch_start, from the epoch's number or the step's."
                )

    def _is_own(self, path: Path, values: dict[Path, Any]) -> bool:
        """Guess, without other ranks, whether a value is per-rank: the step stores it, or it is a list of arrays."""
        value = values[path]
        holds_arrays = isinstance(value, COLLECTIONS) and any(getattr(each, "ndim", 0) for each in leaves(value))
        return holds_arrays or (path[0] == 0 and self._loop.inspector.effects.keeps(path[1]))

    def _merge_absent_ranks(self, parts: list[dict[str, Any]], missing: dict[str, str]) -> set[str]:
        """Append to rank 0's lists those of saved ranks that this run lacks. Return the names of their other values."""
        others = set()
        for path, value in (each for part in parts for each in self._decode(part["attributes"], missing).items()):
            if not (isinstance(value, list) and isinstance(own := attributes.find(self._user.owners(), path), list)):
                others.add(_name(path))
            elif self._channel.rank == 0:
                own += value
        return others

    def _metric_states(self, is_mid_epoch: bool) -> dict[str, Any]:
        """Return the metrics' states, except those due for a reset: validation's, and training's at an epoch's end."""
        due_for_reset = set(map(id, patches.logged_metrics(self._trainer, with_training=not is_mid_epoch)))
        found = {name: each for name, each in self._named_metrics().items() if id(each) not in due_for_reset}
        states = {}
        for name, state in self._metrics.states(found).items():
            with suppress(encoding.NotStorable):
                states[name] = encoding.encode(state, self._trainer.strategy.root_device)
        return states

    def _load_metrics(self, parts: list[dict[str, Any]], is_whole: bool) -> None:
        device = self._trainer.strategy.root_device
        for name, metric in self._named_metrics().items():
            if any(states := [encoding.decode(each["metrics"].get(name), device) for each in parts]):
                self._metrics.restore(metric, states, is_whole)

    def _named_metrics(self) -> dict[str, Metric]:
        names = encoding.names_of([self._trainer.lightning_module, *self._trainer.callbacks])
        found = ((*name.partition("/"), each) for name, each in self._metrics.find().items())
        return {f"{names[int(number)]}/{path}": each for number, _, path, each in found}

    def _missing_objects(self, objects: dict[Path, Any]) -> dict[str, str]:
        """Map each owner that lacks one of these objects to the name of that object."""
        made = [path for path, (kind, _) in reversed(objects.items()) if kind != _UNSTORABLE]
        return {path[0]: _name(path) for path in made if self._find(path) is None}

    def _find(self, path: Path) -> Any:
        """Return the attribute at ``path``, ``None`` if it is unset, or ``...`` if this run does not have its owner."""
        names = encoding.names_of(owners := self._user.owners())
        return attributes.find(owners, (names.index(path[0]), *path[1:])) if path[0] in names else ...

    def _requires_grad(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self._trainer.lightning_module.named_parameters()}

    def _encode(self, values: dict[Path, Any]) -> tuple[dict[Path, Any], list[Path]]:
        return encoding.encode_all(values, encoding.names_of(self._user.owners()), self._trainer.strategy.root_device)

    def _decode(self, values: dict[Path, Any], missing: dict[str, str]) -> dict[Path, Any]:
        """Decode ``values``, except for owners that lack an object, whose creation a restored flag could prevent."""
        wanted = {path: each for path, each in values.items() if path[0] not in missing}
        return encoding.decode_all(wanted, self._user.owners(), self._trainer.strategy.root_device)

    def _warn(self, message: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(f"hetero: {message}", stacklevel=1)


def _holds_no_samples(value: Any) -> bool:
    return attributes.is_atom(value) or isinstance(value, GeneratorState) or getattr(value, "ndim", None) == 0


def _kind(value: Any) -> str:
    """Describe an object. A dataset's array gets a checksum: it is too large to store, and hooks may rebuild it."""
    is_array = isinstance(value, Tensor | np.ndarray)
    return f"{type_name(value)} with the checksum {digest(value)}" if is_array else type_name(value)


def _name(path: Path) -> str:
    return ".".join(map(str, path[1:]))
