"""Runs workers on Ray, with a bundle of a placement group for each, and an agent on each node."""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.launchers.provider import WorkerPlacement
from lightning_hetero.launchers.ray import connection
from lightning_hetero.launchers.ray.actor import read_variables
from lightning_hetero.launchers.ray.agents import RayAgents
from lightning_hetero.launchers.ray.config import RayConfig
from lightning_hetero.launchers.ray.inventory import Deadline, Inventory, listing
from lightning_hetero.launchers.ray.placement import Bundle, InsufficientResources, ResourceRequest, place
from lightning_hetero.launchers.ray.visible_gpus import MASKS, devices_of

_THREADS = "OMP_NUM_THREADS"


class RayProvider:
    """The `ResourceProvider` for Ray. If creating it fails, it releases everything that it had reserved.

    The first workers share a placement group, and each node that is added later has its own. A replacement worker
    reuses the bundle of the one before it.
    """

    def __init__(self, cluster: RayConfig) -> None:
        self.placements: dict[int, WorkerPlacement] = {}
        self._timeout, self._hosts = cluster.placement_timeout, cluster._hosts
        self._request = ResourceRequest(
            cluster.workers, cluster.cpus_per_worker, cluster.gpus_per_worker, cluster.min_workers
        )
        self._group_of: dict[WorkerPlacement, Any] = {}
        self._groups: list[Any] = []
        self._numbers, self._slots = itertools.count(), itertools.count()
        with ExitStack() as cleanup:
            on_ray = cleanup.enter_context(ExitStack())
            self._runtime_env = connection.connect(cluster.address, cluster.runtime_env, on_ray)
            on_ray.callback(_remove_groups, self._groups)
            deadline = Deadline(self._timeout)
            bundles = self._choose_bundles(deadline)
            self._agents = RayAgents(self._runtime_env, deadline, cleanup)
            self.transport = self._agents.transport
            self._add_workers(bundles, [], deadline)
            self._cleanup, self._on_ray = cleanup.pop_all(), on_ray

    def agent_of(self, worker: int) -> int:
        return self._agents.number_of(self.placements[worker].node)

    def nodes(self) -> tuple[list[str], list[str]]:
        placements, listed = list(self._group_of), [each["NodeID"] for each in self._listing()]
        # A node that comes back has a new id.
        for group in {self._group_of.pop(placement) for placement in placements if placement.node not in listed}:
            if all(group is not other for other in list(self._group_of.values())):
                self._groups.remove(group)
                ray.util.remove_placement_group(group)
        used = {placement.node for placement in placements}
        return [each for each in listed if each in used], [each for each in listed if each not in used]

    def replace(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        self._agents.start([placement.node], Deadline(math.inf, stop))
        return self._add_worker(placement)

    def add_node(self, node: str, vacant: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        deadline = Deadline(self._timeout, stop)
        listed = [each for each in listing() if each["NodeID"] == node]
        found = Inventory(listed, self._runtime_env, deadline)
        kinds = [placement.device.partition(":")[0] for placement in vacant]
        for count in range(len(kinds), -1, -1):
            # The vacant slots that match this node's kind of device are filled first.
            wanted = Counter(sorted(kinds, key=lambda kind: [each.kind for each in found.free] != [kind])[:count])
            with suppress(InsufficientResources):
                if bundles := place(
                    found.free, self._request._replace(workers=None if grow else wanted, min_workers=0)
                ):
                    found.check_versions(bundles)
                    return self._add_workers(bundles, vacant, deadline)
        return []

    def is_connected(self) -> bool:
        return self._agents.is_connected()

    def release(self) -> None:
        if not self.is_connected():
            # Ray has removed what this job made, and the present connection is the script's.
            self._on_ray.pop_all()
        self._cleanup.close()

    def _listing(self) -> list[dict[str, Any]]:
        return [each for each in listing() if self._hosts is None or each["NodeManagerHostname"] in self._hosts]

    def _choose_bundles(self, deadline: Deadline) -> list[Bundle]:
        """Return the first workers' bundles, placed on free resources if those are enough."""
        hosts = [each["NodeManagerHostname"] for each in listing()]
        if unknown := [host for host in self._hosts or () if host not in hosts]:
            raise InsufficientResources(
                f"The cluster has no node {unknown[0]!r}. In --hosts, name some of {', '.join(hosts)}."
            )
        listed = self._listing()
        found = Inventory(listed, self._runtime_env, deadline)
        self.has_folder = found.has_folder
        bundles = most = place(found.whole, self._request)
        # If the free part is too small, the rest may yet come free.
        with suppress(InsufficientResources):
            bundles = place(found.free, self._request)
        if len(bundles) < len(most):
            logger.warning(f"other jobs hold part of the cluster, so {len(bundles)} of {len(most)} workers will train.")
        found.check_versions(bundles)
        return bundles

    def _add_workers(
        self, bundles: Sequence[Bundle], vacant: Sequence[WorkerPlacement], deadline: Deadline
    ) -> list[int]:
        """Reserve the bundles, start their nodes' agents, and return the new workers. ``vacant`` slots fill first."""
        with ExitStack() as undo:
            group = self._reserve(bundles, undo, deadline)
            calls = [self._read_variables(bundle, group, index) for index, bundle in enumerate(bundles)]
            self._agents.start((each.node.id for each in bundles), deadline)
            variables = deadline.get(calls, "asking which GPUs each worker has")
            undo.pop_all()
        self._groups.append(group)
        # With this, a call of Ray in the user's code finds this cluster instead of starting one.
        defaults = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        workers, unfilled = [], list(vacant)
        for bundle, given, (device, environment) in zip(
            bundles, variables, devices_of(bundles, variables), strict=True
        ):
            environment |= {_THREADS: given[_THREADS]} if _THREADS in given else {}
            alike = [each for each in unfilled if each.device.startswith(bundle.kind)]
            slot = unfilled.pop(unfilled.index(alike[0])).slot if alike else next(self._slots)
            node = bundle.node
            is_home = not connection.is_client() and node.id == ray.get_runtime_context().get_node_id()
            placement = WorkerPlacement(
                slot, node.id, node.host, node.address, device, environment, defaults, is_on_drivers_node=is_home
            )
            self._group_of[placement] = group
            workers.append(self._add_worker(placement))
        return workers

    def _add_worker(self, placement: WorkerPlacement) -> int:
        worker = next(self._numbers)
        self.placements[worker] = placement
        return worker

    def _reserve(self, bundles: Sequence[Bundle], undo: ExitStack, deadline: Deadline) -> Any:
        wanted = [{name: n for name, n in (("CPU", each.cpus), ("GPU", each.gpus)) if n} for each in bundles]
        nodes = [{"ray.io/node-id": each.node.id} for each in bundles]
        group = ray.util.placement_group(wanted, bundle_label_selector=nodes)
        undo.callback(_remove_groups, [group])
        while not group.wait(1):
            if deadline.is_over():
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

    def _read_variables(self, bundle: Bundle, group: Any, index: int) -> Any:
        """Start a task that learns which GPUs and how many threads Ray gives this bundle."""
        task: Any = ray.remote(read_variables)
        strategy = PlacementGroupSchedulingStrategy(group, index)
        options = {"num_cpus": bundle.cpus, "num_gpus": bundle.gpus, "runtime_env": self._runtime_env}
        return task.options(**options, scheduling_strategy=strategy).remote([*MASKS, _THREADS])


def _remove_groups(groups: Sequence[Any]) -> None:
    """Remove the placement groups and wait until their resources are free, or the next run would plan without them."""
    for group in groups:
        ray.util.remove_placement_group(group)
    deadline, ids = time.monotonic() + timeouts().shutdown, [group.id.hex() for group in groups]
    while ids and time.monotonic() < deadline and any(id in name for name in ray.cluster_resources() for id in ids):
        time.sleep(0.05)
