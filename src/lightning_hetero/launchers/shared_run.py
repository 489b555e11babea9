"""The driver's side of `hetero launch --share`: workers on its own machine, and on those that run `hetero join`."""

import atexit
import itertools
import os
import queue
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.shared_nodes import NodeOffer
from lightning_hetero.control.transport import Transport
from lightning_hetero.control.wire import Frame
from lightning_hetero.launchers.provider import WorkerPlacement, local_placements

runs: list["SharedRun"] = []
"""The run that `hetero launch --share` has opened for this process, if any."""


class SharedRun:
    """The connection to the agent that the command has started. It serves all of the script's Trainers.

    This is also their `Transport`.

    Args:
        descriptor: The file descriptor of the socket to the agent.
        nodes: The machines to wait for before the first call, including this one, for at most ``wait`` seconds.
    """

    def __init__(self, descriptor: int, agent: int, agent_pid: int, nodes: int, wait: float) -> None:
        self.agent = agent
        self.offers: dict[int, NodeOffer] = {}
        """Each connected machine's offer, by agent number. The client's thread replaces the whole dict."""
        self.worker_numbers = itertools.count()
        self._agent_process, self._pid = psutil.Process(agent_pid), os.getpid()
        self._nodes, self._wait = nodes, wait
        self._inbox: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._socket = socket.socket(fileno=descriptor)
        self.client = ControlClient(self._socket, self._on_frame)
        atexit.register(self._close)

    def send(self, data: bytes) -> None:
        self._check_connected()
        self.client.send_encoded(data)

    def receive(self, timeout: float) -> bytes:
        try:
            return self._inbox.get(timeout=timeout).encode()
        except queue.Empty:
            self._check_connected()
            return b""

    def wait_for_nodes(self) -> bool:
        """Block until ``--nodes`` machines have connected, and return whether that is several. Only one call waits."""
        deadline = time.monotonic() + self._wait
        if len(self.offers) + 1 < self._nodes:
            logger.info(f"waiting for {self._nodes} machines, including this one.")
        while len(offers := self.offers) + 1 < self._nodes:
            self._check_connected()
            if time.monotonic() > deadline:
                present = ", ".join([socket.gethostname(), *(each.host for each in offers.values())])
                raise PeerTimeout(
                    f"Of {self._nodes} machines, only {present} came within {self._wait:.0f} s. Run the `hetero join` "
                    "line on the others, or pass a smaller --nodes or a longer --wait."
                )
            time.sleep(0.1)
        wanted, self._nodes = self._nodes, 1
        return wanted > 1

    def end_workers(self, workers: Sequence[int]) -> None:
        """End ``workers``, and block until nothing more can arrive that concerns them or their last call."""
        self.client.send(Frame("end_call"))
        for worker in workers:
            self.client.send(Frame("dismiss", {"worker": worker}))
        with suppress(ConnectionError, TimeoutError):
            self.client.request(Frame("count"), timeouts().shutdown)
        while not self._inbox.empty():
            self._inbox.get()

    def _on_frame(self, frame: Frame) -> None:
        if frame.op != "nodes":
            self._inbox.put(frame)
            return
        before, now = self.offers, {number: NodeOffer(*each) for number, each in frame.fields["offers"]}
        for number in now.keys() - before.keys():
            logger.info(f"{now[number].host} has connected, with {', '.join(now[number].devices)}.")
        self.offers = now

    def _check_connected(self) -> None:
        if self.client.closed.done():
            raise ConnectionError(self.client.closed.result() or "The coordinator's process has ended.")

    def _close(self) -> None:
        """Block until the agent has told the other machines that the run is over, and has freed the port."""
        if os.getpid() == self._pid:
            limits = timeouts()
            self.client.flush(limits.shutdown)
            with suppress(OSError, psutil.Error):
                self._socket.shutdown(socket.SHUT_RDWR)
                self._agent_process.wait(limits.agreement + limits.grace + limits.shutdown)


class SharedProvider:
    """The `ResourceProvider` of a `SharedRun`. Creating it blocks until the machines of ``--nodes`` have connected."""

    has_folder = True

    def __init__(self, run: SharedRun, devices: Sequence[str]) -> None:
        self._run = run
        self.transport: Transport = run
        self.placements = {next(run.worker_numbers): each for each in local_placements(devices)}
        self._slots = itertools.count(len(devices))
        self._used: set[str] = set()
        # Training does not wait for a machine that happens to be there. It joins the fit when it has started up.
        for node in self.nodes()[1] if run.wait_for_nodes() else ():
            self.add_node(node, [], True, threading.Event())

    def agent_of(self, worker: int) -> int:
        return int(self.placements[worker].node or self._run.agent)

    def nodes(self) -> tuple[list[str], list[str]]:
        present = list(map(str, self._run.offers))
        self._used.intersection_update(present)
        return ["", *self._used.copy()], [each for each in present if each not in self._used]

    def replace(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        self.placements[worker := next(self._run.worker_numbers)] = placement
        return worker

    def add_node(self, node: str, vacant: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        if (offer := self._run.offers.get(int(node))) is None:
            return []
        self._used.add(node)
        slots = itertools.chain((each.slot for each in vacant), self._slots)
        return [
            self.replace(WorkerPlacement(slot, node, offer.host, "", device, {}, defaults, is_optional=True), stop)
            for device, defaults, slot in zip(offer.devices, offer.variables, slots, strict=False)
        ]

    def is_connected(self) -> bool:
        return not self._run.client.closed.done()

    def release(self) -> None:
        """End the workers. The coordinator and the machines stay for the script's next Trainer."""
        self._run.end_workers(list(self.placements))
