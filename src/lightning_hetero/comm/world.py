"""The process groups that connect the ranks of one run, and the sums and broadcasts that use them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch._C._nn import unflatten_dense_tensors

from lightning_hetero.comm import loopback, shared_memory
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.backends import RankLocation, teams
from lightning_hetero.comm.channel import Channel
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.comm.groups import new_group
from lightning_hetero.comm.guard import CollectiveGuard
from lightning_hetero.comm.loopback import Loopback
from lightning_hetero.comm.shared_memory import SharedMemory
from lightning_hetero.devices import Device

T = TypeVar("T")

_SMALL_SUM_BYTES = 4 << 20  # A sum uses loopback sockets if each rank sends at most this many bytes in all.
_BROADCAST_BYTES = 1 << 20  # Small tensors are broadcast together, until they add up to this size.

Wait = Callable[[], object]
"""A function that blocks until a collective has ended. Under NCCL it blocks the device's stream and not the host."""
OnValue = Callable[[torch.Tensor, torch.Tensor], None]
"""A callback that gets a tensor and the value that is about to overwrite it."""


class Transfer(NamedTuple):
    """A collective that has been started."""

    wait: Callable[[], None]
    is_done: Callable[[], bool]
    """This returns at once whether `wait` would."""


class World:
    """Carries a run's own traffic, on process groups other than the default one, which users' code may use.

    All ranks open and close it together. Its rank and size may change when it is opened again.

    Args:
        waiting: Returns a context that is entered while this rank waits for others.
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
        self.generation = 0
        """This counts how often the groups have been destroyed."""
        self.teams: list[list[int]] = []
        self.places: Sequence[RankLocation] = ()
        self.is_one_node = self.has_only_cpus = True
        self.on_sending: Callable[[], None] = lambda: None
        """This callback runs at the start of each sum, if the ranks are on several nodes."""
        self._device, self._channel_timeout, self._timeout = device, timeout, timeout + timedelta(seconds=10)
        self._groups: list[dist.ProcessGroup] = []
        self._all_ranks: dist.ProcessGroup | None = None
        self._leaders: dist.ProcessGroup | None = None
        self._team: tuple[dist.ProcessGroup, int] | None = None
        self._loopbacks: list[Loopback] = []
        self._small_sums: Loopback | None = None
        self._shared_memory: SharedMemory | None = None
        self._pending_sums = 0
        self._unconfirmed: dist.Work | None = None
        """This holds the latest NCCL collective until it is known to have ended."""

    @property
    def rank(self) -> int:
        return self.channel.rank

    @property
    def size(self) -> int:
        return self.channel.size

    @property
    def sends_in_background(self) -> bool:
        """Whether large sums and broadcasts are asynchronous. Those in shared memory run in their wait function."""
        return self._shared_memory is None

    @property
    def has_foreign_groups(self) -> bool:
        """Whether there are groups besides the default one and this run's. A new default group would end them."""
        return not {dist.group.WORLD, *self._groups}.issuperset(dist.distributed_c10d._world.pg_map)

    def open(self, backend: str, places: Sequence[RankLocation]) -> None:
        """Create the groups, once the default group exists. All ranks call it, and it blocks until all have."""
        self.backend, self.places, self.teams = backend, places, teams(backend, places)
        self.is_one_node = len({place.node for place in places}) == 1
        self.has_only_cpus = all(place.device == "cpu" for place in places)
        if dist.get_world_size() == 1:
            return
        # On Gloo the channel enforces the timeout itself, since a group that has timed out cannot be polled.
        on_loopback = self._host_backend == "gloo"
        limit = 2 * self._channel_timeout + timedelta(minutes=1) if on_loopback else self._channel_timeout
        group = self._open(self._host_backend, limit)
        assert group is not None
        self.channel.attach(group, self._open_loopback(group, self._channel_timeout) if on_loopback else None)
        if on_loopback and self.has_only_cpus:
            self._small_sums, barriers = (self._open_loopback(group, self._timeout) for _ in range(2))
            self._shared_memory = shared_memory.connect(self.rank, barriers) if barriers else None
        self._all_ranks = self._leaders = self._open(backend, self._timeout)
        for team in self.teams:
            group = self._open(places[team[0]].kind.team_backend, self._timeout, team)
            self._team = (group, team[0]) if group else self._team
        # NCCL connects on first use and blocks the host meanwhile, which inside backward could deadlock.
        first_use = torch.zeros(1, device=self.device)
        for each in (None, self._all_ranks) if backend == "nccl" else ():
            dist.all_reduce(first_use, group=each)
        if self._team is not None:
            dist.reduce(first_use, self._team[1], group=self._team[0])
            dist.broadcast(first_use, self._team[1], self._team[0])
        if followers := {rank for team in self.teams for rank in team[1:]}:
            self._leaders = self._open(backend, self._timeout, sorted(set(range(self.size)) - followers))

    def start_sum(self, tensor: torch.Tensor) -> Wait:
        """Start an in-place all-reduce of ``tensor``. All ranks must start and `finish` their sums in the same order.

        A team (ranks of one node that share a faster backend) first reduces to its leader, which alone takes part in
        the all-reduce over the slower backend.
        """
        return self._counted(self._start_sum(tensor))

    def start_reduce(self, tensor: torch.Tensor, target: int) -> Wait:
        """Start summing ``tensor`` in place on rank ``target``. All ranks start it, in the order of their sums."""
        if self._shared_memory:
            return self._counted(self._shared_memory.start_reduce(tensor, target))
        return self.reduce_in_background(tensor, target).wait

    def reduce_in_background(self, tensor: torch.Tensor, target: int) -> Transfer:
        """Do as `start_reduce` does, but so that the sum ends without any rank waiting for it."""
        if not self.is_one_node:
            self.on_sending()
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self._transfer(dist.reduce(real, target, group=self._all_ranks, async_op=True))

    def start_broadcast(self, flat: torch.Tensor, source: int) -> Callable[[], None]:
        """Start an in-place broadcast of a flat tensor. All ranks start it, in the order of their sums."""
        if self._shared_memory:
            return self._counted(self._shared_memory.start_broadcast(flat.view(torch.uint8), source))
        return self._transfer(dist.broadcast(flat.view(torch.uint8), source, self._all_ranks, async_op=True)).wait

    def send(
        self, tensor: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype, source: int, target: int
    ) -> torch.Tensor | None:
        """Return the ``tensor`` of rank ``source`` on rank ``target``. All ranks call it, and it may block any."""
        sizes = [math.prod(shape) * dtype.itemsize * (rank == target) for rank in range(self.size)]
        received = self.scatter(tensor, sizes, source)
        return received.view(dtype).view(tuple(shape)) if self.rank == target else None

    def scatter(self, tensor: torch.Tensor | None, sizes: Sequence[int], source: int) -> torch.Tensor:
        """Return this rank's bytes of the ``tensor`` of rank ``source``, given the number that each rank gets.

        All ranks call it, and it may block any.
        """
        via = self.device if self.backend == "nccl" else "cpu"
        sent = [size * (self.rank == source) for size in sizes]
        due = [sizes[self.rank] * (rank == source) for rank in range(self.size)]
        received = torch.empty(sum(due), dtype=torch.uint8, device=via)
        data = received.new_empty(0) if tensor is None else tensor.to(via).contiguous().view(-1).view(torch.uint8)
        self.finish(self._transfer(dist.all_to_all_single(received, data, due, sent, self._all_ranks, True)).wait)
        self.wait_for_nccl()
        return received

    def _transfer(self, work: dist.Work) -> Transfer:
        self._unconfirmed = work if self.backend == "nccl" else self._unconfirmed
        return Transfer(self._counted(work.wait), work.is_completed)

    def _counted(self, wait: Wait) -> Callable[[], None]:
        self._pending_sums += 1

        def wait_and_count() -> None:
            wait()
            self._pending_sums -= 1

        return wait_and_count

    def _start_sum(self, tensor: torch.Tensor) -> Wait:
        if not self.is_one_node:
            self.on_sending()
        if self._small_sums and tensor.nbytes * (self.size - 1) <= _SMALL_SUM_BYTES:
            return self._small_sums.start_sum(tensor)
        if self._shared_memory:
            return self._shared_memory.start_sum(tensor)
        if self._team is None:
            work: dist.Work = dist.all_reduce(tensor, group=self._leaders, async_op=True)
            self._unconfirmed = work if self.backend == "nccl" else None
            return work.wait
        team, leader = self._team
        with self._device.side_stream():
            work = dist.reduce(tensor, leader, group=team, async_op=True)
            if self.rank == leader:
                work.wait()
                work = dist.all_reduce(tensor, group=self._leaders, async_op=True)

        def wait() -> None:
            work.wait()
            self._unconfirmed = broadcast_work = dist.broadcast(tensor, leader, team, async_op=True)
            broadcast_work.wait()

        return wait

    def finish(self, wait: Wait) -> None:
        """Block until the collective behind ``wait`` has ended, and count that time as waiting."""
        with self.waiting():
            wait()

    def copy_from(self, source: int, tensors: list[torch.Tensor], on_value: OnValue | None = None) -> None:
        """Broadcast ``tensors`` in place from rank ``source``. All ranks call it, and it blocks for the values."""
        if self.size == 1:
            return
        via = self.device if self.backend == "nccl" else "cpu"
        for batch in _batches(tensors):
            # Tensors are sent as bytes, since the backends do not support every dtype.
            flat = torch.empty(sum(each.nbytes for each in batch), dtype=torch.uint8, device=via)
            values = unflatten_dense_tensors(flat.view(batch[0].dtype), batch)
            for tensor, value in zip(batch, values, strict=True) if self.rank == source else ():
                value.copy_(tensor.detach())
            work = dist.broadcast(flat, source, self._all_ranks, async_op=True)
            self.finish(work.wait)
            self._unconfirmed = work if self.backend == "nccl" else self._unconfirmed
            self.wait_for_nccl()
            for tensor, value in zip(batch, values, strict=True) if self.rank != source else ():
                if on_value:
                    on_value(tensor, value)
                tensor.data.copy_(value)

    def wait_for_nccl(self) -> None:
        """Block until the latest NCCL collective has finished, and raise if it failed or was aborted.

        A failed NCCL collective silently leaves garbage, so call this before its result can reach the weights.
        """
        work, self._unconfirmed = self._unconfirmed, None
        if work is not None:
            with self.waiting():
                work.wait(self._timeout)  # Without a timeout, this would not block the host.
            if self._aborter.aborted.done():
                raise PeerLost("The group was aborted.")

    def new_subgroup(self, ranks: list[int]) -> dist.ProcessGroup | None:
        """Block for all ranks, and return a CPU group of ``ranks``, which they must destroy. Others get ``None``."""
        return new_group(ranks, self._timeout, self._host_backend, self._aborter)

    def close(self, destroy: bool = True) -> None:
        """Block until all ranks have called this, and then destroy the groups if ``destroy`` is set."""
        self.channel.close()
        if destroy:
            self._close_loopbacks()
            while self._groups:
                dist.destroy_process_group(self._groups.pop())

    def close_after_error(self) -> None:
        """Close the groups after an error that all ranks have raised, since the script may start many more runs."""
        self._close_loopbacks()
        if self._pending_sums:
            self._aborter.abort_only(self._groups)  # Some rank may never have started that sum.
        while self._groups:
            dist.destroy_process_group(self._groups.pop())
        self.clear_groups()

    def clear_groups(self) -> None:
        """Drop the references to the groups, which have been destroyed along with the default group."""
        self._groups, self._all_ranks, self._leaders, self._team = [], None, None, None
        self._unconfirmed, self._pending_sums, self.generation = None, 0, self.generation + 1
        self._close_loopbacks()
        self.channel.attach(None)

    @property
    def _host_backend(self) -> str:
        """Return the backend for Python objects. Between nodes that is the bridge, which authenticates its peers."""
        return "gloo" if self.backend != "bridge" and self.is_one_node else "bridge"

    def _open(
        self, backend: str | None, timeout: timedelta, ranks: list[int] | None = None
    ) -> dist.ProcessGroup | None:
        group = new_group(ranks, timeout, backend, self._aborter)
        self._groups += [group] if group else []
        return group

    def _open_loopback(self, group: dist.ProcessGroup, timeout: timedelta) -> Loopback | None:
        """Connect the ranks by loopback sockets, if they can be. All ranks call it, and it blocks until all have."""
        # The run's own channel cannot be used, since it may hold a pending exchange that has to be repeated.
        (channel := Channel(self._channel_timeout, self.waiting)).attach(group)
        opened = loopback.connect(channel.rank, partial(channel.exchange, "connecting"), timeout)
        if opened:
            self._loopbacks.append(opened)
            self._aborter.loopbacks.add(opened)
        return opened

    def _close_loopbacks(self) -> None:
        self._small_sums = self._shared_memory = None
        while self._loopbacks:
            self._loopbacks.pop().close()


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Group the small tensors of each dtype, since every broadcast costs a round trip."""
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for tensor in filter(torch.Tensor.numel, tensors):
        batch, size = filling.pop(tensor.dtype, ([], 0))
        batch.append(tensor)
        if size + tensor.nbytes < _BROADCAST_BYTES:
            filling[tensor.dtype] = (batch, size + tensor.nbytes)
        else:
            yield batch
    yield from (batch for batch, _ in filling.values())


def broadcast_over_bridge(value: T, source: int) -> T:
    """Return the ``value`` of rank ``source``, outside a run. All ranks call it, and it blocks for that value."""
    group, objects = dist.new_group(backend="bridge"), [value]
    dist.broadcast_object_list(objects, source, group, torch.device("cpu"))
    dist.destroy_process_group(group)
    return objects[0]
