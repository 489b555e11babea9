"""The services that the driver gives its workers during a call: access to its loggers and its disk."""

import itertools
import os
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Number
from pathlib import Path, PurePath
from typing import IO, Any, Self

import fsspec
import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lightning_hetero.elastic import checkpoints
from lightning_hetero.monitor.record import Line, RecordWriter
from lightning_hetero.remote.messages import ObjectHandle

_REMEMBERED_ROWS = 1024
_VALUES = (type(None), Number, str, bytes, PurePath, torch.Tensor, np.ndarray)


class DriverServices:
    """The methods that workers call by name. On exit, this context manager discards their unfinished files.

    Args:
        record_folder: Returns the folder for the run's record.
        is_fit: Whether the call trains.
    """

    def __init__(self, record_folder: Callable[[], Path | None], is_fit: bool) -> None:
        self.is_fit = is_fit
        self.lent: list[Any] = []
        self.caller = 0
        """The worker whose call is being answered."""
        self.optimizers: IO[bytes] | None = None
        self.checkpoints: list[str] = []
        """The paths of the whole checkpoints that the workers have saved, with the latest last."""
        self._record = RecordWriter(record_folder)
        self._numbers: dict[int, int] = {}
        self._files: dict[int, tuple[IO[bytes], ExitStack, int]] = {}
        self._file_numbers = itertools.count()
        self._logged: deque[Any] = deque(maxlen=_REMEMBERED_ROWS)
        self._repeats: Counter[Any] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._record.end(error, self.is_fit)
        for worker in {owner for *_, owner in self._files.values()}:
            self.discard_files(worker)

    def discard_files(self, worker: int) -> None:
        for number in [number for number, (*_, owner) in self._files.items() if owner == worker]:
            self._files.pop(number)[1].__exit__(EOFError, EOFError(), None)

    def lend(self, value: Any) -> ObjectHandle:
        """Return a handle by which workers can use ``value``, which stays on the driver."""
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.lent)
            self.lent.append(value)
        return ObjectHandle(self._numbers[id(value)], callable(value))

    def answer(self) -> None:
        """Do nothing. Once a worker has this reply, all of its earlier calls have finished too."""

    def get(self, owner: Any, name: str) -> Any:
        return self._value_or_handle(getattr(owner, name))

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self._value_or_handle(function(*args, **kwargs))

    def call_method(self, owner: Any, name: str, args: Any, kwargs: Any) -> Any:
        return getattr(owner, name)(*args, **kwargs)

    def log_metrics(self, logger: Any, row_key: Any, args: Any, kwargs: Any) -> None:
        """Log a row, unless it was already logged before the call restarted."""
        if self._repeats[row := (id(logger), row_key)] > 0:
            self._repeats[row] -= 1
        else:
            self._logged.append(row)
            logger.log_metrics(*args, **kwargs)

    def add_to_record(self, line: Line) -> None:
        self._record.add(line)

    def note_restart(self) -> None:
        """Note that the call restarts, so the rows that have been logged will be sent again."""
        self._repeats = Counter(self._logged)

    def log_missed(self, logger: Any, rows: list[tuple[Any, Any, Any]]) -> None:
        """Given a new rank 0's latest rows, log those after the last one that the old rank 0 delivered."""
        seen = [index for index, (row_key, *_) in enumerate(rows) if (id(logger), row_key) in self._logged]
        if seen or not any(owner == id(logger) for owner, _ in self._logged):
            for row in rows[max(seen, default=-1) + 1 :]:
                self.log_metrics(logger, *row)

    def note_checkpoint(self, path: str, is_whole: bool) -> None:
        """Note that a checkpoint has been saved, which may have replaced an earlier one."""
        self.checkpoints = [each for each in self.checkpoints if each != path] + [path] * is_whole

    def open_to_write(self, path: str | None) -> int:
        """Open a checkpoint, or with no path a temporary file for the optimizers' state, and return its number."""
        stack = ExitStack()
        return self._register_file(
            stack.enter_context(self._optimizer_file() if path is None else _open_atomic(path)), stack
        )

    def open_to_read(self, path: str) -> int:
        system, name = fsspec.core.url_to_fs(path)
        if not system.exists(name):
            raise FileNotFoundError(f"Checkpoint file not found: {path}")
        stack = ExitStack()
        return self._register_file(stack.enter_context(system.open(name, "rb")), stack)

    def read(self, file: int, size: int) -> bytes:
        return self._files[file][0].read(size)

    def write(self, file: int, data: bytes) -> None:
        if file in self._files:
            try:
                self._files[file][0].write(data)
            except OSError as error:
                self._files.pop(file)[1].__exit__(type(error), error, None)
                raise

    def close(self, file: int) -> None:
        self._files.pop(file)[1].close()

    def _register_file(self, file: IO[bytes], stack: ExitStack) -> int:
        self._files[number := next(self._file_numbers)] = (file, stack, self.caller)
        return number

    @contextmanager
    def _optimizer_file(self) -> Iterator[IO[bytes]]:
        # The state goes to disk, since Adam's is twice the size of the model.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        yield file
        self.optimizers = file

    def _value_or_handle(self, value: Any) -> Any:
        return value if all(isinstance(leaf, _VALUES) for leaf in tree_leaves(value)) else self.lend(value)


@contextmanager
def _open_atomic(path: str) -> Iterator[IO[bytes]]:
    """Open a file for writing that appears at ``path`` only once it is complete."""
    system, name = fsspec.core.url_to_fs(path)
    system.makedirs(os.path.dirname(name), exist_ok=True)
    if "://" in path:
        with system.transaction, system.open(name, "wb") as file:
            yield file
    else:
        with checkpoints.atomic_write(name) as unfinished, unfinished.open("wb") as file:
            yield file
