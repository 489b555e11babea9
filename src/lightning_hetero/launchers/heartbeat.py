"""Noticing that a rank is frozen, killed or cut off, which a collective may not until its timeout.

Each rank listens on a socket that carries no data, and holds a connection to the next rank's and to rank 0's.
ZeroMQ's own thread exchanges the heartbeats on them, so a rank that keeps the GIL still answers.
"""

import json
import threading
from collections.abc import Callable, Sequence

import torch.distributed as dist
import zmq
from zmq.utils.monitor import parse_monitor_message

from lightning_hetero.control import network

_TICK = 0.5
_SILENCE = 15.0
_HEARTBEAT_MS = 500
_ANSWER_MS = 2000  # Missing it only starts the count, which a new handshake ends.
_HANDSHAKE_MS = 5000
_LARGEST_FRAME = 256  # Room for ZeroMQ's own commands.


class Heartbeat:
    """Answers for this rank, and counts how long those that it watches have not.

    Args:
        address: Where this rank reached the store.
        on_stuck: Called from another thread with the silent ranks, if `beat` has stopped as well.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, address: str, on_stuck: Callable[[list[int]], None]
    ) -> None:
        self._store, self._address = dist.PrefixStore("pulse", store), address
        # Ranks go by their first numbers here, which `regroup` leaves alone.
        self._own, self._members = rank, list(range(size))
        self._peers: dict[int, _Peer] = {}
        self._counting = self._met = self._public = False
        self._unanswered = 0
        # Never held during a call of the store, which blocks for as long as rank 0 is frozen.
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._listener = self._context.socket(zmq.PUSH)
        self._listener.linger, self._listener.rcvhwm, self._listener.maxmsgsize = 0, 1, _LARGEST_FRAME
        self._thread = threading.Thread(target=self._count, args=[on_stuck], name="hetero-pulse", daemon=True)
        self._thread.start()
        if network.is_loopback(address):
            self._listen("near", network.LOOPBACK, [network.LOOPBACK])
        else:
            self._store.set("spread", "")
        self._connect()

    def begin(self) -> None:
        """Count silence from now until `end`."""
        with self._lock:
            self._counting = True
            for peer in self._peers.values():
                peer.ticks = 0

    def end(self) -> None:
        self._counting = False

    def beat(self) -> None:
        """Note that the store answers, and connect to ranks that have come since. It may block in the store."""
        self._unanswered = 0
        self._connect()

    def note_meeting(self) -> None:
        """Note that every rank has a `Heartbeat` by now, so that one which has never answered is silent too."""
        self._connect()
        self._met = True

    def silent(self) -> list[int]:
        """The watched ranks that have not answered for too long since `begin`."""
        with self._lock:
            lost = [member for member, peer in self._peers.items() if peer.ticks * _TICK >= _SILENCE]
            return sorted(map(self._members.index, lost)) if self._counting else []

    def regroup(self, staying: Sequence[int]) -> None:
        with self._lock:
            self._members = [self._members[rank] for rank in staying]
            for member in self._peers.keys() - self._watched():
                self._peers.pop(member).close()
        self._connect()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        with self._lock:
            while self._peers:
                self._peers.popitem()[1].close()
            self._listener.close()
            self._context.term()

    def _watched(self) -> set[int]:
        following = self._members[(self._members.index(self._own) + 1) % len(self._members)]
        return {0, following} - {self._own}

    def _listen(self, scope: str, interface: str, addresses: list[str]) -> None:
        with self._lock:
            if self._stop.is_set() or self._public:
                return
            port, self._public = self._listener.bind_to_random_port(f"tcp://{interface}"), scope == "far"
        self._store.set(f"{scope}/{self._own}", json.dumps([addresses, port]))

    def _connect(self) -> None:
        # The first machine's ranks may reach the store by loopback even if there are other machines.
        if not self._met and not self._public and self._store.check(["spread"]):
            self._listen("far", "*", network.candidates(self._address))
        with self._lock:
            missing = self._watched() - self._peers.keys()
        for member in missing:
            endpoints = self._endpoints(member)
            with self._lock:
                if endpoints and not self._stop.is_set() and member in self._watched() - self._peers.keys():
                    self._peers[member] = _Peer([_PeerLine(self._context, each) for each in endpoints])

    def _endpoints(self, member: int) -> list[str]:
        for scope in ("near", "far") if network.is_loopback(self._address) else ("far",):
            if self._store.check([key := f"{scope}/{member}"]):
                (addresses, port), own = json.loads(self._store.get(key)), network.interfaces()
                # Every machine with Docker has the same bridge address.
                theirs = [address for address in addresses if address not in own] or addresses[:1]
                return [f"tcp://{address}:{port}" for address in theirs]
        return []

    def _count(self, on_stuck: Callable[[list[int]], None]) -> None:
        # In ticks and not by the clock, which would also count the time for which this process was suspended.
        while not self._stop.wait(_TICK):
            with self._lock:
                for peer in self._peers.values():
                    peer.tick(due=self._met)
            self._unanswered += 1
            if self._unanswered * _TICK >= _SILENCE and (silent := self.silent()):
                on_stuck(silent)


class _PeerLine:
    """A connection that ZeroMQ drops when a heartbeat goes unanswered, and keeps trying to make again."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", endpoint: str) -> None:
        self.up = self.was_up = False
        end = self._socket = context.socket(zmq.PULL)
        end.linger, end.rcvhwm, end.maxmsgsize = 0, 1, _LARGEST_FRAME
        end.heartbeat_ivl, end.heartbeat_timeout = _HEARTBEAT_MS, _ANSWER_MS
        end.reconnect_ivl = _HEARTBEAT_MS
        # The kernel's own retries grow so far apart that a short outage would look like a long one.
        end.connect_timeout = end.handshake_ivl = _HANDSHAKE_MS
        # A frozen process's kernel still accepts connections, so only a handshake shows life.
        end.monitor(address := f"inproc://events-{endpoint}", zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._events = context.socket(zmq.PAIR)
        # A full queue would block ZeroMQ's thread, and so silence this rank.
        self._events.rcvhwm = 0
        self._events.connect(address)
        end.connect(endpoint)

    def update(self) -> None:
        while self._events.poll(0):
            self.up = parse_monitor_message(self._events.recv_multipart())["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.was_up |= self.up

    def close(self) -> None:
        self._socket.monitor(None, 0)
        self._events.close(0)
        self._socket.close()


class _Peer:
    """A watched rank, with a line to each of its addresses, best first. The best that has answered speaks for it."""

    def __init__(self, lines: list[_PeerLine]) -> None:
        self.ticks, self._lines = 0, lines

    def tick(self, due: bool) -> None:
        """Count a tick of silence, or start over. Unless ``due``, the count waits for a first answer."""
        for line in self._lines:
            line.update()
        while any(line.was_up for line in self._lines[:-1]):
            self._lines.pop().close()
        best = self._lines[-1]
        self.ticks = self.ticks + 1 if not best.up and (best.was_up or due) else 0

    def close(self) -> None:
        for line in self._lines:
            line.close()
