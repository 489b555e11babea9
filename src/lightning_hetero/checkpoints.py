"""Checkpoint files, and the one key in them that is ours. `docs/checkpoints.md` gives its format."""

import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

KEY = "hetero"
VERSION = 1


def write_whole(path: str | Path, write: Callable[[str], None]) -> None:
    """Have ``write`` make a file that replaces ``path`` only once it is complete."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        write(str(partial))
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | Path, load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Load a checkpoint, and refuse one that is cut short or too new."""
    try:
        checkpoint = load()
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        if os.path.isfile(path) and os.access(path, os.R_OK) and not zipfile.is_zipfile(path):
            raise ValueError(
                f"The checkpoint {path} is truncated or damaged ({os.path.getsize(path)} bytes). "
                "Copy it again, or resume from an earlier one."
            ) from error
        raise
    if (version := checkpoint.get(KEY, {}).get("version", VERSION)) > VERSION:
        raise ValueError(
            f"The checkpoint {path} has hetero format {version}, and this release reads up to {VERSION}. "
            "Upgrade lightning-hetero."
        )
    return checkpoint
