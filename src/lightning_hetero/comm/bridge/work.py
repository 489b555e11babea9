"""The queue that runs a bridge group's collectives in order, and the ``Work`` handle for one of them."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_hetero.comm.bridge.mesh import Mesh
from lightning_hetero.comm.bridge.staging import StagedTensors
from lightning_hetero.comm.errors import PeerLost

T = TypeVar("T")


class CollectiveQueue:
    """Runs one group's collectives in order, on a background thread or on the caller's.

    After one collective has failed, all later ones fail, since the ranks may disagree on which round comes next.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.calls = 0
        self._mesh = mesh
        self._failure: str | None = None
        self._latest: Future[Any] | None = None
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="hetero-bridge", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], T], background: bool) -> "Future[T]":
        """Queue ``task``. Without ``background`` and with nothing queued, run it at once and block until it ends."""
        future: Future[T] = Future()
        with self._lock:
            self.calls += 1
            if self._mesh.closing:
                raise PeerLost("The group has been destroyed.")
            # Handing a small collective to another thread would double its time.
            if background or (self._latest is not None and not self._latest.done()):
                self._latest = future
                self._queue.put((task, future))
            else:
                future.set_result(self._run(task))
        return future

    def close(self) -> None:
        if not self._mesh.closing:
            self._mesh.closing = True
            self._queue.put(None)
            self._thread.join()
            with self._lock:
                self._mesh.close()

    def _run(self, task: Callable[[], T]) -> T:
        if self._failure is not None:
            raise PeerLost(f"An earlier collective of this group failed: {self._failure}")
        try:
            return task()
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            self._mesh.announce_failure(self._failure)
            raise

    def _serve(self) -> None:
        while item := self._queue.get():
            task, future = item
            try:
                future.set_result(self._run(task))
            except Exception as error:
                future.set_exception(error)
            del item, task, future


class BridgeWork(dist.Work):
    """The handle of a collective. Results reach a device's tensors when it is waited for, or seen to be complete."""

    def __init__(self, future: "Future[None]", stage: StagedTensors, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._future, self._stage, self._outputs = future, stage, outputs
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._future.result(timeout.total_seconds() if timeout else None)
        with self._lock:
            self._stage.finish()
        return True

    def is_completed(self) -> bool:
        return self._future.done() and (self._future.exception() is not None or self.wait())

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        promise: torch.futures.Future[Any] = torch.futures.Future()

        def resolve(_: object) -> None:
            try:
                result = self.result()
            except Exception as error:
                promise.set_exception(error)
            else:
                promise.set_result(result)

        if all(each.is_cpu for each in self._outputs):
            self._future.add_done_callback(resolve)
        else:
            # The group's thread must not touch a device.
            resolve(None)
        return promise
