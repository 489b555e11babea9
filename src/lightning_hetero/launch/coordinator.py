"""The meeting of the machines that `hetero launch --coordinator` starts, in any order.

The machine that has the coordinator's address serves the store. Each other one leaves a signed card there,
and keeps a counter rising, so that one which gave up is not counted. The coordinator then posts the roster.
"""

import errno
import hmac
import json
import os
import socket
import sys
import time
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_hetero.comm.bridge import TOKEN
from lightning_hetero.comm.errors import PeerTimeout
from lightning_hetero.launch import network

SETTINGS = "HETERO_COORDINATOR"
"""JSON from the command: ``host``, ``port``, ``nodes``, and the seconds to ``wait``."""

_POLL = 0.2
_STALE = 3.0


class Roster(NamedTuple):
    store: dist.Store
    address: str
    """Where this machine reaches the store."""
    port: int
    node: int
    counts: list[int]
    """The ranks of each node."""


def meet(ranks: int, number: int) -> Roster:
    """Block until all nodes have come.

    Args:
        ranks: How many this machine brings.
        number: Counts the meetings of one command, of which a sweep has several.
    """
    settings = json.loads(os.environ[SETTINGS])
    host, port, nodes, wait = (settings[name] for name in ("host", "port", "nodes", "wait"))
    own = {"host": socket.gethostname(), "addresses": list(network.interfaces()), "ranks": ranks, "nodes": nodes}
    deadline = time.monotonic() + wait
    if store := _serve(host, port):
        try:
            cards = _gather(dist.PrefixStore(f"meeting{number}", store), own, deadline)
        finally:
            time.sleep(3 * _POLL)  # For the others to read the outcome, should this process end now.
        return Roster(store, network.LOOPBACK, port, 0, [card["ranks"] for card in cards])
    while True:
        left = deadline - time.monotonic()
        try:
            store, address = network.reach_store([host], port, f"The coordinator, node 0 at {host},", left, left)
        except network.Unreachable as error:
            raise network.Unreachable(f"{error} Run the same line on that machine, and check its firewall.") from None
        try:
            node, cards = _attend(dist.PrefixStore(f"meeting{number}", store), own, deadline)
        except dist.DistError:
            continue  # It was stopped, and may be started again.
        return Roster(store, address, port, node, [card["ranks"] for card in cards])


def _serve(host: str, port: int) -> dist.Store | None:
    if not network.is_here(host):
        return None
    try:
        return network.serve_store(network.LOOPBACK if network.is_loopback(host) else "", port)[0]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None  # Another command on this machine came first.


def _gather(store: dist.Store, own: dict[str, Any], deadline: float) -> list[dict[str, Any]]:
    _post(store, "hello", own)
    _say(f"this is node 0, waiting for {own['nodes'] - 1} more")
    cards: dict[int, dict[str, Any] | None] = {}
    beats: dict[int, tuple[int, float]] = {}
    while True:
        for ticket in range(1, store.add("tickets", 0) + 1):
            if ticket not in cards and store.check([f"card{ticket}"]):
                cards[ticket] = _read(store, f"card{ticket}")
                if card := cards[ticket]:
                    _say(f"{card['host']} has come, with {card['ranks']} rank(s)")
            if (beat := store.add(f"beat{ticket}", 0)) != beats.get(ticket, (-1, 0))[0]:
                beats[ticket] = beat, time.monotonic()
        alive = [
            card | {"ticket": ticket}
            for ticket, card in cards.items()
            if card and time.monotonic() - beats[ticket][1] < _STALE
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
            raise PeerTimeout("Another program holds the coordinator's port. Stop it, or choose another port.")
        time.sleep(_POLL)
    if (first := _read(store, "hello")) is None:
        raise ValueError(f"The coordinator has another {TOKEN}. Paste the line that the first machine printed.")
    if first["nodes"] != own["nodes"]:
        raise ValueError(f"--nodes is {own['nodes']} here but {first['nodes']} on {first['host']}. Pass the same.")
    ticket = store.add("tickets", 1)
    _post(store, f"card{ticket}", own)
    while not store.check(["roster"]):
        if time.monotonic() > deadline or store.check(["over"]):
            raise _never_came(json.loads(store.get("present")), own["nodes"])
        store.add(f"beat{ticket}", 1)
        time.sleep(_POLL)
    cards = _read(store, "roster") or []
    for node, card in enumerate(cards):
        if card.get("ticket") == ticket:
            return node, cards
    hosts = ", ".join(card["host"] for card in cards)
    raise ValueError(f"The run already has its {own['nodes']} nodes: {hosts}. Start all again with a larger --nodes.")


def _never_came(hosts: list[str], nodes: int) -> PeerTimeout:
    absent = ", ".join(f"node {node}" for node in range(len(hosts), nodes))
    present = ", ".join(f"node {node} ({host})" for node, host in enumerate(hosts))
    return PeerTimeout(
        f"Of {nodes} nodes, {absent} never arrived. Present: {present}. Run the same line on each machine, "
        "or pass a smaller --nodes or a longer --wait."
    )


def _post(store: dist.Store, key: str, value: object) -> None:
    text = json.dumps(value).encode()
    store.set(key, (_signature(key, text) + text).decode())


def _read(store: dist.Store, key: str) -> Any:
    signed = store.get(key)
    return json.loads(signed[64:]) if hmac.compare_digest(signed[:64], _signature(key, signed[64:])) else None


def _signature(key: str, text: bytes) -> bytes:
    return hmac.digest(os.environ[TOKEN].encode(), key.encode() + text, "sha256").hex().encode()


def _say(message: str) -> None:
    print(f"hetero: {message}.", file=sys.stderr, flush=True)
