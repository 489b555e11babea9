"""Connects to Ray. This module is imported only when a cluster is used."""

import os
import re
import time
from contextlib import ExitStack
from typing import Any

import ray
from ray._private import services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.ray_logging import stdout_deduplicator
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import RpcError

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.launchers.ray import tls

_CLIENT = "ray://"
_CLIENT_PORT = 10001
# Ray prints pages of its logs when a node is lost. The driver reports such a loss in one line.
_LOSS_REPORTS = re.compile("has been marked dead|Raylet is terminated|A worker died or was killed")


def connect(address: str, runtime_env: dict[str, Any] | None, cleanup: ExitStack) -> dict[str, Any] | None:
    """Use this process's connection, or make one that ``cleanup`` ends.

    Returns:
        The ``runtime_env`` that tasks and actors must still be given.
    """
    if ray.is_initialized():
        _check_same(address)
        return runtime_env
    # The last connection's TLS settings remain if the script has called ray.shutdown() itself.
    tls.ray_overrides.close()
    cleanup.callback(setattr, stdout_deduplicator, "skip_re", stdout_deduplicator.skip_re)
    stdout_deduplicator.skip_re = stdout_deduplicator.skip_re or _LOSS_REPORTS
    options: dict[str, Any] = {"runtime_env": runtime_env, "log_to_driver": False}
    if address == "local":
        cleanup.callback(ray.shutdown)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init("local", include_dashboard=False, **options)
        return None
    address = _find() if address == "auto" else address
    _check_answers(address)
    (host, port), as_client = _split(address), address.startswith(_CLIENT)
    secure = tls.use_if_ours(host, port, as_client)
    if secure is not None:
        cleanup.callback(tls.ray_overrides.close)
        options |= secure
        address = address if as_client else f"{network.resolve(host)[0]}:{port}"
    if not as_client:
        options["_node_ip_address"] = _own_node(address)
    cleanup.callback(ray.shutdown)
    try:
        ray.init(address, **options)
    except ConnectionAbortedError as error:
        error.add_note(
            "hetero: Ray's client server can die as it forks. Start the head with GRPC_ENABLE_FORK_SUPPORT=0."
        )
        raise
    return None


def is_client() -> bool:
    """Return whether this process is connected through ``ray://``, and so need not be on a node."""
    return bool(ray.util.client.ray.is_connected())


def identity() -> tuple[str, str] | None:
    """Return the job id and node id of this process's connection to Ray, if it has one."""
    try:
        context = ray.get_runtime_context() if ray.is_initialized() else None
        return (context.get_job_id(), context.get_node_id()) if context else None
    except ConnectionError:
        return None


def _find() -> str:
    try:
        address: str = services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        address = "local"
    if address == "local":
        raise ConnectionError(
            "RayCluster('auto') found no Ray on this machine, and RAY_ADDRESS names none. Run `hetero cluster up`, "
            "pass the cluster's address, or pass 'local' for a private Ray."
        )
    return address


def _check_answers(address: str) -> None:
    """Raise if the port does not answer soon. Ray itself would keep trying for many minutes."""
    host, port = _split(address)
    deadline = time.monotonic() + timeouts().probe
    while fault := network.probe(host, port):
        if time.monotonic() > deadline:
            raise ConnectionError(
                f"No Ray cluster answers at {address}. Tried port {port} of {host} ({fault}). Check the address, "
                "and that `hetero cluster up` or `ray start --head` has run there."
            )
        time.sleep(0.5)


def _own_node(address: str) -> str | None:
    """Return the address of this machine's node, or ``None`` to let Ray choose among this machine's nodes.

    Raise if this machine is not a node of the cluster or has no token, since Ray would then abort the process.
    """
    ensure_token_if_auth_enabled(create_token_if_missing=False)
    remedy = f"From outside the cluster, use 'ray://{_split(address)[0]}:{_CLIENT_PORT}'."
    try:
        nodes = GcsClient(address=address).get_all_node_info(timeout=timeouts().probe).values()
    except RpcError as error:
        raise ConnectionError(f"What answers at {address} is not the head of a Ray cluster. {remedy}") from error
    if not any(os.path.exists(node.raylet_socket_name) for node in nodes):
        raise ConnectionError(f"This machine is not a node of the Ray cluster at {address}. {remedy}")
    # Ray takes any node whose processes it sees, so in a container that shares those it would take another's.
    own = {each.node_manager_address for each in nodes if each.state == each.ALIVE} & network.interfaces().keys()
    return own.pop() if len(own) == 1 else None


def _check_same(address: str) -> None:
    """Raise if this process is already connected to a different Ray from the one at ``address``."""
    if address in ("auto", "local"):
        return
    as_client = is_client()
    current = ray.util.client.ray.worker._conn_str if as_client else ray.get_runtime_context().gcs_address
    (host, port), (current_host, current_port) = _split(address), _split(current)
    both_here = network.is_here(host) and network.is_here(current_host)
    same_host = both_here or host == current_host or set(network.resolve(host)) & set(network.resolve(current_host))
    # One cluster has a port for its own machines and another for clients.
    if not same_host or (port != current_port and as_client == address.startswith(_CLIENT)):
        raise ConnectionError(
            f"RayCluster names {address}, but this process is already connected to the Ray at {current}. "
            "Pass 'auto' to use that one, or call ray.shutdown() first."
        )


def _split(address: str) -> tuple[str, int]:
    bare = address.removeprefix(_CLIENT).rstrip("/")
    host, _, port = bare.rpartition(":")
    return (host.strip("[]"), int(port)) if port.isdigit() else (bare, _CLIENT_PORT)
