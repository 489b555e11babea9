"""Track what a fit changes in the plain attributes of the model, the callbacks and the data."""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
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
"""These are the ``defaultdict`` factories that can be restored from their names."""

_CHECKED_LEAVES = 64  # This many leaves are checked to decide whether a collection is data.


class UserObjects(Protocol):
    """Gives access to the user's objects, which the training framework holds."""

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
    """Finds, compares and sets the user's attributes. Only `differing` communicates with other ranks."""

    def __init__(self, objects: UserObjects, channel: Channel) -> None:
        self.objects, self.model_and_callbacks, self._channel = objects, objects.model_and_callbacks, channel
        self._baseline: dict[Path, Any] = {}
        self._objects: dict[Path, Any] = {}

    def owners(self) -> list[Any]:
        """Return the model, the callbacks and the data, which hooks may also change, as in a curriculum."""
        datamodule, loaders = self.objects.data_and_loaders()
        return [*self.model_and_callbacks(), datamodule, *map(_dataset, loaders)]

    def set_baseline(self) -> None:
        """Set the baseline for `changed`. What is set by then, such as a path, every process sets for itself."""
        self._baseline = {}  # Otherwise `_walk` would skip the data's nested attributes that the old baseline lacks.
        self._baseline = {path: _signature(value) for path, value in self.values().items()}
        self._objects = self._other_objects()

    def values(self, plain: bool = False) -> dict[Path, Any]:
        """Return the numbers, strings, arrays and collections of those, by path. An empty dict stands for each dict.

        Args:
            plain: Whether to return copies, and leave out tensors and whatever holds them.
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
        """Return the entries of ``values`` that have changed since `set_baseline`."""
        return {path: value for path, value in values.items() if self._has_changed(path, value)}

    def watch(self) -> Callable[[], set[Path]]:
        """Return a function that returns the paths of the values that have changed since this call."""
        before = {path: _signature(value) for path, value in self.values().items()}
        return lambda: {path for path, value in self.values().items() if _signature(value) != before.get(path)}

    def new_objects(self) -> dict[Path, Any]:
        """Return the attributes set since `set_baseline` that `values` leaves out, such as functions and files."""
        return {path: each for path, each in self._other_objects().items() if self._objects.get(path) is not each}

    def differing(self, values: dict[Path, Any]) -> set[Path]:
        """Return the paths at which any two ranks differ. All ranks call this, and it waits for all of them."""
        everyone = self._channel.exchange(
            "comparing attributes", {path: fingerprint(each) for path, each in values.items()}
        )
        return differing_paths(everyone)

    def set(self, values: dict[Path, Any]) -> None:
        attributes.set_paths(self.owners(), values, self.objects.device)

    def _has_changed(self, path: Path, value: Any) -> bool:
        if path not in self._baseline:
            return True
        before = self._baseline[path]
        # A long list of outputs need not be read.
        return bool((isinstance(value, COLLECTIONS) and before[0] != len(value)) or before != _signature(value))

    def _other_objects(self) -> dict[Path, Any]:
        return {path: value for path, value, is_data in self._walk() if not is_data}

    def _walk(self) -> Iterator[tuple[Path, Any, bool]]:
        """Yield each attribute's path, value and whether it is data. Skip the framework's own and checkpointed ones."""
        module, *callbacks = self.model_and_callbacks()
        first_data_owner, inside = 1 + len(callbacks), ()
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
            if path[0] >= first_data_owner and len(path) > 2 and self._baseline and path not in self._baseline:
                # A new entry here is taken for a dataset's cache of its samples.
                continue
            if is_generator(value):
                yield path, GeneratorState.of(value), True
            elif attributes.is_plain(value) or (path[0] < first_data_owner and _is_data(value)):
                inside = path
                yield path, value, True
            elif isinstance(value, dict):
                yield path, _empty(value), True
            else:
                yield path, value, False


def type_name(value: Any) -> str:
    return str(value.__name__) if inspect.isroutine(value) else type(value).__name__


def _signature(value: Any) -> tuple[Any, ...]:
    """Return a signature that stays equal, within one process, for as long as ``value`` is unchanged."""
    parts = (
        replicas.checksums([each])
        if is_readable(each)
        else hash(each.tobytes())
        if type(each) is np.ndarray
        else repr(each)
        for each in leaves(value)
    )
    is_collection, entries_hash = isinstance(value, (*COLLECTIONS, dict)), 0
    with suppress(TypeError):
        # Hashing all entries is fast, but fails on nested lists.
        entries_hash = hash(tuple(value.values() if isinstance(value, dict) else value)) if is_collection else 0
    is_long = is_collection and len(value) > MOST_LEAVES
    return (len(value) if is_collection else None, hash(repr(list(parts))), entries_hash * is_long)


def _is_data(value: Any) -> bool:
    """Return whether ``value`` can be treated as one value that holds only numbers, strings and arrays."""

    def is_leaf(each: Any) -> bool:
        is_tensor = is_readable(each) and (each is value or not isinstance(each, nn.Parameter))
        return is_tensor or attributes.is_atom(each) or type(each) is np.ndarray

    # A small dict is walked entry by entry, since some of its entries may differ between ranks.
    is_entered = isinstance(value, dict) and len(value) <= attributes.LONGEST
    return not is_entered and all(map(is_leaf, islice(leaves(value), _CHECKED_LEAVES)))


def _empty(holder: dict[Any, Any]) -> dict[Any, Any]:
    factory = getattr(holder, "default_factory", None)
    return defaultdict(factory) if factory in FACTORIES.values() else Counter() if type(holder) is Counter else {}


def _dataset(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
