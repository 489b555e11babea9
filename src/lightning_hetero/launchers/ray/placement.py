"""Decides which workers go on which nodes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_hetero.devices import KINDS

ANY_GPU = "gpu"


class NodeResources(NamedTuple):
    id: str
    host: str
    kind: str
    """The kind of the node's GPUs, or "cpu" if it has none."""
    cpus: float
    gpus: float
    address: str = ""


class ResourceRequest(NamedTuple):
    workers: int | Mapping[str, int] | None
    cpus_per_worker: float | None
    gpus_per_worker: float
    min_workers: int


class Bundle(NamedTuple):
    """The resources that one worker reserves."""

    node: NodeResources
    kind: str
    cpus: float
    gpus: float


class InsufficientResources(RuntimeError):
    """Raised when the nodes lack the resources that were requested."""


def place(nodes: Sequence[NodeResources], request: ResourceRequest) -> list[Bundle]:
    """Return a bundle for each worker in rank order: a node's are together, and the fastest kind of node is first.

    A count of `ANY_GPU` takes as many GPUs as there are, of any kind, up to that count.
    """
    nodes = sorted(nodes, key=lambda node: list(KINDS).index(node.kind))
    chosen: dict[NodeResources, list[str]] = {node: [] for node in nodes}
    wanted = request.workers
    for kind in KINDS:
        placed = sum(map(len, chosen.values()))
        count = wanted.get(kind, 0) if isinstance(wanted, Mapping) else math.inf if wanted is None else wanted - placed
        if isinstance(wanted, Mapping) and ANY_GPU in wanted and kind != "cpu":
            _add_gpu(chosen, kind, wanted[ANY_GPU] - placed, request)
            continue
        found = _add_cpu(chosen, count, request) if kind == "cpu" else _add_gpu(chosen, kind, count, request)
        if found < count and (isinstance(wanted, Mapping) or (wanted and kind == "cpu")):
            raise InsufficientResources(_describe_shortage(nodes, request, kind, int(count), found, placed))
    bundles = [bundle for node, kinds in chosen.items() for bundle in _bundles(node, kinds, request)]
    if len(bundles) < request.min_workers:
        raise InsufficientResources(
            f"The cluster has room for {len(bundles)} worker(s), and min_workers is {request.min_workers}. "
            f"{_describe_nodes(nodes)} Add nodes, or ask for less."
        )
    return bundles


def _add_gpu(chosen: dict[NodeResources, list[str]], kind: str, count: float, request: ResourceRequest) -> int:
    """Place up to ``count`` GPU workers, and return how many. Nodes fill in turn, as local all-reduce is fastest."""
    found, share = 0, request.gpus_per_worker
    for node in sorted((node for node in chosen if node.kind == kind), key=lambda node: -node.gpus):
        room = _fits(node.gpus, share) if share >= 1 else int(node.gpus) * _fits(1, share) + _fits(node.gpus % 1, share)
        if request.cpus_per_worker:
            room = min(room, _fits(node.cpus, request.cpus_per_worker))
        chosen[node] += [kind] * (taken := int(min(room, count - found)))
        found += taken
    return found


def _add_cpu(chosen: dict[NodeResources, list[str]], count: float, request: ResourceRequest) -> int:
    """Place up to ``count`` CPU workers where each gets the most cores, using GPU nodes last. Return how many."""
    room = {node: _fits(node.cpus, request.cpus_per_worker or 1) - len(kinds) for node, kinds in chosen.items()}
    if count == math.inf:
        most = math.inf if request.cpus_per_worker else 1
        room = {node: int(min(left, most)) for node, left in room.items() if node.kind == "cpu"}
    found = 0
    while found < count and (open_nodes := [node for node, left in room.items() if left > 0]):
        best = max(open_nodes, key=lambda node: (node.kind == "cpu", node.cpus / (len(chosen[node]) + 1)))
        chosen[best].append("cpu")
        room[best] -= 1
        found += 1
    return found


def _bundles(node: NodeResources, kinds: list[str], request: ResourceRequest) -> list[Bundle]:
    """Divide a node's CPUs among its workers. Beside a CPU worker, a GPU worker gets at most two by default."""
    if not kinds:
        return []
    on_cpu, on_gpu = kinds.count("cpu"), len(kinds) - kinds.count("cpu")
    gpu_worker_cpus = int(node.cpus) // len(kinds)
    if on_cpu:
        gpu_worker_cpus = min(gpu_worker_cpus, 2)
    rest = (int(node.cpus) - gpu_worker_cpus * on_gpu) // max(on_cpu, 1)
    return [
        Bundle(node, kind, request.cpus_per_worker or rest, 0)
        if kind == "cpu"
        else Bundle(node, kind, request.cpus_per_worker or gpu_worker_cpus, request.gpus_per_worker)
        for kind in kinds
    ]


def _fits(amount: float, each: float) -> int:
    return int(amount / each + 1e-9)


def _describe_shortage(
    nodes: Sequence[NodeResources], request: ResourceRequest, kind: str, count: int, found: int, placed: int
) -> str:
    cores = request.cpus_per_worker or 1
    needed = count * request.gpus_per_worker
    available = sum(node.gpus for node in nodes if node.kind == kind)
    if kind != "cpu" and available < needed:
        gap = f"needed GPU={needed:g}, available GPU={available:g}"
    else:
        needed = (count + placed * (kind == "cpu")) * cores
        available = sum(node.cpus for node in nodes if kind in ("cpu", node.kind))
        gap = f"needed CPU={needed:g}, available CPU={available:g}"
        gap = gap if available < needed else "a worker's CPUs and GPUs must be on one node"
    return (
        f"The cluster has room for {found} of {count} {kind} worker(s): {gap}. {_describe_nodes(nodes)} "
        "Add nodes, or ask for less in RayCluster(workers=...)."
    )


def _describe_nodes(nodes: Sequence[NodeResources]) -> str:
    parts = (f"{n.host} has CPU={n.cpus:g}" + f" and {n.kind} GPU={n.gpus:g}" * (n.kind != "cpu") for n in nodes)
    return f"Of its nodes, {'; '.join(parts)}."
