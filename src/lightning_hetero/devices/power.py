"""A context that keeps a Mac awake while it trains."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_CAFFEINATE = "/usr/bin/caffeinate"


@contextmanager
def staying_awake() -> Iterator[None]:
    """Keep macOS from sleeping because it is idle. The screen may still go dark, and a closed lid may still sleep."""
    with ExitStack() as stack:
        if sys.platform == "darwin":
            process = stack.enter_context(subprocess.Popen([_CAFFEINATE, "-i", "-s", "-w", str(os.getpid())]))
            stack.callback(process.kill)
        yield
