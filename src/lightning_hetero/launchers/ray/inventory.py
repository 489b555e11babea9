"""Asking Ray which nodes are up, and asking those what they have."""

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

_LEAST_WAIT = 5.0
_LOOK = 1.0


class Inventory:
    """Blocks until the ``listed`` nodes have answered, or have left."""

    def __init__(self, listed: list[dict[str, Any]], runtime_env: dict[str, Any] | None, deadline: "Deadline") -> None:
        facts = self._facts = _ask([each["NodeID"] for each in listed], runtime_env, deadline)
        self.whole = [node_of(each, facts[each["NodeID"]]["system"]) for each in listed if each["NodeID"] in facts]
        self.free = [node._replace(cpus=facts[node.id]["CPU"], gpus=facts[node.id]["GPU"]) for node in self.whole]
        """The same nodes, less what other jobs hold."""
        self.has_folder = any(each["folder"] for each in facts.values())

    def check_versions(self, bundles: Sequence[Bundle]) -> None:
        used = {f"{node.host} ({node.address})": self._facts[node.id]["versions"] for node, *_ in bundles}
        clauses = versions.differences(machines := {"the driver": versions.installed()} | used)
        if fatal := [clauses[name] for name in versions.obstacles_to_pickles(machines)]:
            raise RuntimeError(
                f"{'; '.join(fatal)}. Install the same on every machine, or name them in RayCluster(runtime_env=...)."
            )
        versions.warn(clauses)


class Deadline:
    """How long to wait for Ray."""

    def __init__(self, seconds: float, stop: threading.Event | None = None) -> None:
        self._seconds, self._deadline, self._stop = seconds, time.monotonic() + seconds, stop or threading.Event()

    def is_over(self) -> bool:
        return self._stop.is_set() or time.monotonic() > self._deadline

    def get(self, calls: list[Any], doing: str, node: str | None = None) -> list[Any]:
        """With a ``node``, only for as long as that is up."""
        self._deadline = max(self._deadline, time.monotonic() + _LEAST_WAIT)
        while not self.is_over() and (node is None or _is_up(node)):
            with suppress(GetTimeoutError):
                return list(ray.get(calls, timeout=_LOOK))
        raise TimeoutError(
            f"Ray was still {doing} after {self._seconds:g} s. Check `ray status`, or if a runtime_env is being "
            "installed, pass a longer RayCluster(placement_timeout=...)."
        )


def listing() -> list[dict[str, Any]]:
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
    """Ray calls every GPU "GPU"."""
    resources = listed["Resources"]
    intel = any(name.startswith("accelerator_type:Intel") for name in resources)
    kind = "cpu" if not resources.get("GPU") else "mps" if system == "Darwin" else "xpu" if intel else "cuda"
    amounts = (resources.get("CPU", 0), resources.get("GPU", 0))
    return NodeResources(
        listed["NodeID"], listed["NodeManagerHostname"], kind, *amounts, listed.get("NodeManagerAddress", "")
    )


def _ask(nodes: list[str], runtime_env: dict[str, Any] | None, deadline: Deadline) -> dict[str, dict[str, Any]]:
    # Defined here, so that it travels by value.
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
