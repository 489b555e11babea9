"""Where a driver's workers run."""

import itertools
import os
import socket
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lightning_hetero.control.agent import Agent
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


class ResourceProvider(Protocol):
    """It has one `Agent` for each worker. Any thread may call it."""

    placements: dict[int, WorkerPlacement]
    """By the worker's number. The first workers' numbers are their ranks."""
    is_local: bool
    has_folder: bool
    """Whether workers start in a working folder that the user chose for them."""

    def call(self, workers: Iterable[int], method: str, *args: Any) -> list[Any]:
        """Call those keepers and block. For one that is lost or dismissed, the result is a `RankFailure`."""

    def dismiss(self, worker: int) -> None:
        """End a worker, and with it the calls of its keeper. Blocks for seconds at most."""

    def forget(self, worker: int) -> None:
        """Once nothing calls a dismissed worker's keeper any more."""

    def nodes(self) -> tuple[list[str], list[str]]:
        """Of the nodes that are up, those that have had workers, and the others."""

    def rehire(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        """Block for a new keeper at a vacant post. Raises if its node goes, or on ``stop``."""

    def hire(self, node: str, orphans: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        """Block for keepers on an unused node: for the seats of ``orphans``, and to ``grow`` for all that fit."""

    def is_connected(self) -> bool: ...

    def release(self) -> None: ...


class LocalProvider:
    is_local, has_folder = True, False

    def __init__(self, devices: Sequence[str]) -> None:
        budgets = threads.budgets([device.partition(":")[0] for device in devices], threads.usable_cores())
        path = {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}
        self.placements = {
            slot: WorkerPlacement(slot, "", socket.gethostname(), "", device, path, threads.variables(budget))
            for slot, (device, budget) in enumerate(zip(devices, budgets, strict=True))
        }
        self._agents = {worker: Agent() for worker in self.placements}
        self._numbers = itertools.count(len(devices))

    def call(self, workers: Iterable[int], method: str, *args: Any) -> list[Any]:
        return [getattr(self._agents[worker], method)(*args) for worker in workers]

    def dismiss(self, worker: int) -> None:
        self._agents[worker].stop()

    def forget(self, worker: int) -> None:
        self._agents.pop(worker).close()
        del self.placements[worker]

    def nodes(self) -> tuple[list[str], list[str]]:
        return [""], []

    def rehire(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        worker = next(self._numbers)
        self.placements[worker], self._agents[worker] = placement, Agent()
        return worker

    def hire(self, node: str, orphans: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        raise ValueError(f"This machine has no node {node!r}.")

    def is_connected(self) -> bool:
        return True

    def release(self) -> None:
        """Dismissing the workers has left nothing."""
