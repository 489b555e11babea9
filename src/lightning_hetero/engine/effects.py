"""A step's side effects on the numbers and lists that its module holds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_hetero.base import attributes
from lightning_hetero.base.reachable import ReachableState, refill, savepoint
from lightning_hetero.base.state import chain_rollbacks
from lightning_hetero.data.batches import leaves

Place = tuple[int, Any]
"""The ``id`` of a holder, and the key in it if it is a dict."""


class SideEffect(NamedTuple):
    name: str
    holder: Any
    key: Any
    value: Any
    """The new value or contents. For a list that has only grown, the new entries."""
    is_appended: bool = False
    is_array: bool = False
    """Whether the new value is or holds an array."""
    is_cache: bool = False
    """Whether it is an array that takes the place of something of another shape."""

    def apply(self) -> None:
        if self.is_appended:
            self.holder.extend(self.value)
        elif isinstance(self.holder, dict):
            self.holder[self.key] = self.value
        else:
            refill(self.holder, self.value)


class Snapshot:
    """The contents of some holders, with which later ones can be compared."""

    def __init__(self, holdings: ReachableState) -> None:
        self._names = holdings.names
        self._before = [(each, each.copy()) for each in holdings.holders]

    def changes(self) -> dict[Place, SideEffect]:
        """The numbers, tensors and collections that differ. Changes to a tensor in place are not seen."""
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
            elif isinstance(holder, list) and len(holder) >= len(before) and _identical(before, holder):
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
        counters: The changes that are the same whatever the samples, such as ``self.calls += 1``.
        others: Those that depend on the samples.
        tensors: The one-element tensors that are changed in place, whatever the samples.
    """

    def __init__(
        self,
        own: dict[str, Any],
        counters: Iterable[SideEffect] = (),
        others: Iterable[SideEffect] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        self._own, self._counters, self._others, self._tensors = own, list(counters), list(others), tensors
        self._holders = list({id(each.holder): each.holder for each in self._counters + self._others}.values())
        self._known = {each.key for each in self._counters + self._others if each.holder is own}

    @property
    def has_counters(self) -> bool:
        return bool(self._counters or self._tensors)

    @property
    def keeps_samples(self) -> bool:
        """Whether the step leaves something of its samples on the module, which hooks may expect to find."""
        return bool(self._others)

    def keeps(self, attribute: str) -> bool:
        """Whether it leaves that under this attribute of the module."""
        return any(each.name.partition(".")[0] == attribute for each in self._others)

    @property
    def counter_lists(self) -> set[int]:
        """The ``id`` of each list that gains the same entries on every rank, borrowed samples or not."""
        return {id(each.holder) for each in self._counters if each.is_appended}

    def savepoint(self) -> Callable[[], None]:
        """The result undoes all that a step is known to change, and whatever it has set on the module itself."""
        rollback = savepoint([self._own, *self._holders])
        return chain_rollbacks(rollback, self._save_tensors()) if self._tensors else rollback

    def counters_savepoint(self) -> Callable[[], None]:
        """The result resets the counters, so that the next micro-batch sees what the first saw."""
        return chain_rollbacks(_save(self._counters), self._save_tensors()) if self.has_counters else chain_rollbacks()

    def others_savepoint(self) -> Callable[[], None]:
        """The result undoes what borrowed samples have done to the numbers that depend on the samples."""
        return _save([each for each in self._others if not (each.is_appended or each.is_array) and _has_value(each)])

    def list_lengths(self) -> list[tuple[list[Any], int]]:
        return [(each.holder, len(each.holder)) for each in self._others if each.is_appended]

    def watch(self) -> Callable[[], bool]:
        """The result says whether a number of the module's own has changed that was not known to."""
        own, known = self._own, self._known
        before = [(key, value) for key, value in own.items() if type(value) in (int, float) and key not in known]
        return lambda: any(own.get(key) is not value for key, value in before)

    def _save_tensors(self) -> Callable[[], None]:
        saved = [(each, each.detach().clone()) for each in self._tensors]

        def rollback() -> None:
            for tensor, value in saved:
                tensor.data.copy_(value)

        return rollback


def equal(one: Any, other: Any) -> bool:
    """Whether two values are the same throughout. Objects that cannot be looked into are so only if they are one."""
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


def _identical(before: list[Any], now: list[Any]) -> bool:
    return all(old is new for old, new in zip(before, now, strict=False))


def _has_value(change: SideEffect) -> bool:
    return not isinstance(change.holder, dict) or change.key in change.holder


def _save(changes: Sequence[SideEffect]) -> Callable[[], None]:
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
