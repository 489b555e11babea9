"""Detect and undo a step's side effects on the numbers and lists that its module holds."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_hetero.base import attributes
from lightning_hetero.base.reachable import ReachableState, refill, savepoint
from lightning_hetero.base.state import Rollback, chain_rollbacks
from lightning_hetero.base.tensor_savepoints import save_tensors
from lightning_hetero.data.batches import leaves

Place = tuple[int, Any]
"""A place is the ``id`` of a container, and the key in it if it is a dict."""


class SideEffect(NamedTuple):
    """One change that a step made to a container, its ``holder``, such as a list or an object's ``__dict__``."""

    name: str
    holder: Any
    key: Any
    value: Any
    """This is the new value or contents, or only the new entries if a list has just grown."""
    is_appended: bool = False
    is_array: bool = False
    """Whether the new value is or holds an array."""
    is_cache: bool = False
    """Whether the new value is an array that replaces something of another shape."""

    def apply(self) -> None:
        if self.is_appended:
            self.holder.extend(self.value)
        elif isinstance(self.holder, dict):
            self.holder[self.key] = self.value
        else:
            refill(self.holder, self.value)


class Snapshot:
    """Shallow copies of the containers that a module holds, for finding changes and rolling them back."""

    def __init__(self, reachable: ReachableState) -> None:
        self._names = reachable.names
        self._before = [(each, each.copy()) for each in reachable.holders]

    def changes(self) -> dict[Place, SideEffect]:
        """Return the numbers, tensors and collections that have changed. In-place changes to a tensor are not seen."""
        found = {}
        for holder, before in self._before:
            name = self._names.get(id(holder), "")
            if isinstance(holder, dict):
                for key, value in holder.items():
                    if value is not before.get(key) and _is_state(value) and not equal(value, before.get(key)):
                        found[id(holder), key] = SideEffect(
                            f"{name}.{key}".lstrip("."),
                            holder,
                            key,
                            value,
                            is_array=_has_array(value),
                            is_cache=_is_cache(value, before.get(key)),
                        )
            elif isinstance(holder, list) and len(holder) >= len(before) and _is_prefix(before, holder):
                if len(holder) > len(before):
                    found[id(holder), None] = SideEffect(name, holder, None, holder[len(before) :], True)
            elif not equal(holder, before):
                found[id(holder), None] = SideEffect(name, holder, None, holder.copy())
        return found

    def rollback(self) -> None:
        for holder, before in self._before:
            if not isinstance(holder, dict):
                refill(holder, before)
                continue
            for key in holder.keys() - before.keys():
                del holder[key]
            for key, value in before.items():
                if holder.get(key) is not value or key not in holder:
                    holder[key] = value


class SideEffects:
    """Keeps a step's side effects as they would be if the step were called once, on its whole batch.

    Args:
        module_vars: The module's ``__dict__``.
        counters: The changes that are the same whatever the samples, such as ``self.calls += 1``.
        dependent: The changes that depend on the samples.
        tensors: The one-element tensors that are changed in place, whatever the samples.
    """

    def __init__(
        self,
        module_vars: dict[str, Any],
        counters: Iterable[SideEffect] = (),
        dependent: Iterable[SideEffect] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        self._vars, self._tensors = module_vars, tensors
        self._counters, self._dependent = list(counters), list(dependent)
        self._holders = list({id(each.holder): each.holder for each in self._counters + self._dependent}.values())
        self._known = {each.key for each in self._counters + self._dependent if each.holder is module_vars}

    @property
    def has_counters(self) -> bool:
        return bool(self._counters or self._tensors)

    @property
    def keeps_samples(self) -> bool:
        """Whether the step leaves something of its samples on the module, which hooks may expect to find."""
        return bool(self._dependent)

    def keeps(self, attribute: str) -> bool:
        """Return whether the step stores something from its samples in or around the dotted ``attribute``."""
        names = attribute.split(".")
        return any(all(map(operator.eq, names, each.name.split("."))) for each in self._dependent)

    @property
    def counter_lists(self) -> set[int]:
        """The ``id`` of each list that gains the same entries on every rank, borrowed samples or not."""
        return {id(each.holder) for each in self._counters if each.is_appended}

    def savepoint(self) -> Rollback:
        """Return a rollback for the step's known side effects, and for any attribute set on the module itself."""
        rollback = savepoint([self._vars, *self._holders])
        return chain_rollbacks(rollback, save_tensors(self._tensors, on_host=False)) if self._tensors else rollback

    def counters_savepoint(self) -> Rollback:
        """Return a rollback for the counters, so that the next micro-batch sees what the first saw."""
        return (
            chain_rollbacks(_save(self._counters), save_tensors(self._tensors, on_host=False))
            if self.has_counters
            else chain_rollbacks()
        )

    def sample_dependent_savepoint(self) -> Rollback:
        """Return a rollback for the numbers that depend on the samples, to undo a call on borrowed samples."""
        return _save([each for each in self._dependent if not (each.is_appended or each.is_array) and _has_value(each)])

    def list_lengths(self) -> list[tuple[list[Any], int]]:
        """Return each list to which the step appends something from its samples, with its current length."""
        return [(each.holder, len(each.holder)) for each in self._dependent if each.is_appended]

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether a numeric attribute of the module has unexpectedly changed since."""
        before = [
            (key, value) for key, value in self._vars.items() if type(value) in (int, float) and key not in self._known
        ]
        return lambda: any(self._vars.get(key) is not value for key, value in before)


def equal(one: Any, other: Any) -> bool:
    """Return whether two values are deeply equal, with NaN equal to NaN. Opaque objects are compared by identity."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor | np.ndarray):
        return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(equal(one[key], other[key]) for key in one)
    if isinstance(one, Sequence) and not isinstance(one, str | bytes):
        return len(one) == len(other) and all(map(equal, one, other))
    is_plain = attributes.is_atom(one) or isinstance(one, set | bytes)
    return is_plain and bool(one == other or (one != one and other != other))


def _is_state(value: Any) -> bool:
    is_number = isinstance(value, int | float | np.number) or (type(value) is Tensor and not value.ndim)
    return is_number or _has_array(value)


def _has_array(value: Any) -> bool:
    arrays = [each for each in leaves(value) if type(each) in (Tensor, np.ndarray)]
    return any(each.ndim for each in arrays) and not any(getattr(each, "is_sparse", False) for each in arrays)


def _is_cache(value: Any, before: Any) -> bool:
    return _has_array(value) and getattr(before, "shape", None) != getattr(value, "shape", ())


def _is_prefix(before: list[Any], now: list[Any]) -> bool:
    return all(old is new for old, new in zip(before, now, strict=False))


def _has_value(change: SideEffect) -> bool:
    return not isinstance(change.holder, dict) or change.key in change.holder


def _save(changes: Sequence[SideEffect]) -> Rollback:
    keyed = [each for each in changes if isinstance(each.holder, dict)]
    values = [(each.holder, each.key, [each.holder[each.key]] if each.key in each.holder else []) for each in keyed]
    collections = savepoint(each.holder for each in changes if not isinstance(each.holder, dict))

    def rollback() -> None:
        collections()
        for holder, key, value in values:
            if value:
                holder[key] = value[0]
            else:
                holder.pop(key, None)

    return rollback
