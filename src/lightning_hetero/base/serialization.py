"""Pickling of compact messages, and of payloads whose tensors and arrays are sent in chunks without a full copy."""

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

CHUNK_BYTES = 4 << 20
_CODE = (type, types.FunctionType)
_TENSORS = (torch.Tensor, torch.TypedStorage, torch.UntypedStorage)
_ATOMS = (type(None), bool, int, str)
_COUNT = struct.Struct("<Q")

Key = Callable[[Any], Any]
"""A ``persistent_id`` function: it returns an id for an object that the receiver already has, and else ``None``."""


class Payload(NamedTuple):
    """A pickle and its out-of-band buffers, which are views of the memory of tensors and arrays."""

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

    def chunks(self) -> Iterator[bytes]:
        """Yield the payload in chunks of about `CHUNK_BYTES`. The first starts with the sizes of all its parts."""
        parts = [memoryview(part).cast("B") for part in (self.pickled, *self.buffers)]
        chunk = bytearray(b"".join(map(_COUNT.pack, (len(parts), *map(len, parts)))))
        for part in parts:
            for start in range(0, len(part), CHUNK_BYTES):
                chunk += part[start : start + CHUNK_BYTES]
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        if chunk:
            yield bytes(chunk)


class PayloadReader:
    """Reassembles payloads from their `Payload.chunks`. Unpickled tensors use the memory that is filled here."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._unfilled: deque[memoryview] = deque()

    def feed(self, chunk: bytes) -> Payload | None:
        """Add the next chunk, and return the payload if that completes it."""
        rest = memoryview(chunk)
        if not self._parts:
            end = (_COUNT.unpack_from(rest)[0] + 1) * _COUNT.size
            _, first, *sizes = (count for (count,) in _COUNT.iter_unpack(rest[:end]))
            self._parts = [bytearray(first), *(_byte_view(torch.UntypedStorage(size)) for size in sizes)]
            rest = rest[end:]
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
    """The package's pickler. Tensors are unpickled on the CPU, and what cannot be imported is pickled by value.

    Args:
        compact: Whether this is a small message to a process that runs the same script. A tensor is then pickled
            with only its own elements, and the script's classes by name. Otherwise views and tied weights still share
            their memory, which is sent outside the pickle.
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
        """The classes and functions that were pickled by value, such as a notebook's."""
        self.packages: set[str] = set()
        """The top-level packages of the classes and functions that were pickled by name."""

    def pack(self, *values: Any) -> Payload:
        for value in values:
            self.dump(value)
        return Payload(self._file.getvalue(), self._buffers)

    def reducer_override(self, obj: Any) -> Any:
        if self._compact:
            if _is_importable(obj) if isinstance(obj, _CODE) else not isinstance(obj, _TENSORS):
                return NotImplemented
            if _is_dense(obj):
                flat = obj.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
                return _rebuild_tensor, (flat.view(torch.uint8).numpy().tobytes(), obj.dtype, tuple(obj.shape))
        if isinstance(obj, torch.TypedStorage):
            return _rebuild_typed_storage, (obj._untyped_storage, obj.dtype)
        if isinstance(obj, torch.UntypedStorage):
            view = _byte_view(obj.cpu())
            return _rebuild_storage, (bytes(view) if self._compact else pickle.PickleBuffer(view),)
        if isinstance(obj, torch.Tensor) and not (obj.is_cpu or obj.is_meta):
            on_host = obj.detach().cpu()
            if isinstance(obj, torch.nn.Parameter):
                return torch.nn.Parameter, (on_host, obj.requires_grad)
            return _identity, (on_host,)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType and obj.__name__ in sys.modules:
            return import_module, (obj.__name__,)  # Such as `torch.backends.cudnn`, which cloudpickle refuses.
        reduced = super().reducer_override(obj)
        if isinstance(obj, _CODE):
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
    """Return a function that unpickles the next value of ``payload`` at each call.

    Args:
        find: Returns the object for an id that the sender's `Key` gave.
        missing: If given, it gets the error for each class that cannot be imported, and a placeholder is used instead.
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
    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = _ignore


def is_missing(value: Any) -> bool:
    """Return whether ``value`` is the placeholder that `unpacker` uses for a class that cannot be imported."""
    return value is _MissingClass or isinstance(value, _MissingClass)


def contains(value: Any, wanted: Callable[[Any], Any]) -> bool:
    """Return whether ``wanted`` accepts any object inside ``value``, as far as ``value`` can be pickled."""
    found = []

    def key(each: Any) -> Any:
        if wanted(each):
            found.append(each)
        return 0 if found else None

    with suppress(Exception):
        pack(value, key)
    return bool(found)


def find_unpicklable(roots: Mapping[str, Any], key: Key | None = None) -> str | None:
    """Return the path and type of the innermost part of ``roots`` that cannot be pickled, or ``None`` if all can."""
    found, seen = None, set[int]()
    parts = list(roots.items())
    while True:
        for path, part in parts:
            if id(part) not in seen and not _is_picklable(part, key, seen):
                seen.add(id(part))
                found = f"{path}, a {type(part).__module__}.{type(part).__qualname__}".replace("builtins.", "")
                parts = [(path + step, inner) for step, inner in _referenced_objects(part)]
                break
        else:
            return found


def _is_picklable(value: Any, key: Key | None, enclosing: set[int]) -> bool:
    try:
        # References to enclosing objects are skipped, since those are already known to fail.
        pack(value, lambda each: 0 if id(each) in enclosing else key(each) if key else None)
    except Exception:
        return False
    return True


def _referenced_objects(value: Any) -> list[tuple[str, Any]]:
    """Return the objects that are pickled with ``value``, each with its part of `find_unpicklable`'s path."""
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
    """Return whether the module of this class or function, even the main script, holds it under its name."""
    return vars(sys.modules.get(obj.__module__, sys)).get(obj.__qualname__) is obj


def _rebuild_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(data).view(dtype).reshape(shape).clone() if data else torch.empty(shape, dtype=dtype)


def _byte_view(storage: torch.UntypedStorage) -> Any:
    """Return a ctypes view of the storage's bytes. A view through NumPy would forbid ever resizing the storage."""
    size = storage.nbytes()
    view: Any = (ctypes.c_ubyte * size).from_address(storage.data_ptr()) if size else (ctypes.c_ubyte * 0)()
    view.storage = storage
    return view


def _rebuild_storage(view: Any) -> torch.UntypedStorage:
    if hasattr(view, "storage"):
        storage: torch.UntypedStorage = view.storage
        return storage
    return torch.tensor(bytearray(view), dtype=torch.uint8).untyped_storage()


def _rebuild_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _identity(value: Any) -> Any:
    return value


def content_digest(value: Any, key: Key | None = None) -> Any:
    """Return a digest that stays equal, within a process, while ``value`` is unchanged. It falls back to ``id``."""
    if type(value) in _ATOMS or (isinstance(value, dict | set) and not value):
        return type(value), value or None
    try:
        return pack(value, key).digest()
    except Exception:
        return id(value)
