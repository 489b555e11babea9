"""Finds more workers while a fit runs, both for vacant slots and on nodes that have joined the cluster."""

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress

from lightning_hetero.base.log import logger
from lightning_hetero.launchers.provider import ResourceProvider, WorkerPlacement

_POLL_INTERVAL = 1.0  # Seconds between polls of the cluster.
_NODE_RETRY = 30.0  # Seconds before a node that had no free resources is tried again.
_MAX_BACKOFF = 300.0


class VacantSlots:
    """The slots that have no worker. This object outlives a fit, and any thread may use it."""

    def __init__(self) -> None:
        self._due: dict[WorkerPlacement, float] = {}
        """The time from which each placement may be filled."""
        self._failures: Counter[int] = Counter()
        self._retired: list[WorkerPlacement] = []
        self._lock = threading.Lock()

    def add(self, placement: WorkerPlacement, failed_to_join: bool = False) -> None:
        """Mark a placement as vacant. A slot whose workers keep failing to join is retried with exponential backoff."""
        with self._lock:
            failures = self._failures[placement.slot] = self._failures[placement.slot] + 1 if failed_to_join else 0
            self._due[placement] = time.monotonic() + min(2.0 ** min(failures, 16) - 1, _MAX_BACKOFF)

    def retire(self, placement: WorkerPlacement) -> None:
        self._retired.append(placement)

    def reopen_retired(self, slots: Container[int] | None = None) -> None:
        """Make these retired workers' ``slots`` vacant again, or all of them, so that new workers start there."""
        for placement in [each for each in self._retired if slots is None or each.slot in slots]:
            self._retired.remove(placement)
            self.add(placement)

    def take(self, is_wanted: Callable[[WorkerPlacement], bool]) -> list[WorkerPlacement]:
        """Remove and return the wanted placements whose backoff has ended."""
        with self._lock:
            taken = [
                placement for placement, due in self._due.items() if due <= time.monotonic() and is_wanted(placement)
            ]
            for placement in taken:
                del self._due[placement]
            return taken


class WorkerScaler:
    """Places new workers from background threads, so that the driver can go on serving the fit.

    Args:
        slots: The number of slots to keep filled, or ``None`` to add every worker that the nodes have room for.
    """

    def __init__(self, provider: ResourceProvider, vacancies: VacantSlots, slots: int | None) -> None:
        self._provider, self._vacancies, self._slots = provider, vacancies, slots
        self._new_workers: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._next_try: dict[str, float] = {}
        self._reported: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._poller = threading.Thread(target=self._poll, name="hetero-scaler", daemon=True)
        self._poller.start()

    def take_new_workers(self) -> list[int]:
        """Return the workers that have been placed since the last call. Their processes are not started yet."""
        return [self._new_workers.get() for _ in range(self._new_workers.qsize())]

    def stop(self) -> None:
        self._stop.set()
        self._poller.join(2 * _POLL_INTERVAL)
        deadline = time.monotonic() + 8 * _POLL_INTERVAL
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _poll(self) -> None:
        while not self._stop.wait(_POLL_INTERVAL):
            self._threads = [each for each in self._threads if each.is_alive()]
            # If the cluster has gone, the driver learns that through its connection to the coordinator.
            with suppress(ConnectionError):
                self._fill(*self._provider.nodes())

    def _fill(self, used: list[str], unused: list[str]) -> None:
        for placement in self._vacancies.take(lambda placement: placement.node in used and self._is_wanted(placement)):
            self._spawn(self._refill, placement)
        for node in unused:
            if self._next_try.get(node, 0) <= time.monotonic():
                vacant = self._vacancies.take(
                    lambda placement: placement.node not in used and self._is_wanted(placement)
                )
                if vacant or self._slots is None:
                    self._next_try[node] = math.inf
                    self._spawn(self._add_node, node, vacant)

    def _is_wanted(self, placement: WorkerPlacement) -> bool:
        return self._slots is None or placement.slot < self._slots

    def _spawn(self, work: Callable[..., None], *args: object) -> None:
        self._threads.append(threading.Thread(target=work, args=args, name="hetero-add-worker", daemon=True))
        self._threads[-1].start()

    def _refill(self, placement: WorkerPlacement) -> None:
        try:
            self._new_workers.put(self._provider.replace(placement, self._stop))
        except Exception:
            # Its node has gone, or the fit has ended.
            self._vacancies.add(placement, failed_to_join=not self._stop.is_set())

    def _add_node(self, node: str, vacant: list[WorkerPlacement]) -> None:
        workers = []
        try:
            workers = self._provider.add_node(node, vacant, self._slots is None, self._stop)
        except Exception as error:
            if not self._stop.is_set() and node not in self._reported:
                self._reported.add(node)
                logger.warning(f"a node that has joined the cluster cannot be used. {error}")
        self._next_try[node] = time.monotonic() + _NODE_RETRY
        filled = {self._provider.placements[each].slot for each in workers}
        for placement in vacant:
            if placement.slot not in filled:
                self._vacancies.add(placement)
        for worker in workers:
            self._new_workers.put(worker)
