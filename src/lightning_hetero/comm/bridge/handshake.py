"""The handshake that connects every pair of ranks, and admits only processes that hold the run's secret.

A store that the script made may be open to anyone, so what ranks put there is JSON, signed with the secret. One
rank of a pair listens, or if neither can reach the other, both dial the coordinator's relay. Each pair has credentials
of its own, derived from the secret and a nonce.
"""

import hmac
import json
import os
import secrets
import sys
import time
from contextlib import ExitStack
from typing import Any, NamedTuple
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
from lightning_hetero.comm.bridge.routes import Routes
from lightning_hetero.comm.errors import ProtocolError
from lightning_hetero.control import preauth
from lightning_hetero.control.network import ADDRESS, route_to
from lightning_hetero.control.preauth import Purpose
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


class _RankAddress(NamedTuple):
    address: str
    is_plain: bool
    node: str
    """Two machines behind NAT may have one address, so the address names the node only if there are no `Routes`."""
    direct: dict[str, str] | None
    """As in `Routes`. Without those, the rank is taken to reach every address."""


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
        """Make a link to each other rank. All ranks call it, and it blocks for their addresses."""
        rank, size, routes = self._store.rank, self._store.size, Routes.current()
        address = os.environ.get(ADDRESS) or route_to(os.environ.get("MASTER_ADDR", _LOOPBACK))
        own = _RankAddress(
            address, is_encryption_disabled(), routes.node if routes else address, routes.direct if routes else None
        )
        infos = [_RankAddress(**each) for each in self._store.all_gather("addresses", own._asdict())]
        # The server of a pair is the rank that listens, or on the relay the lower one.
        servers = {peer: _choose_server(infos, *sorted((rank, peer))) for peer in range(size) if peer != rank}

        def encrypted(peer: int) -> bool:
            return own.node != infos[peer].node and not (own.is_plain and infos[peer].is_plain)

        links, served = {}, {}
        for peer, (server, at) in servers.items():
            if server == rank:
                links[peer] = self._link(nonce := secrets.token_hex(16), encrypted(peer), serves=True)
                # The first node's name often resolves to loopback there.
                if at and at.startswith("127.") and own.node != infos[peer].node:
                    at = route_to(infos[peer].address)
                served[str(peer)] = [at and links[peer].listen(at), nonce]
        everyone = self._store.all_gather("endpoints", served)
        for peer, (server, _) in servers.items():
            endpoint, nonce = everyone[server][str(peer if server == rank else rank)]
            if server != rank:
                links[peer] = self._link(nonce, encrypted(peer), serves=False)
            if endpoint is None:
                assert routes is not None
                (host, port, key), ticket = routes.relay, self._store.derive("ticket", nonce).hex()
                side = Purpose.RELAY_LOWER if server == rank else Purpose.RELAY_HIGHER
                links[peer].connect_through(host, port, preauth.signed_name(key, side, ticket[: preauth.TICKET_LENGTH]))
            elif server != rank:
                links[peer].connect(endpoint)
        return dict(sorted(links.items()))

    def _link(self, nonce: str, encrypted: bool, serves: bool) -> Link:
        link = Link(self._context)
        self._stack.callback(link.close)
        server, client = (z85.encode(self._store.derive(role, nonce)) for role in ("server", "client"))
        sock = link.socket
        if serves:
            sock.zap_domain = nonce.encode()
        if encrypted and serves:
            self._authenticator.configure_curve_callback(nonce, _SingleKeyAuthenticator(zmq.curve_public(client)))
            sock.curve_secretkey, sock.curve_server = server, True
        elif encrypted:
            sock.curve_secretkey, sock.curve_publickey = client, zmq.curve_public(client)
            sock.curve_serverkey = zmq.curve_public(server)
        elif serves:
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


def _choose_server(infos: list[_RankAddress], lower: int, higher: int) -> tuple[int, str | None]:
    """Return the rank of a pair that the other can reach, and its address. That is ``None`` if they need the relay."""
    if infos[lower].node == infos[higher].node:
        return lower, _LOOPBACK
    for server, client in ((lower, higher), (higher, lower)):
        if (direct := infos[client].direct) is None:
            return server, infos[server].address
        if infos[server].node in direct:
            return server, direct[infos[server].node]
    return lower, None
