"""This module checks a Ray cluster for `hetero doctor`: what each node has, and the links between the nodes."""

import platform
import secrets
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import permutations
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetero_cli import probe
from hetero_cli.output import Check
from lightning_hetero.control import versions
from lightning_hetero.launchers.ray import connection

_TIMEOUT = 90.0
_ALL_PAIRS_UP_TO = 6  # With more nodes than this, only the first node's links are tested.


def check_cluster(address: str) -> tuple[list[Check], dict[str, Any]]:
    """Return the checks of the cluster at ``address``, and the measurements behind them."""
    nodes: list[dict[str, Any]] = []
    links: list[dict[str, Any]] = []
    with ExitStack() as stack:
        try:
            connection.connect(address, None, stack)
        except (OSError, RuntimeError, RayError) as error:
            remedy = "Start a cluster with `hetero cluster up`, or join it with the line that this printed."
            return [Check("cluster", textwrap.fill(str(error), 90), remedy)], {"nodes": nodes, "links": links}
        for module in (probe, versions):
            ray.cloudpickle.register_pickle_by_value(module)
        probes: list[tuple[Any, int]] = []
        checks = [*_nodes(nodes, probes), *_versions(nodes), *_links(nodes, probes, links)]
    return checks, {"nodes": nodes, "links": links}


def _nodes(nodes: list[dict[str, Any]], probes: list[tuple[Any, int]]) -> Iterator[Check]:
    """Check each node. Append those that answer to ``nodes``, and their `LinkTester` and its port to ``probes``."""
    secret = secrets.token_bytes(16)
    ask: Any = ray.remote(lambda: {"system": platform.system(), "versions": versions.installed()})
    actor: Any = ray.remote(probe.LinkTester)
    started = []
    for listed in sorted((each for each in ray.nodes() if each["Alive"]), key=lambda each: each["NodeManagerHostname"]):
        there = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(listed["NodeID"], soft=False)}
        tester = actor.options(**there).remote(secret)
        started.append(
            (listed, tester, [ask.options(**there).remote(), tester.listen.remote(listed["NodeManagerAddress"])])
        )
    for listed, tester, calls in started:
        host, address = listed["NodeManagerHostname"], listed["NodeManagerAddress"]
        try:
            facts, port = ray.get(calls, timeout=_TIMEOUT)
        except (RayError, OSError) as error:
            remedy = "Check its firewall. Then run `hetero cluster down` there, and join again."
            yield Check(f"node {host}", f"{address} does not answer ({type(error).__name__})", remedy)
            continue
        cpus, gpus = (int(listed["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        nodes.append({"host": host, "address": address, "cpus": cpus, "gpus": gpus, **facts})
        probes.append((tester, port))
        installed = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
        yield Check(f"node {host}", f"{address}, {facts['system']}, {cpus} CPU(s), {gpus} GPU(s)\n{installed}")


def _versions(nodes: list[dict[str, Any]]) -> Iterator[Check]:
    machines = {"this machine": versions.installed()} | {f"{e['host']} ({e['address']})": e["versions"] for e in nodes}
    clauses, fatal = versions.differences(machines), versions.pickle_conflicts(machines)
    for package, clause in clauses.items():
        yield Check("versions", clause, f"Install the same {package} on every machine." if package in fatal else None)
    if not clauses:
        yield Check("versions", "the same on every node")


def _links(nodes: list[dict[str, Any]], probes: list[tuple[Any, int]], links: list[dict[str, Any]]) -> Iterator[Check]:
    """Measure the links one at a time and in both directions. Append those that work to ``links``."""
    for source, target in permutations(range(len(nodes)), 2):
        if len(nodes) > _ALL_PAIRS_UP_TO and 0 not in (source, target):
            continue
        ends = {"from": nodes[source]["host"], "to": nodes[target]["host"]}
        call = probes[source][0].measure.remote(nodes[target]["address"], probes[target][1])
        try:
            result = ray.get(call, timeout=_TIMEOUT)
        except RayError as error:
            result = type(error).__name__
        name = "link {from} to {to}".format(**ends)
        if isinstance(result, str):
            yield Check(name, result, "Ranks connect on any TCP port. Allow that in the firewall, and check the route.")
        else:
            links.append(ends | {"latency_ms": 1e3 * result[0], "mbit_per_second": result[1] / 1e6})
            yield Check(name, f"{1e3 * result[0]:.2f} ms there and back, {result[1] / 1e6:,.0f} Mbit/s")
