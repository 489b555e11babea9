"""Asks Ray which nodes are up, and asks those nodes for their resources and package versions."""

import platform
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lightning_hetero.control import versions
from lightning_hetero.launchers.ray.placement import Bundle, NodeResources

_MIN_WAIT = 5.0
_POLL_INTERVAL = 1.0


class Inventory:
    """The resources and versions of the ``listed`` nodes. Creating it blocks until each has answered or left."""

    def __init__(self, listed: list[dict[str, Any]], runtime_env: dict[str, Any] | None, deadline: "Deadline") -> None:
        facts = self._facts = _query_nodes([each["NodeID"] for each in listed], runtime_env, deadline)
        self.whole = [node_of(each, facts[each["NodeID"]]["system"]) for each in listed if each["NodeID"] in facts]
        self.free = [node._replace(cpus=facts[node.id]["CPU"], gpus=facts[node.id]["GPU"]) for node in self.whole]
        """The same nodes, without the resources that other jobs hold."""
        self.has_folder = any(each["folder"] for each in facts.values())

    def check_versions(self, bundles: Sequence[Bundle]) -> None:
        """Raise if a bundle's node could not load the driver's pickles, and warn of other differences in versions."""
        used = {f"{node.host} ({node.address})": self._facts[node.id]["versions"] for node, *_ in bundles}
        clauses = versions.differences(machines := {"the driver": versions.installed()} | used)
        if fatal := [clauses[name] for name in versions.pickle_conflicts(machines)]:
            raise RuntimeError(
                f"{'; '.join(fatal)}. Install the same on every machine, or name them in RayCluster(runtime_env=...)."
            )
        versions.warn(clauses)


class Deadline:
    """A time limit on waiting for Ray, which setting ``stop`` ends early."""

    def __init__(self, seconds: float, stop: threading.Event | None = None) -> None:
        self._seconds, self._deadline, self._stop = seconds, time.monotonic() + seconds, stop or threading.Event()

    def is_over(self) -> bool:
        return self._stop.is_set() or time.monotonic() > self._deadline

    def get(self, calls: list[Any], doing: str, node: str | None = None) -> list[Any]:
        """Block for the results of ``calls``. Raise ``TimeoutError`` at the deadline, or if ``node`` goes down."""
        self._deadline = max(self._deadline, time.monotonic() + _MIN_WAIT)
        while not self.is_over() and (node is None or _is_up(node)):
            with suppress(GetTimeoutError):
                return list(ray.get(calls, timeout=_POLL_INTERVAL))
        raise TimeoutError(
            f"Ray was still {doing} after {self._seconds:g} s. Check `ray status`, or if a runtime_env is being "
            "installed, pass a longer RayCluster(placement_timeout=...)."
        )


def listing() -> list[dict[str, Any]]:
    """Return Ray's entries for the live nodes that have CPUs or GPUs, in a stable order."""
    if not ray.is_initialized():
        raise ConnectionError("The connection to Ray has ended.")
    try:
        listed = [each for each in ray.nodes() if each["Alive"] and {"CPU", "GPU"} & each["Resources"].keys()]
    except RayError as error:
        raise ConnectionError(f"Ray does not list its nodes: {error}") from error
    return sorted(listed, key=lambda each: (each["NodeManagerHostname"], each["NodeManagerAddress"], each["NodeID"]))


def _is_up(node: str) -> bool:
    return any(each["NodeID"] == node for each in listing())


def node_of(listed: dict[str, Any], system: str) -> NodeResources:
    """Return a listed node's resources. The kind of GPU is inferred, since Ray calls every kind "GPU"."""
    resources = listed["Resources"]
    intel = any(name.startswith("accelerator_type:Intel") for name in resources)
    kind = "cpu" if not resources.get("GPU") else "mps" if system == "Darwin" else "xpu" if intel else "cuda"
    amounts = (resources.get("CPU", 0), resources.get("GPU", 0))
    return NodeResources(
        listed["NodeID"], listed["NodeManagerHostname"], kind, *amounts, listed.get("NodeManagerAddress", "")
    )


def _query_nodes(nodes: list[str], runtime_env: dict[str, Any] | None, deadline: Deadline) -> dict[str, dict[str, Any]]:
    """Run a task on each node, and return its system, versions and free resources. Nodes that leave are skipped."""

    # A nested function is pickled by value, so the node need not have this package.
    def describe(node: str) -> dict[str, Any]:
        free = ray._private.state.available_resources_per_node().get(node, {})
        found: dict[str, Any] = {"system": platform.system(), "versions": versions.installed()}
        found["folder"] = bool(ray.get_runtime_context().runtime_env.get("working_dir"))
        return found | {name: free.get(name, 0) for name in ("CPU", "GPU")}

    ray.cloudpickle.register_pickle_by_value(versions)
    task: Any = ray.remote(describe)
    options = {"num_cpus": 0, "max_retries": 0, "runtime_env": runtime_env}
    calls = {
        id: task.options(**options, scheduling_strategy=NodeAffinitySchedulingStrategy(id, soft=False)).remote(id)
        for id in nodes
    }
    facts = {}
    for id, call in calls.items():
        try:
            (facts[id],) = deadline.get([call], "asking the nodes what they have", id)
        except (RayError, TimeoutError):
            # Ray lists a node for a while after it has left.
            if _is_up(id):
                raise
    return facts
