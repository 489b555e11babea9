"""This module keeps a script's writes during a trial away from the user's files.

A write goes to a copy in a scratch folder, where the script also reads it back. Until training starts, new files are
still made in their real place, since those may be downloads and caches that the next trial needs too. If they turn out
to be small, `remove_new_files` deletes them afterwards.
"""

import builtins
import io
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_CACHES = ("/__pycache__/", "/.cache/", "/torchinductor_", "/.triton/", "/pymp-")
# These functions open a file in compiled code, bypassing `open`. The number is the position of the path argument.
_NATIVE_WRITERS = {"torch.serialization": ("_open_zipfile_writer", 0), "safetensors.torch": ("serialize_file", 1)}
_NEW_PATHS = "new-paths.jsonl"
_SMALLEST_DOWNLOAD = 1_000_000  # Bytes.

PathMapper = Callable[[Any], Any]


class Overlay:
    """An overlay redirects file operations to a scratch folder until the process exits, at the end of the trial."""

    def __init__(self, folder: str) -> None:
        self.redirects_new_files = False
        self._folder = os.path.realpath(folder)
        self._made: set[str] = set()
        """This process has created these real files and folders, and so may change them."""
        self._inside, self._is_removed = threading.local(), False

    def install(self) -> None:
        def by_mode(file: Any, mode: str = "r", *_: Any, **__: Any) -> PathMapper:
            return self._to_write if set(mode) & set("wax+") else self._to_read

        def by_flags(path: Any, flags: int, *_: Any, **__: Any) -> PathMapper:
            if flags & os.O_EXCL:
                # An exclusive create overwrites nothing, and other programs may need the temporary file's real name.
                self._note_if_new(path)
            return self._to_write if flags & _WRITING else self._to_read

        self._redirect(builtins, "open", by_mode)
        io.open = builtins.open
        self._redirect(os, "open", by_flags)
        self._redirect(os, "stat", lambda *_, **__: self._to_read)
        for name in ("truncate", "remove", "unlink", "chmod", "utime"):
            self._redirect(os, name)
        for name in ("rename", "replace"):
            self._redirect(os, name, positions=(0, 1))
        self._redirect(shutil, "rmtree")
        self._redirect(os, "mkdir", lambda *_, **__: self._note_if_new)

    def install_native(self) -> None:
        """Redirect the `_NATIVE_WRITERS` of the libraries that the script has imported so far."""
        for name, (function, position) in _NATIVE_WRITERS.items():
            if name in sys.modules and not hasattr(getattr(sys.modules[name], function), "__wrapped__"):
                self._redirect(sys.modules[name], function, positions=(position,))

    def remove(self) -> None:
        """Delete the copies, and make no more."""
        self._is_removed = True
        shutil.rmtree(self._copy_of(""), ignore_errors=True)

    def _redirect(
        self, owner: Any, name: str, choose: Callable[..., PathMapper] | None = None, positions: tuple[int, ...] = (0,)
    ) -> None:
        """Patch ``owner.name`` to map its paths at ``positions`` as ``choose`` says, by default with `_to_write`."""
        original = getattr(owner, name)

        @wraps(original)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            is_relative = any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd"))
            if not args and (key := next((each for each in ("file", "path") if each in kwargs), None)):
                args = (kwargs.pop(key),)
            if getattr(self._inside, "is_set", False) or is_relative or self._is_removed or not args:
                return original(*args, **kwargs)
            self._inside.is_set = True
            try:
                place = choose(*args, **kwargs) if choose else self._to_write
                moved = [place(each) if index in positions else each for index, each in enumerate(args)]
            finally:
                self._inside.is_set = False
            if positions == (0, 1) and moved[0] is args[0] and moved[1] is not args[1] and os.path.isfile(args[0]):
                # The scratch folder may be on another file system.
                shutil.copyfile(*moved[:2])
                return os.remove(args[0])
            return original(*moved, **kwargs)

        setattr(owner, name, redirected)

    def _to_read(self, path: Any) -> Any:
        copy = self._copy_of(os.path.abspath(os.fsdecode(path))) if isinstance(path, str | bytes | os.PathLike) else ""
        return copy if copy and os.path.isfile(copy) else path

    def _to_write(self, path: Any) -> Any:
        """Return the path that a write should use: the real one if that is safe, or else a copy in the overlay."""
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        given, real = os.path.abspath(os.fsdecode(path)), os.path.realpath(os.fsdecode(path))
        is_exempt = (
            given.startswith(_NOT_FILES)
            or (real + os.sep).startswith(self._folder + os.sep)
            or any(e in given for e in _CACHES)
        )
        if is_exempt or (real in self._made and not os.path.isdir(real)):
            return path
        copy = self._copy_of(given)
        if not (self.redirects_new_files or os.path.lexists(given) or os.path.exists(copy)):
            return self._note_if_new(path)
        if not self.redirects_new_files and os.path.isdir(given) and self._holds_only_ours(real):
            return path
        os.makedirs(copy if os.path.isdir(given) else os.path.dirname(copy), exist_ok=True)
        if os.path.isfile(given) and not os.path.exists(copy):
            shutil.copyfile(given, copy)
        return copy

    def _note_if_new(self, path: Any) -> Any:
        """Note that this process is about to create ``path``, unless it exists, and return it."""
        if not os.path.lexists(path):
            real = os.path.realpath(os.fsdecode(path))
            self._made.add(real)
            # On another machine there is no such folder, and nobody to read the file.
            with suppress(FileNotFoundError), open(os.path.join(self._folder, _NEW_PATHS), "a") as file:
                file.write(json.dumps(real) + "\n")
        return path

    def _holds_only_ours(self, folder: str) -> bool:
        return all(os.path.join(root, name) in self._made for root, _, names in os.walk(folder) for name in names)

    def _copy_of(self, path: str) -> str:
        return os.path.join(self._folder, "written", path.lstrip(os.sep))


def remove_new_files(folder: str) -> None:
    """Delete what the trial in ``folder`` has created in the working folder, such as a folder for the run's results.

    If that is large, it is a download or prepared data. All of it is then kept, since one part may depend on another.
    """
    lines = log.read_text().splitlines() if (log := Path(folder, _NEW_PATHS)).exists() else []
    new = {path for line in lines if (path := Path(json.loads(line))).is_relative_to(Path.cwd().resolve())}
    files = {each for path in new for each in (path, *path.rglob("*")) if each.is_file()}
    if sum(each.stat().st_size for each in files) < _SMALLEST_DOWNLOAD:
        for path in sorted(new, reverse=True):
            with suppress(OSError):  # It is gone already, or another program has put something into it.
                path.rmdir() if path.is_dir() else path.unlink()


installed: list[Overlay] = []


def protect(folder: str) -> Overlay:
    """Install this process's overlay if needed, and return it. The trial's ``folder`` may be on another machine."""
    if not installed:
        installed.append(Overlay(os.path.join(tempfile.gettempdir(), os.path.basename(folder))))
        installed[0].install()
    installed[0].install_native()
    return installed[0]
