"""Finding more workers while a fit runs: for the seats that have fallen vacant, and on nodes that have joined."""

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from lightning_hetero.base.log import logger
from lightning_hetero.launchers.provider import ResourceProvider, WorkerPlacement

_LOOK = 1.0  # Seconds between looks at the cluster.
_BUSY_NODE = 30.0  # Seconds before a node that had nothing to give is asked again.
_LONGEST_PAUSE = 300.0


class VacantSlots:
    """The seats without a worker. They outlive a fit, and any thread may use them."""

    def __init__(self) -> None:
        self._posts: dict[WorkerPlacement, float] = {}
        """When each may be filled."""
        self._strikes: Counter[int] = Counter()
        self._retired: list[WorkerPlacement] = []
        self._lock = threading.Lock()

    def add(self, placement: WorkerPlacement, failed_to_join: bool = False) -> None:
        """A seat whose workers keep failing to join is tried ever more rarely."""
        with self._lock:
            strikes = self._strikes[placement.slot] = self._strikes[placement.slot] + 1 if failed_to_join else 0
            self._posts[placement] = time.monotonic() + min(2.0 ** min(strikes, 16) - 1, _LONGEST_PAUSE)

    def retire(self, placement: WorkerPlacement) -> None:
        self._retired.append(placement)

    def reconsider(self) -> None:
        """A worker that did not pay in one fit may in the next."""
        while self._retired:
            self.add(self._retired.pop())

    def take(self, is_wanted: Callable[[WorkerPlacement], bool]) -> list[WorkerPlacement]:
        with self._lock:
            taken = [
                placement for placement, due in self._posts.items() if due <= time.monotonic() and is_wanted(placement)
            ]
            for placement in taken:
                del self._posts[placement]
            return taken


class WorkerScaler:
    """Threads of its own wait for the cluster, so that the driver goes on serving the fit.

    Args:
        slots: How many seats there are, or ``None`` if every worker that the nodes have room for is wanted.
    """

    def __init__(self, provider: ResourceProvider, vacancies: VacantSlots, slots: int | None) -> None:
        self._provider, self._vacancies, self._slots = provider, vacancies, slots
        self._hired: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._next_try: dict[str, float] = {}
        self._reported: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._looker = threading.Thread(target=self._look, name="hetero-recruit", daemon=True)
        self._looker.start()

    def hired(self) -> list[int]:
        """The workers, not yet started, that have been found since the last call."""
        return [self._hired.get() for _ in range(self._hired.qsize())]

    def stop(self) -> None:
        self._stop.set()
        self._looker.join(2 * _LOOK)
        deadline = time.monotonic() + 8 * _LOOK
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _look(self) -> None:
        while not self._stop.wait(_LOOK):
            self._threads = [each for each in self._threads if each.is_alive()]
            # If the cluster has gone, the coordinator says so.
            with suppress(ConnectionError):
                self._fill(*self._provider.nodes())

    def _fill(self, used: list[str], unused: list[str]) -> None:
        for placement in self._vacancies.take(lambda placement: placement.node in used and self._is_seat(placement)):
            self._spawn(self._refill, placement)
        for node in unused:
            if self._next_try.get(node, 0) <= time.monotonic():
                vacant = self._vacancies.take(lambda placement: placement.node not in used and self._is_seat(placement))
                if vacant or self._slots is None:
                    self._next_try[node] = math.inf
                    self._spawn(self._take_on, node, vacant)

    def _is_seat(self, placement: WorkerPlacement) -> bool:
        return self._slots is None or placement.slot < self._slots

    def _spawn(self, work: Callable[..., None], *args: object) -> None:
        self._threads.append(threading.Thread(target=work, args=args, name="hetero-hire", daemon=True))
        self._threads[-1].start()

    def _refill(self, placement: WorkerPlacement) -> None:
        try:
            self._hired.put(self._provider.replace(placement, self._stop))
        except Exception:
            # Its node has gone, or the fit has ended.
            self._vacancies.add(placement, failed_to_join=not self._stop.is_set())

    def _take_on(self, node: str, vacant: list[WorkerPlacement]) -> None:
        workers = []
        try:
            workers = self._provider.add_node(node, vacant, self._slots is None, self._stop)
        except Exception as error:
            if not self._stop.is_set() and node not in self._reported:
                self._reported.add(node)
                logger.warning(f"a node that has joined the cluster cannot be used. {error}")
        self._next_try[node] = time.monotonic() + _BUSY_NODE
        filled = {self._provider.placements[each].slot for each in workers}
        for placement in vacant:
            if placement.slot not in filled:
                self._vacancies.add(placement)
        for worker in workers:
            self._hired.put(worker)
