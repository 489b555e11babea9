"""Running a group's collectives in order, in the background where the caller does not wait."""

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
    """After one collective has failed, all later ones fail: the ranks no longer agree on where they are."""

    def __init__(self, links: Mesh) -> None:
        self.calls = 0
        self._links = links
        self._failure: str | None = None
        self._latest: Future[Any] | None = None
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._turn = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="hetero-bridge", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], T], background: bool) -> "Future[T]":
        future: Future[T] = Future()
        with self._turn:
            self.calls += 1
            if self._links.closing:
                raise PeerLost("The group has been destroyed.")
            # Handing a small collective to another thread would double its time.
            if background or (self._latest is not None and not self._latest.done()):
                self._latest = future
                self._queue.put((task, future))
            else:
                future.set_result(self._run(task))
        return future

    def close(self) -> None:
        if not self._links.closing:
            self._links.closing = True
            self._queue.put(None)
            self._thread.join()
            with self._turn:
                self._links.close()

    def _run(self, task: Callable[[], T]) -> T:
        if self._failure is not None:
            raise PeerLost(f"An earlier collective of this group failed: {self._failure}")
        try:
            return task()
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            self._links.announce(self._failure)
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
    """A collective under way. Results reach a device's tensors when it is waited for, or seen to be complete."""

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

        def settle(_: object) -> None:
            try:
                result = self.result()
            except Exception as error:
                promise.set_exception(error)
            else:
                promise.set_result(result)

        if all(each.is_cpu for each in self._outputs):
            self._future.add_done_callback(settle)
        else:
            # The group's thread must not touch a device.
            settle(None)
        return promise
