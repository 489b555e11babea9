"""Making the driver's objects what the worker's copies have become.

Both sides hold the same list of *anchors*: the Trainer's parts, the model's modules and tensors, the callbacks
and the data module. Rank 0 sends back each attribute of theirs that the run changed. An anchor inside such a
value travels as its place in the list, so the caller's objects keep their identity.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lightning_hetero import compat
from lightning_hetero.remote import parcel

_MOST_DATA = 1 << 20  # Bytes of a data module's attribute. A larger one is taken for the data itself.
_ATOMS = (type(None), bool, int, str)


class Changes(NamedTuple):
    assigned: list[tuple[Any, str, Any, bool]]
    """The owner, the name, the value, and whether that is still the object that the run began with."""
    deleted: list[tuple[Any, str]]
    tensors: list[tuple[Tensor, Tensor, bool]]
    states: list[tuple[Any, Any]]
    """The `state_dict` of each callback or data module of which a part stays behind."""
    left: list[str]
    """What changed, but cannot be pickled."""


class _Stays(NamedTuple):
    identity: int
    is_data: bool


class _IsData(Exception):
    pass


def anchors_of(trainer: compat.Trainer, datamodule: Any) -> list[Any]:
    model = trainer.lightning_module
    # A lazy parameter becomes another kind of object, and so travels whole.
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not is_lazy(each)]
    owners = [*compat.loop_parts(trainer), *model.modules(), *trainer.callbacks, datamodule, trainer.strategy]
    return [*(each for each in owners if each is not None), *tensors]


class Mirror:
    """Made on a worker, before the run.

    Args:
        owners: The anchors whose changes matter on this rank.
    """

    def __init__(self, trainer: compat.Trainer, owners: Sequence[Any], datamodule: Any, key: parcel.Key) -> None:
        self._trainer, self._datamodule, self._key = trainer, datamodule, key
        self._loops = set(map(id, compat.loop_parts(trainer)))
        bar = compat.module(trainer, "callbacks").ProgressBar
        skipped = [trainer.strategy, *(each for each in owners if isinstance(each, bar))]
        self._owners = [each for each in owners if not isinstance(each, Tensor) and not _among(each, skipped)]
        self._tensors = [(each, self._digest(each.data)) for each in owners if isinstance(each, Tensor)]
        self._before = [(self._marks(owner), dict(vars(owner))) for owner in self._owners]

    def changes(self) -> Changes:
        changes = Changes([], [], [], [], [])
        for owner, (before, values) in zip(self._owners, self._before, strict=True):
            after = self._marks(owner)
            changes.deleted.extend((owner, name) for name in before if name not in vars(owner))
            for name, mark in after.items():
                if not isinstance(mark, _Stays) and (name not in before or mark != before[name]):
                    value = vars(owner)[name]
                    changes.assigned.append((owner, name, value, value is values.get(name)))
            staying = {name: mark for name, mark in after.items() if isinstance(mark, _Stays)}
            if staying and not isinstance(owner, nn.Module) and hasattr(owner, "load_state_dict"):
                changes.states.append((owner, owner.state_dict()))
            if owner is not self._datamodule and not compat.is_stock(owner):
                unpicklable = (name for name, mark in staying.items() if not mark.is_data and mark != before.get(name))
                changes.left.extend(f"{type(owner).__name__}.{name}" for name in unpicklable)
        for tensor, digest in self._tensors:
            same = self._digest(tensor.data) == digest
            changes.tensors.append((tensor, tensor if same else tensor.data, tensor.requires_grad))
        return changes

    def data(self) -> dict[str, Any]:
        """The attributes of the data module that stay on this worker."""
        marks = self._marks(self._datamodule) if self._datamodule is not None else {}
        return {name: vars(self._datamodule)[name] for name, mark in marks.items() if isinstance(mark, _Stays)}

    def _marks(self, owner: Any) -> dict[str, Any]:
        """For each attribute, a value that is equal for as long as it is unchanged."""
        return {name: self._mark(value, owner is self._datamodule) for name, value in self._attributes(owner)}

    def _attributes(self, owner: Any) -> Iterator[tuple[str, Any]]:
        for name, value in vars(owner).items():
            if id(owner) not in self._loops or compat.is_progress(self._trainer, name, value):
                yield name, value

    def _mark(self, value: Any, limited: bool) -> Any:
        if type(value) in _ATOMS or (isinstance(value, dict | set) and not value):
            return type(value), value or None
        try:
            return self._digest(value, _MOST_DATA if limited else None)
        except Exception as error:
            return _Stays(id(value), isinstance(error, _IsData))

    def _digest(self, value: Any, limit: int | None = None) -> bytes:
        def key(each: Any) -> Any:
            found = self._key(each)
            if found is None and isinstance(each, Dataset | DataLoader):
                raise _IsData
            return found

        packed = parcel.pack(value, key)
        if limit is not None and packed.size > limit:
            raise _IsData
        digest = hashlib.sha256(packed.pickled)
        for buffer in packed.buffers:
            digest.update(buffer)
        return digest.digest()


def apply(changes: Changes) -> None:
    """On the driver."""
    for tensor, data, requires_grad in changes.tensors:
        if data is not tensor:
            _overwrite(tensor, data)
        if tensor.is_leaf:
            tensor.requires_grad_(requires_grad)
    for owner, name in changes.deleted:
        vars(owner).pop(name, None)
    for owner, name, value, in_place in changes.assigned:
        old: Any = vars(owner).get(name) if in_place else None
        # The caller may hold the list that it gave to a callback.
        if type(old) is type(value) is list:
            old[:] = value
        elif type(old) is type(value) and isinstance(old, dict | set) and old is not value:
            old.clear()
            old.update(value)
        else:
            vars(owner)[name] = value
    for owner, state in changes.states:
        if state:
            owner.load_state_dict(state)


def _overwrite(tensor: Tensor, data: Tensor) -> None:
    alike = (tensor.shape, tensor.dtype, tensor.layout, tensor.device) == (
        data.shape,
        data.dtype,
        data.layout,
        data.device,
    )
    if alike and data.layout == torch.strided and tensor.is_contiguous():
        tensor.data.copy_(data)
    else:
        tensor.data = data


def _among(value: Any, others: Sequence[Any]) -> bool:
    return any(value is other for other in others)
