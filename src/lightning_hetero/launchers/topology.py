"""Learning which ranks share a node, and by which address each node is reached."""

import secrets
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from lightning_hetero.control import network, versions

Swap = Callable[[str, Any], list[Any]]
"""Gives a JSON value under a topic, and blocks for every rank's."""


class RankSite(NamedTuple):
    """Where a rank turned out to be."""

    node: int
    host: str
    view: str
    """Which GPUs it sees."""
    device_index: int
    """How many earlier ranks of its node see the same ones."""
    local_rank: int = 0


def survey(
    swap: Swap, rank: int, local_rank: int, node: int | None, view: str, towards: str
) -> tuple[list[RankSite], str | None]:
    """Every rank's site, and with several nodes this one's address. Called on all ranks together.

    Args:
        node: The launcher's number for this node, if it gives one.
        towards: The address by which this rank reached the coordinator.
    """
    # Machines may share a name, and a launcher may count one machine twice.
    machine = [socket.gethostname(), node, sorted(network.interfaces())]
    own = {"machine": machine, "local": local_rank, "view": view}
    cards = swap("cards", own | {"versions": versions.installed()})
    machines = [card["machine"] for card in cards]
    leaders = [first for first, each in enumerate(machines) if machines.index(each) == first]
    sites = []
    for index, card in enumerate(cards):
        place = (card["local"], index)
        earlier = [
            each for n, each in enumerate(cards) if each["machine"] == card["machine"] and (each["local"], n) < place
        ]
        device_index = sum(each["view"] == card["view"] for each in earlier)
        number = leaders.index(machines.index(card["machine"]))
        sites.append(RankSite(number, card["machine"][0], card["view"], device_index, len(earlier)))
    if len(leaders) == 1:
        return sites, None
    names = {leader: f"node {sites[leader].node} ({sites[leader].host})" for leader in leaders}
    _compare({names[leader]: cards[leader]["versions"] for leader in leaders}, rank)
    return sites, addresses(swap, rank, names, towards)[leaders[sites[rank].node]]


def _compare(nodes: dict[str, versions.Versions], rank: int) -> None:
    clauses = versions.differences(nodes)
    if "lightning-hetero" in clauses:
        raise ValueError(f"{clauses['lightning-hetero']}. Install the same release on every node.")
    if rank == 0:
        versions.warn(clauses)


def addresses(swap: Swap, rank: int, names: dict[int, str], towards: str) -> dict[int, str]:
    """For each node's first rank, the best of its addresses that all other nodes reach."""
    word = secrets.token_hex(8)
    with network.answering(word) if rank in names else nullcontext(0) as port:
        doors = swap("doors", [[address, port, word] for address in network.candidates(towards)] if port else [])
        chosen: dict[int, str] = {}
        faults: dict[int, dict[str, str]] = {leader: {} for leader in names}
        blame: Counter[int] = Counter()
        # An address that leads nowhere takes seconds to fail, and the first is nearly always right.
        for attempt, part in enumerate((slice(1), slice(1, None))):
            trials = [(leader, door) for leader in names if leader not in chosen for door in doors[leader][part]]
            reports = swap(f"knocks{attempt}", _knock(trials, rank) if rank in names else None)
            for index, (leader, (address, *_)) in enumerate(trials):
                if failed := [other for other in names if reports[other][index]]:
                    blame.update([*failed, *[leader] * len(failed)] if attempt == 0 else ())
                    faults[leader][address] = f"from {names[failed[0]]}: {reports[failed[0]][index]}"
                else:
                    chosen.setdefault(leader, address)
    if lost := [leader for leader in names if leader not in chosen]:
        # A node that is cut off from the others keeps all of them from being reached by all.
        suspect = max(reversed(lost), key=lambda leader: blame[leader])
        raise network.Unreachable(
            f"No address of {names[suspect]} can be reached by all other nodes. Tried "
            f"{network.list_faults(faults[suspect])}. Let its firewall admit the other nodes on every port, or set "
            "HETERO_ADDRESS there to an address that they can reach.",
            suspect,
        )
    return chosen


def _knock(trials: Sequence[tuple[int, Any]], rank: int) -> list[str | None]:
    results = iter(network.knock_all([door for leader, door in trials if leader != rank]))
    return [None if leader == rank else next(results) for leader, _ in trials]
