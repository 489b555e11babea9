"""What a fit has changed in the plain attributes of the model, the callbacks and the data."""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import MOST_LEAVES, differing_paths, fingerprint, is_readable, leaves
from lightning_hetero.base.generators import GeneratorState, is_generator
from lightning_hetero.base.tree import COLLECTIONS
from lightning_hetero.comm.channel import Channel
from lightning_hetero.parallel import replicas

FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
"""Those of a ``defaultdict`` that can be made again."""

_CHECKED = 64  # Leaves by which a collection is taken for data.


class UserObjects(Protocol):
    """The user's objects, as the training framework holds them."""

    @property
    def device(self) -> torch.device: ...

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]: ...

    def model_and_callbacks(self) -> list[Any]:
        """Return the model, and then the callbacks that are not the framework's own."""

    def data_and_loaders(self) -> tuple[Any, Sequence[Any]]:
        """Return the data module, if there is one, and the training loaders."""

    def training_modes(self) -> dict[str, bool]:
        """Return each submodule's ``training`` flag by name, where the framework has switched it for evaluation."""

    def is_framework_attribute(self, name: Any) -> bool: ...


class UserState:
    """Finds, compares and sets the attributes. No method involves other ranks, unless it says so."""

    def __init__(self, objects: UserObjects, channel: Channel) -> None:
        self.objects, self.model_and_callbacks, self._channel = objects, objects.model_and_callbacks, channel
        self._marks: dict[Path, Any] = {}
        self._objects: dict[Path, Any] = {}

    def owners(self) -> list[Any]:
        """Return the model, the callbacks and the data, which hooks may also change, as in a curriculum."""
        datamodule, loaders = self.objects.data_and_loaders()
        return [*self.model_and_callbacks(), datamodule, *map(_dataset, loaders)]

    def mark(self) -> None:
        """Only later changes count. What is set by now, such as a path, any other process sets for itself."""
        self._marks = {}
        self._marks = {path: _mark(value) for path, value in self.values().items()}
        self._objects = self._other_objects()

    def values(self, plain: bool = False) -> dict[Path, Any]:
        """The numbers, strings, arrays and collections of those. An empty dict stands for each dict.

        Args:
            plain: Whether to give copies, and leave out tensors and whatever holds them.
        """
        found = {path: value for path, value, is_data in self._walk() if is_data}
        if plain:
            return {
                path: copy.copy(each)
                for path, each in found.items()
                if attributes.is_plain(each) or isinstance(each, dict | GeneratorState)
            }
        return found

    def changed(self, values: dict[Path, Any]) -> dict[Path, Any]:
        """Those of ``values`` that are not as at the `mark`."""
        return {path: value for path, value in values.items() if self._has_changed(path, value)}

    def new_objects(self) -> dict[Path, Any]:
        """What is not among the `values`, such as a function or a file, and has been set since the `mark`."""
        return {path: each for path, each in self._other_objects().items() if self._objects.get(path) is not each}

    def differing(self, values: dict[Path, Any]) -> set[Path]:
        """The paths at which any two ranks differ. Called on all ranks, and blocks."""
        everyone = self._channel.exchange(
            "comparing attributes", {path: fingerprint(each) for path, each in values.items()}
        )
        return differing_paths(everyone)

    def set(self, values: dict[Path, Any]) -> None:
        attributes.scatter(self.owners(), values, self.objects.device)

    def _has_changed(self, path: Path, value: Any) -> bool:
        if path not in self._marks:
            return True
        before = self._marks[path]
        # A long list of outputs need not be read.
        return bool((isinstance(value, COLLECTIONS) and before[0] != len(value)) or before != _mark(value))

    def _other_objects(self) -> dict[Path, Any]:
        return {path: value for path, value, is_data in self._walk() if not is_data}

    def _walk(self) -> Iterator[tuple[Path, Any, bool]]:
        """Each attribute with whether it is data, except those that the framework keeps and those in a checkpoint."""
        module, *callbacks = self.model_and_callbacks()
        computing, inside = 1 + len(callbacks), ()
        saved = {
            *map(id, replicas.named_parameters(module, self.objects.optimizers)),
            *map(id, replicas.named_buffers(module)),
        }
        modes = self.objects.training_modes()
        for path, value, _ in attributes.walk(self.owners()):
            if (
                (inside and path[: len(inside)] == inside)
                or id(value) in saved
                or self.objects.is_framework_attribute(path[1])
            ):
                continue
            if not path[0] and path[-1] == "training":
                value = modes.get(".".join(map(str, path[1:-1])), value)
            if path[0] >= computing and len(path) > 2 and self._marks and path not in self._marks:
                # A dataset's cache of its samples.
                continue
            if is_generator(value):
                yield path, GeneratorState.of(value), True
            elif attributes.is_plain(value) or (path[0] < computing and _is_data(value)):
                inside = path
                yield path, value, True
            elif isinstance(value, dict):
                yield path, _empty(value), True
            else:
                yield path, value, False


def kind_of(value: Any) -> str:
    return str(value.__name__) if inspect.isroutine(value) else type(value).__name__


def _mark(value: Any) -> tuple[Any, ...]:
    """Equal, within a process, for as long as ``value`` is unchanged."""
    marks = (
        replicas.checksums([each]) if is_readable(each) else each.tobytes() if type(each) is np.ndarray else repr(each)
        for each in leaves(value)
    )
    is_collection, everything = isinstance(value, (*COLLECTIONS, dict)), 0
    with suppress(TypeError):
        # Of all the entries, which is quick. Nested lists have no hash.
        everything = hash(tuple(value.values() if isinstance(value, dict) else value)) if is_collection else 0
    is_long = is_collection and len(value) > MOST_LEAVES
    return (len(value) if is_collection else None, hash(repr(list(marks))), everything * is_long)


def _is_data(value: Any) -> bool:
    def is_leaf(each: Any) -> bool:
        is_tensor = is_readable(each) and (each is value or not isinstance(each, nn.Parameter))
        return is_tensor or attributes.is_atom(each) or type(each) is np.ndarray

    # A smaller dict is looked into, since some of its entries may be a rank's own.
    is_entered = isinstance(value, dict) and len(value) <= attributes.LONGEST
    return not is_entered and all(map(is_leaf, islice(leaves(value), _CHECKED)))


def _empty(holder: dict[Any, Any]) -> dict[Any, Any]:
    factory = getattr(holder, "default_factory", None)
    return defaultdict(factory) if factory in FACTORIES.values() else Counter() if type(holder) is Counter else {}


def _dataset(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
