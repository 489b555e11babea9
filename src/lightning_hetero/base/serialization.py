"""Pickling: compact messages, and payloads whose tensors and arrays are not copied but travel in pieces."""

import copyreg
import ctypes
import hashlib
import io
import pickle
import struct
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle
import torch

from lightning_hetero.base import tree

PIECE = 4 << 20
_ATOMS = (type(None), bool, int, str)
_COUNT = struct.Struct("<Q")

Key = Callable[[Any], Any]
"""For an object that both sides already have, how the other side finds it. Otherwise ``None``."""


class Payload(NamedTuple):
    pickled: bytes
    buffers: Sequence[Any]

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.pickled)
        for buffer in self.buffers:
            digest.update(buffer)
        return digest.digest()

    def pieces(self) -> Iterator[bytes]:
        parts = [memoryview(part).cast("B") for part in (self.pickled, *self.buffers)]
        piece = bytearray(b"".join(map(_COUNT.pack, (len(parts), *map(len, parts)))))
        for part in parts:
            for start in range(0, len(part), PIECE):
                piece += part[start : start + PIECE]
                if len(piece) >= PIECE:
                    yield bytes(piece)
                    piece.clear()
        if piece:
            yield bytes(piece)


class PayloadReader:
    """Puts payloads together from their `Payload.pieces`. Their tensors own the memory that is filled here."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._unfilled: deque[memoryview] = deque()

    def feed(self, piece: bytes) -> Payload | None:
        """Take the next piece, and return the payload if that completes it."""
        rest = memoryview(piece)
        if not self._parts:
            end = (_COUNT.unpack_from(rest)[0] + 1) * _COUNT.size
            _, first, *sizes = (count for (count,) in _COUNT.iter_unpack(rest[:end]))
            self._parts, rest = [bytearray(first), *(_window(torch.UntypedStorage(size)) for size in sizes)], rest[end:]
            self._unfilled = deque(memoryview(part).cast("B") for part in self._parts if len(part))
        while rest:
            count = min(len(rest), len(target := self._unfilled.popleft()))
            target[:count], rest = rest[:count], rest[count:]
            if count < len(target):
                self._unfilled.appendleft(target[count:])
        if self._unfilled:
            return None
        (pickled, *buffers), self._parts = self._parts, []
        return Payload(bytes(pickled), buffers)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The package's pickler. Tensors arrive on the CPU, and what cannot be imported travels by value.

    Args:
        compact: Whether this is a small message to a process that runs the same script. A tensor then brings only
            its own elements, and the script's classes go by name. Otherwise views and tied weights still share their
            memory, which travels outside the pickle.
    """

    def __init__(self, key: Key | None = None, compact: bool = False) -> None:
        self._file, self._compact = io.BytesIO(), compact
        # cloudpickle's own table is a ChainMap, which is looked up in Python for every object.
        self.dispatch_table = {**copyreg.dispatch_table, **self._dispatch_table}
        self._buffers: list[memoryview] = []
        if key is not None:
            self.persistent_id = key
        buffers = self._buffers
        super().__init__(
            self._file, protocol=5, buffer_callback=None if compact else lambda buffer: buffers.append(buffer.raw())
        )
        self.copied: list[Any] = []
        """The classes and functions that went by value, such as a notebook's."""
        self.packages: set[str] = set()
        """Those of the others."""

    def pack(self, *values: Any) -> Payload:
        for value in values:
            self.dump(value)
        return Payload(self._file.getvalue(), self._buffers)

    def reducer_override(self, obj: Any) -> Any:
        if self._compact and _is_dense(obj):
            flat = obj.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
            return _tensor, (flat.view(torch.uint8).numpy().tobytes(), obj.dtype, tuple(obj.shape))
        if self._compact and (
            not isinstance(obj, torch.Tensor | torch.TypedStorage | torch.UntypedStorage | type | types.FunctionType)
            or _is_importable(obj)
        ):
            return NotImplemented
        if isinstance(obj, torch.TypedStorage):
            return _typed, (obj._untyped_storage, obj.dtype)
        if isinstance(obj, torch.UntypedStorage):
            window = _window(obj.cpu())
            return _storage, (bytes(window) if self._compact else pickle.PickleBuffer(window),)
        if isinstance(obj, torch.Tensor) and not (obj.is_cpu or obj.is_meta):
            on_host = obj.detach().cpu()
            return (torch.nn.Parameter, (on_host, obj.requires_grad)) if _is_parameter(obj) else (_same, (on_host,))
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType and obj.__name__ in sys.modules:
            return import_module, (obj.__name__,)  # Such as `torch.backends.cudnn`, which cloudpickle refuses.
        reduced = super().reducer_override(obj)
        if isinstance(obj, type | types.FunctionType):
            if reduced is NotImplemented:
                self.packages.add(str(obj.__module__).partition(".")[0])
            else:
                self.copied.append(obj)
        return reduced


def dumps(value: Any) -> bytes:
    """Return a compact pickle of ``value``, for ``pickle.loads``."""
    return Pickler(compact=True).pack(value).pickled


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def pack(value: Any, key: Key | None = None) -> Payload:
    return Pickler(key).pack(value)


def unpacker(
    payload: Payload, find: Callable[[Any], Any] | None = None, missing: list[Exception] | None = None
) -> Callable[[], Any]:
    """Each call of the result gives the next value.

    Args:
        missing: If given, it gets the error for each class that cannot be imported, and a blank takes its place.
    """

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            assert find is not None
            return find(key)

        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError) as error:
                if missing is None:
                    raise
                missing.append(error)
                return _MissingClass

    return Unpickler(io.BytesIO(payload.pickled), buffers=payload.buffers).load


class _MissingClass:
    def _take(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = _take


def is_missing(value: Any) -> bool:
    return value is _MissingClass or isinstance(value, _MissingClass)


def holds(value: Any, wanted: Callable[[Any], Any]) -> bool:
    """Whether ``value``, as far as it can be pickled, has a part that is ``wanted``."""
    found = []

    def key(each: Any) -> Any:
        if wanted(each):
            found.append(each)
        return 0 if found else None

    with suppress(Exception):
        pack(value, key)
    return bool(found)


def culprit(roots: Mapping[str, Any], key: Key | None = None) -> str | None:
    """The path to a part of ``roots`` that cannot be pickled, with its type."""
    found, seen = None, set[int]()
    parts = list(roots.items())
    while True:
        for path, part in parts:
            if id(part) not in seen and not _packs(part, key, seen):
                seen.add(id(part))
                found = f"{path}, a {type(part).__module__}.{type(part).__qualname__}".replace("builtins.", "")
                parts = [(path + step, inner) for step, inner in _insides(part)]
                break
        else:
            return found


def _packs(value: Any, key: Key | None, outer: set[int]) -> bool:
    try:
        # A reference back to what holds it is no fault of its own.
        pack(value, lambda each: 0 if id(each) in outer else key(each) if key else None)
    except Exception:
        return False
    return True


def _insides(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
        used |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        return [(f", which uses {name}", inner) for name, inner in used.items()]
    classes = value.__bases__ if isinstance(value, type) else (type(value),)
    return [*tree.labelled_children(value), *(("", each) for each in classes)]


def _is_dense(obj: Any) -> bool:
    return (
        isinstance(obj, torch.Tensor) and obj.layout == torch.strided and (type(obj) is torch.Tensor or not obj.is_cpu)
    )


def _is_importable(obj: Any) -> bool:
    """Whether ``obj`` is a class or function that its module, even the main script, holds under its name."""
    if not isinstance(obj, type | types.FunctionType):
        return False
    return vars(sys.modules.get(obj.__module__, sys)).get(obj.__qualname__) is obj


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(data).view(dtype).reshape(shape).clone() if data else torch.empty(shape, dtype=dtype)


def _window(storage: torch.UntypedStorage) -> Any:
    """The storage's bytes. Going through NumPy would forbid ever resizing it."""
    size = storage.nbytes()
    window: Any = (ctypes.c_ubyte * size).from_address(storage.data_ptr()) if size else (ctypes.c_ubyte * 0)()
    window.storage = storage
    return window


def _storage(window: Any) -> torch.UntypedStorage:
    if hasattr(window, "storage"):
        storage: torch.UntypedStorage = window.storage
        return storage
    return torch.tensor(bytearray(window), dtype=torch.uint8).untyped_storage()


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _same(value: Any) -> Any:
    return value


def mark(value: Any, key: Key | None = None) -> Any:
    """Equal, within a process, for as long as ``value`` is unchanged."""
    if type(value) in _ATOMS or (isinstance(value, dict | set) and not value):
        return type(value), value or None
    try:
        return pack(value, key).digest()
    except Exception:
        return id(value)
