"""The coordinator's side of the rendezvous of `hetero launch --coordinator`, whose nodes start in any order."""

from collections.abc import Callable
from typing import Any

from lightning_hetero.base.log import logger
from lightning_hetero.control.wire import Frame


class NodeRegistry:
    """Answers each node once all have come, with the list of nodes and its own place in it.

    Args:
        host: The client on the coordinator's machine, which is node 0.
        is_alive: Whether a client's agent has been heard from lately.
    """

    def __init__(self, send: Callable[[Frame], None], host: int, is_alive: Callable[[int], bool]) -> None:
        self._send, self._host, self._is_alive = send, host, is_alive
        self._waiting: dict[int, Frame] = {}
        self._patience: dict[int, float] = {}
        self._chosen: dict[int, dict[str, Any]] = {}

    def on_join_nodes(self, frame: Frame) -> None:
        """Add the sender's ``node``, which will ``wait`` for so many seconds.

        It names its host, its addresses, its number of ranks, the number of nodes that it expects, and its job.
        """
        self._waiting[frame.sender], node = frame, frame.fields["node"]
        self._patience[frame.sender] = frame.fields["wait"]
        if frame.sender != self._host:
            logger.info(f"{node['host']} has come, with {node['ranks']} rank(s).")
        self.tick(0.0)

    def tick(self, seconds: float) -> None:
        """Answer the nodes if all have come, and those that can wait no longer. If node 0 cannot, none can."""
        if not self._waiting:
            return
        present = self._chosen or self._present()
        if first := present.get(self._host):
            self._chosen = present if len(present) == first["nodes"] else {}
            # A node that has got to a sweep's next job waits for that job's coordinator.
            nodes = {client: node for client, node in self._nodes().items() if node["job"] == first["job"]}
            self._answer([each for each in nodes if self._chosen or nodes[each]["nodes"] != first["nodes"]], present)
        self._patience = {client: self._patience[client] - seconds for client in self._waiting}
        overdue = [client for client, left in self._patience.items() if left < 0]
        self._answer(list(self._waiting) if self._host in overdue else overdue, present)

    def _nodes(self) -> dict[int, dict[str, Any]]:
        return {client: frame.fields["node"] for client, frame in self._waiting.items() if self._is_alive(client)}

    def _present(self) -> dict[int, dict[str, Any]]:
        nodes = self._nodes()
        if (first := nodes.pop(self._host, None)) is None:
            return {}
        others = [each for each in nodes.items() if all(each[1][key] == first[key] for key in ("job", "nodes"))]
        # In an order that does not depend on who came first, so that pinned shares mean the same each time.
        others = sorted(others[: first["nodes"] - 1], key=lambda each: (each[1]["host"], each[1]["addresses"]))
        return dict([(self._host, first), *others])

    def _answer(self, clients: list[int], present: dict[int, dict[str, Any]]) -> None:
        for client in clients:
            place = list(present).index(client) if client in present else None
            self._send(self._waiting.pop(client).reply([list(present.values()), place]))
