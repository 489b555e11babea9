"""This module starts, watches and stops the scheduler commands that run a script on a job's other nodes."""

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

_GRACE_SECONDS = 40.0  # Ranks stop by themselves within 30 seconds of a failure.


class NodeCommands:
    """This class runs ``commands``, such as srun or pbsdsh, as child processes.

    Args:
        file: A file that the commands read, which is removed once they no longer need it.
    """

    def __init__(self, commands: list[list[str]], file: str | None = None) -> None:
        self.commands, self.file = commands, file
        self._connected = self.has_failed = False
        self.survivors_code: int | None = None
        """After a node was lost, the exit code of the others. The lost node's command has failed, or never ends."""
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Start the commands beside a script that runs in this process. The process waits for them when it exits."""
        self._spawn()
        atexit.register(self._at_exit)
        threading.Thread(target=self._watch_startup, name="hetero-helpers", daemon=True).start()

    def mark_connected(self) -> None:
        """Stop watching for a failed start, and leave signals and failures to the ranks."""
        if self.commands and not self._connected:
            self._connected = True
            self._remove_file()
            if signal.getsignal(signal.SIGTERM) is exit_on_signal:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def run(self, forward_signal: Callable[[int], bool]) -> int:
        """Run the commands from a node that runs no script, block until they end, and return the first nonzero code.

        Args:
            forward_signal: Sends a signal to the scripts, and returns whether any had started.
        """

        def handle(number: int, frame: object) -> None:
            if not forward_signal(number):
                exit_on_signal(number, frame)

        self._spawn()
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, handle)
            # The first command runs rank 0, which goes on if another node is lost, and ends if one never starts.
            while self._processes[0].poll() is None:
                time.sleep(0.1)
            return self._wait(float("inf"))
        finally:
            self._stop()

    def _spawn(self) -> None:
        signal.signal(signal.SIGTERM, exit_on_signal)
        # Separate process groups keep Ctrl-C from srun, which does not forward it cleanly as the ranks do.
        self._processes = [
            _Pbsdsh(each)
            if Path(each[0]).name == "pbsdsh"
            else subprocess.Popen(each, stdin=subprocess.DEVNULL, process_group=0)
            for each in self.commands
        ]

    def _watch_startup(self) -> None:
        """Exit this process if a command fails before `mark_connected`, since the script would wait for that node."""
        while not self._connected:
            if (code := self._failure_code()) and not self._connected and not self.has_failed:
                print("hetero: the script could not start on the job's other nodes. See above.", file=sys.stderr)
                self._stop()
                os._exit(code)
            time.sleep(0.2)

    def _failure_code(self) -> int:
        code = next(filter(None, (each.poll() for each in self._processes)), 0)
        return 128 - code if code < 0 else code

    def _wait(self, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        while any(each.poll() is None for each in self._processes) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS) if self._failure_code() else deadline
            time.sleep(0.1)
        return self._failure_code()

    def _at_exit(self) -> None:
        is_known = self.has_failed or self.survivors_code is not None
        code = self._wait(0 if not self._connected else _GRACE_SECONDS if is_known else float("inf"))
        self._stop()
        code = code if self.survivors_code is None else self.survivors_code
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
    """This process reads its exit code from what pbsdsh prints, since that exits with 0 even if its task fails.

    pbsdsh also exits with 0 if the task never starts. The task's own output does not pass through pbsdsh.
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
                    print(output := self._log.read(), end="", file=sys.stderr)
                if failure := re.search(r"exit status (\d+)|on spawn|spawn failed", output):
                    code = int(failure[1] or 1)
                # PBS adds 256 to the number of a signal.
                self._code = 256 - code if code > 256 else code
            return self._code


def exit_on_signal(number: int, _: object) -> None:
    """Handle a signal by raising ``SystemExit``, so that ``finally`` blocks and exit hooks run."""
    sys.exit(128 + number)
