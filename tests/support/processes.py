"""Running programs under a time limit, and making sure that they leave nothing behind."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
STARTUP = ROOT / "tests/support/startup"

# Started in the background, a process ignores Ctrl-C, and so would every program that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Program:
    """A command in a session of its own, so that everything it starts can be found."""

    def __init__(self, *command, cwd, env=None):
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        # TemporaryFile does not set this flag. The program shares the offset, which `output` moves to the start.
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "", **(env or {})}
        if "PYTEST_CURRENT_TEST" in os.environ:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(STARTUP)]))
        self.process = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env=environment,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # macOS refuses to signal a group that has only zombies left.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def members(self):
        alive = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def wait_for(self, text, timeout=120):
        deadline = time.monotonic() + timeout
        while text not in self.output:
            assert self.process.poll() is None or text in self.output, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def finish(self, timeout=200):
        """The exit code, once every process of the program has ended."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None or self.members():
            assert time.monotonic() < deadline, f"still running: {self.members()}\n{self.output}"
            time.sleep(0.1)
        return self.process.returncode


def run(*command, cwd, env=None, timeout=200):
    """The output of a command that must succeed."""
    with Program(*command, cwd=cwd, env=env) as program:
        assert program.finish(timeout) == 0, program.output
        return program.output


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
