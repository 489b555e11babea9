"""The event loop that runs an agent, and on one machine the coordinator beside it.

Between machines, frames travel over mutual TLS, with certificates that follow from the run's secret.
"""

import asyncio
import json
import signal
import socket
import ssl
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import Timeouts
from lightning_hetero.control.agent import Agent
from lightning_hetero.control.connection import FrameConnection
from lightning_hetero.control.coordinator import Coordinator
from lightning_hetero.control.wire import PROTOCOL, Frame

Pem = tuple[str, str]
"""The authority's certificate, and this machine's key with its certificate."""

_TICK = 0.1
_REMEDY = "If that machine is yours, give it the same HETERO_TOKEN and the same release of lightning-hetero."


class AgentSettings(NamedTuple):
    number: int
    """The agent's, which is also its owner's as a client."""
    timeouts: Timeouts
    coordinator: tuple[str, int] | None = None
    """The address to dial. Without one, the coordinator runs here."""
    listener: int | None = None
    """The descriptor of the coordinator's port, if other agents are to dial it."""
    pem: Pem | None = None
    """Without it the connections are not encrypted, and must be on loopback."""
    owner: int | None = None
    """The descriptor of the connection to the owner, if there is one."""
    owner_pid: int | None = None
    for_driver: bool = False
    """Whether the coordinator may start processes here. A script's agents start only their owner's ranks."""


def tls_context(pem: Pem, serves: bool) -> ssl.SSLContext:
    """Make a TLS context that accepts any peer with a certificate from the same authority, and no other."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_REQUIRED
    tls.load_verify_locations(cadata=pem[0])
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        file.write(f"{pem[1]}\n")
        tls.load_cert_chain(file.name)
    return tls


class AgentServer:
    """Runs until the owner and the children have gone, or without an owner until the coordinator has."""

    def __init__(self, settings: AgentSettings) -> None:
        self.must_stop = False
        """Another thread may set it."""
        self._settings, self._timeouts = settings, settings.timeouts
        self._coordinator = None if settings.coordinator else Coordinator(settings.number, settings.timeouts)
        self._connections: set[FrameConnection] = set()
        """To other agents, or to the coordinator."""
        self._refused: set[str] = set()

    async def run(self) -> None:
        settings, coordinator, loop = self._settings, self._coordinator, asyncio.get_running_loop()
        if coordinator:
            agent = self._agent = Agent(
                _soon(partial(coordinator.receive, settings.number)), self._timeouts, settings.for_driver
            )
            coordinator.connect(settings.number, _soon(agent.receive))
            network = loop.create_task(self._listen(coordinator))
        else:
            uplink = FrameConnection(self._on_coordinators_frame, self._on_coordinator_closed)
            uplink.send(Frame("hello", {"agent": settings.number, "protocol": PROTOCOL}))
            agent = self._agent = Agent(uplink.send, self._timeouts, settings.for_driver)
            uplink.on_bytes = agent.reset_silence
            network = loop.create_task(self._dial(uplink))
        network.add_done_callback(self._on_network_ended)
        if settings.owner is not None:
            agent.adopt_owner(settings.number, socket.socket(fileno=settings.owner), settings.owner_pid)
        await self._tick_until(lambda: agent.owner_has_gone or self.must_stop)
        agent.kill_workers()
        await self._tick_until(lambda: not agent.has_children)
        # The other ranks may be a moment behind, and the last reports must get out.
        await asyncio.sleep(_TICK / 4)
        await self._tick_until(lambda: not (coordinator and coordinator.job.current_run), self._timeouts.agreement)
        network.cancel()
        for connection in list(self._connections):
            connection.close()
        await self._tick_until(lambda: not self._connections, self._timeouts.grace)

    async def _tick_until(self, is_over: Callable[[], bool], seconds: float = float("inf")) -> None:
        while not is_over() and (seconds := seconds - _TICK) > 0:
            await asyncio.sleep(_TICK)
            if self._coordinator:
                self._agent.reset_silence()
                self._coordinator.reset_silence(self._settings.number)
                self._coordinator.tick(_TICK)
            self._agent.tick(_TICK)

    async def _dial(self, uplink: FrameConnection) -> None:
        address, pem = self._settings.coordinator, self._settings.pem
        assert address is not None
        connecting = asyncio.get_running_loop().create_connection(
            lambda: uplink, *address, ssl=tls_context(pem, serves=False) if pem else None
        )
        try:
            await asyncio.wait_for(connecting, self._timeouts.connect)
        except OSError:
            self._on_coordinator_closed()
        else:
            self._connections.add(uplink)

    def _on_network_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._on_coordinator_closed(f"The agent on {socket.gethostname()} cannot use the network: {error!r}")

    def _on_coordinator_closed(self, why: str = "") -> None:
        self._connections.clear()
        self._agent.coordinator_closed(why)
        self.must_stop |= self._settings.owner is None

    def _on_coordinators_frame(self, frame: Frame) -> None:
        if frame.op == "refused":
            self._on_coordinator_closed(frame.fields["why"])
        else:
            self._agent.receive(frame)

    async def _listen(self, coordinator: Coordinator) -> None:
        if self._settings.listener is None:
            return
        loop, pem = asyncio.get_running_loop(), self._settings.pem
        tls, admitting = tls_context(pem, serves=True) if pem else None, set()
        with socket.socket(fileno=self._settings.listener) as listener:
            listener.setblocking(False)
            while True:
                try:
                    end, (caller, *_) = await loop.sock_accept(listener)
                except OSError:
                    await asyncio.sleep(_TICK)  # Such as when no descriptor is free.
                    continue
                admitting.add(task := loop.create_task(self._admit(coordinator, end, caller, tls)))
                task.add_done_callback(admitting.discard)

    async def _admit(
        self, coordinator: Coordinator, end: socket.socket, caller: str, tls: ssl.SSLContext | None
    ) -> None:
        def on_hello(frame: Frame) -> None:
            number, protocol = frame.fields.get("agent"), frame.fields.get("protocol")
            if protocol != PROTOCOL or not isinstance(number, int) or number == self._settings.number:
                why = f"The coordinator speaks protocol {PROTOCOL}, and this machine {protocol}."
                connection.send(Frame("refused", {"why": f"{why} Install the same release of lightning-hetero."}))
                connection.on_frame = lambda _: None
                return connection.close()
            connection.on_frame = partial(coordinator.receive, number)
            connection.on_bytes = partial(coordinator.reset_silence, number)
            connection.on_close = partial(on_close, number)
            self._connections.add(connection)
            return coordinator.connect(number, connection.send)

        def on_close(number: int) -> None:
            self._connections.discard(connection)
            coordinator.disconnect(number)

        connection = FrameConnection(on_hello, lambda: None)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, end, ssl=tls, ssl_handshake_timeout=self._timeouts.connect if tls else None
            )
        except ssl.SSLError:
            if caller not in self._refused:
                self._refused.add(caller)
                logger.warning(f"refused a connection from {caller}. {_REMEDY}")
        except OSError:
            pass  # Ranks try the port before their agents dial it.


def _soon(handle: Callable[[Frame], None]) -> Callable[[Frame], None]:
    """Return a function that has the loop call ``handle``, so that no handler runs inside another."""
    loop = asyncio.get_running_loop()

    def send(frame: Frame) -> None:
        loop.call_soon(handle, frame)

    return send


def main() -> None:
    """Run the agent whose settings are on standard input."""
    # A terminal or a scheduler signals every process of a job, and the ranks need their agent to stop in order.
    # Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    settings = AgentSettings(*json.load(sys.stdin))
    asyncio.run(AgentServer(settings._replace(timeouts=Timeouts(*settings.timeouts))).run())
