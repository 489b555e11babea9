"""Finding the coordinator's port, with an error that says what was tried."""

import socket
import ssl
import time
from collections.abc import Sequence

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.control.network import Unreachable
from lightning_hetero.control.secret import TOKEN
from lightning_hetero.control.server import Pem, tls_context

_REFUSED = "Connection refused"
_REMINDER = 30.0  # Seconds after which the user is told what is awaited.


def find_port(
    hosts: Sequence[str], port: int, who: str, pem: Pem | None, *, refused_timeout: float, silent_timeout: float
) -> str:
    """Block until ``port`` answers on one of ``hosts``, and return that address.

    Args:
        who: The port's holder, for messages.
        pem: If given, the holder must have the same secret.
        refused_timeout: Seconds to go on while some machine answers, but has not opened the port.
        silent_timeout: Seconds to go on while none does.
    """
    started, reminded, first_error = time.monotonic(), False, 0.0
    while True:
        resolved = {host: network.resolve(host) for host in hosts}
        tried = {host: "the name does not resolve" for host in hosts if not resolved[host]}
        named = {address: host for host in hosts for address in resolved[host]}
        faults = network.probe_endpoints([(address, port, "") for address in named])
        for (address, host), fault in zip(named.items(), faults, strict=True):
            if fault is None:
                if not (error := pem and _handshake_error(address, port, who, pem)):
                    return address
                # The coordinator of a sweep's last job may be closing.
                if (first_error := first_error or time.monotonic()) + timeouts().probe < time.monotonic():
                    raise Unreachable(
                        f"What answers for {who}, at port {port} of {address}, has just stopped, or is another program "
                        f"or another release of lightning-hetero ({error})."
                    )
                fault = _REFUSED
            tried[address if host == address else f"{host} = {address}"] = fault
        waited = time.monotonic() - started
        report = f"port {port} of {network.list_faults(tried)}"
        if waited > (refused_timeout if _REFUSED in tried.values() else silent_timeout):
            raise Unreachable(f"There was no answer within {waited:.0f} s from {who}. Tried {report}.")
        if waited > _REMINDER and not reminded:
            reminded = True
            logger.info(f"still waiting for {who}, on {report}.")
        time.sleep(0.2)


def _handshake_error(address: str, port: int, who: str, pem: Pem) -> OSError | None:
    """Try a TLS handshake, and return why it failed. Raises ``ValueError`` if the other side has another secret."""
    try:
        with socket.create_connection((address, port), timeouts().connect) as connection:
            tls_context(pem, serves=False).wrap_socket(connection).close()
    except ssl.SSLCertVerificationError:
        raise ValueError(
            f"At port {port}, {who} has another {TOKEN}. Set the same on every machine. Under `hetero launch`, paste "
            "the line that the first machine printed."
        ) from None
    except OSError as error:
        return error
    return None
