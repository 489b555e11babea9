"""Lists this machine's addresses, and tests which of them the other machines can reach."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

LOOPBACK = "127.0.0.1"
ADDRESS = "HETERO_ADDRESS"

_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
_INTERFACE_SETTINGS = ("GLOO_SOCKET_IFNAME", _NCCL_INTERFACE)
_VIRTUAL = ("docker", "br-", "virbr", "cni", "podman", "lxc", "lxd", "vmnet", "vboxnet", "bridge")
_PROBE_TIMEOUT = 3.0  # Seconds for one address to answer.


class Unreachable(ConnectionError):
    """Raised when no address of another machine answers.

    Args:
        suspect: The rank whose machine seems to be the one that is cut off.
    """

    def __init__(self, message: str, suspect: int | None = None) -> None:
        super().__init__(message)
        self.suspect = suspect


def interfaces() -> dict[str, str]:
    """Map the IPv4 address of each active interface to its name. Virtual bridges come late, and loopback last."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [
        (each.address, name)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in up
    ]
    return dict(sorted(found, key=lambda each: (is_loopback(each[0]), each[1].startswith(_VIRTUAL))))


def is_loopback(address: str) -> bool:
    return address == "localhost" or address.startswith("127.")


def is_here(host: str) -> bool:
    """Return whether ``host`` resolves to this machine."""
    own = interfaces()
    return any(is_loopback(address) or address in own for address in resolve(host))


def candidates(towards: str) -> list[str]:
    """Return the addresses to offer to other machines, best first, or only those that the user has chosen."""
    if chosen := os.environ.get(ADDRESS):
        return [chosen]
    own = interfaces()
    for setting in _INTERFACE_SETTINGS:
        if named := [address for address, name in own.items() if _selects(setting, name) and name[:2] != "lo"]:
            return named
    first = []
    with suppress(ValueError):
        first = [route_to(towards)]
    return [address for address in dict.fromkeys([*first, *own]) if not is_loopback(address)] or [LOOPBACK]


def settings_for(address: str) -> dict[str, str]:
    """Return the variables that make the bridge and Gloo use ``address``, except those that the user has set."""
    wanted = {ADDRESS: address}
    if name := interfaces().get(address):
        wanted["GLOO_SOCKET_IFNAME"] = name
    return {name: value for name, value in wanted.items() if name not in os.environ}


def listen(interface: str, port: int = 0) -> socket.socket:
    """Open a port on one address, or with ``""`` on all."""
    return socket.create_server((interface, port), backlog=socket.SOMAXCONN)


def free_port() -> int:
    with listen(LOOPBACK) as listener:
        return int(listener.getsockname()[1])


def link_speed() -> int:
    """Return the Mbit/s of the interface that this rank uses, or 0 if the system does not say."""
    status = psutil.net_if_stats().get(interfaces().get(os.environ.get(ADDRESS, ""), ""))
    return status.speed if status else 0


def bind_nccl(address: str, spans_nodes: bool) -> None:
    """Make NCCL listen at ``address``, unless the user has chosen an interface. Only the first call has an effect."""
    own = interfaces()
    if address in own:
        # NCCL reads this variable only once.
        os.environ.setdefault(_NCCL_INTERFACE, f"={own[address]}")
    selected = [each for each, name in own.items() if _selects(_NCCL_INTERFACE, name)]
    if spans_nodes and selected and all(map(is_loopback, selected)):
        raise ValueError(
            f"{_NCCL_INTERFACE} selects only loopback, so NCCL cannot reach the other machines. If you set it, name a "
            "network interface. Otherwise pass HeteroStrategy(process_group_backend='nccl') to the script's first "
            "Trainer too, since NCCL reads it once."
        )


@contextmanager
def probe_server(nonce: str) -> Iterator[int]:
    """Yield a port, open on every interface, that sends ``nonce`` to whoever connects."""
    stop = threading.Event()

    def answer() -> None:
        while not stop.is_set():
            with suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(nonce.encode())

    with socket.create_server(("", 0), backlog=1024) as listener:
        listener.settimeout(0.5)
        (thread := threading.Thread(target=answer, name="hetero-answer", daemon=True)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            stop.set()
            probe(LOOPBACK, listener.getsockname()[1])
            thread.join()


def probe_endpoints(endpoints: Sequence[tuple[str, int, str]]) -> list[str | None]:
    """Connect to each ``(address, port, nonce)`` and expect that nonce. Return each one's fault, or ``None``."""
    with ThreadPoolExecutor(32) as threads:
        return list(threads.map(lambda endpoint: probe(*endpoint), endpoints))


def list_faults(tried: dict[str, str]) -> str:
    return ", ".join(f"{address} ({fault})" for address, fault in tried.items())


def probe(address: str, port: int, nonce: str = "") -> str | None:
    """Return why a TCP connection fails or does not send ``nonce``, or ``None`` if it succeeds."""
    try:
        with socket.create_connection((address, port), _PROBE_TIMEOUT) as connection:
            # Every machine with Docker has the same bridge address, so an answer alone proves nothing.
            if nonce and connection.recv(len(nonce), socket.MSG_WAITALL) != nonce.encode():
                return "another machine answered"
    except OSError as error:
        return error.strerror or "no answer"
    return None


def resolve(host: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, None, socket.AF_INET, socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _selects(setting: str, interface: str) -> bool:
    """Return whether the Gloo or NCCL variable ``setting`` selects ``interface``."""
    value = os.environ.get(setting, "")
    names = tuple(filter(None, value.lstrip("^=").split(",")))
    exact = setting.startswith("GLOO") or "=" in value
    return bool(names) and (interface in names if exact else interface.startswith(names)) != value.startswith("^")


def route_to(host: str) -> str:
    """Return this machine's address on the route to ``host``. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))
        except OSError as error:
            raise ValueError(f"The bridge has no IPv4 route to {host} ({error}). Check MASTER_ADDR.") from None
        address: str = probe.getsockname()[0]
        return address
