"""The state of a fit that is neither in a checkpoint nor among the user's attributes, for a rank that missed steps.

That is the globals, closure variables and class attributes that the user's code names, objects' slots, the schedulers
and optimizers that the framework does not know of, and the framework's settings.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_hetero.base import attributes, tree
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.code_search import Variable, search
from lightning_hetero.base.generators import GeneratorState
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.user_state import UserObjects, UserState

_MAX_ELEMENTS = 1 << 22  # A larger array that is no parameter is taken for a dataset, and is not read.


class Changes(NamedTuple):
    """What a fit has done to the variables."""

    values: dict[Path, Any]
    rebound: set[str]
    """The variables that have been given another object, as opposed to changed in place."""
    removed: set[Path]


class _Namespace:
    """Holds the variables' values as attributes, so that each has a `Path`."""


class _StateDict:
    """Presents an object's ``state_dict`` as the attribute ``state``."""

    def __init__(self, holder: LRScheduler | Optimizer | GradScaler) -> None:
        self._holder = holder

    @property
    def state(self) -> dict[str, Any]:
        return self._holder.state_dict()

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self._holder.load_state_dict(value)


class Variables(UserState):
    """A `UserState` whose values are the variables. They belong to one more owner, which follows the callbacks.

    Args:
        settings: The framework's objects whose public numbers and strings a hook may change.
    """

    def __init__(self, objects: UserObjects, channel: Channel, settings: Sequence[object]) -> None:
        super().__init__(objects, channel)
        self._settings, self._namespace, self._variables = settings, _Namespace(), dict[str, Variable]()
        self.model_and_callbacks: Callable[[], list[Any]] = lambda: [*objects.model_and_callbacks(), self._namespace]
        self.is_watching = False
        self._own: set[Path] = set()
        self._ids: dict[str, int] = {}
        self._rebound: set[str] = set()
        self._ever_changed: set[Path] = set()
        """The paths that some rank may have with another value, although they may be back at the baseline."""

    def start_watching(self) -> None:
        """Set the baseline, unless that has been done."""
        if not self.is_watching:
            self.is_watching = True
            self.set_baseline()
            self._ids = {name: id(each.get()) for name, each in self._variables.items()}

    def per_rank(self) -> set[Path]:
        """Return the paths that training has given different values on different ranks. Blocks for all ranks."""
        changed = self._changed_on_any_rank(self.values())
        return self.differing({path: each for path, each in changed.items() if not isinstance(each, GeneratorState)})

    def before_leaving(self) -> None:
        """Note the values that each rank keeps as its own. All ranks call this, and it waits for all of them."""
        self.start_watching()
        self._own |= self.differing(values := self.values())
        self._changed_on_any_rank(values)

    def to_send(self) -> Changes:
        """Return the changes that are equal on all ranks. Blocks for all ranks."""
        values = self.values() if self.is_watching else {}
        changed = self._changed_on_any_rank(values)
        differing = self.differing(changed)
        removed = (self._baseline.keys() | self._ever_changed) - values.keys() - self.all_objects().keys()
        return Changes({path: each for path, each in changed.items() if path not in differing}, self._rebound, removed)

    def receive(self, changes: Changes) -> None:
        values = {path: each for path, each in changes.values.items() if path not in self._own}
        index = self._read()
        for name in changes.rebound & self._variables.keys():
            if (index, name) in values:
                self._variables[name].set(None)  # Otherwise the object that it held would be overwritten.
        self.set(values)
        for path in changes.removed - self._own:
            if isinstance(holder := attributes.find(self.owners(), path[:-1]), dict):
                holder.pop(path[-1], None)
        self._ever_changed |= values.keys() | changes.removed
        self._rebound |= changes.rebound
        self.release()

    def release(self) -> None:
        """Drop the references to the variables' values, which a hook may want to free."""
        self._namespace.__dict__ = {}

    def all_objects(self) -> dict[Path, Any]:
        """Return what the model, the callbacks and the variables hold apart from data, such as layers and helpers."""
        last = self._read()
        return {path: each for path, each, is_data in super()._walk() if not is_data and path[0] <= last}

    @override
    def values(self, plain: bool = False) -> dict[Path, Any]:
        found = super().values(plain)
        self.release()
        return found

    @override
    def set(self, values: dict[Path, Any]) -> None:
        index = self._read()
        super().set(values)
        for name in self._variables.keys() & {path[1] for path in values if path[0] == index}:
            if (value := getattr(self._namespace, name)) is not self._variables[name].get():
                self._variables[name].set(value)

    @override
    def _walk(self) -> Iterator[tuple[Path, Any, bool]]:
        index = self._read()
        return (each for each in super()._walk() if each[0][0] == index and not _is_dataset(each[1]))

    @override
    def _other_objects(self) -> dict[Path, Any]:
        return {}

    def _changed_on_any_rank(self, values: dict[Path, Any]) -> dict[Path, Any]:
        """Return the ``values`` that have ever been seen to change on some rank. Blocks for all ranks."""
        self._rebound |= {
            name
            for name, each in self._variables.items()
            if not isinstance(each.holder, _StateDict) and self._ids.get(name) != id(each.get())
        }
        own = self._ever_changed | self.changed(values).keys() | {path for path in values if path[1] in self._rebound}
        self._ever_changed = own.union(*self._channel.exchange("comparing attributes", own))
        return {path: each for path, each in values.items() if path in self._ever_changed}

    def _read(self) -> int:
        """Find the variables, copy their values into the namespace, and return its index among the owners."""
        module, *callbacks = owners = self.objects.model_and_callbacks()
        found = search([*owners, *attributes.own_layers(module)], attributes.is_framework).variables
        found = {name: each for name, each in found.items() if not each.is_of_library}
        for holder in self._settings:
            names = (name for name, each in vars(holder).items() if name[0] != "_" and attributes.is_atom(each))
            found |= {f"{type(holder).__name__}.{name}": Variable(holder, name) for name in names}
        self._namespace.__dict__ = {name: each.get() for name, each in found.items()}
        known = [each.param_groups for each in self.objects.optimizers]
        for path, each, _ in attributes.walk([module, *callbacks, self._namespace]):
            is_known = isinstance(each, Optimizer) and any(each.param_groups is groups for groups in known)
            if isinstance(each, LRScheduler | Optimizer | GradScaler) and not is_known:
                found[".".join(map(str, (*path, "state")))] = Variable(_StateDict(each), "state")
            elif not (type(each).__dictoffset__ or attributes.is_library(type(each))):
                slots = (name for name in tree.attributes_of(each) if hasattr(each, name))
                found |= {".".join(map(str, (*path, name))): Variable(each, name) for name in slots}
        self._variables, self._namespace.__dict__ = found, {name: each.get() for name, each in found.items()}
        return len(owners)


def _is_dataset(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | Tensor) and not isinstance(value, nn.Parameter)
    return is_array and math.prod(value.shape) > _MAX_ELEMENTS
