"""Sends each shard's new weights from its owner to all ranks.

On the bridge, the last buckets are left in flight, so that the next forward pass runs while they arrive. If a rank is
lost meanwhile, the step has been committed already, and each survivor gets what it lacks from a holder.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hetero.balance.ownership import Shard
from lightning_hetero.parallel.buckets import assign_buckets, pack
from lightning_hetero.parallel.sharding.in_flight import Broadcast, WatchReads, WeightsInFlight
from lightning_hetero.parallel.sharding.state import MemberRanks, ShardedState

_BUCKETS = 4  # For each owner, so that it sends one bucket while it steps the next.
_MAX_STARTED = 4
_OVERLAPPED_BYTES = 100 << 20  # A broadcast may hold a copy of its weights until it ends.


class ShardView(NamedTuple):
    parameter: Tensor
    group: int
    state: ShardedState
    shard: Shard
    weights: Tensor


Bucket = list[ShardView]


class Buckets(NamedTuple):
    """An update's shards, in groups that have the same holders."""

    awaited: list[Bucket]
    """These are sent during the update, in an order in which all owners advance together."""
    overlapped: list[Bucket]
    """These are sent afterwards, in the order of the parameters, which is roughly that of the forward pass."""


def make_buckets(views: list[ShardView], overlaps: bool) -> Buckets:
    by_holders: defaultdict[tuple[int, ...], dict[Tensor, ShardView]] = defaultdict(dict)
    for each in views:
        by_holders[each.shard.holders][each.weights] = each
    placed = []
    for own in by_holders.values():
        buckets = assign_buckets(list(reversed(own)), _BUCKETS)
        placed += [(number / len(buckets), [own[each] for each in bucket]) for number, bucket in enumerate(buckets)]
    positions, overlapped, room = {id(each): n for n, each in enumerate(views)}, [], _OVERLAPPED_BYTES * overlaps
    placed.sort(key=lambda each: positions[id(each[1][0])])
    while room and placed and (size := sum(each.weights.nbytes for each in placed[-1][1])) <= room:
        overlapped.append(placed.pop()[1])
        room -= size
    return Buckets([bucket for _, bucket in sorted(placed, key=lambda each: each[0])], overlapped[::-1])


class WeightBroadcasts:
    """Sends the weights of each update. All ranks call each method together, unless it is marked as local."""

    def __init__(self, ranks: MemberRanks, watch_reads: WatchReads) -> None:
        self._ranks, self._world = ranks, ranks.world
        self.in_flight = WeightsInFlight(ranks.world, watch_reads)
        self._overlapped: list[Bucket] = []
        self._held: set[int] = set()
        self._missing: list[int] = []
        """The numbers of the overlapped buckets that a failure has kept from this rank."""
        self._has_regrouped = False

    def forget_update(self) -> None:
        """Drop the latest update's views, once every rank has its weights. This is local."""
        self.in_flight.wait()
        self._overlapped = []

    def send(self, buckets: Buckets, step: Callable[[Bucket], None], guardable: Container[Tensor]) -> list[Broadcast]:
        """Call ``step`` on each bucket that this rank holds, and broadcast all. Return the unfinished broadcasts.

        The step's timer counts the waits here as work, so that the balancer sees the same optimizer time on every rank.

        Args:
            guardable: The parameters that may be left in flight. That may differ between ranks.
        """
        # A broadcast in shared memory blocks all ranks. So every bucket is stepped first, or owners would take turns.
        for bucket in () if self._world.sends_in_background else filter(self._holds, buckets.awaited):
            step(bucket)
        started: deque[Callable[[], None]] = deque()
        for bucket in buckets.awaited:
            started.append(self._step_and_start(bucket, step))
            if len(started) > _MAX_STARTED:
                started.popleft()()
        overlapped = [
            Broadcast(number, [each.parameter for each in bucket], self._step_and_start(bucket, step))
            for number, bucket in enumerate(buckets.overlapped)
        ]
        unfinished = {one.number: one for one in overlapped if all(each in guardable for each in one.parameters)}
        started += [one.wait for one in overlapped if one.number not in unfinished]
        while started:
            started.popleft()()
        self._world.wait_for_nccl()
        self._overlapped = buckets.overlapped
        self._held = {number for number, bucket in enumerate(buckets.overlapped) if self._holds(bucket)}
        return list(unfinished.values())

    def complete(self) -> None:
        """Block until this rank has all weights. In a new group, a holder resends any that did not arrive."""
        self.in_flight.wait()
        if not self._has_regrouped:
            return
        own = [
            (number, index, each.shard, each.weights.shape, each.weights.dtype)
            for number in self._missing
            for index, each in enumerate(self._overlapped[number])
        ]
        for target, missing in enumerate(self._world.channel.exchange("completing the weights", own)):
            for number, index, shard, shape, dtype in missing:
                source = self._ranks.sending_rank(shard)
                weights = self._overlapped[number][index].weights if self._world.rank in (source, target) else None
                sent = self._world.send(weights if self._world.rank == source else None, shape, dtype, source, target)
                if weights is not None and sent is not None:
                    weights.copy_(sent)
        self._missing, self._has_regrouped = [], False

    def abandon(self) -> list[ShardView]:
        """After a failure or a change of ranks, return the shards whose weights have not arrived. This is local."""
        self._has_regrouped = True
        # A holder has its own result.
        self._missing += [number for number in self.in_flight.abandon() if number not in self._held]
        return [each for number in self._missing for each in self._overlapped[number]]

    def _holds(self, bucket: Bucket) -> bool:
        return self._ranks.own_member in bucket[0].shard.holders

    def _step_and_start(self, bucket: Bucket, step: Callable[[Bucket], None]) -> Callable[[], None]:
        """Start sending a bucket's new weights, and return a function that blocks until they are in place."""
        world, source, weights = self._world, self._ranks.sending_rank(bucket[0].shard), [e.weights for e in bucket]
        if is_holder := self._holds(bucket):
            step(bucket)
        if world.size == 1:
            return lambda: None
        first, is_source = weights[0], source == world.rank
        # A backup must keep its own result until all of the owner's has arrived.
        is_backup = is_holder and not is_source
        if len(weights) == 1 and first.is_contiguous() and first.device == world.device and not is_backup:
            return world.start_broadcast(first.view(-1), source)
        if is_source:
            return world.start_broadcast(pack(weights, weights, world.device), source)
        sizes = [each.numel() for each in weights]
        wait = world.start_broadcast(flat := torch.empty(sum(sizes), dtype=first.dtype, device=world.device), source)

        def finish() -> None:
            wait()
            if is_backup:
                world.wait_for_nccl()
            for each, part in zip(weights, flat.split(sizes), strict=True):
                each.copy_(part.view(each.shape))

        return finish
