"""`hetero cluster` manages a Ray cluster of the user's own machines."""

import os
import secrets
import socket
from collections.abc import Callable
from typing import Any

import click

from hetero_cli.output import as_json, emit, table
from hetero_cli.placement import host_and_port

_PASTE = "Paste the line that `hetero cluster up` prints on the head, and check firewalls."


@click.group()
def cluster() -> None:
    """Start, join, inspect and stop a Ray cluster of Macs and Linux machines, with a secret token and TLS."""


def _node_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--gpus", type=click.IntRange(min=0), help="How many to offer. Default: all."),
        click.option("--cpus", type=click.IntRange(min=0), help="How many to offer. Default: all."),
        click.option("--host", help="This machine's address, if the others cannot reach the one that is chosen."),
    ):
        command = option(command)
    return command


@cluster.command()
@click.option("--port", type=click.IntRange(1, 65535), default=6379, show_default=True)
@_node_options
def up(port: int, host: str | None, cpus: int | None, gpus: int | None) -> None:
    """Make this machine the head, and print the command to paste on the others.

    If this machine is already the head, the command is printed again.
    """
    from lightning_hetero.control import network
    from lightning_hetero.launchers.ray import node

    if (own := node.running()) and own.is_head:
        _refuse_node_without_tls()
        emit("To change this node's options, run `hetero cluster down` first.")
        _print_join_command(own.address, node.read_token())
        return
    _refuse_second_node()
    if network.probe("127.0.0.1", port) is None:
        raise click.ClickException(f"Port {port} is in use, perhaps by another Ray or by Redis. Pass another --port.")
    host = _own_address(host, None)
    usual = node.usual_token_file()
    given = os.environ.get(node.TOKEN, "").strip() or (usual.exists() and usual.read_text().strip())
    token = given or node.TOKEN_PREFIX + secrets.token_hex(32)
    _save_credentials(token, host)
    options = ["--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    _start(f"{host}:{port}", [*options, *_resources(host, cpus, gpus)])
    _print_join_command(f"{host}:{port}", token)


@cluster.command()
@click.argument("address", metavar="HOST:PORT", callback=host_and_port)
@_node_options
def join(address: tuple[str, int], host: str | None, cpus: int | None, gpus: int | None) -> None:
    """Add this machine to the cluster whose head is at HOST:PORT."""
    from lightning_hetero.launchers.ray import node

    _refuse_second_node()
    if not (token := os.environ.get(node.TOKEN, "").strip()):
        raise click.UsageError(f"{node.TOKEN} is not set. Paste the whole line that `hetero cluster up` prints.")
    head = _find_head(*address, token)
    host = _own_address(host, address[0])
    _save_credentials(token, host)
    try:
        _nodes(head, _PASTE)
    except BaseException:
        node.remove_credentials()
        raise
    _start(head, [f"--address={head}", *_resources(host, cpus, gpus)])
    emit(f"This machine has joined the cluster at {head}.")


@cluster.command()
@as_json
def status(json: bool) -> None:
    """List the nodes of this machine's cluster. The exit code is 1 if it is in none."""
    from lightning_hetero.launchers.ray import node

    if not (own := node.load()) or not own.process():
        why = f"This machine's node has stopped. See {node.log_file()}." if own else "This machine has started no node."
        emit({"running": False, "nodes": []} if json else f"{why} Run `hetero cluster up` or `join`.")
        raise SystemExit(1)
    _refuse_node_without_tls()
    nodes = _nodes(own.address, "Run `hetero cluster down` here, and start again.")
    if json:
        emit({"running": True, "address": own.address, "head": own.is_head, "nodes": nodes})
    else:
        emit(f"This machine is {'the head' if own.is_head else 'a node'} of the cluster at {own.address}.\n")
        emit(table([list(each.values()) for each in nodes], ["host", "address", "CPUs", "GPUs"]))


@cluster.command()
def down() -> None:
    """Stop the node that `up` or `join` started on this machine, and no other Ray."""
    from lightning_hetero.launchers.ray import node

    if not (own := node.load()):
        emit("This machine has started no node.")
        return
    was_running = node.stop(own)
    others = " Without their head, the others stop too." * own.is_head
    emit(f"This machine's node {'has' if was_running else 'had already'} stopped.{others}")


def _start(address: str, options: list[str]) -> None:
    from lightning_hetero.launchers.ray import node

    try:
        node.start(address, options)
    except RuntimeError as error:
        raise click.ClickException(str(error)) from None


def _print_join_command(address: str, token: str) -> None:
    from lightning_hetero.launchers.ray import node

    if address.startswith("127."):
        emit("The cluster is up, but on loopback, so no other machine can join.\n")
    else:
        emit(f"The cluster is up. On each other machine, run\n\n  {node.TOKEN}={token} hetero cluster join {address}\n")
    emit("Then train with\n\n  hetero launch --address auto train.py")


def _refuse_second_node() -> None:
    from lightning_hetero.launchers.ray import node

    if own := node.running():
        raise click.ClickException(f"This machine is in the cluster at {own.address}. Run `hetero cluster down` first.")


def _refuse_node_without_tls() -> None:
    from lightning_hetero.launchers.ray import node

    if not node.has_tls():
        raise click.ClickException(f"This machine's node runs without TLS. {node.UPGRADE}")


def _find_head(host: str, port: int, token: str) -> str:
    """Check the head's certificate against the token, and return the head's address as the certificate names it."""
    from lightning_hetero.control import network
    from lightning_hetero.launchers.ray import node, tls

    if problem := network.probe(host, port):
        raise click.ClickException(f"No Ray head answers at {host}:{port} ({problem}). {_PASTE}")
    try:
        if not tls.matching_token(host, port, [token]):
            raise ConnectionError(f"What answers at {host}:{port} lacks the TLS of `hetero cluster`. {node.UPGRADE}")
    except ConnectionError as error:
        raise click.ClickException(str(error)) from None
    return f"{network.resolve(host)[0]}:{port}"


def _save_credentials(token: str, host: str) -> None:
    from lightning_hetero.control import certificates, network
    from lightning_hetero.launchers.ray import node

    names = [host, "localhost", *network.interfaces(), *network.resolve(socket.gethostname())]
    node.save_credentials(token, *certificates.issue(token.encode(), dict.fromkeys(names)))


def _own_address(given: str | None, towards: str | None) -> str:
    """Choose this node's address. Ray would take the route to the internet, or the host name's (often loopback)."""
    from lightning_hetero.control import network

    if given and not network.is_here(given):
        raise click.BadParameter(f"This machine has {', '.join(network.interfaces())}.", param_hint="--host")
    return given or (network.candidates(towards)[0] if towards else next(iter(network.interfaces())))


def _resources(host: str, cpus: int | None, gpus: int | None) -> list[str]:
    counts = (f"--num-{name}={count}" for name, count in (("cpus", cpus), ("gpus", gpus)) if count is not None)
    return [f"--node-ip-address={host}", *counts]


def _nodes(address: str, remedy: str) -> list[dict[str, Any]]:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.exceptions import RpcError

    from lightning_hetero.base.timeouts import timeouts
    from lightning_hetero.control import network
    from lightning_hetero.launchers.ray import node

    node.configure_ray({node.TOKEN: node.read_token()} | node.variables())
    host, _, port = address.rpartition(":")
    try:
        if problem := network.probe(host, int(port)):
            raise ConnectionError(problem)
        listed = GcsClient(address=address).get_all_node_info(timeout=timeouts().probe).values()
    except (RpcError, ConnectionError) as error:
        raise click.ClickException(f"No Ray head answers at {address} ({error}). {remedy}") from None
    return [
        {
            "host": each.node_manager_hostname,
            "address": each.node_manager_address,
            "cpus": int(each.resources_total.get("CPU", 0)),
            "gpus": int(each.resources_total.get("GPU", 0)),
        }
        for each in sorted(listed, key=lambda each: each.node_manager_hostname)
        if each.state == each.ALIVE
    ]
