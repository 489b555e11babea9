"""The owner of one worker process. On Ray it is the actor, and in a notebook an object of the driver's.

A worker is a plain process, and not the actor itself, so that training has the main thread, signals and
forks that it has anywhere else, and so that something is left to say how it ended.

This module goes to Ray by value, and must import only what Ray has: it has to run, and quickly, on a
node that lacks this package.
"""

import glob
import os
import secrets
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

_MOST = 4 << 20
_PIPE = 1 << 15
# Seconds for which printed text is gathered. A progress bar writes at every step, and a call through Ray takes
# milliseconds from the cores that train.
_GATHER = 0.5
# Collecting garbage while torch is imported finds nothing, and takes a fifth of the time.
_PROGRAM = """
import gc; gc.disable()
from lightning_hetero.lightning.remote.worker import main
gc.freeze(); gc.enable(); main()
"""


class Agent:
    """One thread may `receive` while another calls the rest."""

    def variables(self, names: list[str]) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    def start(self, name: str, environment: Mapping[str, str], defaults: Mapping[str, str]) -> None:
        """``name`` is that of any worker which this one replaces."""
        stem = os.path.join(tempfile.gettempdir(), f"hetero-{name}-")
        for left in glob.glob(f"{glob.escape(stem)}*"):
            shutil.rmtree(left, ignore_errors=True)
        # The worker makes it if it needs it: nothing can remove it once Ray has killed both.
        self._folder = stem + secrets.token_hex(8)
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, so that Ctrl-C reaches it only through the driver.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, str(theirs.fileno()), self._folder],
                env={**defaults, **os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        assert self._process.stdout is not None
        assert self._process.stderr is not None
        self._streams = [self._process.stdout.fileno(), self._process.stderr.fileno(), self._socket.fileno()]
        self._open = set(self._streams)

    def send(self, data: bytes) -> None:
        # If the worker has ended, `receive` says how.
        with suppress(OSError):
            self._socket.sendall(data)

    def receive(self, timeout: float) -> tuple[bytes, bytes, bytes, int | None]:
        """What has come on stdout, on stderr and on the socket, and after the last of it the exit code.

        What was printed before a message comes no later than it.
        """
        out, err, link = self._streams
        parts = {stream: bytearray() for stream in self._streams}
        deadline, ready = time.monotonic() + timeout, list[int]()
        # What the worker has forked may keep its streams open after its end.
        while (code := self._process.poll()) is None and not ready and time.monotonic() < deadline:
            ready = self._ready(self._streams, _GATHER)
        if ready and link not in ready:
            self._read(ready, parts)
            if len(parts[out]) + len(parts[err]) < _PIPE:
                self._ready([link], _GATHER)
        while sum(map(len, parts.values())) < _MOST and (ready := self._ready(self._streams, 0)):
            self._read(ready, parts)
        self._read(self._ready([out, err], 0), parts)
        return bytes(parts[out]), bytes(parts[err]), bytes(parts[link]), None if any(parts.values()) else code

    def condition(self) -> str:
        """Told by the kernel, so a worker that is only busy is "running"."""
        import psutil  # Ray brings it along.

        with suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                return "suspended" if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED else "running"
        return "ended"

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stop(self) -> None:
        """End the worker and what it started, such as loader workers."""
        if hasattr(self, "_process"):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        """Once nothing is receiving any more."""
        if hasattr(self, "_process"):
            with self._process:
                self._socket.close()

    def _ready(self, streams: list[int], timeout: float) -> list[int]:
        with selectors.DefaultSelector() as selector:
            for stream in self._open.intersection(streams):
                selector.register(stream, selectors.EVENT_READ)
            if not selector.get_map():
                time.sleep(min(timeout, 0.01))
                return []
            return [key.fd for key, _ in selector.select(timeout)]

    def _read(self, streams: list[int], parts: dict[int, bytearray]) -> None:
        for stream in streams:
            data = b""
            with suppress(ConnectionResetError):
                data = os.read(stream, 1 << 20)
            parts[stream] += data
            if not data:
                self._open.discard(stream)
