"""Rounds of messages between connected ranks.

In a round, every rank sends one message to every other and receives one from each, even if it is empty.
So every rank sees at once if another has called a different collective, and none can run far enough
ahead to fill another's memory.
"""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import zmq
from numpy.typing import NDArray
from zmq.utils.monitor import parse_monitor_message

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.bridge import wire
from lightning_hetero.comm.bridge.wire import Header, MessageKind
from lightning_hetero.comm.errors import PeerLost, ProtocolError
from lightning_hetero.control.network import format_endpoint

Bytes = NDArray[np.uint8]

COPIED_BELOW = 1 << 16
"""A payload of at least this size is sent without a copy, and must stay unchanged until a later round has ended."""

_POLL_MS = 100
_LINGER_MS = 2000
_NEVER_MS = 1 << 30
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_SNDMORE, _NOBLOCK = int(zmq.SNDMORE), int(zmq.NOBLOCK)


class Message(NamedTuple):
    header: Header
    payload: Bytes


class Link:
    """The ZeroMQ connection to one rank. It never reconnects, since messages would have been lost."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        sock = self.socket = context.socket(zmq.DEALER)
        # With reconnection turned off outright, ZeroMQ drops unread messages when the other side leaves.
        sock.linger, sock.reconnect_ivl = _LINGER_MS, _NEVER_MS
        sock.rcvtimeo = sock.sndtimeo = _POLL_MS
        # The kernel notices a link that fails between two ranks, both of which may still reach the coordinator.
        silence = math.ceil(timeouts().silence)
        sock.tcp_keepalive, sock.tcp_keepalive_idle, sock.tcp_keepalive_intvl, sock.tcp_keepalive_cnt = 1, 1, 1, silence
        sock.tcp_maxrt = 1000 * silence
        self.is_aborted = False
        sock.maxmsgsize = 2 * wire.LARGEST_PAYLOAD
        self.endpoint = ""
        sock.monitor(address := f"inproc://events-{id(self)}", _EVENTS)
        self._events = context.socket(zmq.PAIR)
        # With a limit, unauthenticated connection attempts would fill the queue and block ZeroMQ's thread.
        self._events.rcvhwm = 0
        self._events.connect(address)
        self._listening = self._is_authenticated = False
        self._closed: set[int] = set()
        self._descriptor: int | None = None

    def listen(self, address: str) -> str:
        self._listening, self.socket.ipv6 = True, ":" in address
        self.socket.bind(f"tcp://{format_endpoint(address, '*')}")
        self.endpoint = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        return self.endpoint

    def connect(self, endpoint: str) -> None:
        self.endpoint, self.socket.ipv6 = endpoint, "[" in endpoint
        self.socket.connect(endpoint)

    def connect_through(self, address: str, port: int, name: str) -> None:
        """Connect through the coordinator's relay, asking it for ``name``."""
        self.endpoint, self.socket.ipv6 = format_endpoint(address, port), ":" in address
        self.socket.socks_proxy = self.endpoint.encode()
        self.socket.connect(f"tcp://{name}:1")

    def receive(self) -> list[zmq.Frame] | None:
        """Return up to three frames of the next message, or ``None`` if none arrives within a short wait."""
        try:
            frames = [self.socket.recv(copy=False)]
        except zmq.Again:
            return None
        while frames[-1].more and len(frames) < 3:
            frames.append(self.socket.recv(copy=False))
        if self._descriptor is None:
            self._descriptor = int(frames[0].get(zmq.SRCFD))
        return frames

    def is_disconnected(self) -> bool:
        """Return whether the connection has ended. Messages that arrived before that can still be read."""
        while self._events.poll(0):
            event = parse_monitor_message(self._events.recv_multipart())
            if event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._is_authenticated = True
            elif self._is_authenticated or not self._listening:
                self._closed.add(event["value"])
        # A listener also gets events for the unauthenticated connections that it rejects.
        return self._descriptor in self._closed if self._listening else bool(self._closed)

    def close(self) -> None:
        linger = 0 if self.is_aborted or self.is_disconnected() else _LINGER_MS
        self.socket.monitor(None, 0)
        self._events.close(0)
        self.socket.close(linger)


class Mesh:
    """One rank's links to all other ranks of a group. Only one thread at a time may use them."""

    def __init__(self, rank: int, size: int, links: dict[int, Link], timeout: float, resources: ExitStack) -> None:
        self.rank, self.size, self.peers = rank, size, list(links)
        self.closing = False
        """Another thread sets this flag to end a wait."""
        self._links, self._timeout, self._resources = links, timeout, resources
        self._posted = self._collected = 0
        self._is_aborted = False

    def check_links(self, timeout: float) -> None:
        """Run a first, empty round to check the links. All ranks call it, and it blocks until all have."""
        usual, self._timeout = self._timeout, timeout
        try:
            self.post("joining the bridge", {})
            self.collect("joining the bridge")
        except (PeerTimeout, PeerLost) as error:
            error.add_note(
                f"Check that no firewall blocks {', '.join(each.endpoint for each in self._links.values())}."
            )
            raise
        self._timeout = usual

    def abort(self) -> None:
        """Make every wait and every later round fail. Another thread calls this."""
        self._is_aborted = True
        for link in self._links.values():
            link.is_aborted = True

    def post(
        self, call: str, payloads: Mapping[int, Bytes], totals: Mapping[int, int] | None = None, more: bool = False
    ) -> None:
        """Send this rank's messages of the next round, without waiting for the other ranks' messages."""
        self._check_not_aborted(call)
        kind = MessageKind.MORE if more else MessageKind.LAST
        for peer, link in self._links.items():
            header = Header(kind, self._posted, totals.get(peer, 0) if totals else 0, call).encode()
            payload: Any = payloads.get(peer, b"")
            deadline = time.monotonic() + self._timeout
            while not _try_send(link, header, payload):
                # The peer's last message may say why it left.
                while link.is_disconnected() and (frames := link.receive()):
                    self._parse(peer, frames)
                self._check_can_wait(peer, [peer], call, deadline)
        self._posted += 1

    def collect(self, call: str) -> dict[int, Message]:
        """Block for every other rank's message of the oldest uncollected round, and return them by rank."""
        messages: dict[int, Message] = {}
        deadline = time.monotonic() + self._timeout
        for index, peer in enumerate(self.peers):
            while (frames := self._links[peer].receive()) is None:
                self._check_can_wait(peer, self.peers[index:], call, deadline)
            message = messages[peer] = self._parse(peer, frames)
            if message.header.text != call:
                raise ProtocolError(
                    f"The ranks are out of step: rank {self.rank} called {call} while rank {peer} called "
                    f"{message.header.text}. Every rank must call the same collectives in the same order."
                )
            if message.header.round != self._collected:
                raise wire.malformed(peer, f"it belongs to round {message.header.round}, not {self._collected}")
        self._collected += 1
        return messages

    def announce_failure(self, cause: str) -> None:
        """Tell the other ranks why this rank is leaving the group, without blocking."""
        for link in self._links.values():
            with suppress(zmq.ZMQError):
                link.socket.send_multipart(
                    [Header(MessageKind.FAILURE, self._posted, 0, cause).encode(), b""], _NOBLOCK
                )

    def close(self) -> None:
        self._resources.close()

    def _parse(self, peer: int, frames: list[zmq.Frame]) -> Message:
        if len(frames) != 2:
            raise wire.malformed(peer, "it is not a header and a payload")
        header = wire.decode(frames[0].bytes, peer)
        if header.kind is MessageKind.FAILURE:
            raise PeerLost(f"rank {peer} left the bridge: {header.text}")
        if len(frames[1]) > wire.LARGEST_PAYLOAD:
            raise ProtocolError(f"rank {peer} sent an oversized frame of {len(frames[1])} bytes.")
        return Message(header, np.frombuffer(frames[1].buffer, np.uint8))

    def _check_not_aborted(self, call: str) -> None:
        if self._is_aborted:
            raise PeerLost(f"The group was aborted during {call}, since a rank is lost.")

    def _check_can_wait(self, awaited: int, pending: list[int], call: str, deadline: float) -> None:
        """Raise if the group has ended, if a rank in ``pending`` has disconnected, or if ``deadline`` has passed."""
        self._check_not_aborted(call)
        if self.closing:
            raise PeerLost(f"The group was destroyed during {call}.")
        for peer in pending:
            if self._links[peer].is_disconnected() and not self._links[peer].socket.poll(_POLL_MS):
                raise PeerLost(
                    f"The connection to rank {peer} ended during {call}. That rank died, was cut off for "
                    f"{timeouts().silence:.0f} s, or sent an oversized frame."
                )
        if time.monotonic() > deadline:
            raise PeerTimeout(f"waited more than {self._timeout:.0f} s for rank {awaited} during {call}")


def _try_send(link: Link, header: bytes, payload: Any) -> bool:
    try:
        link.socket.send(header, _SNDMORE)
    except zmq.Again:
        return False
    # If the connection ends between the two frames, the next wait reports it.
    with suppress(zmq.Again):
        link.socket.send(payload, copy=len(payload) < COPIED_BELOW)
    return True
