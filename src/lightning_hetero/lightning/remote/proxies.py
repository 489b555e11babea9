"""A worker's proxies for what stays on the driver: the loggers, and the disk that holds the checkpoints."""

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

_CACHED = ("name", "version", "save_dir", "log_dir", "root_dir", "group_separator")
_KEPT_ROWS = 256


class ByReference(NamedTuple):
    """Wraps an argument so that the driver uses its own object, and not a copy of this worker's."""

    value: Any

    def __reduce__(self) -> Any:
        """Pickle the object by value if the call created it, since the driver then has none."""
        return operator.getitem, ([self.value], 0)


class Proxy:
    """Forwards attribute access and calls to an object on the driver. Plain values come back as copies."""

    def __init__(self, link: DriverConnection, handle: ObjectHandle) -> None:
        vars(self).update(_link=link, _handle=handle)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self._to_proxy(self._link.ask("get", self, name))
        if isinstance(value, Proxy) and value._handle.is_callable:
            vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("call_method", self, "__setattr__", (name, value), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._to_proxy(self._link.ask("call", self, args, kwargs))

    def __getitem__(self, key: Any) -> Any:
        return self._call_special("__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._call_special("__setitem__", key, value)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._call_special("__iter__")
        while True:
            try:
                yield iterator._call_special("__next__")
            except StopIteration:
                return

    def __enter__(self) -> Any:
        return self._call_special("__enter__")

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self._call_special("__exit__", kind, error, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A spawned loader worker may get a pickle of the whole Trainer, and has no connection to the driver.
        return NullObject, ()

    def __deepcopy__(self, memo: Any) -> "Proxy":
        return self

    def _call_special(self, name: str, *args: Any) -> Any:
        return self._to_proxy(self._link.ask("get", self, name))(*args)

    def _to_proxy(self, value: Any) -> Any:
        return Proxy(self._link, value) if isinstance(value, ObjectHandle) else value


class NullObject:
    """Ignores every call, as Lightning's loggers do on ranks other than 0."""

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
    """A proxy that passes ``isinstance`` checks for the logger's class. Only rank 0's calls reach the logger."""

    def __init__(
        self, link: DriverConnection, handle: ObjectHandle, kind: type, is_rank_zero: Callable[[], bool]
    ) -> None:
        super().__init__(link, handle)
        vars(self).update(_kind=kind, _is_rank_zero=is_rank_zero, _rows=deque(maxlen=_KEPT_ROWS))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if not self._is_rank_zero() and (name == "experiment" or callable(getattr(self._kind, name, None))):
            if name.startswith("__") or not hasattr(self._kind, name):
                raise AttributeError(name)
            return NullObject()
        if name == "save":
            return lambda *args, **kwargs: self._link.tell("call_method", self, name, args, kwargs)
        value = super().__getattr__(name)
        if name in _CACHED:
            vars(self)[name] = value
        return value

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        """Send a row from rank 0. Other ranks keep their latest rows, in case rank 0 is lost before it sends them."""
        given = dict(zip(("metrics", "step"), args, strict=False)) | kwargs
        metrics = given.get("metrics", {})
        row_key = (given.get("step"), tuple(metrics))
        if self._is_rank_zero():
            self._link.tell("log_metrics", self, row_key, args, kwargs)
        elif all(isinstance(each, int | float) for each in metrics.values()):
            self._rows.append((row_key, *copy.deepcopy((args, kwargs))))

    def log_missed(self) -> None:
        """If this worker has become rank 0, send the rows that it kept, so that the driver can log any it lacks."""
        if self._is_rank_zero() and self._rows:
            self._link.tell("log_missed", self, list(self._rows))
            self._rows.clear()

    def after_save_checkpoint(self, callback: Any) -> None:
        """Call the logger's hook with the callback's current paths, from which the logger finds the files."""
        real = callback.state_dict.__self__
        paths = {name: value for name, value in vars(real).items() if name in real.state_dict()}
        self._link.ask("after_save_checkpoint", self, ByReference(real), paths)

    def log_graph(self, model: Any, *args: Any, **kwargs: Any) -> None:
        # The model goes by reference, since Lightning calls this in every run and most loggers ignore it.
        if self._is_rank_zero():
            self._link.ask("call_method", self, "log_graph", (ByReference(model), *args), kwargs)

    def finalize(self, status: str) -> None:
        # After a failure, the driver's own Trainer finalizes the logger.
        if self._is_rank_zero() and status != "failed":
            self._link.ask("call_method", self, "finalize", (status,), {})


class DriverCheckpointIO:
    """Replaces the Trainer's ``CheckpointIO`` on a worker, and reads and writes checkpoints on the driver.

    Args:
        stock: Whether the plugin is Lightning's own, whose files can be sent as they are written. Any other plugin
            gets the whole checkpoint, on the driver.
    """

    def __init__(self, link: DriverConnection, handle: ObjectHandle, stock: bool) -> None:
        self._link, self._plugin, self._stock = link, Proxy(link, handle), stock

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if self._stock and storage_options is None:
            upload(self._link, str(path), checkpoint)
        else:
            self._call("save_checkpoint", checkpoint, path, storage_options=storage_options)
        self._link.ask("note_checkpoint", str(path), "optimizer_states" in checkpoint)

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
            load = partial(checkpoints.load, copy.name, weights_only)
            return checkpoints.read(path, load, Path(copy.name))

    def remove_checkpoint(self, path: Any) -> None:
        self._call("remove_checkpoint", path)

    def teardown(self) -> None:
        """Do nothing, since the driver tears the plugin down, once."""

    def __reduce__(self) -> Any:
        return NullObject, ()

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._link.ask("call_method", self._plugin, name, args, kwargs)


def upload(link: DriverConnection, path: str | None, value: Any) -> None:
    """Run ``torch.save`` onto the driver's disk. Tensors are saved as CPU tensors, since the driver may have no GPU."""
    file = _Upload(link, link.ask("open_to_write", path))
    with patches.save_as_cpu_tensors():
        torch.save(value, file)  # type: ignore[arg-type]
    file.close()


class _Upload:
    """A writable file that sends its bytes to the driver in chunks."""

    def __init__(self, link: DriverConnection, number: int) -> None:
        self._link, self._number, self._buffer = link, number, bytearray()
        self._error: BaseException | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), CHUNK_BYTES):
            self._buffer += view[start : start + CHUNK_BYTES]
            if len(self._buffer) >= CHUNK_BYTES:
                self.flush()
        return len(view)

    def flush(self) -> None:
        buffer, self._buffer = self._buffer, bytearray()
        try:
            if not self._error:
                self._link.tell("write", self._number, buffer)
        except OSError as error:
            self._error = error  # torch's writer would put an error of its own in its place.

    def close(self) -> None:
        self.flush()
        if self._error:
            raise self._error
        self._link.ask("close", self._number)


def key_of(value: Any) -> Any:
    """Return the key by which the driver finds a proxy's real object, or ``None`` if ``value`` is not a proxy."""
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
