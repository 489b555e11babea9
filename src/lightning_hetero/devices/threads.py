"""Dividing a machine's cores between its ranks."""

import math
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_FEEDERS = 2  # Cores for a GPU: one to launch its kernels, one for loading and communication.
_BUDGET = "HETERO_THREADS"  # The count that we last gave this process. Any other is the user's choice.


def budgets(kinds: Sequence[str], cores: int, loader_workers: int = 0) -> list[int]:
    """Threads for each rank. They total no more than ``cores``, unless there are more ranks than that.

    Args:
        loader_workers: Those of the GPU ranks. CPU ranks leave a core for each, since a starved GPU costs more.
    """
    cpus = kinds.count("cpu")
    gpus = len(kinds) - cpus
    if not cpus:
        return [max(1, cores // gpus)] * gpus
    feeders = _FEEDERS if cores >= _FEEDERS * gpus + cpus else 1
    left = cores - feeders * gpus - loader_workers
    return [max(1, left // cpus) if kind == "cpu" else feeders for kind in kinds]


def variables(budget: int) -> dict[str, str]:
    """The environment that starts a process on ``budget`` threads."""
    return dict.fromkeys(("OMP_NUM_THREADS", _BUDGET), str(budget))


def change_budget(budget: int) -> None:
    """Have this process use ``budget`` threads, unless the user has chosen its count."""
    if os.environ.get(_BUDGET) == str(torch.get_num_threads()):
        torch.set_num_threads(budget)
        os.environ[_BUDGET] = str(budget)


def usable_cores() -> int:
    """The physical cores, or fewer where an affinity mask or a container's quota allows fewer."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        # Work is cut into equal parts, so one on an efficiency core would hold up the others.
        return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
