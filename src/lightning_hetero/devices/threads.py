"""Thread counts that divide a node's cores between its ranks."""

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

_CORES_PER_GPU = 2  # One launches the GPU's kernels, and one serves loading and communication.
_BUDGET_VARIABLE = "HETERO_THREADS"  # It holds the count that this package last set. Any other count is the user's.


def budgets(kinds: Sequence[str], cores: int, loader_workers: int = 0) -> list[int]:
    """Return each rank's thread count. The counts total at most ``cores``, unless there are more ranks than that.

    Args:
        loader_workers: The GPU ranks' loader workers. CPU ranks leave a core for each, since a starved GPU costs more.
    """
    cpus = kinds.count("cpu")
    gpus = len(kinds) - cpus
    if not cpus:
        return [max(1, cores // gpus)] * gpus
    per_gpu = _CORES_PER_GPU if cores >= _CORES_PER_GPU * gpus + cpus else 1
    left = cores - per_gpu * gpus - loader_workers
    return [max(1, left // cpus) if kind == "cpu" else per_gpu for kind in kinds]


def variables(budget: int) -> dict[str, str]:
    """Return the environment variables that start a process with ``budget`` threads."""
    return dict.fromkeys(("OMP_NUM_THREADS", _BUDGET_VARIABLE), str(budget))


def change_budget(budget: int) -> None:
    """Have this process use ``budget`` threads, unless the user has chosen its count."""
    if os.environ.get(_BUDGET_VARIABLE) == str(torch.get_num_threads()):
        torch.set_num_threads(budget)
        os.environ[_BUDGET_VARIABLE] = str(budget)


def usable_cores() -> int:
    """Return the number of physical cores, or fewer if an affinity mask or a container's quota allows fewer."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        # Threads get equal parts of the work, so one on an efficiency core would delay the others.
        return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
