"""Finds out which nodes can connect to which, and at what address. The other pairs use the coordinator's relay."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import combinations, permutations
from typing import Any, NamedTuple

from lightning_hetero.base.log import logger
from lightning_hetero.comm.bridge.routes import Routes
from lightning_hetero.control import network
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.wire import Frame

AllGather = Callable[[str, Any], list[Any]]
"""A function that publishes a JSON value under a topic, and blocks until it can return every rank's."""

_PROBE_TIMEOUT = 1.5  # Seconds. TCP sends a lost first packet again after 1 s, and all ranks wait for the probes.

_Probes = dict[str, dict[str, dict[str, str | None]]]
"""``probes[source][target][address]`` is a connection's error, or ``None`` if it succeeded."""


class NodeName(NamedTuple):
    key: str
    """This stays the same when the ranks change."""
    label: str


class Connectivity(NamedTuple):
    """How this rank's node reaches the others. Gloo and NCCL need an address of each node that all others reach."""

    routes: Routes
    addresses: dict[str, str]
    """Each node's best address that all others reach, or if it has none, its best address."""
    fault: network.Unreachable | None
    """The error to raise if Gloo or NCCL are to connect these nodes."""

    def variables(self) -> dict[str, str]:
        return network.settings_for(self.addresses[self.routes.node]) | self.routes.variables()


class RouteFinder:
    """Probes each pair of nodes once, since a probe that a firewall drops takes long, and remembers the results."""

    def __init__(self, client: ControlClient) -> None:
        self.is_stale = False
        """Setting this makes all ranks probe again, as they must when a link has failed."""
        self._client = client
        self._probes: _Probes = {}

    def find(
        self, gather: AllGather, rank: int, leaders: Mapping[int, NodeName], own: str, towards: str
    ) -> Connectivity:
        """Return the routes of the node ``own``. All ranks call this, and it blocks for all.

        Args:
            leaders: The first rank of each node, and that node's name.
            towards: This node first offers the address from which it reaches this one, or else the coordinator.
        """
        nonce, nodes = secrets.token_hex(8), [each.key for each in leaders.values()]
        relay = self._client.request(Frame("find_relay")).fields["result"]
        with network.probe_server(nonce) if rank in leaders else nullcontext(0) as port:
            offer = [network.candidates(towards or relay[0]), port, nonce] if port else None
            offers, known, stale = zip(
                *gather("endpoints", [offer, self._probes.get(own, {}), self.is_stale]), strict=True
            )
            offered = {name.key: offers[leader] for leader, name in leaders.items()}
            probes: _Probes = {
                name.key: {} if any(stale) else {key: each for key, each in known[leader].items() if key in nodes}
                for leader, name in leaders.items()
            }
            if new := [pair for pair in permutations(nodes, 2) if pair[1] not in probes[pair[0]]]:
                wanted = {called: offered[called] for calling, called in new if calling == own and rank in leaders}
                found = gather("probes", _probe_nodes(wanted))
                probes = {name.key: probes[name.key] | found[leader] for leader, name in leaders.items()}
        self._probes, self.is_stale = probes, False
        reached = {
            calling: {called: each for called, tried in probes[calling].items() if (each := _first_good(tried))}
            for calling in nodes
        }
        for first, second in combinations(leaders.values(), 2) if rank == 0 else ():
            is_new = (first.key, second.key) in new or (second.key, first.key) in new
            if is_new and first.key not in reached[second.key] and second.key not in reached[first.key]:
                logger.info(f"{first.label} and {second.label} are connected through the coordinator's port.")
        common = {node: _reached_by_all(probes, node) for node in nodes}
        return Connectivity(
            Routes(own, reached[own], tuple(relay)),
            {node: common[node] or offered[node][0][0] for node in nodes},
            _fault(probes, leaders, [node for node in nodes if not common[node]]),
        )


def _probe_nodes(offers: Mapping[str, Any]) -> dict[str, dict[str, str | None]]:
    """Try all offered addresses at once, and return each one's fault, by node."""
    with ThreadPoolExecutor(64, "hetero-probe") as threads:
        tries = {
            node: {each: threads.submit(network.probe, each, port, nonce, _PROBE_TIMEOUT) for each in addresses}
            for node, (addresses, port, nonce) in offers.items()
        }
    return {node: {address: each.result() for address, each in own.items()} for node, own in tries.items()}


def _first_good(tried: Mapping[str, str | None]) -> str | None:
    return next((address for address, fault in tried.items() if fault is None), None)


def _reached_by_all(probes: _Probes, node: str) -> str | None:
    tried = [each[node] for calling, each in probes.items() if calling != node]
    return next((address for address in tried[0] if all(each.get(address, "") is None for each in tried)), None)


def _fault(probes: _Probes, leaders: Mapping[int, NodeName], unreached: list[str]) -> network.Unreachable | None:
    if not unreached:
        return None
    # A node that is cut off from the others makes their addresses fail too, so blame the one with most failures.
    failed = [
        (calling, called) for calling in probes for called, each in probes[calling].items() if not _first_good(each)
    ]
    blame, labels = Counter(node for pair in failed for node in pair), dict(leaders.values())
    suspect = max(reversed(unreached), key=lambda node: blame[node])
    tried = {
        address: f"from {labels[calling]}: {fault}"
        for calling in reversed(probes)
        for address, fault in probes[calling].get(suspect, {}).items()
        if fault
    }
    return network.Unreachable(
        f"No address of {labels[suspect]} can be reached by all other nodes, as Gloo and NCCL need. Tried "
        f"{network.list_faults(tried)}. Pass process_group_backend='bridge', which needs only the coordinator's port. "
        "Or let that node's firewall allow the others on every port, or set HETERO_ADDRESS there.",
        next(leader for leader, name in leaders.items() if name.key == suspect),
    )
