"""Dividing a machine's cores between its ranks."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_FEEDERS = 2  # Cores for a GPU: one to launch its kernels, one for loading and communication.


def budgets(kinds: Sequence[str], cores: int) -> list[int]:
    """Threads for each rank. They total no more than ``cores``, unless there are more ranks than that."""
    cpus = kinds.count("cpu")
    gpus = len(kinds) - cpus
    if not cpus:
        return [max(1, cores // gpus)] * gpus
    feeders = _FEEDERS if cores >= _FEEDERS * gpus + cpus else 1
    return [max(1, (cores - feeders * gpus) // cpus) if kind == "cpu" else feeders for kind in kinds]


def usable_cores() -> int:
    """The physical cores, or fewer where an affinity mask or a container's quota allows fewer."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
