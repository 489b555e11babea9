"""Timing the links between ranks."""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from lightning_hetero.comm.world import World

_PROBE = 1 << 20  # Bytes. Larger sums are worked out from this one.


def time_links(world: World, ranks: Sequence[int], payload: int) -> dict[int, float]:
    """Each of ``ranks``' seconds to sum ``payload`` bytes with its best partner. Called on all ranks.

    The partners are the first two, so that one weak link among those does not make all look weak.
    """
    times: list[float] = []
    for pair in sorted({tuple(sorted((hub, rank))) for hub in ranks[:2] for rank in ranks if rank != hub}):
        world.channel.exchange("timing the links", None)
        if (group := world.among(list(pair))) is not None:
            size = max(min(payload, _PROBE), 4)
            _, small, large = (_time_sum(group, count) for count in (size // 4, 1, size // 4))
            times.append(small + max(large - small, 0) * payload / size)
            dist.barrier(group)
            dist.destroy_process_group(group)
    everyone = world.channel.exchange("timing the links", times)
    return {rank: min(everyone[rank]) for rank in ranks}


def _time_sum(group: dist.ProcessGroup, count: int) -> float:
    values = torch.zeros(count, dtype=torch.float32, device="cpu")
    dist.barrier(group)
    started = time.perf_counter()
    dist.all_reduce(values, group=group)
    return time.perf_counter() - started
