"""The scheduler's commands that run a script on a job's other nodes, from their start to their end."""

import atexit
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from typing_extensions import override

_LAST_WORDS = 40.0  # Seconds. Ranks stop by themselves within 30 of a failure.


class NodeCommands:
    """Runs ``commands``.

    Args:
        file: One that the commands read, to be removed after them.
    """

    def __init__(self, commands: list[list[str]], file: str | None = None) -> None:
        self.commands, self.file = commands, file
        self._have_met = self.has_failed = False
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Beside a script in this process, whose exit then waits for them."""
        self._spawn()
        atexit.register(self._at_exit)
        threading.Thread(target=self._guard_meeting, name="hetero-helpers", daemon=True).start()

    def note_meeting(self) -> None:
        """From now on, the ranks see to signals and to each other's failures."""
        if self.commands and not self._have_met:
            self._have_met = True
            self._remove_file()
            if signal.getsignal(signal.SIGTERM) is exit_in_order:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def run(self, pass_on: Callable[[int], bool]) -> int:
        """With no script here. Returns the first exit code that is not 0.

        Args:
            pass_on: Sends a signal to the scripts, and says whether any had started.
        """

        def handle(number: int, frame: object) -> None:
            if not pass_on(number):
                exit_in_order(number, frame)

        self._spawn()
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, handle)
            return self._wait(float("inf"))
        finally:
            self._stop()

    def _spawn(self) -> None:
        signal.signal(signal.SIGTERM, exit_in_order)
        # In groups of their own, since the ranks pass Ctrl-C on in an orderly way and srun does not.
        self._processes = [
            _Pbsdsh(each)
            if Path(each[0]).name == "pbsdsh"
            else subprocess.Popen(each, stdin=subprocess.DEVNULL, process_group=0)
            for each in self.commands
        ]

    def _guard_meeting(self) -> None:
        while not self._have_met:
            if (code := self._failure()) and not self._have_met and not self.has_failed:
                print("hetero: the script could not start on the job's other nodes. See above.", file=sys.stderr)
                self._stop()
                os._exit(code)
            time.sleep(0.2)

    def _failure(self) -> int:
        code = next(filter(None, (each.poll() for each in self._processes)), 0)
        return 128 - code if code < 0 else code

    def _wait(self, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        while any(each.poll() is None for each in self._processes) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + _LAST_WORDS) if self._failure() else deadline
            time.sleep(0.1)
        return self._failure()

    def _at_exit(self) -> None:
        code = self._wait(0 if not self._have_met else _LAST_WORDS if self.has_failed else float("inf"))
        self._stop()
        if code and not self.has_failed:
            print(f"hetero: the script ended with code {code} on another node.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(code)

    def _stop(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
        self._remove_file()

    def _remove_file(self) -> None:
        if self.file:
            Path(self.file).unlink(missing_ok=True)


class _Pbsdsh(subprocess.Popen[bytes]):
    """pbsdsh exits with 0 even if its task fails or never starts, so the exit code is read from what it prints.

    The task's own output does not pass through it.
    """

    def __init__(self, command: list[str]) -> None:
        self._log, self._lock = tempfile.TemporaryFile("w+", errors="replace"), threading.Lock()  # noqa: SIM115
        self._code: int | None = None
        super().__init__(command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, process_group=0)

    @override
    def poll(self) -> int | None:
        with self._lock:
            if self._code is None and (code := super().poll()) is not None:
                with self._log:
                    self._log.seek(0)
                    print(said := self._log.read(), end="", file=sys.stderr)
                if failure := re.search(r"exit status (\d+)|on spawn|spawn failed", said):
                    code = int(failure[1] or 1)
                # PBS adds 256 to the number of a signal.
                self._code = 256 - code if code > 256 else code
            return self._code


def exit_in_order(number: int, _: object) -> None:
    """A signal handler that lets ``finally`` blocks and exit hooks run."""
    sys.exit(128 + number)
