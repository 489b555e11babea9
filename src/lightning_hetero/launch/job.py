"""This process's place among the ranks, which outlives any one Trainer.

As under "ddp", every rank runs the whole script, so a second Trainer finds the ranks already there.
That, like torch's default group, is a fact about the process, and `current_job` holds it.
"""

import atexit
import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_hetero.comm.backends import Place
from lightning_hetero.comm.bridge import TOKEN
from lightning_hetero.devices import threads
from lightning_hetero.launch.children import Children
from lightning_hetero.launch.command import current_command
from lightning_hetero.launch.watch import Watch

_PORT = "HETERO_STORE_PORT"
_LOOPBACK = "127.0.0.1"
_START_UP = timedelta(minutes=30)
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_ON_LOOPBACK = {"MASTER_ADDR": _LOOPBACK, "GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


class Outside(NamedTuple):
    """What a launcher such as torchrun has told this process."""

    address: str
    port: int
    rank: int
    one_machine: bool


class Job:
    """The ranks that this process trains with."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, children: Children | None = None, outside: bool = False
    ) -> None:
        self.rank, self.size, self.children = rank, size, children
        self.watch = Watch(store, rank, size, children, outside)
        self.exported: list[str] = []
        self._store = store
        self._groups_made = 0
        self._group: dist.ProcessGroup | None = None
        atexit.register(self._at_exit)

    def meet(self, own: Place, timeout: timedelta) -> list[Place]:
        """Block until every rank has reached this run, and return where each one is."""
        notes = self.watch.begin(max(timeout, _START_UP).total_seconds(), json.dumps(own))
        return [Place(*json.loads(note)) for note in notes]

    def connect(self, backend: str, device: torch.device, timeout: timedelta) -> None:
        """Make the default group on all ranks together, unless the script has made its own."""
        if self._group is not None and self._group is dist.group.WORLD and dist.get_backend() != backend:
            dist.destroy_process_group()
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
            self._group = dist.group.WORLD

    def close(self) -> str | None:
        """Wait for the ranks that this process started, and return the cause if one failed."""
        atexit.unregister(self._at_exit)
        failed = hasattr(sys, "last_value") or self.watch.cause is not None
        try:
            if self.children:
                self.watch.announce_exit()
            self._group = None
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


def current_job(size: int, kinds: Sequence[str], outside: Outside | None) -> Job | None:
    """The job of ``size`` ranks that this process belongs to, started now if need be. None for one rank.

    Args:
        kinds: The kind of device of each rank on this machine.
        outside: Given if another launcher started every rank.
    """
    if _jobs and _jobs[0].children and _is_new_hydra_job(_jobs[0].children):
        if cause := _jobs.pop().close():
            print(f"hetero: in the job before this one, {cause}", file=sys.stderr)
        outside = None
    if not _jobs and _PORT in os.environ:
        _jobs.append(_join_parent())
    if not _jobs and size > 1 and dist.is_initialized():
        _jobs.append(
            Job(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size(), outside=True)
        )
    if not _jobs and size > 1:
        _jobs.append(_join_outside(outside, size) if outside else _start_children(kinds))
    present = _jobs[0].size if _jobs else dist.get_world_size() if dist.is_initialized() else 1
    if present != size:
        raise RuntimeError(
            f"This process is one of {present} ranks, so it cannot run a 'hetero' Trainer of {size}. "
            "Keep `devices` the same throughout a script, or use strategy='auto' for work on one device."
        )
    return _jobs[0] if _jobs else None


def _is_new_hydra_job(children: Children) -> bool:
    return "hydra" in sys.modules and (command := current_command()).cwd is not None and command != children.command


def _start_children(kinds: Sequence[str]) -> Job:
    command, size = current_command(), len(kinds)
    store, port = _serve_store(_LOOPBACK, 0)
    budgets = threads.budgets(kinds, threads.usable_cores())
    wanted = {
        "MASTER_PORT": str(port),
        "NODE_RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(size),
        "OMP_NUM_THREADS": str(budgets[0]),
        TOKEN: secrets.token_hex(32),
        **_ON_LOOPBACK,
    }
    exported = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(exported)
    environments = [{_PORT: str(port), "WORLD_SIZE": str(size)} for _ in range(1, size)]
    if "OMP_NUM_THREADS" in exported:
        torch.set_num_threads(budgets[0])
        for environment, budget in zip(environments, budgets[1:], strict=True):
            environment["OMP_NUM_THREADS"] = str(budget)
    job = Job(store, 0, size, Children(command, environments))
    job.exported = list(exported)
    return job


def _serve_store(address: str, port: int) -> tuple[dist.Store, int]:
    # TCPStore would listen on every interface, whatever host it is given, if it made the socket itself.
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, port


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


def _join_outside(outside: Outside, size: int) -> Job:
    os.environ.update(MASTER_ADDR=outside.address, MASTER_PORT=str(outside.port))
    if outside.one_machine:
        os.environ.update({name: value for name, value in _ON_LOOPBACK.items() if name not in os.environ})
    store: dist.Store
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun serves the store, and keeps it when it restarts the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"hetero{attempt}", dist.TCPStore(outside.address, outside.port, timeout=_START_UP))
    elif outside.rank == 0:
        store, _ = _serve_store(_LOOPBACK if outside.one_machine else "", outside.port)
    else:
        store = dist.TCPStore(_LOOPBACK if outside.one_machine else outside.address, outside.port, timeout=_START_UP)
    return Job(store, outside.rank, size, outside=True)
