"""Lists this machine's addresses, and tests which of them the other machines can reach."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

LOOPBACK = "127.0.0.1"
ADDRESS = "HETERO_ADDRESS"
Endpoint = tuple[str, int]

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
    """Map each address of an active interface to its name. IPv4 comes first, virtual bridges late, loopback last."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [
        (each.address, name)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        # An IPv6 address with a zone is link-local, and means nothing to another machine.
        if each.family in (socket.AF_INET, socket.AF_INET6) and name in up and "%" not in each.address
    ]
    return dict(sorted(found, key=lambda each: (is_loopback(each[0]), each[1].startswith(_VIRTUAL), ":" in each[0])))


def outside_addresses() -> list[str]:
    return [address for address in interfaces() if not is_loopback(address)]


def format_endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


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
    is_dual = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else family_of(interface)
    return socket.create_server((interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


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

    with listen("") as listener:
        listener.settimeout(0.5)
        (thread := threading.Thread(target=answer, name="hetero-answer", daemon=True)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            stop.set()
            probe(LOOPBACK, listener.getsockname()[1])
            thread.join()


def list_faults(tried: dict[str, str]) -> str:
    return ", ".join(f"{address} ({fault})" for address, fault in tried.items())


def probe(address: str, port: int, nonce: str = "", timeout: float = _PROBE_TIMEOUT) -> str | None:
    """Return why a TCP connection fails or does not send ``nonce``, or ``None`` if it succeeds."""
    try:
        with socket.create_connection((address, port), timeout) as connection:
            # Every machine with Docker has the same bridge address, so an answer alone proves nothing.
            if nonce and connection.recv(len(nonce), socket.MSG_WAITALL) != nonce.encode():
                return "another machine answered"
    except OSError as error:
        return error.strerror or "no answer"
    return None


def resolve(host: str) -> list[str]:
    """Return the addresses of ``host``, with those of IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted(dict.fromkeys(str(each[4][0]) for each in found), key=family_of)


def _selects(setting: str, interface: str) -> bool:
    """Return whether the Gloo or NCCL variable ``setting`` selects ``interface``."""
    value = os.environ.get(setting, "")
    names = tuple(filter(None, value.lstrip("^=").split(",")))
    exact = setting.startswith("GLOO") or "=" in value
    return bool(names) and (interface in names if exact else interface.startswith(names)) != value.startswith("^")


def route_to(host: str) -> str:
    """Return this machine's address on the route to ``host``. No packet is sent."""
    fault = "the name does not resolve"
    for address in resolve(host):
        try:
            with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, 1))
                return str(probe.getsockname()[0])
        except OSError as error:
            fault = str(error)
    raise ValueError(f"The bridge has no route to {host} ({fault}). Check MASTER_ADDR.")
