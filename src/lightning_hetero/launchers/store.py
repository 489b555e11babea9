"""The key-value store in which a run's ranks meet.

torch's store admits anyone, and what it holds decides who joins a group and when the run stops. So it listens on
loopback alone, and other machines reach it through a tunnel that takes the run's secret.
"""

import socket
import ssl
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import torch.distributed as dist

from lightning_hetero.base.log import logger
from lightning_hetero.control import network
from lightning_hetero.control.network import LOOPBACK, START_UP, Unreachable
from lightning_hetero.control.secret import TOKEN, token
from lightning_hetero.control.tunnel import Tunnel, tls_context

_CONNECT = timedelta(seconds=20)
_REMINDER = 30.0


class StoreConnection(NamedTuple):
    """A process's connection to the store. It works for as long as this object is kept."""

    store: dist.Store
    address: str
    """Where this process reaches the store's machine."""
    port: int
    """The port that other ranks connect to."""
    tunnel: Tunnel | None = None

    def under(self, prefix: str) -> "StoreConnection":
        return self._replace(store=dist.PrefixStore(prefix, self.store))


def serve(port: int = 0, *, encrypted: bool, interface: str = "") -> StoreConnection:
    """Start a store. Unless it is ``encrypted``, only this machine can reach it."""
    if not encrypted:
        # TCPStore would listen on every interface, whatever host it is given, if it made the socket itself.
        listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
        store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
        store.set_timeout(START_UP)
        return StoreConnection(store, LOOPBACK, port)
    pem = _pem(token())
    with socket.create_server((interface, port), backlog=socket.SOMAXCONN) as listener:
        inner = serve(encrypted=False)
        carrier = Tunnel(listener, (LOOPBACK, inner.port), pem, serves=True)
        return inner._replace(port=listener.getsockname()[1], tunnel=carrier)


def reach(
    hosts: Sequence[str], port: int, who: str, *, encrypted: bool, refused_timeout: float, silent_timeout: float
) -> StoreConnection:
    """Connect to the store on the first of ``hosts`` that answers.

    Args:
        who: The store's holder, for messages.
        refused_timeout: Seconds to go on while some machine answers, but has no store yet.
        silent_timeout: Seconds to go on while none does.
    """
    pem = _pem(token()) if encrypted else None
    address = _await_port(hosts, port, who, refused_timeout, silent_timeout)
    near, carrier = (address, port), None
    if pem:
        _check_secret(address, port, who, pem)
        with socket.create_server((LOOPBACK, 0)) as listener:
            near, carrier = listener.getsockname(), Tunnel(listener, (address, port), pem, serves=False)
    # If the store has gone since it answered, torch tries again for the whole of this timeout.
    store = dist.TCPStore(*near, timeout=_CONNECT)
    store.set_timeout(START_UP)
    return StoreConnection(store, address, port, carrier)


@cache
def _pem(secret: bytes) -> tuple[str, str]:
    # A run on one machine does not pay for this import.
    from lightning_hetero.control import certificates

    issued = certificates.issue(secret)
    return issued.authority, issued.key + issued.certificate


def _await_port(hosts: Sequence[str], port: int, who: str, refused_timeout: float, silent_timeout: float) -> str:
    started, reminded = time.monotonic(), False
    while True:
        resolved = {host: network.resolve(host) for host in hosts}
        tried = {host: "the name does not resolve" for host in hosts if not resolved[host]}
        named = {address: host for host in hosts for address in resolved[host]}
        faults = network.knock_all([(address, port, "") for address in named])
        for (address, host), fault in zip(named.items(), faults, strict=True):
            if fault is None:
                return address
            tried[address if host == address else f"{host} = {address}"] = fault
        waited = time.monotonic() - started
        report = f"port {port} of {network.list_faults(tried)}"
        if waited > (refused_timeout if "Connection refused" in tried.values() else silent_timeout):
            raise Unreachable(f"There was no answer within {waited:.0f} s from {who}. Tried {report}.")
        if waited > _REMINDER and not reminded:
            reminded = True
            logger.warning(f"still waiting for {who}, on {report}.")
        time.sleep(0.2)


def _check_secret(address: str, port: int, who: str, pem: tuple[str, str]) -> None:
    """Make a handshake here, since through the tunnel every fault would look like a closed connection."""
    try:
        with socket.create_connection((address, port), _CONNECT.seconds) as connection:
            tls_context(pem, serves=False).wrap_socket(connection).close()
    except ssl.SSLCertVerificationError:
        raise ValueError(
            f"At port {port}, {who} has another {TOKEN}. Set the same on every machine. Under `hetero launch`, paste "
            "the line that the first machine printed."
        ) from None
    except OSError as error:
        raise Unreachable(
            f"What answers for {who}, at port {port} of {address}, has just stopped, or is another program or another "
            f"release of lightning-hetero ({error})."
        ) from None
