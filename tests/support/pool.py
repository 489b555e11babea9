"""Real ranks that tests share, since starting a process costs seconds."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Listener, wait
from pathlib import Path

import cloudpickle
import torch

from support.processes import Program
from support.rig import Rig

TIMEOUT = 150


class Pool:
    def __init__(self, size, backend, devices=None, keeps_groups=False):
        self.size, self.backend, self.devices, self._keeps_groups = size, backend, devices, keeps_groups
        self._stack = None

    def ask(self, scenario, rig):
        """Each rank's ``(result, error)``."""
        if self._stack is None:
            self._start()
        before = len(self._program.output)
        try:
            for connection in self._connections:
                connection.send_bytes(cloudpickle.dumps((scenario, rig)))
            deadline = time.monotonic() + TIMEOUT
            replies = []
            for connection in self._connections:
                assert wait([connection], deadline - time.monotonic()), "the ranks hung"
                replies.append(cloudpickle.loads(connection.recv_bytes()))
        except BaseException:
            print(self._program.output[before:])
            self.close(gracefully=False)
            raise
        self.output = self._program.output[before:]
        print(self.output)
        replies, have_groups = zip(*replies, strict=True)
        if (any(have_groups) and not self._keeps_groups) or len({error and error[0] for _, error in replies}) > 1:
            self.close(gracefully=False)
        return replies

    def close(self, gracefully=True):
        stack, self._stack = self._stack, None
        if stack is not None:
            with stack:
                if gracefully:
                    for connection in self._connections:
                        connection.send_bytes(b"")
                    assert self._program.finish(30) == 0, self._program.output[-3000:]

    def _start(self):
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            listener = stack.enter_context(Listener(f"{folder}/socket"))
            listener._listener._socket.settimeout(1)
            worker = Path(__file__).with_name("worker.py")
            self._program = stack.enter_context(
                Program(
                    sys.executable,
                    worker,
                    listener.address,
                    json.dumps([self.size, self.backend, self.devices]),
                    cwd=folder,
                )
            )
            connections = {}
            while len(connections) < self.size:
                assert self._program.process.poll() is None, self._program.output
                try:
                    connection = stack.enter_context(listener.accept())
                except TimeoutError:
                    continue
                connections[connection.recv()] = connection
            self._connections = [connections[rank] for rank in range(self.size)]
            self._stack = stack.pop_all()


class Ranks:
    """What a test sees of a pool. A scenario is a function of a `Rig`."""

    def __init__(self, pool, folder, accelerator="cpu"):
        self.size, self.folder, self._pool, self._accelerator = pool.size, folder, pool, accelerator
        self.backend = pool.backend

    @property
    def device(self):
        return "cuda:0" if self._accelerator == "cuda" else "cpu"

    @property
    def output(self):
        """What the ranks printed during the last scenario."""
        return self._pool.output

    def run(self, scenario):
        replies = self._ask(scenario)
        for rank, (_, error) in enumerate(replies):
            assert error is None, f"rank {rank} raised:\n{error[2]}"
        return [result for result, _ in replies]

    def reference(self, scenario):
        return Rig(self.size, self.folder / "reference", reference=True, accelerator=self._accelerator).play(scenario)

    def match_reference(self, scenario, tolerance=1e-5):
        """Assert that all ranks return the same bits, and that those are close to one process's result."""
        results, expected = self.run(scenario), self.reference(scenario)
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0)
        torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
        return results[0]

    def match_ddp(self, scenario, tolerance=1e-5):
        """Assert that all ranks return the same bits, and that those are close to rank 0's result under "ddp"."""
        expected = self.run(lambda rig: scenario(rig.under_ddp()))[0]
        results = self.run(scenario)
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0)
        torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
        return results[0]

    def refuse(self, scenario, *phrases):
        """Assert that every rank raises an error with all of ``phrases``."""
        for rank, (_, error) in enumerate(self._ask(scenario)):
            assert error is not None, f"rank {rank} raised nothing"
            assert all(phrase in error[1] for phrase in phrases), error[2]

    def _ask(self, scenario):
        pool = self._pool
        return pool.ask(scenario, Rig(self.size, self.folder, False, self._accelerator, pool.backend, pool.devices))
