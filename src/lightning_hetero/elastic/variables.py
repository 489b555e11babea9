"""The state of a fit that is neither in a checkpoint nor among the user's attributes, for a rank that missed steps.

That is the globals, closure variables and class attributes that the user's code names, objects' slots, the schedulers
and optimizers that the framework does not know of, and the framework's settings.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
        self._ever_changed: set[Path] = set()
        """The paths that some rank may have with another value, although they may be back at the baseline."""

    def start_watching(self) -> None:
        """Set the baseline, unless that has been done. It reads every tensor that a variable holds."""
        if not self.is_watching:
            self.is_watching = True
            self.set_baseline()

    def per_rank(self) -> set[Path]:
        """Return the paths that training has given different values on different ranks. Blocks for all ranks."""
        changed = self.changed(self.values())
        return self.differing({path: each for path, each in changed.items() if not isinstance(each, GeneratorState)})

    def before_leaving(self) -> None:
        """Note the values that each rank keeps as its own. All ranks call this, and it waits for all of them."""
        self.start_watching()
        self._own |= self.differing(values := self.values())
        self._ever_changed.update(self.changed(values))

    def to_send(self) -> dict[Path, Any]:
        """Return the values that have changed, and are equal on all ranks. Blocks for all ranks."""
        values = self.values() if self.is_watching else {}
        changed = self.changed(values)
        changed = {path: each for path, each in values.items() if path in changed or path in self._ever_changed}
        differing = self.differing(changed)
        return {path: each for path, each in changed.items() if path not in differing}

    def receive(self, values: dict[Path, Any]) -> None:
        if values:
            self.set({path: each for path, each in values.items() if path not in self._own})
        self._ever_changed.update(values)

    def all_objects(self) -> dict[Path, Any]:
        """Return what the model, the callbacks and the variables hold apart from data, such as layers and helpers."""
        last = self._read()
        return {path: each for path, each, is_data in super()._walk() if not is_data and path[0] <= last}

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
        return (each for each in super()._walk() if each[0][0] == index)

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
            elif not (hasattr(each, "__dict__") or attributes.is_library(type(each))):
                slots = (name for name in tree.attributes_of(each) if hasattr(each, name))
                found |= {".".join(map(str, (*path, name))): Variable(each, name) for name in slots}
        self._variables, self._namespace.__dict__ = found, {name: each.get() for name, each in found.items()}
        return len(owners)
