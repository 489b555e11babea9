"""A node's side of the rendezvous of `hetero launch --coordinator`. The coordinator's side is `NodeRegistry`."""

import socket
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.control.wire import Frame
from lightning_hetero.launchers import coordinator_link
from lightning_hetero.launchers.coordinator_link import CoordinatorLink


class NodeLayout(NamedTuple):
    link: CoordinatorLink
    node: int
    counts: list[int]
    """The ranks of each node."""


class NodeRendezvous:
    """Holds what the command was told. The nodes meet once for each job, of which a Hydra sweep has several."""

    def __init__(self, host: str, port: int, nodes: int, wait: float) -> None:
        self._host, self._port, self._nodes, self._wait = host, port, nodes, wait
        self._jobs = 0

    def meet(self, ranks: int) -> NodeLayout:
        """Block until all nodes have come. This machine brings ``ranks``."""
        own = {"host": socket.gethostname(), "addresses": [*network.interfaces()], "ranks": ranks}
        own |= {"nodes": self._nodes, "job": self._jobs}
        deadline, self._jobs = time.monotonic() + self._wait, self._jobs + 1
        while True:
            with ExitStack() as undo:
                undo.callback((link := self._connect(deadline)).close)
                left = max(deadline - time.monotonic(), 0)
                try:
                    reply = link.client.request(
                        Frame("join_nodes", {"node": own, "wait": left}), left + timeouts().silence
                    )
                except ConnectionError:
                    if link.client.closed.result() or time.monotonic() > deadline:
                        raise
                    continue  # The coordinator was stopped, and may be started again.
                nodes, place = reply.fields["result"]
                self._check(nodes, place)
                undo.pop_all()
                return NodeLayout(link, place, [each["ranks"] for each in nodes])

    def _connect(self, deadline: float) -> CoordinatorLink:
        """Run the coordinator if it is on this machine, unless another command here has come first. Or dial it."""
        interface = network.resolve(self._host)[0] if network.is_loopback(self._host) else ""
        if network.is_here(self._host) and (
            link := coordinator_link.host(self._port, encrypted=True, interface=interface)
        ):
            logger.info(f"this is node 0, waiting for {self._nodes - 1} more.")
            return link
        left, who = deadline - time.monotonic(), f"the coordinator, node 0 at {self._host}"
        try:
            return coordinator_link.dial(
                [self._host], self._port, who, encrypted=True, refused_timeout=left, silent_timeout=left
            )
        except network.Unreachable as error:
            raise network.Unreachable(f"{error} Run the same line there, and check its firewall.") from None

    def _check(self, nodes: list[dict[str, Any]], place: int | None) -> None:
        hosts, wanted = [each["host"] for each in nodes], self._nodes
        if not nodes:
            raise PeerTimeout("No coordinator waits at that port. Stop what holds it, or choose another port.")
        if nodes[0]["nodes"] != wanted:
            raise ValueError(f"--nodes is {wanted} here but {nodes[0]['nodes']} on {hosts[0]}. Pass the same.")
        if len(nodes) < wanted:
            absent = ", ".join(f"node {node}" for node in range(len(hosts), wanted))
            present = ", ".join(f"node {node} ({host})" for node, host in enumerate(hosts))
            raise PeerTimeout(
                f"Of {wanted} nodes, {absent} never arrived. Present: {present}. Run the same line, with the same "
                "secret, on each machine, or pass a smaller --nodes or a longer --wait."
            )
        if place is None:
            raise ValueError(
                f"The run already has its {wanted} nodes: {', '.join(hosts)}. Start all again with a larger --nodes."
            )
