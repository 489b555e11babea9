"""Records the torch calls between a batch and its loss, so that they can be replayed on another batch.

A hand-written loop has no step function that a dry run could call. Its tape stands in for one. A call of the user's
model is a single entry, which a replay calls again, so only the few operations around the model are recorded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from types import EllipsisType, FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hetero.data.batches import leaves
from lightning_hetero.engine.trace import EXPORTS, Tracer

_MAX_CALLS = 50_000  # A loop that has stopped taking batches would otherwise fill the memory.
_WHOLE_STACK: Any = object()  # The tracer's walk up the stack stops at a step's frame, and a loop has none.
_MAX_UNRELATED_CALLS = 64
"""At most this many calls that use no gradient and no part of the batch are recorded. More are an evaluation."""
_SCALINGS = {"mul", "multiply", "rmul", "imul", "div", "divide", "true_divide", "truediv", "itruediv", "rdiv"}
_FILLS = {"full", "full_like", "new_full", "fill"}
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.Generator, Tensor)
_TRANSPARENT = (Number, str, slice, EllipsisType, NoneType, FunctionType, torch.nn.Module, *_TORCH_VALUES)
_PROPERTIES = ("__get__", "__set__")
_FROM_PYTHON = ("tensor", "as_tensor", "asarray")
_TO_PYTHON = {*EXPORTS, "__bool__", "__index__"}
PIECES = ("split", "chunk", "unbind", "tensor_split", "__iter__")
"""The number of tensors that these calls return depends on a size."""
_SIZES = ("shape", "size", "__len__", "numel", *PIECES)


class ReplayError(Exception):
    """A call has returned another number of tensors than it did on the tape."""


class _Slot(NamedTuple):
    """Stands for a tensor of the batch, or for one that a recorded call has returned."""

    number: int
    storage: int
    is_from_batch: bool


class _Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: list[Any]
    spec: TreeSpec
    outputs: list[_Slot]
    written: set[int]
    """The storages that the call has changed in place."""
    has_grad: bool
    autocast: torch.dtype | None
    reads_array: bool
    """Whether some argument has several elements."""


class Replay(NamedTuple):
    """The recorded calls that one tensor depends on."""

    batch: Sequence[_Slot]
    calls: Sequence[_Call]
    result: _Slot
    constants: Sequence[Tensor]
    """The tensors that the calls read, and that do not come from the tape."""
    uses_batch: bool
    has_opaque_argument: bool
    """Whether a call takes an object that may hold samples, and that a replay cannot replace."""
    uses_exported_values: bool
    """Whether values from the batch became Python values before the last call on an array, which may have used them."""
    writes_constants: bool
    device_kind: str

    @property
    def factors(self) -> frozenset[float]:
        """The Python numbers by which the calls scale or fill an array. One of them may be the batch size."""
        calls = [
            each
            for each in self.calls
            if (name := each.name.strip("_")) in _FILLS or (name in _SCALINGS and each.reads_array)
        ]
        numbers = ([one for one in each.arguments if type(one) in (int, float)] for each in calls)
        return frozenset(each[-1] for each in numbers if each)

    def run(self, batch: Any) -> Tensor:
        values = dict(_paired(self.batch, batch))
        for call in self.calls:
            given = [values[each] if isinstance(each, _Slot) else each for each in call.arguments]
            args, kwargs = tree_unflatten(given, call.spec)
            autocast = torch.autocast(self.device_kind, call.autocast, enabled=call.autocast is not None)
            with torch.set_grad_enabled(call.has_grad), autocast:
                values.update(_paired(call.outputs, call.function(*args, **kwargs)))
        return values[self.result]


class Tape(TorchFunctionMode):
    """Records how to compute each tensor from ``batch``, from `start` until `stop`, and traces the same calls."""

    def __init__(self, batch: Any, device_kind: str) -> None:
        super().__init__()
        self._tracer = Tracer(_WHOLE_STACK)
        self.operations = self._tracer.operations
        self._mode: TorchFunctionMode = self
        """Inside a call that is a single entry, this is the tracer alone."""
        self.has_read_sizes = False
        """Whether the loop has used the size of a tensor that comes from the batch."""
        self._kind, self._slots, self._count = device_kind, WeakIdKeyDictionary(), 0
        self._recorded: list[_Call] = []
        self._first_export: int | None = None
        self._is_started = False
        self._batch, self._unrelated_calls = self._new_slots(batch, is_from_batch=True), 0
        self._texts = {id(each): each for each in leaves(batch) if isinstance(each, str)}

    @property
    def is_full(self) -> bool:
        return len(self._recorded) + len(self.operations) > _MAX_CALLS

    def start(self) -> None:
        """Start recording. The tape goes under the user's own modes, so that their ``with`` blocks still nest."""
        with _modes() as stack:
            stack.insert(sum(isinstance(each, DeviceContext) for each in stack), self._mode)
        self._is_started = True

    def stop(self) -> None:
        with _modes() as stack:
            stack[:] = [each for each in stack if each is not self._mode]
        self._is_started = False

    def call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call ``function``, and record that as one entry."""
        if self._mode is not self or not self._is_started or self.is_full:
            return function(*args, **kwargs)

        def run() -> Any:
            self._switch_to(self._tracer)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch_to(self)

        return self._record_call(name, function, args, kwargs, run)

    def replay_of(self, tensor: Tensor) -> Replay | None:
        """Return the calls that ``tensor`` depends on, or ``None`` if it does not come from the tape."""
        if self.is_full or (result := self._slots.get(tensor)) is None:
            return None
        needed, storages, calls, constants, last_array = {result}, {result.storage}, list[_Call](), {}, -1
        for index, call in reversed(list(enumerate(self._recorded))):
            if not (needed.isdisjoint(call.outputs) and storages.isdisjoint(call.written)):
                calls.append(call)
                needed.update(slots := [each for each in call.arguments if isinstance(each, _Slot)])
                storages.update(each.storage for each in slots)
                constants.update({id(each): each for each in call.arguments if isinstance(each, Tensor)})
                last_array = max(last_array, index if call.reads_array else -1)
        written = {storage for each in calls for storage in each.written}
        return Replay(
            self._batch,
            calls[::-1],
            result,
            list(constants.values()),
            uses_batch=not needed.isdisjoint(self._batch),
            has_opaque_argument=any(
                id(each) in self._texts or not isinstance(each, (_Slot, *_TRANSPARENT))
                for call in calls
                for each in call.arguments
            ),
            uses_exported_values=self._first_export is not None and self._first_export <= last_array,
            writes_constants=any(_storage(each) in written for each in constants.values()),
            device_kind=self._kind,
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or self.is_full:
            return func(*args, **(kwargs or {}))
        trace = self._tracer.__torch_function__
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        slot = self._slots.get(first) if isinstance(first, Tensor) else None
        if name in _PROPERTIES:
            if slot is None:
                return func(*args)  # Optimizers use the properties of thousands of parameters.
            name = getattr(func.__self__, "__name__", name)  # type: ignore[attr-defined]
        if slot and slot.is_from_batch:
            self.has_read_sizes |= name in _SIZES
            if name in _TO_PYTHON and self._first_export is None and not (first.requires_grad and first.numel() == 1):  # type: ignore[union-attr]
                self._first_export = len(self._recorded)
        if name in _FROM_PYTHON and not isinstance(first, Tensor):
            return trace(func, types, args, kwargs)  # Its result becomes a constant, which the ranks compare.
        return self._record_call(name, func, args, kwargs or {}, lambda: trace(func, types, args, kwargs))

    def _switch_to(self, mode: TorchFunctionMode) -> None:
        with _modes() as stack:
            stack[:] = [mode if each is self._mode else each for each in stack]
        self._mode = mode

    def _record_call(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        with torch._C.DisableTorchFunction():
            given, spec = tree_flatten((args, kwargs))
            tensors = [(each, _version(each)) for each in given if isinstance(each, Tensor)]
            arguments = [self._slots.get(each, each) if isinstance(each, Tensor) else each for each in given]
        is_from_batch = any(isinstance(each, _Slot) and each.is_from_batch for each in arguments)
        if not (is_from_batch or torch.is_grad_enabled()):
            self._unrelated_calls += 1
            if self._unrelated_calls > _MAX_UNRELATED_CALLS:
                return function(*args, **kwargs)
        output = run()
        with torch._C.DisableTorchFunction():
            written = {_storage(each) for each, version in tensors if _version(each) != version}
            # A constant that is returned unchanged, as by `to`, stays a constant.
            is_constant = any(output is each for each in arguments) and not written
            outputs = [] if is_constant else self._new_slots(output, is_from_batch)
            reads_array = any(each.numel() > 1 for each, _ in tensors)
        if outputs or written:
            autocast = torch.get_autocast_dtype(self._kind) if torch.is_autocast_enabled(self._kind) else None
            call = _Call(
                name, function, arguments, spec, outputs, written, torch.is_grad_enabled(), autocast, reads_array
            )
            self._recorded.append(call)
        return output

    def _new_slots(self, value: Any, is_from_batch: bool) -> list[_Slot]:
        slots = []
        for tensor in _tensors(value):
            self._count += 1
            self._slots[tensor] = slot = _Slot(self._count, _storage(tensor), is_from_batch)
            slots.append(slot)
        return slots


def _paired(slots: Sequence[_Slot], value: Any) -> Iterator[tuple[_Slot, Tensor]]:
    if len(tensors := _tensors(value)) != len(slots) and slots:
        raise ReplayError(f"a call returned {len(tensors)} tensors, and not {len(slots)}")
    return zip(slots, tensors, strict=False)


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [each for each in leaves(value) if isinstance(each, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def _modes() -> Iterator[list[Any]]:
    """Yield this thread's torch function modes, from the bottom, and put them back as the block leaves the list."""
    stack = [_pop_mode() for _ in _get_current_function_mode_stack()][::-1]
    yield stack
    for each in stack:
        _push_mode(each)
