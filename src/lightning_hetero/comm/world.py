"""The ranks of one run, and the groups that connect them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from lightning_hetero.comm import loopback
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.backends import RankLocation, teams
from lightning_hetero.comm.channel import Channel
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.comm.groups import new_group
from lightning_hetero.comm.guard import CollectiveGuard
from lightning_hetero.comm.loopback import Loopback
from lightning_hetero.devices import Device

T = TypeVar("T")

_SMALL_SUM = 4 << 20  # Bytes that a rank sends, if it sends its whole tensor to every other.

Wait = Callable[[], object]
"""Blocks until a collective has ended, or on a device's own backend makes the device's queue do so."""
OnValue = Callable[[torch.Tensor, torch.Tensor], None]
"""Given a tensor, and the value that it is about to get."""


class World:
    """Everything that a run sends travels here, apart from the default group that users' code uses.

    Opened and closed on all ranks together. Its rank and size change when it is opened again.

    Args:
        waiting: Entered while this rank waits for others.
    """

    def __init__(
        self,
        device: Device,
        timeout: timedelta,
        waiting: Callable[[], AbstractContextManager[None]],
        aborter: GroupAborter,
    ) -> None:
        self.device, self.waiting, self._aborter = device.device, waiting, aborter
        self.channel = Channel(timeout, waiting)
        self.guard = CollectiveGuard(lambda group: any(group is each for each in self._groups))
        self.channel.before_post = self.guard.check
        self.backend = ""
        self.teams: list[list[int]] = []
        self.places: Sequence[RankLocation] = ()
        self.is_one_node = self.has_only_cpus = True
        self.on_sending: Callable[[], None] = lambda: None
        """Called as a sum starts to cross to another node."""
        self._device, self._patience, self._timeout = device, timeout, timeout + timedelta(seconds=10)
        self._groups: list[dist.ProcessGroup] = []
        self._all: dist.ProcessGroup | None = None
        self._leaders: dist.ProcessGroup | None = None
        self._team: tuple[dist.ProcessGroup, int] | None = None
        self._loopbacks: list[Loopback] = []
        self._small_sums: Loopback | None = None
        self._sums_under_way = 0
        self._unconfirmed: dist.Work | None = None
        """The latest NCCL collective, until it is known to have ended."""

    @property
    def rank(self) -> int:
        return self.channel.rank

    @property
    def size(self) -> int:
        return self.channel.size

    def open(self, backend: str, places: Sequence[RankLocation]) -> None:
        """Once the default group exists."""
        self.backend, self.places, self.teams = backend, places, teams(backend, places)
        self.is_one_node = len({place.node for place in places}) == 1
        self.has_only_cpus = all(place.device == "cpu" for place in places)
        if dist.get_world_size() == 1:
            return
        # On Gloo the channel keeps the time limit itself, since a group that has timed out cannot be polled.
        on_loopback = self._host_backend == "gloo"
        limit = 2 * self._patience + timedelta(minutes=1) if on_loopback else self._patience
        group = self._open(self._host_backend, limit)
        assert group is not None
        self.channel.attach(group, self._open_loopback(group, self._patience) if on_loopback else None)
        if on_loopback and self.has_only_cpus:
            self._small_sums = self._open_loopback(group, self._timeout)
        self._all = self._leaders = self._open(backend, self._timeout)
        for team in self.teams:
            group = self._open(places[team[0]].kind.team_backend, self._timeout, team)
            self._team = (group, team[0]) if group else self._team
        # NCCL connects on first use and blocks the host meanwhile, which inside backward could deadlock.
        first_use = torch.zeros(1, device=self.device)
        for each in (None, self._all) if backend == "nccl" else ():
            dist.all_reduce(first_use, group=each)
        if self._team is not None:
            dist.reduce(first_use, self._team[1], group=self._team[0])
            dist.broadcast(first_use, self._team[1], self._team[0])
        if followers := {rank for team in self.teams for rank in team[1:]}:
            self._leaders = self._open(backend, self._timeout, sorted(set(range(self.size)) - followers))

    def start_sum(self, tensor: torch.Tensor) -> Wait:
        """Start summing ``tensor`` over the ranks, in place. All ranks start and finish sums in the same order.

        A team sums among itself first, and only its leader takes part in the sum over the slower backend.
        """
        wait = self._start_sum(tensor)
        self._sums_under_way += 1

        def counted() -> None:
            wait()
            self._sums_under_way -= 1

        return counted

    def _start_sum(self, tensor: torch.Tensor) -> Wait:
        if not self.is_one_node:
            self.on_sending()
        if self._small_sums and tensor.nbytes * (self.size - 1) <= _SMALL_SUM:
            return self._small_sums.start_sum(tensor)
        if self._team is None:
            work: dist.Work = dist.all_reduce(tensor, group=self._leaders, async_op=True)
            self._unconfirmed = work if self.backend == "nccl" else None
            return work.wait
        team, leader = self._team
        with self._device.aside():
            work = dist.reduce(tensor, leader, group=team, async_op=True)
            if self.rank == leader:
                work.wait()
                work = dist.all_reduce(tensor, group=self._leaders, async_op=True)

        def wait() -> None:
            work.wait()
            self._unconfirmed = shared = dist.broadcast(tensor, leader, team, async_op=True)
            shared.wait()

        return wait

    def finish(self, wait: Wait) -> None:
        with self.waiting():
            wait()

    def copy_from(self, source: int, tensors: list[torch.Tensor], on_value: OnValue | None = None) -> None:
        """Overwrite ``tensors`` with those of rank ``source``. Blocks."""
        if self.size == 1:
            return
        via = self.device if self.backend == "nccl" else "cpu"
        for tensor in tensors:
            if tensor.numel():
                # As bytes, since the backends do not know every dtype.
                flat = tensor.detach().to(via).reshape(-1).clone(memory_format=torch.contiguous_format)
                work = dist.broadcast(flat.view(torch.uint8), source, self._all, async_op=True)
                self.finish(work.wait)
                self._unconfirmed = work if self.backend == "nccl" else self._unconfirmed
                self.confirm()
                if on_value:
                    on_value(tensor, flat.view(tensor.shape))
                tensor.data.copy_(flat.view(tensor.shape))

    def confirm(self) -> None:
        """Block until the latest NCCL collective has finished, and raise if it failed or was aborted.

        Such a collective leaves garbage and tells nobody, so call this before its result can reach the weights.
        """
        work, self._unconfirmed = self._unconfirmed, None
        if work is not None:
            with self.waiting():
                work.wait(self._timeout)  # Only with a timeout does it block the host.
            if self._aborter.aborted.done():
                raise PeerLost("The group was aborted.")

    def among(self, ranks: list[int]) -> dist.ProcessGroup | None:
        """A group of ``ranks`` for CPU tensors, which they must destroy. Called on all ranks. Others get ``None``."""
        return new_group(ranks, self._timeout, self._host_backend, self._aborter)

    def close(self, destroy: bool = True) -> None:
        self.channel.close()
        if destroy:
            self._close_loopbacks()
            while self._groups:
                dist.destroy_process_group(self._groups.pop())

    def abandon(self) -> None:
        """Close the groups of a run that has failed alike on all ranks, whose script may go on to many more.

        Gloo would wait for a sum that some rank never started, so its groups stay open if one may be under way.
        """
        self._close_loopbacks()
        while self._groups and not self._sums_under_way:
            dist.destroy_process_group(self._groups.pop())
        self.forget()

    def forget(self) -> None:
        """Let go of groups that have been destroyed along with the default one."""
        self._groups, self._all, self._leaders, self._team = [], None, None, None
        self._unconfirmed, self._sums_under_way = None, 0
        self._close_loopbacks()
        self.channel.attach(None)

    @property
    def _host_backend(self) -> str:
        """The backend for Python objects. Between machines it is the one that admits no stranger."""
        return "gloo" if self.backend != "bridge" and self.is_one_node else "bridge"

    def _open(
        self, backend: str | None, timeout: timedelta, ranks: list[int] | None = None
    ) -> dist.ProcessGroup | None:
        group = new_group(ranks, timeout, backend, self._aborter)
        self._groups += [group] if group else []
        return group

    def _open_loopback(self, group: dist.ProcessGroup, timeout: timedelta) -> Loopback | None:
        # The run's own channel may have an open exchange, which is to be made again.
        (meeting := Channel(self._patience, self.waiting)).attach(group)
        opened = loopback.connect(meeting.rank, partial(meeting.exchange, "connecting"), timeout)
        if opened:
            self._loopbacks.append(opened)
            self._aborter.loopbacks.add(opened)
        return opened

    def _close_loopbacks(self) -> None:
        self._small_sums = None
        while self._loopbacks:
            self._loopbacks.pop().close()


def broadcast_over_bridge(value: T, source: int) -> T:
    """Give all ranks the value of ``source``, outside a run. Called on all ranks, and blocks."""
    group, box = dist.new_group(backend="bridge"), [value]
    dist.broadcast_object_list(box, source, group, torch.device("cpu"))
    dist.destroy_process_group(group)
    return box[0]
