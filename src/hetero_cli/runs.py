"""This module finds the runs whose records are in or below a folder."""

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

from hetero_cli.record import PATTERN, RunRecord, UnreadableRecord, read


def find(path: Path) -> list[RunRecord]:
    """Return the states of the runs at ``path``: first those that are running, and then the most recently active."""
    found, errors = [], []
    for each in [path] if path.is_file() else _records_below(path):
        try:
            found.append(read(each, only_state=True))
        except UnreadableRecord as error:
            errors.append(error)
    if not found:
        missing = f"There is no record ({PATTERN}) in {path}. Pass the log folder of a run with strategy='hetero'."
        raise errors[0] if errors else UnreadableRecord(missing)
    return sorted(found, key=lambda run: (1, run.started) if run.state == "running" else (0, run.updated), reverse=True)


def _records_below(folder: Path) -> Iterator[Path]:
    """Follow symbolic links, but enter each folder only once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield from (Path(parent, name) for name in fnmatch.filter(files, PATTERN))
