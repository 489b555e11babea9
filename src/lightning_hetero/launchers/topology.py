"""Finds out which ranks share a node, and at which address each node can be reached."""

import secrets
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from lightning_hetero.control import network, versions

AllGather = Callable[[str, Any], list[Any]]
"""A function that publishes a JSON value under a topic, and blocks until it can return every rank's."""


class RankSite(NamedTuple):
    """The node that a rank runs on, and its position among that node's ranks."""

    node: int
    host: str
    view: str
    """A key for the GPUs that the rank sees."""
    device_index: int
    """The number of earlier ranks on the node that see the same GPUs."""
    local_rank: int = 0


def survey(
    gather: AllGather, rank: int, local_rank: int, node: int | None, view: str, towards: str
) -> tuple[list[RankSite], str | None]:
    """Return every rank's site, and this node's address if there are several. All ranks call it and wait for all.

    Args:
        node: The launcher's number for this node, if it gives one.
        towards: The address by which this rank reached the coordinator.
    """
    # Machines may share a name, and a launcher may count one machine twice.
    machine = [socket.gethostname(), node, sorted(network.interfaces())]
    own = {"machine": machine, "local": local_rank, "view": view}
    infos = gather("nodes", own | {"versions": versions.installed()})
    machines = [info["machine"] for info in infos]
    leaders = [first for first, each in enumerate(machines) if machines.index(each) == first]
    sites = []
    for index, info in enumerate(infos):
        place = (info["local"], index)
        earlier = [
            each for n, each in enumerate(infos) if each["machine"] == info["machine"] and (each["local"], n) < place
        ]
        device_index = sum(each["view"] == info["view"] for each in earlier)
        number = leaders.index(machines.index(info["machine"]))
        sites.append(RankSite(number, info["machine"][0], info["view"], device_index, len(earlier)))
    if len(leaders) == 1:
        return sites, None
    names = {leader: f"node {sites[leader].node} ({sites[leader].host})" for leader in leaders}
    _compare({names[leader]: infos[leader]["versions"] for leader in leaders}, rank)
    return sites, addresses(gather, rank, names, towards)[leaders[sites[rank].node]]


def _compare(nodes: dict[str, versions.Versions], rank: int) -> None:
    clauses = versions.differences(nodes)
    if "lightning-hetero" in clauses:
        raise ValueError(f"{clauses['lightning-hetero']}. Install the same release on every node.")
    if rank == 0:
        versions.warn(clauses)


def addresses(gather: AllGather, rank: int, names: dict[int, str], towards: str) -> dict[int, str]:
    """Map each node's first rank to its best address that all other nodes reach. All ranks call it and wait for all."""
    word = secrets.token_hex(8)
    with network.probe_server(word) if rank in names else nullcontext(0) as port:
        endpoints = gather(
            "endpoints", [[address, port, word] for address in network.candidates(towards)] if port else []
        )
        chosen: dict[int, str] = {}
        faults: dict[int, dict[str, str]] = {leader: {} for leader in names}
        blame: Counter[int] = Counter()
        # An address that leads nowhere takes seconds to fail, and the first is nearly always right.
        for attempt, part in enumerate((slice(1), slice(1, None))):
            probes = [
                (leader, endpoint) for leader in names if leader not in chosen for endpoint in endpoints[leader][part]
            ]
            reports = gather(f"trials{attempt}", _probe_others(probes, rank) if rank in names else None)
            for index, (leader, (address, *_)) in enumerate(probes):
                if failed := [other for other in names if reports[other][index]]:
                    blame.update([*failed, *[leader] * len(failed)] if attempt == 0 else ())
                    faults[leader][address] = f"from {names[failed[0]]}: {reports[failed[0]][index]}"
                else:
                    chosen.setdefault(leader, address)
    if lost := [leader for leader in names if leader not in chosen]:
        # A node that is cut off from the others makes their addresses fail too, so blame the one with most failures.
        suspect = max(reversed(lost), key=lambda leader: blame[leader])
        raise network.Unreachable(
            f"No address of {names[suspect]} can be reached by all other nodes. Tried "
            f"{network.list_faults(faults[suspect])}. Let its firewall admit the other nodes on every port, or set "
            "HETERO_ADDRESS there to an address that they can reach.",
            suspect,
        )
    return chosen


def _probe_others(probes: Sequence[tuple[int, Any]], rank: int) -> list[str | None]:
    """Probe the other nodes' endpoints, and return each one's fault. This node's own count as reachable."""
    results = iter(network.probe_endpoints([endpoint for leader, endpoint in probes if leader != rank]))
    return [None if leader == rank else next(results) for leader, _ in probes]
