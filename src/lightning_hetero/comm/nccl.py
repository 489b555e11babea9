"""Helpers that name this process's NCCL release, turn off torch's NCCL watchdog, and abort NCCL groups."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist


def release() -> str:
    """Return this process's NCCL release, or "" if it has none. Ranks can connect only if their releases are equal."""
    if not dist.is_nccl_available():
        return ""
    version = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{'RCCL' if torch.version.hip else 'NCCL'} {version}"


def disable_watchdog() -> None:
    """Keep torch's watchdog from acting on a lost rank. Call this before creating groups, which read the settings."""
    # The watchdog would end the process before a checkpoint is saved. torchrun turns that on by itself.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    # The watchdog's thread would poll the store, which is written in Python, for as long as the process lives.
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    # After a failed collective the watchdog sleeps four times this long (60 s by default), which delays closing.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "25")


def abort(candidates: Sequence[dist.ProcessGroup]) -> None:
    """End every queued collective of the NCCL groups among ``candidates``, which leaves garbage in their tensors.

    An abort waits for the device, and so for other groups' collectives. So all are aborted in one NCCL group call,
    the latest first, as torch does. torch's own function also forgets the groups, which another thread may be using.
    """
    known = dict(dist.distributed_c10d._world.pg_map)
    groups = [group for group in candidates if group in known and known[group][0] == "nccl"]
    if groups:
        backend = groups[0]._get_backend(torch.device("cuda"))
        backend._group_start()  # type: ignore[attr-defined]
        try:
            for group in reversed(groups):
                group.abort()
        finally:
            backend._group_end()  # type: ignore[attr-defined]
