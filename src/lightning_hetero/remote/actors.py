"""Workers on Ray: a placement group, and a keeper in each of its bundles."""

import math
import platform
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lightning_hetero.launch import versions
from lightning_hetero.launch.watch import RankFailure
from lightning_hetero.remote import connection, keeper
from lightning_hetero.remote.crew import Post
from lightning_hetero.remote.placement import Bundle, Node, Request, Shortfall, place

if TYPE_CHECKING:
    from lightning_hetero.remote.cluster import RayCluster

_MASKS = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"]
_MUST_MATCH = ("python", "lightning-hetero", "lightning", "torch")
_SHARED_ABOVE = 1 << 16
_FAREWELL = 5.0


class RayGround:
    """Made whole or not at all: a failure gives back what it had taken."""

    is_local = False

    def __init__(self, cluster: "RayCluster") -> None:
        self._timeout = cluster.placement_timeout
        with ExitStack() as cleanup:
            self._runtime_env = connection.connect(cluster.address, cluster.runtime_env, cleanup)
            self._connection = connection.identity()
            self._deadline = time.monotonic() + self._timeout
            ray.cloudpickle.register_pickle_by_value(keeper)
            ray.cloudpickle.register_pickle_by_value(versions)
            bundles = self._choose(cluster)
            group = self._reserve(bundles, cleanup)
            self._keepers = [self._hire(bundle, group, index, cleanup) for index, bundle in enumerate(bundles)]
            masks = self._in_time([each.variables.remote(_MASKS) for each in self._keepers], "starting the actors")
            self.posts: Sequence[Post] = self._posts(bundles, masks)
            self._cleanup = cleanup.pop_all()

    def call(self, ranks: Iterable[int], method: str, *args: Any) -> list[Any]:
        # Any call of Ray would start a local one.
        if not ray.is_initialized():
            raise RankFailure("The connection to Ray has ended.")
        ranks, results, lost = list(ranks), [], None
        if method == "send" and len(ranks) > 1 and len(args[0]) > _SHARED_ABOVE:
            args = (ray.put(args[0]),)
        deadline = time.monotonic() + _FAREWELL if method in ("stop", "signal", "is_running") else None
        calls = {}
        for rank in ranks:
            try:
                calls[rank] = getattr(self._keepers[rank], method).remote(*args)
            except (RayError, ConnectionError, ValueError) as error:
                lost = lost or (rank, error)
        for rank, call in calls.items():
            try:
                results.append(ray.get(call, timeout=deadline and max(deadline - time.monotonic(), 0.1)))
            except (RayError, ConnectionError, ValueError) as error:
                lost = lost or (rank, error)
        if lost:
            raise RankFailure(f"Ray has lost rank {lost[0]}, on {self.posts[lost[0]].host}: {lost[1]}")
        return results

    def is_connected(self) -> bool:
        """False once the script has shut Ray down, even if it has connected again."""
        return connection.identity() == self._connection

    def release(self) -> None:
        # Ray removes what a job has made when that job ends.
        if self.is_connected():
            self._cleanup.close()

    def _choose(self, cluster: "RayCluster") -> list[Bundle]:
        listed = [each for each in ray.nodes() if each["Alive"] and {"CPU", "GPU"} & each["Resources"].keys()]
        listed.sort(key=lambda each: (each["NodeManagerHostname"], each["NodeManagerAddress"], each["NodeID"]))
        self._addresses = {each["NodeID"]: each["NodeManagerAddress"] for each in listed}
        facts = dict(zip(self._addresses, self._survey(list(self._addresses)), strict=True))
        self.has_folder = any(each["folder"] for each in facts.values())
        whole = [node_of(each, facts[each["NodeID"]]["system"]) for each in listed]
        free = [node._replace(cpus=facts[node.id]["CPU"], gpus=facts[node.id]["GPU"]) for node in whole]
        request = Request(cluster.workers, cluster.cpus_per_worker, cluster.gpus_per_worker, cluster.min_workers)
        bundles = most = place(whole, request)
        # If the free part is too small, the rest may yet come free.
        with suppress(Shortfall):
            bundles = place(free, request)
        if len(bundles) < len(most):
            print(f"hetero: other jobs hold part of the cluster, so {len(bundles)} of {len(most)} workers will train.")
        used = {f"{each.node.host} ({self._addresses[each.node.id]})": each.node.id for each in bundles}
        _compare({"the driver": versions.installed()} | {name: facts[id]["versions"] for name, id in used.items()})
        return bundles

    def _survey(self, ids: list[str]) -> list[dict[str, Any]]:
        def facts(node: str) -> dict[str, Any]:
            free = ray._private.state.available_resources_per_node().get(node, {})
            found: dict[str, Any] = {"system": platform.system(), "versions": versions.installed()}
            found["folder"] = bool(ray.get_runtime_context().runtime_env.get("working_dir"))
            return found | {name: free.get(name, 0) for name in ("CPU", "GPU")}

        task: Any = ray.remote(facts)
        options = {"num_cpus": 0, "max_retries": 0, "runtime_env": self._runtime_env}
        calls = [
            task.options(**options, scheduling_strategy=NodeAffinitySchedulingStrategy(id, soft=False)).remote(id)
            for id in ids
        ]
        return self._in_time(calls, "asking the nodes what they have")

    def _reserve(self, bundles: Sequence[Bundle], cleanup: ExitStack) -> Any:
        wanted = [{name: n for name, n in (("CPU", each.cpus), ("GPU", each.gpus)) if n} for each in bundles]
        nodes = [{"ray.io/node-id": each.node.id} for each in bundles]
        group = ray.util.placement_group(wanted, bundle_label_selector=nodes)
        cleanup.callback(_give_back, group)
        while not group.wait(1):
            if time.monotonic() > self._deadline:
                free = ray.available_resources()
                amounts = {name: sum(each.get(name, 0) for each in wanted) for name in ("GPU", "CPU")}
                gaps = (
                    f"needed {name}={n:g}, available {name}={free.get(name, 0):g}" for name, n in amounts.items() if n
                )
                raise TimeoutError(
                    f"Other jobs still hold the workers' resources after {self._timeout:g} s: {'; '.join(gaps)}. "
                    "Stop them, ask for fewer workers, or pass a longer RayCluster(placement_timeout=...)."
                )
        return group

    def _hire(self, bundle: Bundle, group: Any, index: int, cleanup: ExitStack) -> Any:
        actor: Any = (
            ray.remote(keeper.Keeper)
            .options(
                num_cpus=bundle.cpus,
                num_gpus=bundle.gpus,
                max_concurrency=4,
                max_restarts=0,
                enable_task_events=False,
                runtime_env=self._runtime_env,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            .remote()
        )
        cleanup.callback(ray.kill, actor)
        return actor

    def _posts(self, bundles: Sequence[Bundle], masks: Sequence[dict[str, str]]) -> list[Post]:
        nodes = list(dict.fromkeys(bundle.node for bundle in bundles))
        # So that a call of Ray in the user's code finds this cluster, and starts none.
        defaults = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        return [
            Post(nodes.index(node), node.host, self._addresses[node.id], device, environment, defaults)
            for (node, *_), (device, environment) in zip(bundles, devices_of(bundles, masks), strict=True)
        ]

    def _in_time(self, calls: list[Any], doing: str) -> list[Any]:
        try:
            return list(ray.get(calls, timeout=max(self._deadline - time.monotonic(), _FAREWELL)))
        except GetTimeoutError:
            raise TimeoutError(
                f"Ray was still {doing} after {self._timeout:g} s. Check `ray status`, or if a runtime_env is being "
                "installed, pass a longer RayCluster(placement_timeout=...)."
            ) from None


def node_of(listed: dict[str, Any], system: str) -> Node:
    """Ray calls every GPU "GPU"."""
    resources = listed["Resources"]
    intel = any(name.startswith("accelerator_type:Intel") for name in resources)
    kind = "cpu" if not resources.get("GPU") else "mps" if system == "Darwin" else "xpu" if intel else "cuda"
    return Node(listed["NodeID"], listed["NodeManagerHostname"], kind, resources.get("CPU", 0), resources.get("GPU", 0))


def devices_of(bundles: Sequence[Bundle], masks: Sequence[dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    """Each worker's device and variables, from the variables by which Ray showed each actor its GPUs.

    A node's workers all see the GPUs that any of them holds, as NCCL needs, and no others.
    """
    found: list[tuple[str, dict[str, str]]] = []
    for bundle, own in zip(bundles, masks, strict=True):
        held = [mask for other, mask in zip(bundles, masks, strict=True) if other.node == bundle.node and other.gpus]
        ids = {name: list(dict.fromkeys(each for mask in held for each in _ids(mask, name))) for name in _MASKS}
        environment = {name: ",".join(each) for name, each in ids.items() if each} if held else {_MASKS[0]: ""}
        if bundle.kind == "cpu":
            device = "cpu"
        elif any(len(_ids(mask, name)) > math.ceil(bundle.gpus) for mask in held for name in _MASKS) or not environment:
            # Ray has set no mask of its own, so the GPUs are taken in order.
            earlier = sum(other.node == bundle.node for other in bundles[: len(found)])
            index = earlier // int(1 / bundle.gpus) if bundle.gpus < 1 else earlier * int(bundle.gpus)
            device = f"{bundle.kind}:{index}"
        else:
            name = next(iter(environment))
            device = f"{bundle.kind}:{ids[name].index(_ids(own, name)[0])}"
        found.append((device, environment))
    return found


def _ids(mask: dict[str, str], name: str) -> list[str]:
    return list(filter(None, mask.get(name, "").split(",")))


def _compare(machines: dict[str, dict[str, str]]) -> None:
    """A pickled Trainer or module opens only in the release that made it. Patch releases of torch are alike."""
    series = {name: each | {"torch": ".".join(each["torch"].split(".")[:2])} for name, each in machines.items()}
    clauses = versions.differences(machines)
    if fatal := [clauses[name] for name in versions.differences(series) if name in _MUST_MATCH]:
        raise RuntimeError(
            f"{'; '.join(fatal)}. Install the same on every machine, or name them in RayCluster(runtime_env=...)."
        )
    if clauses:
        print(f"hetero: {'; '.join(clauses.values())}. Their results may differ slightly.", file=sys.stderr)


def _give_back(group: Any) -> None:
    """Waits until the resources are free, or the next run would plan without them."""
    ray.util.remove_placement_group(group)
    deadline = time.monotonic() + _FAREWELL
    while time.monotonic() < deadline and any(group.id.hex() in name for name in ray.cluster_resources()):
        time.sleep(0.05)
