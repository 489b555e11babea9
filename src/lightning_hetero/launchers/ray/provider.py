"""Workers on Ray: a placement group, and a keeper in each of its bundles."""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.control import agent
from lightning_hetero.launchers.provider import WorkerPlacement
from lightning_hetero.launchers.ray import connection
from lightning_hetero.launchers.ray.config import RayConfig
from lightning_hetero.launchers.ray.inventory import Deadline, Inventory, listing
from lightning_hetero.launchers.ray.placement import Bundle, InsufficientResources, ResourceRequest, place
from lightning_hetero.launchers.ray.visible_gpus import MASKS, devices_of

_SHARED_ABOVE = 1 << 16
_FAREWELL = 5.0
_LOOK = 1.0
_FAULTS = (RayError, ConnectionError, ValueError)


class RayProvider:
    """Made whole or not at all: a failure gives back what it had taken.

    The first workers share a placement group, and those of each later node have one. A worker that is replaced
    leaves its bundle to the next.
    """

    is_local = False

    def __init__(self, cluster: RayConfig) -> None:
        self.placements: dict[int, WorkerPlacement] = {}
        self._timeout, self._hosts = cluster.placement_timeout, cluster._hosts
        self._request = ResourceRequest(
            cluster.workers, cluster.cpus_per_worker, cluster.gpus_per_worker, cluster.min_workers
        )
        self._agents: dict[int, Any] = {}
        self._bundles: dict[WorkerPlacement, tuple[Bundle, Any, int]] = {}
        self._groups: list[Any] = []
        self._numbers, self._slots = itertools.count(), itertools.count()
        with ExitStack() as cleanup:
            self._runtime_env = connection.connect(cluster.address, cluster.runtime_env, cleanup)
            self._connection = connection.identity()
            cleanup.callback(self._give_all_back)
            ray.cloudpickle.register_pickle_by_value(agent)
            self._agent_class: Any = ray.remote(agent.Agent)
            patience = Deadline(self._timeout)
            self._take_on(self._choose(patience), [], patience)
            self._cleanup = cleanup.pop_all()

    def call(self, workers: Iterable[int], method: str, *args: Any) -> list[Any]:
        workers = list(workers)
        # Any call of Ray would start a local one.
        if not ray.is_initialized():
            return [RankFailure("was lost with the connection to Ray.") for _ in workers]
        if method == "send" and len(workers) > 1 and len(args[0]) > _SHARED_ABOVE:
            args = (ray.put(args[0]),)
        is_brief = method in ("stop", "signal", "condition")
        deadline = time.monotonic() + (_FAREWELL if is_brief else math.inf)
        calls = [self._begin(worker, method, args) for worker in workers]
        return [self._finish(worker, call, deadline) for worker, call in zip(workers, calls, strict=True)]

    def dismiss(self, worker: int) -> None:
        if self.is_connected():
            self.call([worker], "stop")
        if (actor := self._agents.pop(worker, None)) is not None and self.is_connected():
            with suppress(*_FAULTS):
                ray.kill(actor)

    def forget(self, worker: int) -> None:
        del self.placements[worker]

    def nodes(self) -> tuple[list[str], list[str]]:
        placements, listed = list(self._bundles), [each["NodeID"] for each in self._listing()]
        # A node that comes back has a new id.
        for group in {self._bundles.pop(placement)[1] for placement in placements if placement.node not in listed}:
            if all(group is not other for _, other, _ in list(self._bundles.values())):
                self._groups.remove(group)
                ray.util.remove_placement_group(group)
        used = {placement.node for placement in placements}
        return [each for each in listed if each in used], [each for each in listed if each not in used]

    def rehire(self, placement: WorkerPlacement, stop: threading.Event) -> int:
        actor = self._actor(*self._bundles[placement])
        try:
            Deadline(math.inf, stop).get([actor.variables.remote([])], "starting an actor", placement.node)
        except BaseException:
            ray.kill(actor)
            raise
        return self._enrol(placement, actor)

    def hire(self, node: str, orphans: Sequence[WorkerPlacement], grow: bool, stop: threading.Event) -> list[int]:
        patience = Deadline(self._timeout, stop)
        listed = [each for each in listing() if each["NodeID"] == node]
        found = Inventory(listed, self._runtime_env, patience)
        kinds = [placement.device.partition(":")[0] for placement in orphans]
        for count in range(len(kinds), -1, -1):
            # Of the seats, those first that suit this node.
            wanted = Counter(sorted(kinds, key=lambda kind: [each.kind for each in found.free] != [kind])[:count])
            with suppress(InsufficientResources):
                if bundles := place(
                    found.free, self._request._replace(workers=None if grow else wanted, min_workers=0)
                ):
                    found.check_versions(bundles)
                    return self._take_on(bundles, orphans, patience)
        return []

    def is_connected(self) -> bool:
        """False once the script has shut Ray down, even if it has connected again."""
        return connection.identity() == self._connection

    def release(self) -> None:
        # Ray removes what a job has made when that job ends.
        if self.is_connected():
            self._cleanup.close()

    def _begin(self, worker: int, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return getattr(self._agents[worker], method).remote(*args)
        except (*_FAULTS, KeyError) as error:
            return _lost(error)

    def _finish(self, worker: int, call: Any, deadline: float) -> Any:
        """Ray takes a minute to give up on a node that is cut off, and a call for a dismissed worker ends sooner."""
        while not isinstance(call, RankFailure):
            try:
                return ray.get(call, timeout=min(max(deadline - time.monotonic(), 0.1), _LOOK))
            except GetTimeoutError as error:
                if worker not in self._agents or time.monotonic() > deadline:
                    return _lost(error)
            except _FAULTS as error:
                return _lost(error)
        return call

    def _listing(self) -> list[dict[str, Any]]:
        return [each for each in listing() if self._hosts is None or each["NodeManagerHostname"] in self._hosts]

    def _choose(self, patience: Deadline) -> list[Bundle]:
        hosts = [each["NodeManagerHostname"] for each in listing()]
        if unknown := [host for host in self._hosts or () if host not in hosts]:
            raise InsufficientResources(
                f"The cluster has no node {unknown[0]!r}. In --hosts, name some of {', '.join(hosts)}."
            )
        listed = self._listing()
        found = Inventory(listed, self._runtime_env, patience)
        self.has_folder = found.has_folder
        bundles = most = place(found.whole, self._request)
        # If the free part is too small, the rest may yet come free.
        with suppress(InsufficientResources):
            bundles = place(found.free, self._request)
        if len(bundles) < len(most):
            logger.warning(f"other jobs hold part of the cluster, so {len(bundles)} of {len(most)} workers will train.")
        found.check_versions(bundles)
        return bundles

    def _take_on(self, bundles: Sequence[Bundle], orphans: Sequence[WorkerPlacement], patience: Deadline) -> list[int]:
        with ExitStack() as undo:
            group = self._reserve(bundles, undo, patience)
            actors = [self._actor(bundle, group, index) for index, bundle in enumerate(bundles)]
            for actor in actors:
                undo.callback(ray.kill, actor)
            masks = patience.get([each.variables.remote(MASKS) for each in actors], "starting the actors")
            undo.pop_all()
        self._groups.append(group)
        # So that a call of Ray in the user's code finds this cluster, and starts none.
        defaults = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        workers, unfilled = [], list(orphans)
        for index, (bundle, (device, environment)) in enumerate(zip(bundles, devices_of(bundles, masks), strict=True)):
            alike = [each for each in unfilled if each.device.startswith(bundle.kind)]
            slot = unfilled.pop(unfilled.index(alike[0])).slot if alike else next(self._slots)
            placement = WorkerPlacement(
                slot, bundle.node.id, bundle.node.host, bundle.node.address, device, environment, defaults
            )
            self._bundles[placement] = (bundle, group, index)
            workers.append(self._enrol(placement, actors[index]))
        return workers

    def _enrol(self, placement: WorkerPlacement, actor: Any) -> int:
        worker = next(self._numbers)
        self.placements[worker], self._agents[worker] = placement, actor
        return worker

    def _reserve(self, bundles: Sequence[Bundle], undo: ExitStack, patience: Deadline) -> Any:
        wanted = [{name: n for name, n in (("CPU", each.cpus), ("GPU", each.gpus)) if n} for each in bundles]
        nodes = [{"ray.io/node-id": each.node.id} for each in bundles]
        group = ray.util.placement_group(wanted, bundle_label_selector=nodes)
        undo.callback(_give_back, [group])
        while not group.wait(1):
            if patience.is_over():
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

    def _actor(self, bundle: Bundle, group: Any, index: int) -> Any:
        return self._agent_class.options(
            num_cpus=bundle.cpus,
            num_gpus=bundle.gpus,
            max_concurrency=6,
            max_restarts=0,
            enable_task_events=False,
            runtime_env=self._runtime_env,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote()

    def _give_all_back(self) -> None:
        while self._agents:
            ray.kill(self._agents.popitem()[1])
        _give_back(self._groups)


def _lost(error: Exception) -> RankFailure:
    return RankFailure(f"was lost by Ray: {' '.join(str(error).split())}")


def _give_back(groups: Sequence[Any]) -> None:
    """Waits until the resources are free, or the next run would plan without them."""
    for group in groups:
        ray.util.remove_placement_group(group)
    deadline, ids = time.monotonic() + _FAREWELL, [group.id.hex() for group in groups]
    while time.monotonic() < deadline and any(id in name for name in ray.cluster_resources() for id in ids):
        time.sleep(0.05)
