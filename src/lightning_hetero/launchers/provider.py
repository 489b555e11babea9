"""Where a driver's workers run. A provider places them and starts their agents, and does nothing else."""

import itertools
import os
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from lightning_hetero.control.agent_process import AgentProcess
from lightning_hetero.control.transport import SocketTransport, Transport
from lightning_hetero.devices import threads


@dataclass(frozen=True, eq=False)
class WorkerPlacement:
    """Where one worker runs, and after it any that replaces it."""

    slot: int
    node: str
    host: str
    address: str
    device: str
    environment: Mapping[str, str]
    defaults: Mapping[str, str]
    """Variables for the worker that count only if its agent's environment lacks them."""
    is_local: bool = False
    """Whether the worker runs on the driver's machine, with the driver's environment and working folder."""
    is_on_drivers_node: bool = False
    is_optional: bool = False
    """Whether it is on a machine that has run `hetero join`. The run goes on without it, whatever happens to it."""


class ResourceProvider(Protocol):
    """Finds places for workers, with a coordinator and an agent on each node. Any thread may call it."""

    transport: Transport
    placements: dict[int, WorkerPlacement]
    """By the worker's number. The first workers are in the order of their slots."""
    has_folder: bool
    """Whether workers that are not local start in a working folder that the user chose for them."""

    def agent_of(self, worker: int) -> int: ...

    def nodes(self) -> tuple[list[str], list[str]]:
        """Of the nodes that are up, return those that have had workers, and the others."""

    def replace(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        """Block for a new worker's number at a vacant ``placement``. Raises if its node goes, or on ``stop``."""

    def add_node(self, node: str, vacant: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        """Block for workers on an unused node: for the slots of ``vacant``, and to ``grow`` for all that fit."""

    def is_connected(self) -> bool: ...

    def release(self) -> None:
        """End the coordinator, the agents and the workers. Blocks."""


def local_placements(devices: Sequence[str]) -> list[WorkerPlacement]:
    """Return a placement on the driver's machine for each of ``devices``, in the first slots."""
    budgets = threads.budgets([device.partition(":")[0] for device in devices], threads.usable_cores())
    path = {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}
    here = partial(WorkerPlacement, is_local=True, is_on_drivers_node=True)
    return [
        here(slot, "", socket.gethostname(), "", device, path, threads.variables(budget))
        for slot, (device, budget) in enumerate(zip(devices, budgets, strict=True))
    ]


class LocalProvider:
    """Workers on the driver's machine, under the driver's own agent."""

    has_folder = False

    def __init__(self, devices: Sequence[str]) -> None:
        self.placements = dict(enumerate(local_placements(devices)))
        self._numbers, self._agent = itertools.count(len(devices)), AgentProcess(for_driver=True)
        self.transport: Transport = SocketTransport(self._agent.socket)

    def agent_of(self, worker: int) -> int:
        return self._agent.number

    def nodes(self) -> tuple[list[str], list[str]]:
        return [""], []

    def replace(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        self.placements[worker := next(self._numbers)] = placement
        return worker

    def add_node(self, node: str, vacant: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        raise ValueError(f"This machine has no node {node!r}.")

    def is_connected(self) -> bool:
        return True

    def release(self) -> None:
        self._agent.close()
