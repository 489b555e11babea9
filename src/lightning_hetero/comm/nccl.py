"""What NCCL needs of a process: a matching release, the same on every rank, and an abort that cannot deadlock."""

import os

import torch
import torch.distributed as dist


def release() -> str:
    """Name this process's NCCL, or return "" if it has none. Ranks connect only if their names are equal."""
    if not dist.is_nccl_available():
        return ""
    version = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{'RCCL' if torch.version.hip else 'NCCL'} {version}"


def disable_watchdog() -> None:
    """Keep torch's watchdog from acting on a lost rank. Groups read these variables as they are made."""
    # It would end the process before a checkpoint is saved. torchrun asks for that, whatever the user wants.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    # Its thread would poll the store, which is written in Python, for as long as the process lives.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    # It sleeps for four times this, by default 60 s, after each failed collective. Closing a group waits for that.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "25")


def abort_all() -> None:
    """End every queued collective of this process's NCCL groups, which leaves garbage in their tensors.

    An abort waits for the device, and so for other groups' collectives. So all are aborted in one NCCL group call,
    the latest first, as torch does. torch's own function also forgets the groups, which another thread may be using.
    """
    groups = [group for group, (name, _) in list(dist.distributed_c10d._world.pg_map.items()) if name == "nccl"]
    if groups:
        backend = groups[0]._get_backend(torch.device("cuda"))
        backend._group_start()  # type: ignore[attr-defined]
        try:
            for group in reversed(groups):
                group.abort()
        finally:
            backend._group_end()  # type: ignore[attr-defined]
