"""The ranks of one run, and the groups that connect them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_hetero.comm.backends import Place, teams
from lightning_hetero.comm.channel import Channel
from lightning_hetero.devices import Device

Wait = Callable[[], object]
"""Blocks until a collective has ended, or on a device's own backend makes the device's queue do so."""


class World:
    """Everything that a run sends travels here, apart from the default group that users' code uses.

    Made and closed on all ranks together.

    Args:
        waiting: Entered while this rank waits for others.
    """

    def __init__(
        self,
        device: Device,
        backend: str,
        places: Sequence[Place],
        timeout: timedelta,
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device, self.backend, self.waiting = device.device, backend, waiting
        self.teams = teams(backend, places)
        self._aside, self._timeout = device.aside, timeout + timedelta(seconds=10)
        self._groups: list[dist.ProcessGroup] = []
        if self.size == 1:
            self.channel = Channel(None, timeout, waiting)
            return
        # On Gloo the channel keeps the time limit itself, since a group that has timed out cannot be polled.
        small = ("bridge", timeout) if backend == "bridge" else ("gloo", 2 * timeout + timedelta(minutes=1))
        self.channel = Channel(self._open(*small), timeout, waiting)
        self._all = self._leaders = self._open(backend, self._timeout)
        self._team: tuple[dist.ProcessGroup, int] | None = None
        for team in self.teams:
            group = self._open(places[team[0]].kind.team_backend, self._timeout, team)
            self._team = (group, team[0]) if self.rank in team else self._team
        if self._team is not None:
            # NCCL connects on first use and blocks the host meanwhile, which inside backward could deadlock.
            first_use = torch.zeros(1, device=self.device)
            dist.reduce(first_use, self._team[1], group=self._team[0])
            dist.broadcast(first_use, self._team[1], self._team[0])
        if followers := {rank for team in self.teams for rank in team[1:]}:
            self._leaders = self._open(backend, self._timeout, sorted(set(range(self.size)) - followers))

    def start_sum(self, tensor: torch.Tensor) -> Wait:
        """Start summing ``tensor`` over the ranks, in place. All ranks start and finish sums in the same order.

        A team sums among itself first, and only its leader takes part in the sum over the slower backend.
        """
        if self._team is None:
            work: dist.Work = dist.all_reduce(tensor, group=self._leaders, async_op=True)
            return work.wait
        team, leader = self._team
        with self._aside():
            work = dist.reduce(tensor, leader, group=team, async_op=True)
            if self.rank == leader:
                work.wait()
                work = dist.all_reduce(tensor, group=self._leaders, async_op=True)

        def wait() -> None:
            work.wait()
            dist.broadcast(tensor, leader, team)

        return wait

    def finish(self, wait: Wait) -> None:
        with self.waiting():
            wait()

    def copy_from(self, source: int, tensors: list[torch.Tensor]) -> None:
        """Overwrite ``tensors`` with those of rank ``source``. Blocks."""
        if self.size == 1:
            return
        via = self.device if self.backend == "nccl" else "cpu"
        for tensor in tensors:
            if tensor.numel():
                # As bytes, since the backends do not know every dtype.
                flat = tensor.detach().to(via).reshape(-1).clone(memory_format=torch.contiguous_format)
                self.finish(dist.broadcast(flat.view(torch.uint8), source, self._all, async_op=True).wait)
                tensor.data.copy_(flat.view(tensor.shape))

    def collectives_made(self) -> int:
        """Goes up with every exchange, and with every collective on the default group."""
        if self.size == 1:
            return 0
        default: Any = dist.group.WORLD
        return self.channel.exchanges + int(default._get_sequence_number_for_group())

    def close(self) -> None:
        self.channel.close()
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    def _open(self, backend: str | None, timeout: timedelta, ranks: list[int] | None = None) -> dist.ProcessGroup:
        group: dist.ProcessGroup = dist.new_group(ranks, timeout, backend)
        self._groups.append(group)
        return group
