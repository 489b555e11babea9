"""The Ray actor that runs an agent.

A worker is the agent's child, and not the actor itself, so that training has the main thread, signals and forks that
it has anywhere else. This module and the control plane go to Ray by value, so the node need not have this package.
"""

import asyncio
import os
import socket
import threading

import ray

from lightning_hetero.control import network
from lightning_hetero.control.dial import find_port
from lightning_hetero.control.server import AgentServer, AgentSettings
from lightning_hetero.control.transport import SocketTransport

_BATCH = 1 << 20  # Bytes after which `receive` returns, though more has come.


def read_variables(names: list[str]) -> dict[str, str]:
    """As a task in a worker's bundle, return those of these variables that Ray has set for it."""
    return {name: os.environ[name] for name in names if name in os.environ}


class AgentActor:
    """Runs a node's agent after `join`, or after `host` the coordinator of a driver that is outside the cluster."""

    def __init__(self) -> None:
        self._running: tuple[AgentServer, threading.Thread] | None = None

    def is_running(self) -> bool:
        return self._running is not None and self._running[1].is_alive()

    def join(self, settings: AgentSettings) -> str | None:
        """Dial the coordinator, or return why that is impossible."""
        assert settings.coordinator is not None
        host, port = settings.coordinator
        key = settings.keys.request_key if settings.keys else None
        try:
            find_port([host], port, "the coordinator", key, refused_timeout=0, silent_timeout=settings.timeouts.probe)
        except ConnectionError as error:
            return f"On {socket.gethostname()}: {error} Let its firewall admit the cluster's nodes on every port."
        self._run(settings)
        return None

    def host(self, settings: AgentSettings) -> tuple[str, int]:
        """Start the coordinator, and return its address. `send` and `receive` then carry the driver's frames."""
        listener, (ours, theirs) = network.listen(ray.util.get_node_ip_address()), socket.socketpair()
        address, self._transport = listener.getsockname(), SocketTransport(ours)
        self._run(settings._replace(listener=listener.detach(), owner=theirs.detach()))
        return address[0], address[1]

    def send(self, data: bytes) -> None:
        self._transport.send(data)

    def receive(self, timeout: float) -> bytes:
        parts = [self._transport.receive(timeout)]
        while parts[-1] and sum(map(len, parts)) < _BATCH:
            parts.append(self._transport.receive(0))
        return b"".join(parts)

    def stop(self) -> None:
        """End the agent and its workers. Blocks."""
        if self._running:
            server, thread = self._running
            server.must_stop = True
            thread.join()

    def _run(self, settings: AgentSettings) -> None:
        server = AgentServer(settings)
        self._running = server, threading.Thread(target=asyncio.run, args=[server.run()], daemon=True)
        self._running[1].start()
