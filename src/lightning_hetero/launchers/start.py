"""Finds or starts the job that this process belongs to.

As under "ddp", every rank runs the whole script, so a second Trainer finds the ranks already there.
The job therefore belongs to the process, as torch's default group does, and this module holds it.
"""

import json
import os
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.distributed as dist

from lightning_hetero.base.log import logger
from lightning_hetero.control.client import ControlClient, inherited_socket
from lightning_hetero.control.secret import TOKEN
from lightning_hetero.control.wire import Frame
from lightning_hetero.devices import threads
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import coordinator_link, external
from lightning_hetero.launchers.command import current_command
from lightning_hetero.launchers.coordinator_link import CoordinatorLink
from lightning_hetero.launchers.environment import LaunchEnv
from lightning_hetero.launchers.job import Job
from lightning_hetero.launchers.local_ranks import LocalRanks
from lightning_hetero.launchers.rendezvous import NodeRendezvous

_PARENT = "HETERO_PARENT"

_jobs: list[Job] = []
coordinators: list[NodeRendezvous] = []
"""The rendezvous that `hetero launch --coordinator` has named, if any."""


def has_job() -> bool:
    """Return whether this process belongs to a job, or was started to join one."""
    return bool(_jobs or coordinators) or _PARENT in os.environ


def is_rank() -> bool:
    return has_job() or dist.is_initialized()


def wait_for_survivors() -> int | None:
    """If the job has lost ranks, block until the script has ended on the other live nodes, and return an exit code."""
    if _jobs and _jobs[0].detector.losses:
        with suppress(ConnectionError):
            return int(_jobs[0].client.request(Frame("wait_for_nodes")).fields["result"])
    return None


def role_for(kinds: Sequence[str], launch_env: LaunchEnv | None) -> RankInfo:
    """Return this process's rank numbers under a new Trainer. Block if all nodes must meet to learn them.

    Args:
        kinds: The kind of each device that the Trainer names.
        launch_env: The launcher's variables, if another launcher started every rank.
    """
    if _PARENT in os.environ:
        return RankInfo(*json.loads(os.environ[_PARENT])["role"])
    if coordinators or (not _jobs and launch_env and launch_env.size is None):
        current_job(kinds, launch_env)
    if _jobs:
        is_other = _jobs[0].local and _jobs[0].role.size != len(kinds)
        return _jobs[0].role._replace(size=len(kinds)) if is_other else _jobs[0].role
    if launch_env and launch_env.size:
        return RankInfo(launch_env.rank, launch_env.size, launch_env.local_rank, launch_env.node)
    return RankInfo(0, len(kinds), 0, 0)


def current_job(kinds: Sequence[str], launch_env: LaunchEnv | None) -> Job | None:
    """Return this process's job, or ``None`` for a single rank. All ranks call it, and the first call may block."""
    if _jobs and _jobs[0].local_ranks and _is_new_hydra_job(_jobs[0].local_ranks):
        if cause := _jobs.pop().close():
            logger.warning(f"in the job before this one, {cause}")
        launch_env = None
    if not _jobs and (job := _new_job(kinds, launch_env)):
        _jobs.append(job)
    if _jobs and not _jobs[0].local:
        return _jobs[0]
    size = launch_env.size if launch_env and not _jobs else len(kinds)
    present = _jobs[0].role.size if _jobs else dist.get_world_size() if dist.is_initialized() else 1
    if present != size:
        raise RuntimeError(
            f"This process is one of {present} ranks, so it cannot run a 'hetero' Trainer of {size}. "
            "Keep `devices` the same throughout a script, or use strategy='auto' for work on one device."
        )
    return _jobs[0] if _jobs else None


def _new_job(kinds: Sequence[str], launch_env: LaunchEnv | None) -> Job | None:
    if _PARENT in os.environ:
        # The variable is removed, so that programs which this rank starts do not try to join.
        from_parent = json.loads(os.environ.pop(_PARENT))
        link = CoordinatorLink(ControlClient(inherited_socket()), from_parent["address"], from_parent["port"])
        job = Job(link, RankInfo(*from_parent["role"]), local=from_parent["local"])
        job.survives = from_parent["survives"]
        return job
    if coordinators:
        link, node, counts = coordinators[0].meet(len(kinds))
        if node:
            logger.info(f"this is node {node} of {len(counts)}. Progress is shown on node 0.")
        return _start_local_ranks(link, RankInfo(sum(counts[:node]), sum(counts), 0, node), kinds, local=False)
    if (launch_env.size if launch_env else len(kinds)) == 1:
        return None
    if dist.is_initialized():
        rank = dist.get_rank()
        local_rank, at, view = (
            (launch_env.local_rank, launch_env.node, launch_env.view) if launch_env else (rank, 0, "")
        )
        role = RankInfo(rank, dist.get_world_size(), local_rank, at)
        return Job(external.connect_through_default_group(), role, view=view)
    if launch_env:
        link = external.connect(launch_env)
        size = launch_env.size or external.count_ranks(link, launch_env)
        job = Job(link, RankInfo(launch_env.rank, size, launch_env.local_rank, launch_env.node), view=launch_env.view)
        job.export({"MASTER_ADDR": link.address, "MASTER_PORT": str(launch_env.port)})
        return job
    return _start_local_ranks(coordinator_link.host_alone(), RankInfo(0, len(kinds), 0, 0), kinds, local=True)


def _is_new_hydra_job(ranks: LocalRanks) -> bool:
    return "hydra" in sys.modules and (command := current_command()).cwd is not None and command != ranks.command


def _start_local_ranks(link: CoordinatorLink, role: RankInfo, kinds: Sequence[str], local: bool) -> Job:
    """Have the agent start a rank for each of this machine's devices but the first. ``local`` is as for `Job`."""
    budgets = threads.budgets(kinds, threads.usable_cores())
    wanted = {
        "MASTER_ADDR": link.address,
        "MASTER_PORT": str(link.port),
        "NODE_RANK": str(role.node),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(role.size),
        TOKEN: secrets.token_hex(32),
    }
    unset = {name: value for name, value in wanted.items() if name not in os.environ}
    sets_threads, survives = "OMP_NUM_THREADS" not in os.environ, role.size > len(kinds)
    common = {"address": link.address, "port": link.port, "local": local, "survives": survives}
    environments = {}
    for local_rank in range(1, len(kinds)):
        theirs = role._replace(rank=role.rank + local_rank, local_rank=local_rank)
        own = environments[theirs.rank] = unset | {"LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(role.size)}
        own[_PARENT] = json.dumps({"role": theirs, **common})
        if sets_threads:
            own |= threads.variables(budgets[local_rank])
    if sets_threads:
        unset |= threads.variables(budgets[0])
        torch.set_num_threads(budgets[0])
    assert link.agent is not None
    # The reply is not awaited, since the rendezvous has given each rank to one process.
    link.client.send(Frame("register", {"rank": role.rank, "survives": survives, "id": -1}))
    job = Job(link, role, LocalRanks(link.client, link.agent.number, current_command(), environments), local=local)
    job.survives = survives
    job.export(unset)
    return job
