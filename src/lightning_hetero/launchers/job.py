"""The ranks that this process trains with, which outlive any one Trainer."""

import atexit
import os
import signal
import sys
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.groups import open_default_group
from lightning_hetero.comm.store import CoordinatorStore
from lightning_hetero.control import network
from lightning_hetero.control.processes import describe_exit
from lightning_hetero.control.wire import Frame
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import topology
from lightning_hetero.launchers.coordinator_link import CoordinatorLink
from lightning_hetero.launchers.failure_detector import FailureDetector
from lightning_hetero.launchers.local_ranks import LocalRanks
from lightning_hetero.launchers.route_finder import RouteFinder


class Job:
    """This process's part in a job whose ranks each run the script. It is made once a process.

    Args:
        local_ranks: The ranks that this process has had started.
        local: Whether rank 0 had all the others started, for the devices of a Trainer.
        view: Which GPUs this rank sees, if a launcher may have shown each rank others.
    """

    def __init__(
        self,
        link: CoordinatorLink,
        role: RankInfo,
        local_ranks: LocalRanks | None = None,
        local: bool = False,
        view: str = "",
    ) -> None:
        self.survives = False
        """Whether a fit goes on when a rank is lost."""
        self._values: dict[int, Any] = {}
        self.role, self.local_ranks, self.local = role, local_ranks, local
        self.client, self.runs = link.client, 0
        self.sites: list[topology.RankSite] = []
        self.detector = FailureDetector(link.client, role.rank, role.size, local_ranks, has_parent=not link.agent)
        self.address = network.LOOPBACK
        """Where the other machines reach this one, once the ranks have met."""
        self.network_fault: network.Unreachable | None = None
        """The reason why Gloo and NCCL cannot connect the nodes, if they cannot."""
        self._link, self._view, self._pid = link, view, os.getpid()
        self._store = CoordinatorStore(link.client, self.detector.aborter)
        self._exported: list[str] = []
        self._exit_codes: dict[int, int] = {}
        self._group: dist.ProcessGroup | None = None
        atexit.register(self._at_exit)

    @property
    def is_self_started(self) -> bool:
        """Whether our agent started this machine's ranks, and not another launcher."""
        return self.local_ranks is not None or self._link.agent is None

    @property
    def owns_default_group(self) -> bool:
        return self._group is not None and self._group is dist.group.WORLD

    def meet(self, value: Any, timeout: timedelta) -> list[Any]:
        """Block until every rank has reached this run, and return each one's JSON ``value``, or a lost one's last."""
        gather = partial(self.detector.all_gather, timeout=max(timeout.total_seconds(), timeouts().start_up))
        self.detector.begin()
        self.runs += 1
        self._values |= zip(self.detector.live_ranks, gather("here", value), strict=True)
        if not self.sites:
            rank, _, local_rank, node = self.role
            self.sites = topology.survey(gather, rank, local_rank, node, self._view)
            self.role = self.role._replace(local_rank=self.sites[rank].local_rank, node=self.sites[rank].node)
            if len(leaders := topology.node_names(self.sites)) > 1:
                found = RouteFinder(self.client).find(gather, rank, leaders, str(self.role.node), self._link.address)
                self.address, self.network_fault = found.addresses[found.routes.node], found.fault
                self.export(found.variables())
            self.export(network.settings_for(self.address))
        return list(self._values.values())

    def export(self, variables: Mapping[str, str]) -> None:
        """Set those of ``variables`` that the user has not, until the job ends."""
        unset = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(unset)
        self._exported += unset

    def connect(self, role: RankInfo, backend: str, timeout: timedelta) -> None:
        """Make the default group on all ranks together, unless the script has made its own. Blocks."""
        aborter = self.detector.aborter
        if self.network_fault and backend != "bridge":
            raise self.network_fault
        # The script has gone on after an error that all ranks shared, or after a loss at the very end of a run.
        if (aborter.aborted.done() or not self.detector.has_adapted) and self.detector.cause is None:
            self.detector.has_adapted = True
            aborter.destroy()
        elif self.owns_default_group and dist.get_backend() != backend:
            dist.destroy_process_group()
        if not dist.is_initialized():
            self.open_group(f"run{self.runs}/group", role, backend, timeout)

    def open_group(self, name: str, role: RankInfo, backend: str, timeout: timedelta) -> None:
        """Make a default group under a new ``name``, together with the other ranks of ``role``. Blocks."""
        store, hook = dist.PrefixStore(name, self._store if role.size > 1 else dist.HashStore()), sys.excepthook
        open_default_group(backend, store, role.rank, role.size, timeout, self.detector.aborter)
        if self._group is not None:
            sys.excepthook = hook  # torch wraps it once more each time.
        self._group = dist.group.WORLD

    def close(self) -> str | None:
        """Wait for the ranks that this process has had started, and return the cause if the job has failed."""
        atexit.unregister(self._at_exit)
        failed = hasattr(sys, "last_value") or self.detector.cause is not None
        try:
            if self._link.agent:
                self._link.client.send(Frame("leave", {"raised": hasattr(sys, "last_value")}))
            self._group = None
            if not failed and dist.is_initialized():
                dist.destroy_process_group()
            if self.local_ranks:
                # After a failure the others get a moment to print their own errors.
                self.local_ranks.wait(timeouts().grace if failed else None)
        finally:
            self.detector.close()
            codes = self.local_ranks.kill() if self.local_ranks else {}
            self._exit_codes = {rank: code for rank, code in codes.items() if rank not in self.detector.losses}
            self._link.close()
            for name in self._exported:
                os.environ.pop(name, None)
        exits = (f"rank {rank} {describe_exit(code)}" for rank, code in self._exit_codes.items() if code)
        return (self.detector.cause or next(exits, None)) if self.local_ranks else None

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if (cause := self.close()) and not self.detector.reported and not hasattr(sys, "last_value"):
            if not (self.detector.was_terminated and set(self._exit_codes.values()) == {128 + signal.SIGTERM}):
                logger.error(cause)
            sys.stdout.flush()
            os._exit(next((code for code in self._exit_codes.values() if code > 0), 1))
