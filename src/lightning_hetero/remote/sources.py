"""Ships the user's own modules to workers that do not have them."""

import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

Sources = dict[str, dict[str, bytes]]
"""The contents of files, by folder of the import path and then by relative name."""

_MAX_DATA_FILE_BYTES = 1 << 20  # Bytes of one file that is not code, such as a package's settings.
_MAX_DATA_BYTES = 32 << 20
_MAX_FILES = 5000


def collect(with_data: bool) -> Sources:
    """Read the packages that this process has imported from outside its installation, and those beside its script."""
    tops = {path for name, module in list(sys.modules.items()) if "." not in name for path in _paths(name, module)}
    script = getattr(sys.modules["__main__"], "__file__", None)
    home = Path(script).parent.absolute() if script else Path.cwd()
    if not _is_installed(home) and any(Path(entry).absolute() == home for entry in sys.path):
        # These may be imported only inside a function.
        tops |= {*home.glob("*.py"), *(each.parent for each in home.glob("*/__init__.py"))}
    sources: Sources = {}
    room = _MAX_DATA_BYTES * with_data
    for top in sorted(tops):
        files = list(_files(top))
        if any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files):
            continue  # A compiled extension may not load on another machine.
        for file in files:
            size = 0 if file.suffix == ".py" else file.stat().st_size
            if size <= min(room, _MAX_DATA_FILE_BYTES):
                room -= size
                sources.setdefault(str(top.parent), {})[file.relative_to(top.parent).as_posix()] = file.read_bytes()
    return sources


def digests(sources: Sources) -> dict[tuple[str, str], bytes]:
    return {(root, name): hashlib.sha256(data).digest() for root, own in sources.items() for name, data in own.items()}


def install(sources: Sources, scratch: Path) -> None:
    """Make ``sources`` importable. Identical files on this machine are used in place, so paths beside them work."""
    for root, files in sources.items():
        folder = Path(root)
        copy = scratch / hashlib.sha256(root.encode()).hexdigest()[:12]
        if copy.exists() or not all(_has_contents(folder / name, data) for name, data in files.items()):
            scratch.mkdir(0o700, exist_ok=True)
            folder = copy
            for name, data in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    sys.path_importer_cache.clear()


def _paths(name: str, module: object) -> list[Path]:
    """Return the file or folders of a top-level module, unless it is installed or is part of this package."""
    # `__dict__` is read directly, since some modules import more when they are asked for an attribute.
    known = getattr(module, "__dict__", {})
    found = list(known.get("__path__", ())) or [known.get("__file__")]
    paths = [Path(each).absolute() for each in found if isinstance(each, str)]
    ours = name in ("__main__", "lightning_hetero", "hetero_cli", "sitecustomize", "usercustomize")
    return [path for path in paths if not ours and path.stem == name and not _is_installed(path) and path.exists()]


def _files(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    # A folder without `__init__.py` may be one of data that also holds a module.
    is_package, seen = (top / "__init__.py").exists(), 0
    for folder, inner, names in os.walk(top):
        has_code = any(name.endswith(".py") for name in names)
        seen += 0 if has_code else len(names) + len(inner)
        skipped = "pyvenv.cfg" in names or (not has_code and seen > _MAX_FILES)
        inner[:] = [] if skipped else sorted(name for name in inner if name[0] != "." and name != "__pycache__")
        for name in [] if skipped else sorted(names):
            wanted = name.endswith((".py", *EXTENSION_SUFFIXES)) or (is_package and name[0] != ".")
            if wanted and (file := Path(folder, name)).is_file() and os.access(file, os.R_OK):
                yield file


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or str(path).startswith(_installation())


@cache
def _installation() -> tuple[str, ...]:
    own = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    return (*own, *site.getsitepackages())


def _has_contents(file: Path, data: bytes) -> bool:
    try:
        return file.read_bytes() == data
    except OSError:
        return False
