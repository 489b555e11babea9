"""The other ranks on this machine, which its first rank has its agent start."""

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.wire import Frame
from lightning_hetero.launchers.command import Command

# Lightning sets this after CUDA is initialised, too late to affect this process. The other ranks get the value from
# this process's start, so that all ranks number the GPUs alike.
_GPU_ORDER = "CUDA_DEVICE_ORDER"


class LocalRanks:
    """Starts a rank for each of ``environments``, which holds the variables to add, by rank.

    Args:
        owner: This process's number as a client.
    """

    def __init__(
        self, client: ControlClient, owner: int, command: Command, environments: Mapping[int, Mapping[str, str]]
    ) -> None:
        self.command, self._client = command, client
        inherited = {name: value for name, value in os.environ.items() if name != _GPU_ORDER}
        inherited |= {name: value for name, value in psutil.Process().environ().items() if name == _GPU_ORDER}
        common = {"arguments": list(map(str, command.arguments)), "cwd": command.cwd or os.getcwd(), "inherits": False}
        for rank, environment in environments.items():
            own = {"client": owner + rank, "rank": rank, "environment": {**inherited, **environment}}
            client.send(Frame("start_rank", common | own))

    def wait(self, timeout: float | None) -> None:
        """Block until all have ended, for at most ``timeout`` seconds."""
        with suppress(ConnectionError, TimeoutError):
            self._client.request(Frame("wait_for_ranks"), timeout)

    def kill(self) -> dict[int, int]:
        """Kill those that are left, and return the exit codes of the others by starting rank."""
        with suppress(ConnectionError, TimeoutError):
            return dict(self._client.request(Frame("kill_ranks"), timeouts().shutdown).fields["result"])
        return {}
