"""The handshake that connects every pair of ranks, and admits only processes that hold the run's secret.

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
_OPEN_FILES = 10_240  # Every macOS release allows this many.
_meshes: WeakSet[Mesh] = WeakSet()


def connect_mesh(store: dist.Store, rank: int, size: int, timeout: float) -> Mesh:
    """Connect this rank to all others of a new group. All ranks call it, and it blocks until all are connected."""
    with ExitStack() as stack:
        links = {}
        if size > 1:
            _raise_open_file_limit()
            links = _Handshake(stack, _SignedStore(store, rank, size, timeout)).connect()
        mesh = Mesh(rank, size, links, timeout, stack.pop_all())
    _meshes.add(mesh)
    try:
        mesh.check_links(min(timeout, timeouts().connect))
    except BaseException:
        mesh.close()
        raise
    return mesh


def abort_all() -> None:
    """Make every wait fail in this process's bridge groups, even one that is forming. Another thread calls this."""
    for mesh in list(_meshes):
        mesh.abort()


class _SignedStore:
    """Exchanges JSON values between the ranks through the store, signed with the run's secret."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        if sys.byteorder != "little":
            raise ValueError("The bridge needs a little-endian machine.")
        self.rank, self.size = rank, size
        self._store, self._timeout, self._secret = store, timeout, token()

    def derive(self, *parts: object) -> bytes:
        return hmac.digest(self._secret, json.dumps(parts).encode(), "sha256")

    def all_gather(self, topic: str, value: dict[str, Any]) -> list[dict[str, Any]]:
        """Publish ``value``, block until every rank has published one, and return them in rank order."""
        signed = {"version": wire.VERSION, "note": value, "signature": self.derive(topic, self.rank, value).hex()}
        self._store.set(f"{topic}/{self.rank}", json.dumps(signed))
        deadline, pause = time.monotonic() + self._timeout, 0.001
        keys = [f"{topic}/{peer}" for peer in range(self.size)]
        while not self._store.check(keys):
            if time.monotonic() > deadline and (
                late := [n for n, key in enumerate(keys) if not self._store.check([key])]
            ):
                raise PeerTimeout(f"rank {late[0]} did not join the bridge within {self._timeout:.0f} s")
            time.sleep(pause := min(1.2 * pause, 0.2))
        return [self._verify(topic, peer, text) for peer, text in enumerate(self._store.multi_get(keys))]

    def _verify(self, topic: str, peer: int, text: bytes) -> dict[str, Any]:
        try:
            signed = json.loads(text)
            wire.check_version(signed["version"], peer)
            value: dict[str, Any] = signed["note"]
            genuine = hmac.compare_digest(signed["signature"], self.derive(topic, peer, value).hex())
        except (ValueError, TypeError, KeyError):
            genuine = False
        if not genuine:
            raise ProtocolError(f"rank {peer} does not hold this rank's secret. Set the same {TOKEN} on every rank.")
        return value


class _Handshake:
    def __init__(self, stack: ExitStack, store: _SignedStore) -> None:
        self._stack, self._store = stack, store
        # Once glibc has seen a block this large freed, it keeps ZeroMQ's frames and does not fault each in anew.
        np.empty(_LARGE_BLOCK, np.uint8)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # A link takes three sockets, and ZeroMQ allows 1023 by default.
        self._context.set(zmq.MAX_SOCKETS, 3 * store.size + 8)
        stack.callback(self._context.term)
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        stack.callback(self._authenticator.stop)

    def connect(self) -> dict[int, Link]:
        """Listen for each higher rank and dial each lower one. All ranks call it, and it blocks for their addresses."""
        rank, size = self._store.rank, self._store.size
        address = os.environ.get(ADDRESS) or route_to(os.environ.get("MASTER_ADDR", _LOOPBACK))
        own = {"address": address, "plain": is_encryption_disabled()}
        infos = self._store.all_gather("addresses", own)

        def encrypted(peer: int) -> bool:
            return own["address"] != infos[peer]["address"] and not (own["plain"] and infos[peer]["plain"])

        links, listeners = {}, {}
        for peer in range(rank + 1, size):
            nonce = secrets.token_hex(16)
            links[peer] = self._link(nonce, encrypted(peer), listening=True)
            listeners[str(peer)] = [links[peer].listen(_listen_address(address, infos[peer]["address"])), nonce]
        everyone = self._store.all_gather("endpoints", listeners)
        for peer in range(rank):
            endpoint, nonce = everyone[peer][str(rank)]
            links[peer] = self._link(nonce, encrypted(peer), listening=False)
            links[peer].connect(endpoint)
        return dict(sorted(links.items()))

    def _link(self, nonce: str, encrypted: bool, listening: bool) -> Link:
        link = Link(self._context)
        self._stack.callback(link.close)
        server, client = (z85.encode(self._store.derive(role, nonce)) for role in ("server", "client"))
        sock = link.socket
        if listening:
            sock.zap_domain = nonce.encode()
        if encrypted and listening:
            self._authenticator.configure_curve_callback(nonce, _SingleKeyAuthenticator(zmq.curve_public(client)))
            sock.curve_secretkey, sock.curve_server = server, True
        elif encrypted:
            sock.curve_secretkey, sock.curve_publickey = client, zmq.curve_public(client)
            sock.curve_serverkey = zmq.curve_public(server)
        elif listening:
            self._authenticator.configure_plain(nonce, {"rank": client.decode()})
            sock.plain_server = True
        else:
            sock.plain_username, sock.plain_password = b"rank", client
        return link


class _SingleKeyAuthenticator:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


def _raise_open_file_limit() -> None:
    """Raise the limit on open files, since each link takes several and macOS starts a process with 256."""
    import resource  # Windows lacks this module, and must get as far as the strategy's error message.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))


def _listen_address(own: str, theirs: str) -> str:
    """Return the address at which to listen for a rank. The first node's name often resolves to loopback there."""
    return _LOOPBACK if own == theirs else route_to(theirs) if own.startswith("127.") else own
