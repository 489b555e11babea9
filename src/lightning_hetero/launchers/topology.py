"""Finds out which ranks share a node."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.control import network, versions
from lightning_hetero.launchers.route_finder import AllGather, NodeName


class RankSite(NamedTuple):
    """The node that a rank runs on, and its position among that node's ranks."""

    node: int
    host: str
    view: str
    """A key for the GPUs that the rank sees."""
    device_index: int
    """The number of earlier ranks on the node that see the same GPUs."""
    local_rank: int = 0


def survey(gather: AllGather, rank: int, local_rank: int, node: int | None, view: str) -> list[RankSite]:
    """Return every rank's site. All ranks call it and wait for all.

    Args:
        node: The launcher's number for this node, if it gives one.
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
    _compare({name.label: infos[leader]["versions"] for leader, name in node_names(sites).items()}, rank)
    return sites


def node_names(sites: Sequence[RankSite]) -> dict[int, NodeName]:
    """Return the first rank of each node, and that node's name."""
    nodes = [site.node for site in sites]
    return {nodes.index(site.node): NodeName(str(site.node), f"node {site.node} ({site.host})") for site in sites}


def _compare(nodes: dict[str, versions.Versions], rank: int) -> None:
    clauses = versions.differences(nodes)
    if "lightning-hetero" in clauses:
        raise ValueError(f"{clauses['lightning-hetero']}. Install the same release on every node.")
    if rank == 0:
        versions.warn(clauses)
