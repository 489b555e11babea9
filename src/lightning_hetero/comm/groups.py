"""Making process groups that a `GroupAborter` can abort. Each function is called on all ranks, and blocks."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm import nccl
from lightning_hetero.comm.abort import GroupAborter


def open_default_group(
    backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta, aborter: GroupAborter
) -> None:
    """Make the default group.

    No ``device_id`` is given. With one, the ranks that a Gloo subgroup leaves out would wait for the others in NCCL.
    """

    def make(limit: timedelta) -> dist.ProcessGroup | None:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        return dist.group.WORLD

    if dist.is_nccl_available():
        nccl.disable_watchdog()
    _open(make, backend, max(timeout, timedelta(seconds=10)), aborter)


def new_group(
    ranks: list[int] | None, timeout: timedelta, backend: str | None, aborter: GroupAborter
) -> dist.ProcessGroup | None:
    """Make a group of ``ranks``, or of all. The other ranks get ``None``."""

    def make(limit: timedelta) -> dist.ProcessGroup | None:
        group: dist.ProcessGroup = dist.new_group(ranks, limit, backend)
        return group if ranks is None or dist.get_rank() in ranks else None

    return _open(make, backend, timeout, aborter)


def _open(
    make: Callable[[timedelta], dist.ProcessGroup | None],
    backend: str | None,
    timeout: timedelta,
    aborter: GroupAborter,
) -> dist.ProcessGroup | None:
    if backend != "gloo":
        return make(timeout)
    # Gloo waits five times its timeout for a rank that dies just before it connects, so it starts with a short one.
    # Before torch 2.9, a group would keep that one.
    limit = timedelta(seconds=timeouts().gloo_connect / 5) if torch.__version__ >= "2.9" else timeout
    if group := aborter.track_gloo(lambda: make(limit)):
        # The private name is deprecated in the releases that have the public one.
        (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)
    return group
