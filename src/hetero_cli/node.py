"""The Ray node that `hetero cluster` has started on this machine, as later commands find it."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

TOKEN, TOKEN_PATH = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"


class Node(NamedTuple):
    address: str
    """The head's."""
    is_head: bool
    pid: int
    created: float
    booted: float
    """With these, that process is told from a later one of the same number. Setting the clock moves one or both."""

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            moved = process.create_time() - self.created
            is_same = min(abs(moved), abs(moved - psutil.boot_time() + self.booted)) < 2
            return process if is_same and "ray.scripts.scripts" in process.cmdline() else None
        return None

    def orphans(self) -> list[psutil.Process]:
        """Those of Ray's that are left in its session, if it was killed."""
        found = []
        for process in [] if psutil.pid_exists(self.pid) else psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid and any("ray" in word for word in process.cmdline()):
                    found.append(process)
        return found


def folder() -> Path:
    """One for each machine, since several may share a home. A Mac's name changes with the network after the dot."""
    return Path.home() / ".hetero" / socket.gethostname().partition(".")[0]


def load() -> Node | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Node(**json.loads((folder() / "node.json").read_text()))
    return None


def save(node: Node | None) -> None:
    if node:
        write_private(folder() / "node.json", json.dumps(node._asdict()))
    else:
        for name in ("node.json", "token"):
            (folder() / name).unlink(missing_ok=True)


def offer_token() -> None:
    """Have Ray use this node's token, unless the user has named another."""
    if not {TOKEN, TOKEN_PATH} & os.environ.keys() and (node := load()) and node.process():
        os.environ[TOKEN_PATH] = str(folder() / "token")


def write_private(path: Path, text: str) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
