"""Measurement of the speed of the links between ranks."""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from lightning_hetero.comm.world import World

_PROBE_BYTES = 1 << 20  # The time of a larger all-reduce is extrapolated from one of this size.


def time_links(world: World, ranks: Sequence[int], payload: int) -> dict[int, float]:
    """Return for each of ``ranks`` the seconds that an all-reduce of ``payload`` bytes takes with its fastest partner.

    All ranks call it, and it blocks until all pairs have been timed. Each rank is paired with the first two of
    ``ranks``, so that a slow link on one of those does not make all ranks look slow.
    """
    times: list[float] = []
    for pair in sorted({tuple(sorted((partner, rank))) for partner in ranks[:2] for rank in ranks if rank != partner}):
        world.channel.exchange("timing the links", None)
        if (group := world.new_subgroup(list(pair))) is not None:
            size = max(min(payload, _PROBE_BYTES), 4)
            _, small, large = (_time_all_reduce(group, count) for count in (size // 4, 1, size // 4))
            times.append(small + max(large - small, 0) * payload / size)
            dist.barrier(group)
            dist.destroy_process_group(group)
    everyone = world.channel.exchange("timing the links", times)
    return {rank: min(everyone[rank]) for rank in ranks}


def _time_all_reduce(group: dist.ProcessGroup, count: int) -> float:
    values = torch.zeros(count, dtype=torch.float32, device="cpu")
    dist.barrier(group)
    started = time.perf_counter()
    dist.all_reduce(values, group=group)
    return time.perf_counter() - started
