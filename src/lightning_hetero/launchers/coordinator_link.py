"""A rank's link to its job's coordinator, through an agent that it has started or was started by."""

import errno
from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.control.agent_process import AgentProcess, keys_for
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.dial import find_port
from lightning_hetero.control.secret import token


class CoordinatorLink(NamedTuple):
    client: ControlClient
    address: str
    port: int
    """Where this rank reaches the coordinator's machine, and the port that is the job's there."""
    agent: AgentProcess | None = None
    """Unless another rank started it."""

    def close(self) -> None:
        """Block until what was sent has been passed on."""
        self.client.flush(timeouts().shutdown)
        if self.agent:
            self.agent.close()


def host_alone() -> CoordinatorLink:
    """Start a coordinator for ranks that its own agent starts. It opens no port."""
    agent = AgentProcess()
    return CoordinatorLink(ControlClient(agent.socket), network.LOOPBACK, network.free_port(), agent)


def host(port: int, *, encrypted: bool, interface: str = "") -> CoordinatorLink | None:
    """Start a coordinator on ``port``, or return ``None`` if that is taken. Unless ``encrypted``, it is on loopback."""
    keys = keys_for(token()) if encrypted else None
    try:
        listener = network.listen(interface if encrypted else network.LOOPBACK, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    port = listener.getsockname()[1]
    agent = AgentProcess(listener=listener, keys=keys)
    return CoordinatorLink(ControlClient(agent.socket), network.LOOPBACK, port, agent)


def dial(
    hosts: Sequence[str], port: int, who: str, *, encrypted: bool, refused_timeout: float, silent_timeout: float
) -> CoordinatorLink:
    """Block until the coordinator answers, and start an agent that dials it. The arguments are those of `find_port`."""
    keys = keys_for(token()) if encrypted else None
    address = find_port(
        hosts,
        port,
        who,
        keys.request_key if keys else None,
        refused_timeout=refused_timeout,
        silent_timeout=silent_timeout,
    )
    agent = AgentProcess((address, port), keys=keys)
    return CoordinatorLink(ControlClient(agent.socket), address, port, agent)
