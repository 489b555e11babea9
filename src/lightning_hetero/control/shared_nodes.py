"""The coordinator's list of the machines that have joined a run of `hetero launch --share`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_hetero.control.wire import Frame


class NodeOffer(NamedTuple):
    """What a machine offers to a run."""

    host: str
    devices: list[str]
    variables: list[dict[str, str]]
    """For each device's worker, the variables that set its number of threads."""


class SharedNodes:
    """Tells the driver which nodes it may start workers on. Each ``on_`` method handles one kind of frame.

    A node is named by the number of its `hetero join` process, which is also that of its agent.
    """

    def __init__(self, send: Callable[[Frame], None], driver: int) -> None:
        self._send, self._driver = send, driver
        self._run: dict[str, Any] | None = None
        self._nodes: dict[int, list[Any] | None] = {}
        """Each node's `NodeOffer`, or ``None`` while it offers nothing."""

    def __contains__(self, client: int) -> bool:
        return client in self._nodes

    def on_share(self, frame: Frame) -> None:
        """From the driver: let nodes join, and describe the ``run`` to them."""
        self._run = frame.fields["run"]

    def on_describe_run(self, frame: Frame) -> None:
        self._nodes[frame.sender] = None
        self._send(frame.reply(self._run))

    def on_offer(self, frame: Frame) -> None:
        """From a node: record the `NodeOffer` in ``node``. ``None`` withdraws the offer."""
        self._nodes[frame.sender] = frame.fields["node"]
        self._tell_driver()
        self._send(frame.reply())

    def remove(self, client: int) -> None:
        if self._nodes.pop(client, None):
            self._tell_driver()

    def end(self, is_abrupt: bool) -> None:
        """Tell the nodes that the driver has gone, and whether that was in the middle of a call."""
        self._send(Frame("run_ended", {"is_abrupt": is_abrupt}, to=list(self._nodes)))

    def _tell_driver(self) -> None:
        offers = [[number, node] for number, node in self._nodes.items() if node]
        self._send(Frame("nodes", {"offers": offers}, to=[self._driver]))
