"""Ending processes, and saying how one has ended."""

import signal
from contextlib import suppress

import psutil


def kill_descendants(pid: int) -> None:
    """Kill what ``pid`` started. Loader workers would outlive a killed parent by seconds."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def describe_exit(code: int) -> str:
    """Return the rest of a sentence that starts with the name of a process which has ended with ``code``."""
    if code >= 0:
        return f"exited with code {code}. Its own error, if it had one, is printed above."
    hint = " The system does that when it runs out of memory." if -code == signal.SIGKILL else ""
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}.{hint}"
