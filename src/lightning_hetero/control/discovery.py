"""Announcing a shared run by mDNS, and finding it again after its machine's address has changed.

The service's type and name are a hash of the secret. A listener learns only that some port is open at an address.
"""

import asyncio
import hmac
from contextlib import suppress

from zeroconf import IPVersion, ServiceInfo, Zeroconf
from zeroconf.asyncio import AsyncZeroconf

from lightning_hetero.control import network

_CHECK_INTERVAL = 2.0  # Seconds between looks at this machine's addresses.
_TIME_TO_LIVE = 10  # Seconds for which others may remember an address.


async def announce(key: str, port: int) -> None:
    """Answer queries for the run with this machine's current addresses, until this task is cancelled."""
    kind, name, server = _names(key)
    while True:
        addresses = network.outside_addresses()
        # A machine with no network has nothing to announce on, and its addresses are watched all the same.
        responder = None
        with suppress(OSError, RuntimeError):
            responder = AsyncZeroconf(ip_version=_ip_version(addresses)) if addresses else None
        try:
            if responder:
                info = ServiceInfo(kind, name, port, server=server, parsed_addresses=addresses, host_ttl=_TIME_TO_LIVE)
                await responder.async_register_service(info, cooperating_responders=True)
            while network.outside_addresses() == addresses:
                await asyncio.sleep(_CHECK_INTERVAL)
        finally:
            if responder:
                await responder.async_close()


def find(key: str, timeout: float) -> list[tuple[str, int]]:
    """Block for at most ``timeout`` seconds, and return the addresses and the port at which the run is announced."""
    kind, name, _ = _names(key)
    if addresses := network.outside_addresses():
        with suppress(OSError, RuntimeError), Zeroconf(ip_version=_ip_version(addresses)) as resolver:
            if (info := resolver.get_service_info(kind, name, round(1000 * timeout))) and (port := info.port):
                return [(address, port) for address in info.parsed_addresses()]
    return []


def _names(key: str) -> tuple[str, str, str]:
    """Return the service's type, its name and its host name."""
    digest = hmac.digest(key.encode(), b"mdns", "sha256").hex()
    kind = f"_x{digest[:14]}._tcp.local."
    return kind, f"{digest[14:30]}.{kind}", f"{digest[30:46]}.local."


def _ip_version(addresses: list[str]) -> IPVersion:
    return IPVersion.V6Only if all(":" in each for each in addresses) else IPVersion.V4Only
