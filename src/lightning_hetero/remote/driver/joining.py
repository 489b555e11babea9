"""New workers during a fit, from being hired until they have started up. The ranks train meanwhile."""

import time
from collections.abc import Callable
from functools import partial

from lightning_hetero.remote.driver.scaler import WorkerScaler
from lightning_hetero.remote.driver.session import Session


class JoiningWorkers:
    """On leaving, it dismisses the workers that have not become members.

    Args:
        is_fit: Other calls keep the workers that they begin with.
        grows: Whether more workers are wanted than there were at first.
        send_order: Sends the call to a new worker, given whether it prepares the data.
    """

    def __init__(self, session: Session, is_fit: bool, grows: bool, send_order: Callable[[int, bool], None]) -> None:
        self._session, self._send_order = session, send_order
        slots = None if grows else session.starting_size
        self._recruit = (
            partial(WorkerScaler, session.worker_group.provider, session.vacancies, slots) if is_fit else None
        )
        self._recruiter: WorkerScaler | None = None
        self._prepared = {self._node(each) for each in session.members}
        """The nodes on which ``prepare_data`` has been taken care of."""
        self._queues: dict[str, list[int]] = {}
        """For each other node, the worker that prepares it and then those that wait for that."""
        self._unproven: set[int] = set()
        """The workers that were hired in this call, and have not trained yet."""
        self._starting: dict[int, float] = {}
        """When each of those that are still starting up was hired."""

    def __enter__(self) -> None:
        if self._recruit:
            self._session.vacancies.reconsider()
            self._recruiter = self._recruit()

    def __exit__(self, *_: object) -> None:
        if self._recruiter:
            self._recruiter.stop()
            for worker in [*self._recruiter.hired(), *self._unproven.difference(self._session.members)]:
                self._session.dismiss(worker)

    def start_hired(self) -> None:
        for worker in self._recruiter.hired() if self._recruiter else ():
            self._unproven.add(worker)
            self._starting[worker] = time.monotonic()
            self._session.start_worker(worker)

    def overdue(self, seconds: float) -> list[int]:
        return [worker for worker, since in self._starting.items() if time.monotonic() - since > seconds]

    def is_unproven(self, worker: int) -> bool:
        return worker in self._unproven

    def brief(self, worker: int) -> None:
        """Once its process is up."""
        if (node := self._node(worker)) in self._prepared:
            self._send(worker)
        else:
            self._queues.setdefault(node, []).append(worker)
            if self._queues[node] == [worker]:
                self._send(worker)

    def has_started(self, worker: int) -> None:
        del self._starting[worker]
        self._prepared.add(node := self._node(worker))
        for other in self._queues.pop(node, [])[1:]:
            self._send(other)

    def forget(self, worker: int) -> None:
        """Once it has gone, or is a member like any other."""
        self._unproven.discard(worker)
        self._starting.pop(worker, None)
        if worker in (waiting := self._queues.get(self._node(worker), [])):
            was_first = waiting[0] == worker
            waiting.remove(worker)
            if was_first and waiting:
                self._send(waiting[0])

    def _send(self, worker: int) -> None:
        self._send_order(worker, self._node(worker) not in self._prepared)

    def _node(self, worker: int) -> str:
        return self._session.worker_group.provider.placements[worker].node
