"""A worker's stand-ins for what stays on the driver: the loggers, and the checkpoints' disk."""

import copy
import operator
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_hetero.base.serialization import CHUNK_BYTES
from lightning_hetero.elastic import checkpoints
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.remote.messages import ObjectHandle
from lightning_hetero.remote.worker.connection import DriverConnection

_STEADY = ("name", "version", "save_dir", "log_dir", "root_dir", "group_separator")
_KEPT_ROWS = 256


class ByReference(NamedTuple):
    """As an argument, the driver's own object and not a copy of this worker's."""

    anchor: Any

    def __reduce__(self) -> Any:
        """For an object that the run made, of which the driver has none."""
        return operator.getitem, ([self.anchor], 0)


class Proxy:
    """Reads, writes and calls go to the driver's object. Plain values come back as copies."""

    def __init__(self, link: DriverConnection, handle: ObjectHandle) -> None:
        vars(self).update(_link=link, _handle=handle)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self._taken(self._link.ask("get", self, name))
        if isinstance(value, Proxy) and value._handle.is_callable:
            vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("call_method", self, "__setattr__", (name, value), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._taken(self._link.ask("call", self, args, kwargs))

    def __getitem__(self, key: Any) -> Any:
        return self._special("__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._special("__setitem__", key, value)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._special("__iter__")
        while True:
            try:
                yield iterator._special("__next__")
            except StopIteration:
                return

    def __enter__(self) -> Any:
        return self._special("__enter__")

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self._special("__exit__", kind, error, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A spawned loader worker may get a pickle of the whole Trainer, and has no line to the driver.
        return NullObject, ()

    def __deepcopy__(self, memo: Any) -> "Proxy":
        return self

    def _special(self, name: str, *args: Any) -> Any:
        return self._taken(self._link.ask("get", self, name))(*args)

    def _taken(self, value: Any) -> Any:
        return Proxy(self._link, value) if isinstance(value, ObjectHandle) else value


class NullObject:
    """Takes any call, as Lightning's loggers do on ranks other than 0."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getitem__(self, key: Any) -> "NullObject":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class LoggerProxy(Proxy):
    """It passes for the logger's own class. Only rank 0's calls reach the logger."""

    def __init__(self, link: DriverConnection, handle: ObjectHandle, kind: type, is_first: Callable[[], bool]) -> None:
        super().__init__(link, handle)
        vars(self).update(_kind=kind, _is_first=is_first, _rows=deque(maxlen=_KEPT_ROWS))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if not self._is_first() and (name == "experiment" or callable(getattr(self._kind, name, None))):
            if name.startswith("__") or not hasattr(self._kind, name):
                raise AttributeError(name)
            return NullObject()
        if name == "save":
            return lambda *args, **kwargs: self._link.tell("call_method", self, name, args, kwargs)
        value = super().__getattr__(name)
        if name in _STEADY:
            vars(self)[name] = value
        return value

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        """The other ranks keep their latest rows, in case rank 0 is lost before it has sent its own."""
        given = dict(zip(("metrics", "step"), args, strict=False)) | kwargs
        metrics = given.get("metrics", {})
        mark = (given.get("step"), tuple(metrics))
        if self._is_first():
            self._link.tell("log_metrics", self, mark, args, kwargs)
        elif all(isinstance(each, int | float) for each in metrics.values()):
            self._rows.append((mark, *copy.deepcopy((args, kwargs))))

    def log_missed(self) -> None:
        if self._is_first() and self._rows:
            self._link.tell("log_missed", self, list(self._rows))
            self._rows.clear()

    def after_save_checkpoint(self, callback: Any) -> None:
        """The logger reads the callback's paths, and then the files."""
        real = callback.state_dict.__self__
        paths = {name: value for name, value in vars(real).items() if name in real.state_dict()}
        self._link.ask("after_save_checkpoint", self, ByReference(real), paths)

    def log_graph(self, model: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning calls it at the start of every run, and most loggers ignore it.
        if self._is_first():
            self._link.ask("call_method", self, "log_graph", (ByReference(model), *args), kwargs)

    def finalize(self, status: str) -> None:
        # After a failure, the driver's own Trainer says so.
        if self._is_first() and status != "failed":
            self._link.ask("call_method", self, "finalize", (status,), {})


class DriverCheckpointIO:
    """In place of the Trainer's ``CheckpointIO``.

    Args:
        stock: Whether that is Lightning's own, whose files can be sent as they are written. Any other gets the
            whole checkpoint, on the driver.
    """

    def __init__(self, link: DriverConnection, handle: ObjectHandle, stock: bool) -> None:
        self._link, self._plugin, self._stock = link, Proxy(link, handle), stock

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if self._stock and storage_options is None:
            upload(self._link, str(path), checkpoint)
        else:
            self._call("save_checkpoint", checkpoint, path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, weights_only: bool | None = None, **options: Any) -> Any:
        if not self._stock or str(path).startswith("http"):
            given = options if weights_only is None else options | {"weights_only": weights_only}
            return self._call("load_checkpoint", path, **given)
        file = self._link.ask("open_to_read", str(path))
        with tempfile.NamedTemporaryFile() as copy:
            while data := self._link.ask("read", file, CHUNK_BYTES):
                copy.write(data)
            copy.flush()
            self._link.ask("close", file)
            load = partial(torch.load, copy.name, map_location="cpu", weights_only=weights_only)
            return checkpoints.read(path, load, Path(copy.name))

    def remove_checkpoint(self, path: Any) -> None:
        self._call("remove_checkpoint", path)

    def teardown(self) -> None:
        """The driver does it, once."""

    def __reduce__(self) -> Any:
        return NullObject, ()

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._link.ask("call_method", self._plugin, name, args, kwargs)


def upload(link: DriverConnection, path: str | None, value: Any) -> None:
    """``torch.save`` to the driver's disk, with every tensor marked as the CPU's: the driver may have no GPU."""
    file = _Upload(link, link.ask("open_to_write", path))
    with patches.save_as_cpu_tensors():
        torch.save(value, file)  # type: ignore[arg-type]
    file.close()


class _Upload:
    def __init__(self, link: DriverConnection, number: int) -> None:
        self._link, self._number, self._held = link, number, bytearray()
        self._error: BaseException | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), CHUNK_BYTES):
            self._held += view[start : start + CHUNK_BYTES]
            if len(self._held) >= CHUNK_BYTES:
                self.flush()
        return len(view)

    def flush(self) -> None:
        held, self._held = self._held, bytearray()
        try:
            if not self._error:
                self._link.tell("write", self._number, held)
        except OSError as error:
            self._error = error  # torch's writer would put an error of its own in its place.

    def close(self) -> None:
        self.flush()
        if self._error:
            raise self._error
        self._link.ask("close", self._number)


def key_of(value: Any) -> Any:
    """For a stand-in, how the driver finds the object itself."""
    return ("lent", vars(value)["_handle"].number) if issubclass(type(value), Proxy) else None


@contextmanager
def drivers_files(trainer: Trainer, link: DriverConnection) -> Iterator[None]:
    """Have ``ModelCheckpoint`` look at the driver's disk."""

    def link_checkpoint(target: str, name: str) -> None:
        link.ask("link_checkpoint", target, name)

    with patches.redirected_files(
        trainer, lambda path: Proxy(link, link.ask("file_system", str(path))), link_checkpoint
    ):
        yield
