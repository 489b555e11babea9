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
    born: float
    """Seconds from the boot to the start of that process, whose number may since have gone to another."""

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(birth(process) - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process if "ray.scripts.scripts" in process.cmdline() else None
        return None


def birth(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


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
