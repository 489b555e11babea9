"""Writing and reading checkpoint files. `docs/checkpoints.md` gives the format of this package's key in them."""

import os
import pickle
import socket
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lightning_hetero.devices import device_for

KEY = "hetero"
VERSION = 2
_LARGE = 1 / 8


@contextmanager
def atomic_write(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write to, whose file atomically replaces ``path`` once the block has succeeded."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{socket.gethostname()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Lock ``folder`` to pick who saves after a failure, when the ranks' store may be gone. If that fails, all save."""
    import fcntl  # It is imported here so that Windows reaches the strategy's own error.

    with ExitStack() as stack:
        if "://" not in folder:
            os.makedirs(folder, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def save(checkpoint: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # torch's writer puts an error of its own in place of one such as a full disk.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def is_large(path: str | Path) -> bool:
    """Return whether a file would take so much of this machine's free memory that it should be mapped instead."""
    return os.path.isfile(path) and os.path.getsize(path) > _LARGE * device_for(torch.device("cpu")).available_memory()


def resident_bytes(checkpoint: Mapping[str, Any]) -> int:
    """Return the host memory that a loaded checkpoint's tensors take, which is none if `load` has mapped them."""
    tensors = (each for each in tree_leaves(checkpoint) if isinstance(each, torch.Tensor))
    size = sum(each.nbytes for each in set(tensors) if each.layout == torch.strided)
    return 0 if size > _LARGE * (size + device_for(torch.device("cpu")).available_memory()) else size


def load(path: str | Path, weights_only: bool | None = False) -> dict[str, Any]:
    """Load a local checkpoint onto the CPU. A rank then reads only those tensors of a large one that it uses.

    Args:
        weights_only: The default is that of Lightning 2.5, whose Trainer passes no value.
    """
    checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=weights_only, mmap=is_large(path))
    return checkpoint


def read(path: str | Path, load: Callable[[], dict[str, Any]], copy: Path | None = None) -> dict[str, Any]:
    """Load a checkpoint, or a local ``copy`` of it, and refuse one that is truncated or too new."""
    file = copy or path
    try:
        checkpoint = load()
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        if os.path.isfile(file) and os.access(file, os.R_OK) and not zipfile.is_zipfile(file):
            raise ValueError(
                f"The checkpoint {path} is truncated or damaged ({os.path.getsize(file)} bytes). "
                "Copy it again, or resume from an earlier one."
            ) from error
        raise
    if (version := checkpoint.get(KEY, {}).get("version", VERSION)) > VERSION:
        raise ValueError(
            f"The checkpoint {path} has hetero format {version}, and this release reads up to {VERSION}. "
            "Upgrade lightning-hetero."
        )
    return checkpoint
