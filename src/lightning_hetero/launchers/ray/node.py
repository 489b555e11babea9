"""Starts, finds and stops the Ray node that `hetero cluster` runs on this machine."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_hetero.launchers.ray import supervisor

TOKEN, TOKEN_PATH = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"
TOKEN_PREFIX = "hetero-"
"""A new token starts with this, so that a machine outside the cluster knows to send it only under TLS."""
UPGRADE = (
    "If an older release started it, upgrade every machine, run `hetero cluster down` on each, and start again "
    "with `hetero cluster up`."
)

_FILES = {
    TOKEN_PATH: "token",
    "RAY_TLS_CA_CERT": "authority.pem",
    "RAY_TLS_SERVER_CERT": "certificate.pem",
    "RAY_TLS_SERVER_KEY": "key.pem",
}
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise the server for ray:// now and then dies as it forks.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # At Ray's own low priority, any other work on a machine starves its rank.
    "RAY_worker_niceness": "0",
    "PYTHONUNBUFFERED": "1",
}
_START_TIMEOUT, _STOP_TIMEOUT = 120.0, 20.0


class RayNode(NamedTuple):
    """The saved record of this machine's ``ray start`` process, or except on the head of its `supervisor`."""

    address: str
    """The address of the cluster's head."""
    is_head: bool
    pid: int
    created: float
    booted: float
    """These two times tell the process from a later one with the same pid. Setting the clock moves one or both."""

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            moved = process.create_time() - self.created
            is_same = min(abs(moved), abs(moved - psutil.boot_time() + self.booted)) < 2
            return process if is_same and "ray.scripts.scripts" in process.cmdline() else None
        return None

    def orphans(self) -> list[psutil.Process]:
        """Return the Ray processes that are left in the node's session, if the node's own process was killed."""
        with suppress(psutil.NoSuchProcess):
            # A live process with this pid has a session of its own. A zombie is the killed node itself.
            if _is_alive(psutil.Process(self.pid)):
                return []
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid and any("ray" in word for word in process.cmdline()):
                    found.append(process)
        return found


def folder() -> Path:
    """Return this machine's own folder, since several may share a home. A Mac's domain changes with the network."""
    return Path.home() / ".hetero" / socket.gethostname().partition(".")[0]


def usual_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def log_file() -> Path:
    return folder() / "ray.log"


def load() -> RayNode | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return RayNode(**json.loads((folder() / "node.json").read_text()))
    return None


def running() -> RayNode | None:
    return own if (own := load()) and own.process() else None


def read_token() -> str:
    return (folder() / "token").read_text().strip()


def has_tls() -> bool:
    return (folder() / "key.pem").exists()


def variables() -> dict[str, str]:
    """Return the variables with which Ray uses this node's token and certificate."""
    files = {variable: str(folder() / name) for variable, name in _FILES.items()}
    return {"RAY_AUTH_MODE": "token", "RAY_USE_TLS": "1", **files}


def configure_ray(values: Mapping[str, str | None]) -> None:
    """Set or unset these variables, and have this process's Ray read its settings and its token again."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def save_credentials(token: str, authority: str, certificate: str, key: str) -> None:
    """Write the files that `variables` names, and a script that sets those variables in a shell."""
    for name, text in zip(_FILES.values(), (token, authority, certificate, key), strict=True):
        _write_private(folder() / name, text)
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables().items())
    _write_private(folder() / "env.sh", f"unset {TOKEN}\n{''.join(exports)}")


def remove_credentials() -> None:
    for name in (*_FILES.values(), "env.sh"):
        (folder() / name).unlink(missing_ok=True)


def start(address: str, options: list[str]) -> None:
    """Start Ray, and wait until it is up. With --block, its processes have one parent, by which `stop` finds them."""
    _write_private(log_file(), "")
    environment = {name: value for name, value in os.environ.items() if name not in (TOKEN, "RAY_ADDRESS")}
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *options]
    if "--head" not in options:
        command = [sys.executable, "-P", supervisor.__file__, address, *command]
    with log_file().open("a") as log:
        process = psutil.Popen(
            command,
            env=environment | _SETTINGS | variables(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    own = RayNode(address, "--head" in options, process.pid, process.create_time(), psutil.boot_time())
    _write_private(folder() / "node.json", json.dumps(own._asdict()))
    deadline = time.monotonic() + _START_TIMEOUT
    try:
        while "--block" not in (output := log_file().read_text(errors="replace")):
            if process.poll() is not None or supervisor.STOPPED in output or time.monotonic() > deadline:
                ending = "\n".join(output.splitlines()[-8:])
                raise RuntimeError(
                    f"Ray did not start:\n\n{ending}\n\nAll machines need the same Python and Ray. See {log_file()}."
                )
            time.sleep(0.2)
    except BaseException:
        stop(own)
        raise
    if not (usual := usual_token_file()).exists():
        _write_private(usual, read_token())


def stop(own: RayNode) -> bool:
    """End all of the node's processes, and return whether it was running."""
    if process := own.process():
        _end(process)
    # An orphan may start another process before it is killed.
    while orphans := own.orphans():
        _kill(orphans)
    _forget(own)
    return process is not None


def _end(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        deadline = time.monotonic() + _STOP_TIMEOUT
        while _is_alive(process) and time.monotonic() < deadline:
            time.sleep(0.1)
        _kill(family)


def _kill(processes: list[psutil.Process]) -> None:
    """Kill the processes, and wait until they have ended."""
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    while any(map(_is_alive, processes)):
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _forget(own: RayNode) -> None:
    """Delete the node's record and credentials, and the address that Ray leaves in a file for "auto" to find."""
    from ray._common.utils import reset_ray_address
    from ray._private.utils import read_ray_address

    if read_ray_address() == own.address:
        reset_ray_address()
    remove_credentials()
    (folder() / "node.json").unlink(missing_ok=True)


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
