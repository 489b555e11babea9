"""This process's place among the ranks, which outlives any one Trainer.

As under "ddp", every rank runs the whole script, so a second Trainer finds the ranks already there.
That, like torch's default group, is a fact about the process, and `current_job` holds it.
"""

import atexit
import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from lightning_hetero.launch.children import Children
from lightning_hetero.launch.command import current_command
from lightning_hetero.launch.watch import Watch

_PORT = "HETERO_STORE_PORT"
_LOOPBACK = "127.0.0.1"
_START_UP = timedelta(minutes=30)


class Job:
    """The ranks that this process trains with."""

    def __init__(self, store: dist.Store, rank: int, size: int, children: Children | None = None) -> None:
        self.rank, self.size, self.children = rank, size, children
        self.watch = Watch(store, rank, size, children)
        self.exported: list[str] = []
        self._store = store
        self._groups_made = 0
        atexit.register(self._at_exit)

    def meet(self, backend: str, device: torch.device, timeout: timedelta) -> None:
        """Block until every rank has reached this run, and make the default group if there is none."""
        self.watch.begin(max(timeout, _START_UP).total_seconds())
        if not dist.is_initialized():
            self._groups_made += 1
            dist.init_process_group(
                backend,
                store=dist.PrefixStore(f"group{self._groups_made}", self._store),
                rank=self.rank,
                world_size=self.size,
                timeout=max(timeout, timedelta(seconds=10)),
                device_id=device if backend == "nccl" else None,
            )

    def close(self) -> str | None:
        """Wait for the ranks that this process started, and return the cause if one failed."""
        atexit.unregister(self._at_exit)
        failed = hasattr(sys, "last_value") or self.watch.cause is not None
        try:
            if self.children:
                self.watch.announce_exit()
            if not failed and dist.is_initialized():
                dist.destroy_process_group()
            # After a failure the others get a moment to print their own errors.
            deadline = time.monotonic() + (2 if failed else float("inf"))
            while self.children and self.children.running() and time.monotonic() < deadline:
                time.sleep(0.02)
            return self.watch.cause if self.children else None
        finally:
            self.watch.close()
            if self.children:
                self.children.kill()
            for name in self.exported:
                os.environ.pop(name, None)

    def _at_exit(self) -> None:
        cause = self.close()
        if cause and self.children and not self.watch.reported and not hasattr(sys, "last_value"):
            codes = [code for code in self.children.exit_codes().values() if code > 0]
            print(f"hetero: {cause}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(codes[0] if codes else 1)


_jobs: list[Job] = []


def current_job(size: int, started_outside: bool, join_outside: Callable[[], None]) -> Job | None:
    """The job of ``size`` ranks that this process belongs to, started now if need be. None for one rank.

    Args:
        started_outside: Whether a launcher such as torchrun started every rank.
        join_outside: Makes the default group as that launcher directs.
    """
    if _jobs and _jobs[0].children and _is_new_hydra_job(_jobs[0].children):
        if cause := _jobs.pop().close():
            print(f"hetero: in the job before this one, {cause}", file=sys.stderr)
        started_outside = False
    if not _jobs and _PORT in os.environ:
        _jobs.append(_join_parent())
    if not _jobs and size > 1:
        outside = started_outside or dist.is_initialized()
        _jobs.append(_join_outside(join_outside) if outside else _start_children(size))
    present = _jobs[0].size if _jobs else dist.get_world_size() if dist.is_initialized() else 1
    if present != size:
        raise RuntimeError(
            f"This process is one of {present} ranks, so it cannot run a 'hetero' Trainer of {size}. "
            "Keep `devices` the same throughout a script, or use strategy='auto' for work on one device."
        )
    return _jobs[0] if _jobs else None


def _is_new_hydra_job(children: Children) -> bool:
    return "hydra" in sys.modules and (command := current_command()).cwd is not None and command != children.command


def _start_children(size: int) -> Job:
    command = current_command()
    # TCPStore would listen on every interface, whatever host it is given, if it made the socket itself.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    wanted = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "NODE_RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": str(max(1, _cores() // size)),
    }
    exported = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(exported)
    if "OMP_NUM_THREADS" in exported:
        torch.set_num_threads(int(exported["OMP_NUM_THREADS"]))
    job = Job(store, 0, size, Children(command, size, {_PORT: str(port), "WORLD_SIZE": str(size)}))
    job.exported = list(exported)
    return job


def _join_parent() -> Job:
    # Taken out of the environment, so that programs which this rank starts do not try to join.
    port = int(os.environ.pop(_PORT))
    rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        store = dist.TCPStore(_LOOPBACK, port, timeout=timedelta(seconds=10))
    except dist.DistError:
        raise SystemExit(f"hetero: rank {rank} is stopping: rank 0 has gone.") from None
    store.set_timeout(_START_UP)
    return Job(store, rank, size)


def _join_outside(join: Callable[[], None]) -> Job:
    join()
    return Job(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
