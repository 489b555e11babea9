"""The ranks that this process trains with, which outlive any one Trainer."""

import atexit
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_hetero.base.log import logger
from lightning_hetero.control import network
from lightning_hetero.control.children import Children
from lightning_hetero.elastic.membership import RankInfo, open_default_group
from lightning_hetero.launchers import topology
from lightning_hetero.launchers.failure_detector import FailureDetector
from lightning_hetero.launchers.store import StoreConnection


class Job:
    """Made once a process.

    Args:
        children: The ranks that this process started.
        local: Whether rank 0 started all the others, for the devices of a Trainer.
        has_parent: Whether a rank on this machine started this one, and so sees it end.
        view: Which GPUs this rank sees, if a launcher may have shown each rank others.
    """

    def __init__(
        self,
        connection: StoreConnection,
        role: RankInfo,
        children: Children | None = None,
        local: bool = False,
        has_parent: bool = False,
        view: str = "",
    ) -> None:
        self.role, self.children, self.local = role, children, local
        self.starting_size = role.size
        self.slots = list(range(role.size))
        """What each rank was at the start. They differ once some have retired."""
        self.sites: list[topology.RankSite] = []
        self.watch = FailureDetector(connection.store, role.rank, role.size, children, not local, connection.address)
        self.exported: list[str] = []
        self.address = network.LOOPBACK
        """Where the other machines reach this one, once the ranks have met."""
        self._connection, self._has_parent, self._view = connection, has_parent, view
        self._groups_made = 0
        self._group: dist.ProcessGroup | None = None
        atexit.register(self._at_exit)

    @property
    def is_self_started(self) -> bool:
        """Whether we started this machine's ranks, and not another launcher."""
        return self.children is not None or self._has_parent

    def meet(self, note: Any, timeout: timedelta) -> list[Any]:
        """Block until every rank has reached this run, and return each one's ``note``."""
        seconds = max(timeout, network.START_UP).total_seconds()

        def swap(topic: str, value: Any) -> list[Any]:
            return [json.loads(each) for each in self.watch.swap(topic, json.dumps(value), seconds)]

        self.watch.begin()
        notes = swap("here", note)
        if not self.sites:
            rank, _, local_rank, node = self.role
            self.sites, address = topology.survey(swap, rank, local_rank, node, self._view, self._connection.address)
            self.role = self.role._replace(local_rank=self.sites[rank].local_rank, node=self.sites[rank].node)
            self.address = address or network.LOOPBACK
            self.export(network.settings_for(self.address))
        return notes

    def export(self, variables: Mapping[str, str]) -> None:
        """Set those that the user has not, until the job ends."""
        unset = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(unset)
        self.exported += unset

    def connect(self, backend: str, timeout: timedelta) -> None:
        """Make the default group on all ranks together, unless the script has made its own."""
        if self._group is not None and self._group is dist.group.WORLD and dist.get_backend() != backend:
            dist.destroy_process_group()
        if not dist.is_initialized():
            self._groups_made += 1
            store = dist.PrefixStore(f"group{self._groups_made}", self._connection.store)
            open_default_group(backend, store, self.role, timeout)
            self._group = dist.group.WORLD

    def shrink(self, staying: Sequence[int]) -> None:
        """Go on with only these of one machine's ranks, for this run and all later ones. Called on all ranks."""
        self.watch.regroup(staying)
        if self.role.rank in staying:
            rank = staying.index(self.role.rank)
            self.role = self.role._replace(rank=rank, size=len(staying), local_rank=rank)
            self.slots, self.sites = [self.slots[each] for each in staying], [self.sites[each] for each in staying]

    def close(self) -> str | None:
        """Wait for the ranks that this process started, and return the cause if one failed."""
        atexit.unregister(self._at_exit)
        failed = hasattr(sys, "last_value") or self.watch.failure is not None
        try:
            if not self._has_parent:
                with suppress(RuntimeError):
                    self.watch.announce_exit()
            self._group = None
            if not failed and dist.is_initialized():
                dist.destroy_process_group()
            # After a failure the others get a moment to print their own errors.
            deadline = time.monotonic() + (2 if failed else float("inf"))
            while self.children and self.children.running() and time.monotonic() < deadline:
                time.sleep(0.02)
            return self.watch.failure if self.children else None
        finally:
            self.watch.close()
            if self.children:
                self.children.kill()
            for name in self.exported:
                os.environ.pop(name, None)

    def _at_exit(self) -> None:
        cause = self.close()
        if cause and self.children and not self.watch.reported and not hasattr(sys, "last_value"):
            codes = [code for code in self.children.exit_codes().values() if code > 0]
            logger.warning(f"{cause}")
            sys.stdout.flush()
            os._exit(codes[0] if codes else 1)
