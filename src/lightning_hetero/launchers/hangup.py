"""Stopping a run in order when its terminal closes, as it does when an ssh connection drops."""

import os
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def hangup_as_sigterm() -> Iterator[None]:
    """Treat SIGHUP as SIGTERM, which saves a checkpoint, unless ``nohup`` or the script already deals with it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGHUP, _on_hangup)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGHUP) is _on_hangup:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _on_hangup(*_: object) -> None:
    # Printing to the closed terminal, or to a pipe whose reader has got the same signal, would raise.
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            with suppress(OSError):
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.dup2(nowhere.fileno(), descriptor)
    signal.raise_signal(signal.SIGTERM)
