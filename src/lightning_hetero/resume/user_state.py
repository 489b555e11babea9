"""What a fit has changed in the plain attributes of the model, the callbacks and the data."""

import copy
import inspect
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from lightning_hetero import compat
from lightning_hetero.comm.channel import Channel
from lightning_hetero.devices.generators import GeneratorState, is_generator
from lightning_hetero.engine import attributes
from lightning_hetero.engine.attributes import Path
from lightning_hetero.sync import replicas

COLLECTIONS = (list, tuple, set, deque)
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
"""Those of a ``defaultdict`` that can be made again."""

_SAME_NUMBER, _SAME_ARRAY = 1e-5, 1e-3  # Different devices round differently.
_DEEPEST, _MOST_LEAVES = 8, 1000
_CHECKED = 64  # Leaves by which a collection is taken for data.
_SAMPLED = 8  # Elements of an array that ranks compare, besides its sum.


class UserState:
    """No method involves other ranks, unless it says so.

    Args:
        loaders: Gives the training loaders.
    """

    def __init__(self, trainer: compat.Trainer, channel: Channel, loaders: Callable[[], Sequence[Any]]) -> None:
        self._trainer, self._channel, self._loaders = trainer, channel, loaders
        self._marks: dict[Path, Any] = {}
        self._objects: dict[Path, Any] = {}

    def model_and_callbacks(self) -> list[Any]:
        """The model and the user's callbacks. They come first among the `owners`."""
        trainer = self._trainer
        return [trainer.lightning_module, *(each for each in trainer.callbacks if not compat.is_stock(each))]

    def owners(self) -> list[Any]:
        """Hooks may also change the data, as in a curriculum."""
        return [*self.model_and_callbacks(), self._trainer.datamodule, *map(_dataset, self._loaders())]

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
        attributes.scatter(self.owners(), values, self._trainer.strategy.root_device)

    def _has_changed(self, path: Path, value: Any) -> bool:
        if path not in self._marks:
            return True
        before = self._marks[path]
        # A long list of outputs need not be read.
        return bool((isinstance(value, COLLECTIONS) and before[0] != len(value)) or before != _mark(value))

    def _other_objects(self) -> dict[Path, Any]:
        return {path: value for path, value, is_data in self._walk() if not is_data}

    def _walk(self) -> Iterator[tuple[Path, Any, bool]]:
        """Each attribute with whether it is data, except those that Lightning keeps and those in a checkpoint."""
        trainer, computing = self._trainer, len(self.model_and_callbacks())
        module, inside = trainer.lightning_module, ()
        saved = {
            *map(id, replicas.named_parameters(module, trainer.optimizers)),
            *map(id, replicas.named_buffers(module)),
        }
        modes = compat.training_modes(trainer)
        for path, value, _ in attributes.walk(self.owners()):
            if (
                (inside and path[: len(inside)] == inside)
                or id(value) in saved
                or compat.is_lightning_attribute(path[1])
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


def leaves(value: Any) -> Iterator[Any]:
    """Yield at most `_MOST_LEAVES`."""

    def below(holder: Any, depth: int) -> Iterator[Any]:
        if depth and isinstance(holder, (*COLLECTIONS, dict)):
            items: Iterable[Any] = holder.values() if isinstance(holder, dict) else holder
            for each in sorted(items, key=repr) if isinstance(holder, set) and len(holder) <= _MOST_LEAVES else items:
                yield from below(each, depth - 1)
        else:
            yield holder

    return islice(below(value, _DEEPEST), _MOST_LEAVES)


def kind_of(value: Any) -> str:
    return str(value.__name__) if inspect.isroutine(value) else type(value).__name__


def fingerprint(value: Any) -> list[Any]:
    """Enough of a value to tell it from another rank's. It is far stricter than a sample's sketch, since sums that
    differ by a little are each a rank's own.
    """
    found: list[Any] = [len(value)] if isinstance(value, COLLECTIONS) else []
    for each in leaves(value):
        if isinstance(each, np.ndarray) and each.dtype.kind in "biuf":
            each = torch.from_numpy(each.astype(np.float64))
        if _is_readable(each) and each.numel() == 1 and not each.is_complex():
            found.append(each.item())
        elif _is_readable(each):
            flat = (each.detach() if each.is_complex() else each.detach().float()).reshape(-1).abs()
            found += [tuple(each.shape), _Elements([flat.sum().item(), *flat[:: 1 + len(flat) // _SAMPLED].tolist()])]
        else:
            found.append(each if attributes.is_atom(each) else type(each).__name__)
    return found


def differing_paths(everyone: Sequence[dict[Path, Any]]) -> set[Path]:
    """Given each rank's fingerprints."""
    paths = {path for each in everyone for path in each}
    return {path for path in paths if not all(are_close(everyone[0].get(path), each.get(path)) for each in everyone)}


class _Elements(list[float]):
    """The sum of an array's magnitudes, and some of them."""


def are_close(own: list[Any] | None, other: list[Any] | None) -> bool:
    """Whether two fingerprints are of one value."""

    def agree(first: Any, second: Any, tolerance: float = _SAME_NUMBER, least: float = 0.0) -> bool:
        if isinstance(first, _Elements) and isinstance(second, _Elements) and len(first) == len(second):
            least = _SAME_ARRAY * max(first[1:], default=0.0)
            return all(agree(*pair, _SAME_ARRAY, least) for pair in zip(first, second, strict=True))
        if isinstance(first, float | np.floating) and isinstance(second, float | np.floating):
            both_nan = math.isnan(first) and math.isnan(second)
            return both_nan or math.isclose(
                first, second, rel_tol=tolerance, abs_tol=0.0 if math.isnan(least) else least
            )
        return bool(first == second)

    return own is not None and other is not None and len(own) == len(other) and all(map(agree, own, other))


def _mark(value: Any) -> tuple[Any, ...]:
    """Equal, within a process, for as long as ``value`` is unchanged."""
    marks = (
        replicas.checksums([each]) if _is_readable(each) else each.tobytes() if type(each) is np.ndarray else repr(each)
        for each in leaves(value)
    )
    is_collection, everything = isinstance(value, (*COLLECTIONS, dict)), 0
    with suppress(TypeError):
        # Of all the entries, which is quick. Nested lists have no hash.
        everything = hash(tuple(value.values() if isinstance(value, dict) else value)) if is_collection else 0
    is_long = is_collection and len(value) > _MOST_LEAVES
    return (len(value) if is_collection else None, hash(repr(list(marks))), everything * is_long)


def _is_data(value: Any) -> bool:
    def is_leaf(each: Any) -> bool:
        is_tensor = _is_readable(each) and (each is value or not isinstance(each, nn.Parameter))
        return is_tensor or attributes.is_atom(each) or type(each) is np.ndarray

    # A smaller dict is looked into, since some of its entries may be a rank's own.
    is_entered = isinstance(value, dict) and len(value) <= attributes.LONGEST
    return not is_entered and all(map(is_leaf, islice(leaves(value), _CHECKED)))


def _is_readable(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def _empty(holder: dict[Any, Any]) -> dict[Any, Any]:
    factory = getattr(holder, "default_factory", None)
    return defaultdict(factory) if factory in FACTORIES.values() else Counter() if type(holder) is Counter else {}


def _dataset(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
