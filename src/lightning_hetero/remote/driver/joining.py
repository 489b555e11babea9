"""Follows the workers that are added during a fit until they have started up. The ranks train meanwhile."""

import time
from collections.abc import Callable

from lightning_hetero.remote.driver.scaler import WorkerScaler
from lightning_hetero.remote.driver.session import Session


class JoiningWorkers:
    """Starts new workers during a call. On exit, this context manager dismisses those that are not yet members.

    Args:
        is_fit: Whether the call is a fit. Other calls keep the workers that they begin with.
        grows: Whether more workers are wanted than there were at first.
        send_call: Sends the call to a new worker, given whether it prepares the data.

    Creating it takes the optional workers out of the call's first group. They join a fit as new workers do. They skip
    other calls, whose results would depend on their copies of the data, and whose writers would write on their disks.
    """

    def __init__(self, session: Session, is_fit: bool, grows: bool, send_call: Callable[[int, bool], None]) -> None:
        self._session, self._send_call = session, send_call
        self._is_fit, self._slots = is_fit, None if grows else session.starting_size
        self._scaler: WorkerScaler | None = None
        session.set_aside_optional()
        self._prepared = {self._node(each) for each in session.members}
        """The nodes on which ``prepare_data`` has already run, or runs on a starting rank."""
        self._queues: dict[str, list[int]] = {}
        """For each other node, the worker that prepares it and then those that wait for that."""
        self._recently_added: set[int] = set()
        """The workers that were added in this call, and have not yet trained for a few steps."""
        self._starting: dict[int, float] = {}
        """The start time of each new worker that is still starting up."""

    def __enter__(self) -> None:
        session = self._session
        while self._slots is not None and session.idle:
            session.dismiss(session.idle[0])
        if self._is_fit:
            session.vacancies.reopen_retired()
            self._scaler = WorkerScaler(session.worker_group.provider, session.vacancies, self._slots)

    def __exit__(self, *_: object) -> None:
        if self._scaler:
            self._scaler.stop()
            for worker in [*self._scaler.take_new_workers(), *self._recently_added.difference(self._session.members)]:
                self._session.dismiss(worker)

    def start_new_workers(self) -> None:
        """Start the process of each worker that the scaler has placed since the last call."""
        while self._is_fit and self._session.idle:
            self._recently_added.add(worker := self._session.idle.pop(0))
            self._starting[worker] = time.monotonic()
            self.on_ready(worker)
        for worker in self._scaler.take_new_workers() if self._scaler else ():
            self._recently_added.add(worker)
            self._starting[worker] = time.monotonic()
            self._session.start_worker(worker)

    def overdue(self, seconds: float) -> list[int]:
        return [worker for worker, since in self._starting.items() if time.monotonic() - since > seconds]

    def is_recently_added(self, worker: int) -> bool:
        return worker in self._recently_added

    def on_ready(self, worker: int) -> None:
        """Send the call to a worker whose process is up, or queue it while another one prepares its node's data."""
        if (node := self._node(worker)) in self._prepared:
            self._send(worker)
        else:
            self._queues.setdefault(node, []).append(worker)
            if self._queues[node] == [worker]:
                self._send(worker)

    def has_started(self, worker: int) -> None:
        """Note that a worker is ready to join, and send the call to those that waited for it to prepare the data."""
        del self._starting[worker]
        self._prepared.add(node := self._node(worker))
        for other in self._queues.pop(node, [])[1:]:
            self._send(other)

    def forget(self, worker: int) -> None:
        """Stop tracking a worker that has gone or has trained. If it was preparing the data, the next one does so."""
        self._recently_added.discard(worker)
        self._starting.pop(worker, None)
        if worker in (waiting := self._queues.get(self._node(worker), [])):
            was_first = waiting[0] == worker
            waiting.remove(worker)
            if was_first and waiting:
                self._send(waiting[0])

    def _send(self, worker: int) -> None:
        self._send_call(worker, self._node(worker) not in self._prepared)

    def _node(self, worker: int) -> str:
        return self._session.worker_group.provider.placements[worker].node
