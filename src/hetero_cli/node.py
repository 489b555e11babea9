"""The Ray node that `hetero cluster` runs on this machine: starting it, finding it again, and stopping it."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil

TOKEN, TOKEN_PATH = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"

_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise the server for ray:// now and then dies as it forks.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # At Ray's own low priority, any other work on a machine starves its rank.
    "RAY_worker_niceness": "0",
    "PYTHONUNBUFFERED": "1",
}
_START_UP, _FAREWELL = 120.0, 20.0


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


def usual_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def log_file() -> Path:
    return folder() / "ray.log"


def load() -> Node | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Node(**json.loads((folder() / "node.json").read_text()))
    return None


def offer_token() -> None:
    """Have Ray use this node's token, unless the user has named another."""
    if not {TOKEN, TOKEN_PATH} & os.environ.keys() and (node := load()) and node.process():
        os.environ[TOKEN_PATH] = str(folder() / "token")


def start(address: str, token: str, options: list[str]) -> None:
    """With --block, all of the node's processes are children of one, by which `down` knows them."""
    _write_private(token_file := folder() / "token", token)
    _write_private(log_file(), "")
    environment = {name: value for name, value in os.environ.items() if name not in (TOKEN, "RAY_ADDRESS")}
    with log_file().open("a") as log:
        process = psutil.Popen(
            [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *options],
            env=environment | _SETTINGS | {TOKEN_PATH: str(token_file)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    own = Node(address, "--head" in options, process.pid, process.create_time(), psutil.boot_time())
    _write_private(folder() / "node.json", json.dumps(own._asdict()))
    deadline = time.monotonic() + _START_UP
    try:
        while "--block" not in (said := log_file().read_text(errors="replace")):
            if process.poll() is not None or time.monotonic() > deadline:
                ending = "\n".join(said.splitlines()[-8:])
                raise click.ClickException(
                    f"Ray did not start:\n\n{ending}\n\nAll machines need the same Python and Ray. See {log_file()}."
                )
            time.sleep(0.2)
    except BaseException:
        stop(own)
        raise
    if not (usual := usual_token_file()).exists():
        _write_private(usual, token)
    elif usual.read_text().strip() != token:
        click.echo(f"{usual} has another token. For scripts run without `hetero`, set {TOKEN_PATH}={token_file}\n")


def stop(own: Node) -> bool:
    """End all of its processes. Returns whether it was running."""
    if process := own.process():
        _end(process)
    for orphan in own.orphans():
        with suppress(psutil.NoSuchProcess):
            orphan.kill()
    _forget(own)
    return process is not None


def _end(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        deadline = time.monotonic() + _FAREWELL
        while _is_alive(process) and time.monotonic() < deadline:
            time.sleep(0.1)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _forget(own: Node) -> None:
    """Ray leaves its address in a file, where "auto" would find it."""
    from ray._common.utils import reset_ray_address
    from ray._private.utils import read_ray_address

    if read_ray_address() == own.address:
        reset_ray_address()
    for name in ("node.json", "token"):
        (folder() / name).unlink(missing_ok=True)


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
