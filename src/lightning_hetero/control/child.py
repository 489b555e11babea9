"""A rank or a worker that an agent has started."""

import asyncio
import glob
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_hetero.control.processes import kill_descendants

AGENT_SOCKET, SCRATCH = "HETERO_AGENT_SOCKET", "HETERO_SCRATCH"
"""The variables that give a child the descriptor of its connection to the agent, and a worker its folder."""


class Child:
    """Runs Python as the fields of a "start" frame say.

    A script's rank shares the terminal, so that Ctrl-C reaches it. A driver's worker has a process group of its own,
    a folder, and pipes for what it prints.
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.is_worker, self.was_killed = "folder" in fields, False
        self.socket, theirs = socket.socketpair()
        inherited = os.environ if fields["inherits"] else {}
        environment = {**fields.get("defaults", {}), **inherited, **fields["environment"]}
        environment[AGENT_SOCKET] = str(theirs.fileno())
        if self.is_worker:
            self._folder = environment[SCRATCH] = _new_folder(fields["folder"])
        pipe = subprocess.PIPE if self.is_worker else None
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *fields["arguments"]],
                cwd=fields["cwd"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                pass_fds=[theirs.fileno()],
                process_group=0 if self.is_worker else None,
            )
        pipes = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        self._pipes = {name: pipe for name, pipe in pipes.items() if pipe}
        self._printed = {name: bytearray() for name in self._pipes}
        for name, each in self._pipes.items():
            os.set_blocking(each.fileno(), False)
            asyncio.get_running_loop().add_reader(each, self._read, name)

    def take_output(self) -> dict[str, bytes]:
        """Return what the child has printed since the last call, by stream."""
        for name in list(self._pipes):
            self._read(name)
        printed, self._printed = self._printed, {name: bytearray() for name in self._printed}
        return {name: bytes(text) for name, text in printed.items() if text}

    def kill(self) -> None:
        """Kill the child and what it has started, such as loader workers. Does not wait."""
        if self.is_worker:
            # macOS refuses to signal a group that has only zombies left.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        elif self.process.poll() is None:
            kill_descendants(self.process.pid)
            self.was_killed = True
            self.process.kill()

    def clean_up(self) -> bool:
        """If the child has ended, close its pipes and remove its folder. Returns whether it has."""
        if self.process.poll() is None:
            return False
        for name in list(self._pipes):
            self._close(name)
        if self.is_worker:
            shutil.rmtree(self._folder, ignore_errors=True)
        return True

    def _read(self, name: str) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._pipes[name].fileno(), 1 << 20):
                self._printed[name] += data
            else:
                self._close(name)

    def _close(self, name: str) -> None:
        asyncio.get_running_loop().remove_reader(pipe := self._pipes.pop(name))
        pipe.close()


def _new_folder(name: str) -> str:
    """Remove the folder of any worker that had this ``name``, and return a path for the next one.

    The worker makes the folder only if it needs it, since nothing can remove it once Ray has killed worker and agent.
    """
    stem = os.path.join(tempfile.gettempdir(), f"hetero-{name}-")
    for left in glob.glob(f"{glob.escape(stem)}*"):
        shutil.rmtree(left, ignore_errors=True)
    return stem + secrets.token_hex(8)
