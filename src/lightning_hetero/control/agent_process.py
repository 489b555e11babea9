"""Starting this process's own agent."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control.server import AgentSettings, Keys

# The package's own __init__ would import torch and Lightning, which takes seconds.
_PROGRAM = """
import sys, types
package = sys.modules["lightning_hetero"] = types.ModuleType("lightning_hetero")
package.__path__, sys.path = [sys.argv[1]], [*sys.path, *sys.argv[2:]]
from lightning_hetero.control.server import main
main()
"""


class AgentProcess:
    """An agent whose owner is this process. It ends once this process has, or has closed `socket`.

    Args:
        coordinator: The address to dial. Without one, the agent runs the coordinator.
        listener: The port at which other agents dial that one. It is closed here.
        keys: Only connections on loopback may go without them.
        for_driver: Whether this process is a driver, for which the agent starts workers.
        is_shared: As in `AgentSettings`.
    """

    def __init__(
        self,
        coordinator: tuple[str, int] | None = None,
        listener: socket.socket | None = None,
        keys: Keys | None = None,
        for_driver: bool = False,
        is_shared: bool = False,
    ) -> None:
        self.number = new_number()
        self.socket, theirs = socket.socketpair()
        passed = [each for each in (theirs, listener) if each]
        port = listener.fileno() if listener else None
        settings = AgentSettings(
            self.number, timeouts(), coordinator, port, keys, theirs.fileno(), os.getpid(), for_driver, is_shared
        )
        packages = (find_spec(name) for name in ("psutil", *("zeroconf", "ifaddr") * is_shared))
        folders = [Path(__file__).parents[1], *(Path(str(each.origin)).parents[1] for each in packages if each)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _PROGRAM, *folders],
            stdin=subprocess.PIPE,
            pass_fds=[each.fileno() for each in passed],
        )
        self.pid = self._process.pid
        assert self._process.stdin is not None
        with self._process.stdin:
            self._process.stdin.write(json.dumps(settings).encode())
        for each in passed:
            each.close()

    def close(self) -> None:
        """Block until the agent has passed on what was sent, and ended."""
        with suppress(OSError):
            # Unlike closing it, this ends the connection even if a fork holds it too.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        limits = timeouts()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(limits.agreement + limits.grace + limits.shutdown)
        self._process.kill()
        self._process.wait()


def new_number() -> int:
    """Return a number for an agent. The ranks that it starts have the numbers just above it, and workers small ones."""
    return (secrets.randbits(32) + 1) << 20


@cache
def keys_for(secret: bytes) -> Keys:
    # A run on one machine does not pay for this import.
    from lightning_hetero.control import certificates

    issued = certificates.issue(secret)
    return Keys(issued.authority, issued.key + issued.certificate, certificates.port_key(secret))
