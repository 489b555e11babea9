"""Finding the coordinator from a rank that another launcher started, or whose script has made its own group.

Rank 0's agent runs the coordinator, and each other rank starts an agent that dials it.
"""

import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.control.dial import find_port
from lightning_hetero.control.secret import TOKEN, token
from lightning_hetero.control.wire import Frame
from lightning_hetero.launchers import coordinator_link
from lightning_hetero.launchers.coordinator_link import CoordinatorLink
from lightning_hetero.launchers.environment import LaunchEnv

_SET_ADDRESS = "Set MASTER_ADDR to an address of rank 0's machine."


def connect(launch_env: LaunchEnv) -> CoordinatorLink:
    """Link this rank to the coordinator. Ranks other than 0 block until it is up."""
    on_loopback = launch_env.hosts in [(network.LOOPBACK,), ("localhost",)] and TOKEN not in os.environ
    encrypted = not (launch_env.one_machine or on_loopback)
    hosts = launch_env.hosts if encrypted else (network.LOOPBACK,)
    if not hosts or not (launch_env.size or (launch_env.nodes and launch_env.local_size)):
        missing = "where rank 0 is" if launch_env.size else "how many ranks there are, and where rank 0 is"
        wanted = "MASTER_ADDR" if launch_env.size else "WORLD_SIZE and MASTER_ADDR"
        raise ValueError(
            f"{launch_env.launcher} does not say {missing}. Set {wanted} for every rank, or install mpi4py."
        )
    if launch_env.rank == 0 and "MASTER_ADDR" not in os.environ and not any(map(network.is_here, hosts)):
        raise ValueError(
            f"The other ranks are looking for rank 0 at {', '.join(hosts)}, but it runs on {socket.gethostname()}. "
            f"Set MASTER_ADDR={network.candidates(hosts[0])[0]} for every rank."
        )
    if encrypted:
        token()  # Without one, the error comes now and not after the wait.
    store = _torchruns_store(launch_env) if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None
    return _connect(launch_env.rank, launch_env.size or 1, hosts, launch_env.port, encrypted, store)


def connect_through_default_group() -> CoordinatorLink:
    """Link this rank to the coordinator, whose port goes through the script's own store. Called on all ranks."""
    store, rank, size = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore(f"hetero/job{(store.add('hetero/arrivals', 1) - 1) // size}", store)
    store.set(str(rank), json.dumps([socket.gethostname(), network.candidates(os.environ.get("MASTER_ADDR", ""))]))
    machines = [json.loads(store.get(str(each))) for each in range(size)]
    encrypted = any(each != machines[0] for each in machines)
    return _connect(rank, size, machines[0][1] if encrypted else [network.LOOPBACK], 0, encrypted, store)


def count_ranks(link: CoordinatorLink, launch_env: LaunchEnv) -> int:
    """Block until each node has said how many ranks it has, where the launcher gives no total."""
    assert launch_env.nodes is not None
    try:
        node, timeout = launch_env.node or 0, timeouts().start_up / 6
        return sum(link.client.all_gather("ranks", node, range(launch_env.nodes), launch_env.local_size, timeout))
    except (TimeoutError, ConnectionError):
        raise TimeoutError(
            f"Not all {launch_env.nodes} nodes of PBS_NODEFILE have come. To run on a part of them, set WORLD_SIZE."
        ) from None


def _connect(
    rank: int, size: int, hosts: Sequence[str], port: int, encrypted: bool, store: dist.Store | None
) -> CoordinatorLink:
    """With a ``store``, the coordinator takes a free port and announces it there."""
    limits = timeouts()
    if rank:
        port = _ask_port(store, rank) if store else port
        try:
            link: CoordinatorLink | None = coordinator_link.dial(
                hosts,
                port,
                "rank 0",
                encrypted=encrypted,
                refused_timeout=limits.start_up,
                silent_timeout=limits.no_route,
            )
        except network.Unreachable as error:
            raise network.Unreachable(f"{error} {_SET_ADDRESS}") from None
    elif link := coordinator_link.host(0 if store else port, encrypted=encrypted):
        link = link._replace(address=hosts[0])
        if store:
            _announce_port(store, link.port, size)
    if link is None or not link.client.request(Frame("register", {"rank": rank}), limits.connect).fields["result"]:
        raise RuntimeError(
            f"Port {port} of rank 0's machine is in use by another job or program. Set another MASTER_PORT."
        )
    return link


def _torchruns_store(launch_env: LaunchEnv) -> dist.Store:
    """Connect to torchrun's TCPStore. It is unauthenticated, so only the coordinator's port is published there."""
    limits, port = timeouts(), launch_env.port
    try:
        address = find_port(
            launch_env.hosts, port, "rank 0", None, refused_timeout=limits.start_up, silent_timeout=limits.no_route
        )
    except network.Unreachable as error:
        raise network.Unreachable(f"{error} {_SET_ADDRESS}") from None
    # If the store has gone since it answered, torch tries again for the whole of this timeout.
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=limits.connect))
    store.set_timeout(timedelta(seconds=limits.start_up))
    return store


def _ask_port(store: dist.Store, rank: int) -> int:
    """Block for the coordinator's port. torchrun's store outlives a restart, so each request has a new key."""
    store.set(f"hetero/asking/{rank}", key := secrets.token_hex(8))
    port, answerer = json.loads(store.get(f"hetero/answer/{key}"))
    store.set(f"hetero/told/{answerer}/{rank}", "")
    return int(port)


def _announce_port(store: dist.Store, port: int, size: int) -> None:
    """On rank 0, answer `_ask_port` until every rank has asked."""
    own, limit = secrets.token_hex(8), timeouts().start_up
    deadline, untold = time.monotonic() + limit, list(range(1, size))
    while untold := [rank for rank in untold if not store.check([f"hetero/told/{own}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {untold[0]} did not reach the Trainer within {limit:.0f} s.")
        for key in (f"hetero/asking/{rank}" for rank in untold):
            if store.check([key]):
                store.set(f"hetero/answer/{store.get(key).decode()}", json.dumps([port, own]))
        time.sleep(0.02)
