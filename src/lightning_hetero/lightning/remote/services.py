"""The services that the driver gives its workers during a call: access to its loggers and its disk."""

import io
import itertools
import os
import tempfile
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Number
from pathlib import PurePath
from typing import IO, Any

import fsspec
import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lightning_hetero.elastic import checkpoints
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.recording import record_folder
from lightning_hetero.monitor.record import Line, RecordWriter
from lightning_hetero.remote.messages import ObjectHandle

_REMEMBERED_ROWS = 1024
_VALUES = (type(None), Number, str, bytes, PurePath, torch.Tensor, np.ndarray)


class DriverServices:
    """The methods that workers call by name. On exit, this context manager discards their unfinished files."""

    def __init__(self, trainer: Trainer) -> None:
        self.lent: list[Any] = []
        self.caller = 0
        """The worker whose call is being answered."""
        self.optimizers: IO[bytes] | None = None
        self.checkpoints: list[str] = []
        """The paths of the whole checkpoints that the workers have saved, with the latest last."""
        self._may_restart = True
        self.first_checkpoint: str | None = None
        """The checkpoint that the call has resumed from."""
        self._record = RecordWriter(partial(record_folder, trainer))
        self._numbers: dict[int, int] = {}
        self._trainer = trainer
        self._files: dict[int, tuple[IO[bytes], ExitStack, int]] = {}
        self._file_numbers = itertools.count()
        self._logged: deque[Any] = deque(maxlen=_REMEMBERED_ROWS)
        self._repeats: Counter[Any] = Counter()

    def __enter__(self) -> "DriverServices":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._record.end(error, self._trainer.state.fn == "fit")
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

    def after_save_checkpoint(self, logger: Any, callback: Any, state: dict[str, Any]) -> None:
        vars(callback).update(state)
        logger.after_save_checkpoint(weakref.proxy(callback))

    def find_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        path = patches.find_checkpoint(self._trainer, *args, **kwargs)
        self.first_checkpoint = self.first_checkpoint or (path and str(path))
        return path

    def note_checkpoint(self, path: str, is_whole: bool) -> None:
        """Note that a checkpoint has been saved, which may have replaced an earlier one."""
        self.checkpoints = [each for each in self.checkpoints if each != path] + [path] * is_whole
        self._may_restart |= is_whole

    def take_restart_checkpoint(self) -> str | None:
        """Return `last_checkpoint`, or ``None`` if none was saved since the last restart, to avoid an endless loop."""
        may_restart, self._may_restart = self._may_restart, False
        return self.last_checkpoint() if may_restart else None

    def last_checkpoint(self) -> str | None:
        """Return the latest checkpoint that the fit can resume from, if one still exists."""
        paths = filter(None, [*reversed(self.checkpoints), self.first_checkpoint])
        return next((each for each in paths if fsspec.core.url_to_fs(each)[0].exists(each)), None)

    def file_system(self, path: str) -> ObjectHandle:
        return self.lend(fsspec.core.url_to_fs(path)[0])

    def link_checkpoint(self, target: str, link: str) -> None:
        patches.link_checkpoint(self._trainer, target, link)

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


class SavedOptimizerState:
    """Reads the optimizers' and schedulers' part of a checkpoint, as the last fit left it."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        if file is not None:
            weakref.finalize(self, file.close)

    def __call__(self) -> dict[str, Any]:
        if self._file is None:
            raise RuntimeError("The optimizers' state did not come back from the workers. Pass weights_only=True.")
        self._file.seek(0, io.SEEK_SET)
        state: dict[str, Any] = torch.load(self._file, weights_only=False)
        return state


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
