"""The event loop that runs an agent, and on one machine the coordinator beside it.

Between machines, a connection passes the `PreauthListener`, and frames then travel over mutual TLS. The keys of both
follow from the run's secret.
"""

import asyncio
import json
import signal
import socket
import ssl
import sys
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from lightning_hetero.base.timeouts import Timeouts
from lightning_hetero.control import network, preauth
from lightning_hetero.control.agent import Agent
from lightning_hetero.control.connection import FrameConnection
from lightning_hetero.control.coordinator import Coordinator
from lightning_hetero.control.listener import PreauthListener
from lightning_hetero.control.preauth import ProtocolMismatch, Purpose, WrongSecret
from lightning_hetero.control.relay import Relay
from lightning_hetero.control.wire import Frame

_TICK = 0.1


class Keys(NamedTuple):
    authority: str
    identity: str
    """The authority's certificate, and this machine's key with its certificate, as PEM text."""
    request_key: str
    """The key with which a caller signs its first bytes."""


class AgentSettings(NamedTuple):
    number: int
    """The agent's, which is also its owner's as a client."""
    timeouts: Timeouts
    coordinator: tuple[str, int] | None = None
    """The address to dial. Without one, the coordinator runs here."""
    listener: int | None = None
    """The descriptor of the coordinator's port, if other agents are to dial it."""
    keys: Keys | None = None
    """Without them the connections are not encrypted, and must be on loopback."""
    owner: int | None = None
    """The descriptor of the connection to the owner, if there is one."""
    owner_pid: int | None = None
    for_driver: bool = False
    """Whether the coordinator may start processes here. A script's agents start only their owner's ranks."""
    is_shared: bool = False
    """Whether this is a machine of `hetero launch --share` or `hetero join`."""


def tls_context(keys: Keys, serves: bool) -> ssl.SSLContext:
    """Make a TLS context that accepts any peer with a certificate from the same authority, and no other."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_REQUIRED
    tls.load_verify_locations(cadata=keys.authority)
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        file.write(f"{keys.identity}\n")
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
        self._port_key = settings.keys.request_key if settings.keys else ""
        self._relay = Relay(settings.timeouts.no_route)

    async def run(self) -> None:
        settings, coordinator, loop = self._settings, self._coordinator, asyncio.get_running_loop()
        tasks = self._start_coordinator(coordinator) if coordinator else self._start_dialling()
        agent, running = self._agent, [loop.create_task(each) for each in tasks]
        for task in running:
            task.add_done_callback(self._on_network_ended)
        if settings.owner is not None:
            agent.adopt_owner(settings.number, socket.socket(fileno=settings.owner), settings.owner_pid)
        await self._tick_until(lambda: agent.owner_has_gone or self.must_stop)
        agent.kill_workers()
        await self._tick_until(lambda: not agent.has_children)
        # The other ranks may be a moment behind, and the last reports must get out.
        await asyncio.sleep(_TICK / 4)
        await self._tick_until(
            lambda: not (coordinator and coordinator.job.current_run) and self._relay.is_idle, self._timeouts.agreement
        )
        for task in running:
            task.cancel()
        for connection in list(self._connections):
            connection.close()
        await self._tick_until(lambda: not self._connections, self._timeouts.grace)
        await asyncio.gather(*running, return_exceptions=True)

    def _start_coordinator(self, coordinator: Coordinator) -> list[Coroutine[Any, Any, None]]:
        """Make the agent beside ``coordinator``, and return the tasks that serve the port."""
        settings = self._settings
        self._agent = Agent(_soon(partial(coordinator.receive, settings.number)), self._timeouts, settings.for_driver)
        coordinator.connect(settings.number, _soon(self._agent.receive))
        if settings.listener is None:
            return []
        listener = socket.socket(fileno=settings.listener)
        address, port = listener.getsockname()[:2]
        self._agent.relay = (network.LOOPBACK if address in ("0.0.0.0", "::") else address, port, self._port_key)
        tasks = [self._listen(coordinator, listener)]
        if settings.is_shared:
            tasks.append(import_module("lightning_hetero.control.discovery").announce(self._port_key, port))
        return tasks

    def _start_dialling(self) -> list[Coroutine[Any, Any, None]]:
        settings = self._settings
        assert settings.coordinator is not None
        uplink = FrameConnection(lambda frame: self._agent.receive(frame), self._on_coordinator_closed)
        uplink.send(Frame("hello", {"agent": settings.number}))
        self._agent = Agent(uplink.send, self._timeouts, settings.for_driver, keeps_orphans=settings.is_shared)
        self._agent.relay, uplink.on_bytes = (*settings.coordinator, self._port_key), self._agent.reset_silence
        return [self._dial(uplink)]

    async def _tick_until(self, is_over: Callable[[], bool], seconds: float = float("inf")) -> None:
        while not is_over() and (seconds := seconds - _TICK) > 0:
            await asyncio.sleep(_TICK)
            if self._coordinator:
                self._agent.reset_silence()
                self._coordinator.reset_silence(self._settings.number)
                self._coordinator.tick(_TICK)
                self._relay.tick(_TICK)
            self._agent.tick(_TICK)

    async def _dial(self, uplink: FrameConnection) -> None:
        try:
            await asyncio.wait_for(self._connect(uplink), self._timeouts.connect)
        except ProtocolMismatch as error:
            self._on_coordinator_closed(str(error))
        except (OSError, WrongSecret):
            self._on_coordinator_closed()
        else:
            self._connections.add(uplink)

    async def _connect(self, uplink: FrameConnection) -> None:
        address, keys, loop = self._settings.coordinator, self._settings.keys, asyncio.get_running_loop()
        assert address is not None
        with ExitStack() as undo:
            end = undo.enter_context(socket.socket(network.family_of(address[0])))
            end.setblocking(False)
            await loop.sock_connect(end, tuple(address))
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            name, answer = preauth.signed_name(self._port_key, Purpose.AGENT), b""
            await loop.sock_sendall(end, preauth.request(name))
            while (missing := preauth.ANSWER_SIZE - len(answer)) and (data := await loop.sock_recv(end, missing)):
                answer += data
            preauth.check_answer(self._port_key, name, answer)
            undo.pop_all()
        tls: dict[str, Any] = {"ssl": tls_context(keys, serves=False), "server_hostname": ""} if keys else {}
        await loop.create_connection(lambda: uplink, sock=end, **tls)

    def _on_network_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._on_coordinator_closed(f"The agent on {socket.gethostname()} cannot use the network: {error!r}")

    def _on_coordinator_closed(self, why: str = "") -> None:
        self._connections.clear()
        self._agent.coordinator_closed(why)
        self.must_stop |= self._settings.owner is None

    async def _listen(self, coordinator: Coordinator, listener: socket.socket) -> None:
        loop, keys = asyncio.get_running_loop(), self._settings.keys
        tls, admitting = tls_context(keys, serves=True) if keys else None, set()

        def admit(end: socket.socket, purpose: Purpose, ticket: str) -> None:
            if purpose is Purpose.AGENT:
                admitting.add(task := loop.create_task(self._admit(coordinator, end, tls)))
                task.add_done_callback(admitting.discard)
            else:
                self._relay.add(end, ticket)

        with listener:
            await PreauthListener(self._port_key, admit, self._timeouts.connect).serve(listener)

    async def _admit(self, coordinator: Coordinator, end: socket.socket, tls: ssl.SSLContext | None) -> None:
        def on_hello(frame: Frame) -> None:
            number = frame.fields["agent"]
            connection.on_frame = partial(coordinator.receive, number)
            connection.on_bytes = partial(coordinator.reset_silence, number)
            connection.on_close = partial(on_close, number)
            self._connections.add(connection)
            coordinator.connect(number, connection.send, connection.abort)

        def on_close(number: int) -> None:
            self._connections.discard(connection)
            coordinator.disconnect(number)

        connection = FrameConnection(on_hello, lambda: None)
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, end, ssl=tls, ssl_handshake_timeout=self._timeouts.connect if tls else None
            )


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
    keys = Keys(*settings.keys) if settings.keys else None
    asyncio.run(AgentServer(settings._replace(timeouts=Timeouts(*settings.timeouts), keys=keys)).run())
