"""Connecting every pair of ranks, such that only holders of the run's secret get in.

A store that the script made may be open to anyone, so what ranks put there is JSON, signed with the secret. The
lower rank of a pair listens. Each listener has credentials of its own, derived from the secret and a nonce.
"""

import hmac
import json
import os
import secrets
import sys
import time
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import numpy as np
import torch.distributed as dist
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.bridge import wire
from lightning_hetero.comm.bridge.mesh import Link, Mesh
from lightning_hetero.comm.errors import ProtocolError
from lightning_hetero.control.network import ADDRESS, route_to
from lightning_hetero.control.secret import TOKEN, is_encryption_disabled, token

_LOOPBACK = "127.0.0.1"
_LARGE_BLOCK = 16 << 20
_OPEN_FILES = 10_240  # The most that every macOS grants.
_meshes: WeakSet[Mesh] = WeakSet()


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> Mesh:
    """Called on all ranks together. Blocks until all are connected."""
    with ExitStack() as stack:
        links = {}
        if size > 1:
            _allow_open_files()
            links = _Handshake(stack, _SignedStore(store, rank, size, timeout)).connect()
        connected = Mesh(rank, size, links, timeout, stack.pop_all())
    _meshes.add(connected)
    try:
        connected.greet(min(timeout, timeouts().connect))
    except BaseException:
        connected.close()
        raise
    return connected


def abort_all() -> None:
    """From another thread, make every wait of this process's bridge groups fail, even of one that is still forming."""
    for mesh in list(_meshes):
        mesh.abort()


class _SignedStore:
    """Signed notes in the store."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        if sys.byteorder != "little":
            raise ValueError("The bridge needs a little-endian machine.")
        self.rank, self.size = rank, size
        self._store, self._timeout, self._secret = store, timeout, token()

    def derive(self, *parts: object) -> bytes:
        return hmac.digest(self._secret, json.dumps(parts).encode(), "sha256")

    def swap(self, topic: str, note: dict[str, Any]) -> list[dict[str, Any]]:
        signed = {"version": wire.VERSION, "note": note, "signature": self.derive(topic, self.rank, note).hex()}
        self._store.set(f"{topic}/{self.rank}", json.dumps(signed))
        deadline, pause = time.monotonic() + self._timeout, 0.001
        for peer in range(self.size):
            while not self._store.check([f"{topic}/{peer}"]):
                if time.monotonic() > deadline:
                    raise PeerTimeout(f"rank {peer} did not join the bridge within {self._timeout:.0f} s")
                time.sleep(pause := min(1.2 * pause, 0.2))
        return [self._read(topic, peer) for peer in range(self.size)]

    def _read(self, topic: str, peer: int) -> dict[str, Any]:
        try:
            signed = json.loads(self._store.get(f"{topic}/{peer}"))
            wire.check_version(signed["version"], peer)
            note: dict[str, Any] = signed["note"]
            genuine = hmac.compare_digest(signed["signature"], self.derive(topic, peer, note).hex())
        except (ValueError, TypeError, KeyError):
            genuine = False
        if not genuine:
            raise ProtocolError(f"rank {peer} does not hold this rank's secret. Set the same {TOKEN} on every rank.")
        return note


class _Handshake:
    def __init__(self, stack: ExitStack, board: _SignedStore) -> None:
        self._stack, self._board = stack, board
        # Once glibc has seen a block this large freed, it keeps ZeroMQ's frames and does not fault each in anew.
        np.empty(_LARGE_BLOCK, np.uint8)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # A link takes three sockets, and ZeroMQ allows 1023 by default.
        self._context.set(zmq.MAX_SOCKETS, 3 * board.size + 8)
        stack.callback(self._context.term)
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        stack.callback(self._guard.stop)

    def connect(self) -> dict[int, Link]:
        rank, size = self._board.rank, self._board.size
        address = os.environ.get(ADDRESS) or route_to(os.environ.get("MASTER_ADDR", _LOOPBACK))
        own = {"address": address, "plain": is_encryption_disabled()}
        cards = self._board.swap("card", own)

        def encrypted(peer: int) -> bool:
            return own["address"] != cards[peer]["address"] and not (own["plain"] and cards[peer]["plain"])

        links, doors = {}, {}
        for peer in range(rank + 1, size):
            nonce = secrets.token_hex(16)
            links[peer] = self._link(nonce, encrypted(peer), listening=True)
            doors[str(peer)] = [links[peer].listen(_facing(cards[rank]["address"], cards[peer]["address"])), nonce]
        everyone = self._board.swap("doors", doors)
        for peer in range(rank):
            endpoint, nonce = everyone[peer][str(rank)]
            links[peer] = self._link(nonce, encrypted(peer), listening=False)
            links[peer].connect(endpoint)
        return dict(sorted(links.items()))

    def _link(self, nonce: str, encrypted: bool, listening: bool) -> Link:
        link = Link(self._context)
        self._stack.callback(link.close)
        server, client = (z85.encode(self._board.derive(role, nonce)) for role in ("server", "client"))
        end = link.socket
        if listening:
            end.zap_domain = nonce.encode()
        if encrypted and listening:
            self._guard.configure_curve_callback(nonce, _SingleKeyAuthenticator(zmq.curve_public(client)))
            end.curve_secretkey, end.curve_server = server, True
        elif encrypted:
            end.curve_secretkey, end.curve_publickey = client, zmq.curve_public(client)
            end.curve_serverkey = zmq.curve_public(server)
        elif listening:
            self._guard.configure_plain(nonce, {"rank": client.decode()})
            end.plain_server = True
        else:
            end.plain_username, end.plain_password = b"rank", client
        return link


class _SingleKeyAuthenticator:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


def _allow_open_files() -> None:
    """Each link takes several, and macOS starts a process with a limit of 256."""
    import resource  # Windows has none, and must get as far as the strategy's refusal.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))


def _facing(own: str, theirs: str) -> str:
    """Where to listen for a rank. The first machine's name often resolves to loopback on that machine."""
    return _LOOPBACK if own == theirs else route_to(theirs) if own.startswith("127.") else own
