"""Starts and finds the ranks that each run the script, for the strategies of both the Trainer and Fabric."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_hetero.comm import nccl
from lightning_hetero.comm.backends import RankLocation, choose_backend, trusted_networks
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import assignment, shared_run, start
from lightning_hetero.launchers.environment import LaunchEnv, detect
from lightning_hetero.launchers.job import Job
from lightning_hetero.launchers.topology import RankSite
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin

Strategy = Any
"""The type stands for a ``DDPStrategy`` of the Trainer or of Fabric that has `RankRole` and ``settings``."""

_STOCK_ENVIRONMENTS = ("LightningEnvironment", "TorchElasticEnvironment", "SLURMEnvironment", "MPIEnvironment")


class RankRole:
    """This mixin answers a strategy's questions about its rank from `role`, and not from a cluster environment."""

    role = RankInfo(0, 1, 0, 0)

    @property
    def global_rank(self) -> int:
        return self.role.rank

    @property
    def local_rank(self) -> int:
        return self.role.local_rank

    @property
    def node_rank(self) -> int:
        return self.role.node or 0

    @property
    def world_size(self) -> int:
        return self.role.size

    @property
    def root_device(self: Strategy) -> torch.device:
        # Until the rendezvous, a node may have more ranks than the script names devices.
        device: torch.device = self.parallel_devices[min(self.local_rank, len(self.parallel_devices) - 1)]
        return device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        patches.announce_rank(self)


class LocatedRanks(NamedTuple):
    locations: list[RankLocation]
    backend: str
    extra_cpus: int
    """This counts the CPU ranks that were added automatically beside GPUs."""
    remarks: list[str]
    """These tell the user of GPUs that have no rank."""


def launch_env_of(strategy: Strategy) -> LaunchEnv | None:
    """Return what the launcher that started this process has told it, or ``None`` if no launcher did."""
    environment = strategy.cluster_environment
    assert environment is not None
    name, found = type(environment).__name__, None
    if name in _STOCK_ENVIRONMENTS:
        # Passing a LightningEnvironment is Lightning's way to ignore SLURM.
        ignored = name == "LightningEnvironment" and patches.sees_slurm(strategy)
        found = detect(os.environ, slurm=not ignored)
    if found and name == "MPIEnvironment" and found.launcher != "torchrun":
        found = found._replace(size=environment.world_size())
        if "MASTER_ADDR" not in os.environ:
            found = found._replace(hosts=(environment.main_address, *found.hosts), port=environment.main_port)
    if found or not environment.creates_processes_externally or name == "SLURMEnvironment":
        return found
    # Some environments count by the Trainer's `devices` and `num_nodes`, and the others ignore these calls.
    node, local_rank = environment.node_rank(), environment.local_rank()
    environment.set_global_rank(node * strategy.num_processes + local_rank)
    environment.set_world_size(strategy.num_nodes * strategy.num_processes)
    size, hosts = environment.world_size(), (environment.main_address,)
    nodes = strategy.num_nodes if name == "LightningEnvironment" else None
    return LaunchEnv(name, environment.global_rank(), size, local_rank, None, node, nodes, hosts, environment.main_port)


def check_can_drive(strategy: Strategy) -> None:
    """Raise if this process cannot be the driver of the strategy's ``cluster``."""
    if strategy.cluster and (start.has_job() or ((launch_env := launch_env_of(strategy)) and launch_env.size != 1)):
        raise ValueError(
            "This process is one of several ranks, and each would start its own workers on the Ray cluster. "
            "Run the script once, with plain `python`, or leave `cluster` unset."
        )
    if strategy.cluster and shared_run.runs:
        raise ValueError("The script names a Ray cluster, which `hetero launch --share` cannot use. Choose one.")


class RankLocator:
    """Gives a new strategy its rank, and at each run starts, finds and connects the other ranks."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.named: list[torch.device] = list(strategy.parallel_devices or [])
        self._launch_env = None if start.has_job() else launch_env_of(strategy)
        self._nodes_asked = strategy.num_nodes
        strategy.role = start.role_for([device.type for device in self.named], self._launch_env)
        strategy.set_world_ranks()
        self._size = strategy.role.size

    @contextmanager
    def job(self) -> Iterator[Job | None]:
        """Yield this process's job, starting it if needed. A single rank gets ``None``, and its group ends on exit."""
        self._strategy.settings.check_world(self._size)
        if not self._launch_env and not start.is_rank():
            if self._nodes_asked > 1:
                raise ValueError(
                    f"num_nodes is {self._nodes_asked}, but no launcher started this process. Use `hetero launch`, "
                    "torchrun, srun or mpirun, or pass HeteroStrategy(cluster=RayCluster(...))."
                )
            # Devices that cannot form a group are refused before any rank is started.
            sites = [RankSite(0, "", "", slot) for slot in range(len(self.named))]
            locations = assignment.assign_devices(sites, [self._offer()] * len(sites))
            choose_backend(self._strategy.settings.process_group_backend, locations)
        job = start.current_job([device.type for device in self.named], self._launch_env)
        lone = job is None and not dist.is_initialized()
        try:
            yield job
        finally:
            if lone and dist.is_initialized():
                dist.destroy_process_group()

    def locate(self, job: Job | None, adds_cpu: bool) -> LocatedRanks:
        """Wait for all ranks, and give the strategy its final rank and device.

        Args:
            adds_cpu: Whether the last of the named devices is a CPU that was added automatically beside GPUs.
        """
        strategy, own = self._strategy, self._offer()._replace(adds_cpu=bool(adds_cpu and job and job.is_self_started))
        sites, offers = [RankSite(0, platform.node(), "", 0)], [own]
        if job:
            offers = [assignment.DeviceOffer(*each) for each in job.meet(own, strategy.settings.timeout)]
            sites, strategy.role = job.sites, job.role
        locations = assignment.assign_devices(sites, offers)
        if job and job.network_fault:
            locations = [each._replace(networks=()) for each in locations]  # NCCL cannot use the relay.
        node = locations[strategy.global_rank].node
        strategy.parallel_devices = [torch.device(location.device) for location in locations if location.node == node]
        strategy.num_nodes = len({location.node for location in locations})
        strategy.set_world_ranks()
        backend = choose_backend(strategy.settings.process_group_backend, locations)
        strategy.accelerator.setup_device(strategy.root_device)
        extra_cpus = len({site.node for site, offer in zip(sites, offers, strict=True) if offer.adds_cpu})
        idle = ", ".join(assignment.idle_gpus(sites, offers))
        remarks = [f"not using {idle}. Have the launcher start a process for each GPU."] if idle else []
        return LocatedRanks(locations, backend, extra_cpus, remarks)

    def connect(self, job: Job | None, role: RankInfo, backend: str) -> None:
        """Create the default process group. All ranks call this, and it blocks."""
        if job:
            job.connect(role, backend, self._strategy.settings.timeout)
        elif not dist.is_initialized():
            # Code written for "ddp" calls torch.distributed on one device too.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def _offer(self) -> assignment.DeviceOffer:
        takes_cpu = isinstance(self._strategy.accelerator, HeteroAcceleratorMixin) or self.named[0].type == "cpu"
        named = list(map(str, self.named))
        return assignment.DeviceOffer(platform.system(), nccl.release(), trusted_networks(), named, takes_cpu)
