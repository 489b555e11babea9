"""Finding or starting this process's job.

As under "ddp", every rank runs the whole script, so a second Trainer finds the ranks already there.
That, like torch's default group, is a fact about the process, and this module holds it.
"""

import errno
import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from lightning_hetero.base.log import logger
from lightning_hetero.control import network
from lightning_hetero.control.children import Children
from lightning_hetero.control.command import current_command
from lightning_hetero.control.secret import TOKEN, token
from lightning_hetero.devices import threads
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import store
from lightning_hetero.launchers.environment import LaunchEnv
from lightning_hetero.launchers.job import Job
from lightning_hetero.launchers.rendezvous import Coordinator
from lightning_hetero.launchers.store import StoreConnection

_PARENT = "HETERO_PARENT"
_NO_ROUTE = 60.0  # Seconds for rank 0's machine to answer at all.

_jobs: list[Job] = []
coordinators: list[Coordinator] = []
"""Under `hetero launch --coordinator`, the one that it names."""


def has_job() -> bool:
    """Whether this process belongs to a job, or we have started it to."""
    return bool(_jobs or coordinators) or _PARENT in os.environ


def is_rank() -> bool:
    return has_job() or dist.is_initialized()


def role_for(kinds: Sequence[str], launch_env: LaunchEnv | None) -> RankInfo:
    """This process's numbers under a new Trainer. It blocks if the nodes must meet to learn them.

    Args:
        kinds: The kind of each device that the Trainer names.
        launch_env: Given if another launcher started every rank.
    """
    if _PARENT in os.environ:
        return RankInfo(*json.loads(os.environ[_PARENT])["role"])
    if coordinators or (not _jobs and launch_env and launch_env.size is None):
        current_job(kinds, launch_env)
    if _jobs:
        is_other = _jobs[0].local and _jobs[0].starting_size != len(kinds)
        return _jobs[0].role._replace(size=len(kinds)) if is_other else _jobs[0].role
    if launch_env and launch_env.size:
        return RankInfo(launch_env.rank, launch_env.size, launch_env.local_rank, launch_env.node)
    return RankInfo(0, len(kinds), 0, 0)


def starting_size(role: RankInfo) -> int:
    """The ranks that there were before any retired."""
    return _jobs[0].starting_size if _jobs and _jobs[0].role == role else role.size


def current_job(kinds: Sequence[str], launch_env: LaunchEnv | None) -> Job | None:
    """The job that this process belongs to, started now if need be. ``None`` for one rank."""
    if _jobs and _jobs[0].children and _is_new_hydra_job(_jobs[0].children):
        if cause := _jobs.pop().close():
            logger.warning(f"in the job before this one, {cause}")
        launch_env = None
    if not _jobs and (job := _new_job(kinds, launch_env)):
        _jobs.append(job)
    if _jobs and not _jobs[0].local:
        return _jobs[0]
    size = launch_env.size if launch_env and not _jobs else len(kinds)
    present = _jobs[0].starting_size if _jobs else dist.get_world_size() if dist.is_initialized() else 1
    if present != size:
        raise RuntimeError(
            f"This process is one of {present} ranks, so it cannot run a 'hetero' Trainer of {size}. "
            "Keep `devices` the same throughout a script, or use strategy='auto' for work on one device."
        )
    return _jobs[0] if _jobs else None


def _new_job(kinds: Sequence[str], launch_env: LaunchEnv | None) -> Job | None:
    if _PARENT in os.environ:
        return _join_parent()
    if coordinators:
        return _lead_node(kinds)
    if (launch_env.size if launch_env else len(kinds)) == 1:
        return None
    if dist.is_initialized():
        rank = dist.get_rank()
        local_rank, node, view = (
            (launch_env.local_rank, launch_env.node, launch_env.view) if launch_env else (rank, 0, "")
        )
        role, address = RankInfo(rank, dist.get_world_size(), local_rank, node), os.environ.get("MASTER_ADDR", "")
        return Job(StoreConnection(dist.distributed_c10d._get_default_store(), address, 0), role, view=view)
    if launch_env:
        return _join_outside(launch_env)
    return _start_children(store.serve(encrypted=False), RankInfo(0, len(kinds), 0, 0), kinds)


def _is_new_hydra_job(children: Children) -> bool:
    return "hydra" in sys.modules and (command := current_command()).cwd is not None and command != children.command


def _lead_node(kinds: Sequence[str]) -> Job:
    connection, prefix, node, counts = coordinators[0].meet(len(kinds))
    if node:
        logger.warning(f"this is node {node} of {len(counts)}. Progress is shown on node 0.")
    return _start_children(connection, RankInfo(sum(counts[:node]), sum(counts), 0, node), kinds, prefix)


def _start_children(
    connection: StoreConnection, role: RankInfo, kinds: Sequence[str], prefix: str | None = None
) -> Job:
    """With a ``prefix``, the store is a coordinator's, and has other nodes too."""
    address, port = connection.address, connection.port
    budgets = threads.budgets(kinds, threads.usable_cores())
    wanted = {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "NODE_RANK": str(role.node),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(role.size),
        TOKEN: secrets.token_hex(32),
    }
    unset = {name: value for name, value in wanted.items() if name not in os.environ}
    sets_threads = "OMP_NUM_THREADS" not in os.environ
    environments = {}
    for local_rank in range(1, len(kinds)):
        theirs = role._replace(rank=role.rank + local_rank, local_rank=local_rank)
        own = environments[theirs.rank] = unset | {"LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(role.size)}
        own[_PARENT] = json.dumps({"role": theirs, "address": address, "port": port, "prefix": prefix})
        if sets_threads:
            own |= threads.variables(budgets[local_rank])
    if sets_threads:
        unset |= threads.variables(budgets[0])
        torch.set_num_threads(budgets[0])
    job = Job(connection, role, Children(current_command(), environments), local=not prefix)
    job.export(unset)
    return job


def _join_parent() -> Job:
    # Taken out of the environment, so that programs which this rank starts do not try to join.
    told = json.loads(os.environ.pop(_PARENT))
    role, prefix = RankInfo(*told["role"]), told["prefix"]
    try:
        connection = store.reach(
            [told["address"]], told["port"], "rank 0", encrypted=bool(prefix), refused_timeout=0, silent_timeout=10
        )
    except (network.Unreachable, dist.DistError):
        raise SystemExit(f"hetero: rank {role.rank} is stopping: rank 0 has gone.") from None
    return Job(connection.under(prefix) if prefix else connection, role, local=not prefix, has_parent=True)


def _join_outside(launch_env: LaunchEnv) -> Job:
    connection = _outside_store(launch_env)
    if connection.store.add(f"hetero/claimed/{launch_env.rank}", 1) > 1:
        raise RuntimeError(_port_taken(launch_env))
    size = launch_env.size or _count_ranks(connection.store, launch_env)
    job = Job(connection, RankInfo(launch_env.rank, size, launch_env.local_rank, launch_env.node), view=launch_env.view)
    job.export({"MASTER_ADDR": connection.address, "MASTER_PORT": str(launch_env.port)})
    return job


def _outside_store(launch_env: LaunchEnv) -> StoreConnection:
    """Rank 0 serves it, and the other ranks block until they have reached it."""
    on_loopback = launch_env.hosts in [(network.LOOPBACK,), ("localhost",)] and TOKEN not in os.environ
    encrypted = not (launch_env.one_machine or on_loopback)
    hosts, port = launch_env.hosts if encrypted else (network.LOOPBACK,), launch_env.port
    if not hosts or not (launch_env.size or (launch_env.nodes and launch_env.local_size)):
        missing = "where rank 0 is" if launch_env.size else "how many ranks there are, and where rank 0 is"
        wanted = "MASTER_ADDR" if launch_env.size else "WORLD_SIZE and MASTER_ADDR"
        raise ValueError(
            f"{launch_env.launcher} does not say {missing}. Set {wanted} for every rank, or install mpi4py."
        )
    if launch_env.rank == 0:
        if "MASTER_ADDR" not in os.environ and not any(map(network.is_here, hosts)):
            raise ValueError(
                f"The other ranks are looking for rank 0 at {', '.join(hosts)}, but it runs on {socket.gethostname()}. "
                f"Set MASTER_ADDR={network.candidates(hosts[0])[0]} for every rank."
            )
        try:
            served = store.serve(0 if _is_served() else port, encrypted=encrypted)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise RuntimeError(_port_taken(launch_env)) from None
        if _is_served():
            _announce_port(served.port, launch_env)
        return served._replace(address=hosts[0])
    if encrypted:
        token()  # Without one, the error comes now and not after the wait.
    return _reach_first(hosts, _ask_port(launch_env) if _is_served() else port, encrypted)


def _reach_first(hosts: Sequence[str], port: int, encrypted: bool) -> StoreConnection:
    try:
        refused_timeout = network.START_UP.seconds
        return store.reach(
            hosts, port, "rank 0", encrypted=encrypted, refused_timeout=refused_timeout, silent_timeout=_NO_ROUTE
        )
    except network.Unreachable as error:
        raise network.Unreachable(f"{error} Set MASTER_ADDR to an address of rank 0's machine.") from None


def _ask_port(launch_env: LaunchEnv) -> int:
    """Learn the port of rank 0's store. torchrun's own store admits anyone, so nothing else goes through it.

    It also outlives a restart of the ranks, so each rank asks under a new key.
    """
    board, key = _reach_first(launch_env.hosts, launch_env.port, encrypted=False).store, secrets.token_hex(8)
    board.set(f"hetero/asking/{launch_env.rank}", key)
    port, answerer = json.loads(board.get(f"hetero/answer/{key}"))
    board.set(f"hetero/told/{answerer}/{launch_env.rank}", "")
    return int(port)


def _announce_port(port: int, launch_env: LaunchEnv) -> None:
    """On rank 0, answer `_ask_port` until every rank has asked."""
    board, own = _reach_first(launch_env.hosts, launch_env.port, encrypted=False).store, secrets.token_hex(8)
    deadline, untold = time.monotonic() + network.START_UP.seconds, list(range(1, launch_env.size or 1))
    while untold := [rank for rank in untold if not board.check([f"hetero/told/{own}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {untold[0]} did not reach the Trainer within {network.START_UP}.")
        for key in (f"hetero/asking/{rank}" for rank in untold):
            if board.check([key]):
                board.set(f"hetero/answer/{board.get(key).decode()}", json.dumps([port, own]))
        time.sleep(0.02)


def _is_served() -> bool:
    """Whether torchrun holds MASTER_PORT, with a store of its own."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _port_taken(launch_env: LaunchEnv) -> str:
    return f"Port {launch_env.port} of rank 0's machine is in use by another job or program. Set another MASTER_PORT."


def _count_ranks(shared: dist.Store, launch_env: LaunchEnv) -> int:
    assert launch_env.nodes is not None
    keys = [f"hetero/count/{node}" for node in range(launch_env.nodes)]
    shared.set(keys[launch_env.node or 0], str(launch_env.local_size))
    try:
        shared.wait(keys, network.START_UP / 6)
    except dist.DistError:
        raise TimeoutError(
            f"Not all {launch_env.nodes} nodes of PBS_NODEFILE have come. To run on a part of them, set WORLD_SIZE."
        ) from None
    return sum(map(int, shared.multi_get(keys)))
