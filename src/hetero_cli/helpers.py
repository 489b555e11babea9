"""The scheduler's commands that run a script on a job's other nodes, from their start to their end."""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_LAST_WORDS = 40.0  # Seconds. Ranks stop by themselves within 30 of a failure.


class Helpers:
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
        self._processes = [subprocess.Popen(each, stdin=subprocess.DEVNULL, process_group=0) for each in self.commands]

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


def exit_in_order(number: int, _: object) -> None:
    """A signal handler that lets ``finally`` blocks and exit hooks run."""
    sys.exit(128 + number)
