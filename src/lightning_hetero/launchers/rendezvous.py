"""The meeting of the machines that `hetero launch --coordinator` starts, in any order.

The machine that has the coordinator's address serves the store. Each other one leaves a card there,
and keeps a counter rising, so that one which gave up is not counted. The coordinator then posts the roster.
"""

import errno
import json
import socket
import time
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.log import logger
from lightning_hetero.control import network
from lightning_hetero.launchers.store import StoreConnection, reach, serve

_POLL = 0.2
_STALE = 3.0


class NodeRoster(NamedTuple):
    connection: StoreConnection
    prefix: str
    """Of this job's keys in the store."""
    node: int
    counts: list[int]
    """The ranks of each node."""


class Coordinator:
    """What the command was told. The store lasts as long as the process, since a sweep has a job for each meeting."""

    def __init__(self, host: str, port: int, nodes: int, wait: float) -> None:
        self.port, self._host, self._nodes, self._wait = port, host, nodes, wait
        self._meetings = 0
        self._served: StoreConnection | None = None

    def meet(self, ranks: int) -> NodeRoster:
        """Block until all nodes have come. This machine brings ``ranks``."""
        own = {"host": socket.gethostname(), "addresses": [*network.interfaces()], "ranks": ranks, "nodes": self._nodes}
        deadline, prefix = time.monotonic() + self._wait, f"meeting{self._meetings}"
        self._meetings += 1
        self._served = self._served or _serve(self._host, self.port)
        if self._served:
            try:
                cards = _gather((connection := self._served.under(prefix)).store, own, deadline)
            finally:
                time.sleep(3 * _POLL)  # For the others to read the outcome, should this process end now.
            return NodeRoster(connection, prefix, 0, [card["ranks"] for card in cards])
        while True:
            left, who = deadline - time.monotonic(), f"the coordinator, node 0 at {self._host}"
            try:
                connection = reach(
                    [self._host], self.port, who, encrypted=True, refused_timeout=left, silent_timeout=left
                ).under(prefix)
            except network.Unreachable as error:
                raise network.Unreachable(f"{error} Run the same line there, and check its firewall.") from None
            try:
                node, cards = _attend(connection.store, own, deadline)
            except dist.DistError:
                continue  # It was stopped, and may be started again.
            return NodeRoster(connection, prefix, node, [card["ranks"] for card in cards])


def _serve(host: str, port: int) -> StoreConnection | None:
    if not network.is_here(host):
        return None
    try:
        return serve(port, encrypted=True, interface=network.LOOPBACK if network.is_loopback(host) else "")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None  # Another command on this machine came first.


def _gather(store: dist.Store, own: dict[str, Any], deadline: float) -> list[dict[str, Any]]:
    _post(store, "hello", own)
    _say(f"this is node 0, waiting for {own['nodes'] - 1} more")
    cards: dict[int, dict[str, Any]] = {}
    beats: dict[int, tuple[int, float]] = {}
    while True:
        for ticket in range(1, store.add("tickets", 0) + 1):
            if ticket not in cards and store.check([f"card{ticket}"]):
                cards[ticket] = card = _read(store, f"card{ticket}")
                _say(f"{card['host']} has come, with {card['ranks']} rank(s)")
            if (beat := store.add(f"beat{ticket}", 0)) != beats.get(ticket, (-1, 0))[0]:
                beats[ticket] = beat, time.monotonic()
        alive = [
            card | {"ticket": ticket} for ticket, card in cards.items() if time.monotonic() - beats[ticket][1] < _STALE
        ]
        # In an order that does not depend on who came first, so that pinned shares mean the same each time.
        present = [own, *sorted(alive[: own["nodes"] - 1], key=lambda card: (card["host"], card["addresses"]))]
        store.set("present", json.dumps([card["host"] for card in present]))
        if len(present) == own["nodes"]:
            _post(store, "roster", present)
            return present
        if time.monotonic() > deadline:
            store.set("over", "")
            raise _never_came([card["host"] for card in present], own["nodes"])
        time.sleep(_POLL)


def _attend(store: dist.Store, own: dict[str, Any], deadline: float) -> tuple[int, list[dict[str, Any]]]:
    while not store.check(["hello", "present"]):
        if time.monotonic() > deadline:
            raise PeerTimeout("No coordinator waits at that port. Stop what holds it, or choose another port.")
        time.sleep(_POLL)
    first = _read(store, "hello")
    if first["nodes"] != own["nodes"]:
        raise ValueError(f"--nodes is {own['nodes']} here but {first['nodes']} on {first['host']}. Pass the same.")
    ticket = store.add("tickets", 1)
    _post(store, f"card{ticket}", own)
    while not store.check(["roster"]):
        if time.monotonic() > deadline or store.check(["over"]):
            raise _never_came(json.loads(store.get("present")), own["nodes"])
        store.add(f"beat{ticket}", 1)
        time.sleep(_POLL)
    cards = _read(store, "roster")
    for node, card in enumerate(cards):
        if card.get("ticket") == ticket:
            return node, cards
    hosts = ", ".join(card["host"] for card in cards)
    raise ValueError(f"The run already has its {own['nodes']} nodes: {hosts}. Start all again with a larger --nodes.")


def _never_came(hosts: list[str], nodes: int) -> PeerTimeout:
    absent = ", ".join(f"node {node}" for node in range(len(hosts), nodes))
    present = ", ".join(f"node {node} ({host})" for node, host in enumerate(hosts))
    return PeerTimeout(
        f"Of {nodes} nodes, {absent} never arrived. Present: {present}. Run the same line, with the same secret, on "
        "each machine, or pass a smaller --nodes or a longer --wait."
    )


def _post(store: dist.Store, key: str, value: object) -> None:
    store.set(key, json.dumps(value))


def _read(store: dist.Store, key: str) -> Any:
    return json.loads(store.get(key))


def _say(message: str) -> None:
    logger.warning(f"{message}.")
