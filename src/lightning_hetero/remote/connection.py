"""Connecting to Ray. Imported only when a cluster is used."""

import os
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import ray
from ray._private import services

from lightning_hetero.launch import network

_CLIENT = "ray://"
_CLIENT_PORT = 10001
_PATIENCE = 5.0


def connect(address: str, runtime_env: dict[str, Any] | None, cleanup: ExitStack) -> dict[str, Any] | None:
    """Use this process's connection, or make one that ``cleanup`` ends.

    Returns:
        The ``runtime_env`` that tasks and actors must still be given.
    """
    if ray.is_initialized():
        _check_same(address)
        return runtime_env
    options: dict[str, Any] = {"runtime_env": runtime_env, "log_to_driver": False}
    if address == "local":
        cleanup.callback(ray.shutdown)
        with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            ray.init("local", include_dashboard=False, **options)
        return None
    address = _find() if address == "auto" else address
    _check_answers(address)
    cleanup.callback(ray.shutdown)
    try:
        ray.init(address, **options)
    except Exception as error:
        if not address.startswith(_CLIENT) and isinstance(error, OSError):
            error.add_note(
                "hetero: that form of address is for a machine of the cluster. From another, use "
                f"'ray://{_split(address)[0]}:{_CLIENT_PORT}'."
            )
        raise
    return None


def _find() -> str:
    try:
        address: str = services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        address = "local"
    if address == "local":
        raise ConnectionError(
            "RayCluster('auto') found no Ray on this machine, and RAY_ADDRESS names none. Run `ray start`, pass the "
            "cluster's address, or pass 'local' for a private Ray."
        )
    return address


def _check_answers(address: str) -> None:
    """Ray itself would try for many minutes."""
    host, port = _split(address)
    deadline = time.monotonic() + _PATIENCE
    while fault := network.knock_all([(host, port, "")])[0]:
        if time.monotonic() > deadline:
            raise ConnectionError(
                f"No Ray cluster answers at {address}. Tried port {port} of {host} ({fault}). Check the address, "
                "and that `ray start --head` has run there."
            )
        time.sleep(0.5)


def _check_same(address: str) -> None:
    if address in ("auto", "local"):
        return
    as_client = ray.util.client.ray.is_connected()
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
