"""The settings that say which Ray cluster to use, and which workers to start on it."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from lightning_hetero.devices import KINDS


class RayConfig:
    """The checked arguments of a `RayCluster`."""

    def __init__(
        self,
        address: str = "auto",
        *,
        workers: int | dict[str, int] | None = None,
        cpus_per_worker: float | None = None,
        gpus_per_worker: float = 1,
        min_workers: int = 1,
        placement_timeout: float = 120,
        runtime_env: dict[str, Any] | None = None,
    ) -> None:
        """Describe a Ray cluster to train on. Nothing is contacted until a Trainer runs.

        Args:
            address: "auto" for the cluster that this machine belongs to, "host:port", "ray://host:port" from a
                machine outside it, or "local" for a private Ray. If this process has called ``ray.init``, that
                connection is used.
            workers: How many of each kind, such as ``{"cuda": 2, "mps": 1, "cpu": 1}``, or a count, which takes
                the fastest kinds first. By default one for each GPU, and one on each node without any.
            cpus_per_worker: The CPUs that each worker reserves. A node without GPUs then gets as many workers
                as fit. By default a node's workers divide its CPUs.
            gpus_per_worker: What a GPU worker reserves. Below 1, workers share a GPU.
            min_workers: The fewest workers to train with. A fit that is left with fewer saves a checkpoint and stops.
            placement_timeout: Seconds to wait for the workers' resources.
            runtime_env: Ray's description of the workers' packages, files and variables.
        """
        if not isinstance(address, str) or not re.fullmatch(r"auto|local|ray://\S+|[^\s/]+:\d+", address):
            raise ValueError(
                f"address must be 'auto', 'local', 'host:port' or 'ray://host:port', but it is {address!r}."
            )
        counts = list(workers.values()) if isinstance(workers, Mapping) else [1 if workers is None else workers]
        known = not isinstance(workers, Mapping) or workers.keys() <= KINDS.keys()
        if not (known and all(type(count) is int and count >= 0 for count in counts) and any(counts)):
            raise ValueError(
                f"workers must be a count, or counts of {', '.join(KINDS)} such as {{'cuda': 2, 'cpu': 1}}, and "
                f"ask for at least one, but it is {workers!r}."
            )
        _check_positive("cpus_per_worker", 1 if cpus_per_worker is None else cpus_per_worker, whole_above_one=True)
        _check_positive("gpus_per_worker", gpus_per_worker, whole_above_one=True)
        _check_positive("placement_timeout", placement_timeout, whole_above_one=False)
        if type(min_workers) is not int or min_workers < 1:
            raise ValueError(f"min_workers must be a whole number, 1 or more, but it is {min_workers!r}.")
        if workers is not None and min_workers > sum(counts):
            raise ValueError(f"min_workers is {min_workers}, but workers asks for only {sum(counts)}. Raise that.")
        if runtime_env is not None and not isinstance(runtime_env, Mapping):
            raise ValueError(f"runtime_env must be a dict, such as {{'pip': ['einops']}}, but it is {runtime_env!r}.")
        self.address, self.workers = address, workers
        self.cpus_per_worker, self.gpus_per_worker = cpus_per_worker, gpus_per_worker
        self.min_workers, self.placement_timeout, self.runtime_env = min_workers, placement_timeout, runtime_env
        self._hosts: list[str] | None = None
        """The only nodes to use, from the command's --hosts."""


def _check_positive(name: str, value: Any, whole_above_one: bool) -> None:
    positive = isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf
    if not positive or (whole_above_one and value > 1 and value % 1):
        kind = "a whole number, or a fraction below 1" if whole_above_one else "a number of seconds"
        raise ValueError(f"{name} must be {kind}, and above 0, but it is {value!r}.")
