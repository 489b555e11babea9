"""This module opens the port of `hetero launch --share`, and prints the line with which other machines join."""

import errno
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import click

from hetero_cli.placement import Placement
from hetero_cli.without_torch import skip_package_init

DEFAULT_PORT = 29400
_IPV4_ADDRESSES, _IPV6_ADDRESSES = 4, 2  # At most so many go into the code, which has to fit on a line or two.


def open_run(placement: Placement, script: str) -> dict[str, Any]:
    """Start the coordinator, and return the arguments of a `SharedRun` for the program that replaces this one."""
    skip_package_init()
    from lightning_hetero.control import network, versions
    from lightning_hetero.control.agent_process import AgentProcess, keys_for
    from lightning_hetero.control.join_code import SECRET_SIZE, JoinCode
    from lightning_hetero.control.wire import Frame

    host, port = placement.coordinator or (os.environ.get(network.ADDRESS), None)
    listener, own = _listen(port), network.outside_addresses()
    hosts = [*[each for each in own if ":" not in each][:_IPV4_ADDRESSES]]
    hosts += [each for each in own if ":" in each][:_IPV6_ADDRESSES]
    hosts = list(dict.fromkeys(filter(None, [host, *hosts])))
    code = JoinCode(secrets.token_bytes(SECRET_SIZE), listener.getsockname()[1], tuple(hosts))
    try:
        line = f"hetero join {code.encode()}"
    except UnicodeError:
        raise click.UsageError(f"{host!r} is not a host name or an address.") from None
    agent = AgentProcess(listener=listener, keys=keys_for(code.secret), for_driver=True, is_shared=True)
    run = {"host": socket.gethostname(), "script": Path(script).name}
    run_versions = {"versions": versions.installed(), "source": versions.source_digest()}
    agent.socket.sendall(Frame("share", {"run": run | run_versions}).encode())
    agent.socket.set_inheritable(True)
    click.echo(
        f"hetero: other machines can join through port {code.port}, with the line below. Whoever has it can run code "
        f"on this machine.\n\n  {line}\n",
        err=True,
    )
    own_agent = {"descriptor": agent.socket.detach(), "agent": agent.number, "agent_pid": agent.pid}
    return own_agent | {"nodes": placement.nodes, "wait": placement.wait}


def _listen(port: int | None) -> socket.socket:
    """Open ``port``. By default, open the usual one, or a free one if another run has that."""
    from lightning_hetero.control import network

    try:
        return network.listen("", port or DEFAULT_PORT)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return network.listen("")
        message = f"Port {port or DEFAULT_PORT} cannot be opened: {error.strerror}. Name another in --coordinator."
        raise click.ClickException(message) from None
