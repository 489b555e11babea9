"""Finding the coordinator's port, with an error that says what was tried."""

import socket
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network, preauth
from lightning_hetero.control.network import Endpoint, Unreachable
from lightning_hetero.control.preauth import ProtocolMismatch, Purpose, WrongSecret
from lightning_hetero.control.secret import TOKEN

_REMINDER = 30.0  # Seconds after which the user is told what is awaited.

Faults = dict[str, Exception]
"""The error at each endpoint that was tried, by a name for messages."""


def find_port(
    hosts: Sequence[str], port: int, who: str, key: str | None, *, refused_timeout: float, silent_timeout: float
) -> str:
    """Block until ``port`` answers on one of ``hosts``, and return that address.

    Args:
        who: The port's holder, for messages.
        key: If given, the holder must be a coordinator with this key.
        refused_timeout: Seconds to go on while some machine answers, but has not opened the port.
        silent_timeout: Seconds to go on while none does.
    """
    started, reminded, first_odd_answer = time.monotonic(), False, 0.0
    while True:
        found, faults = first_answer([(host, port) for host in hosts], key)
        if found:
            return found[0]
        if any(isinstance(each, WrongSecret) for each in faults.values()):
            raise ValueError(
                f"At port {port}, {who} has another {TOKEN}. Set the same on every machine. Under `hetero launch`, "
                "paste the line that the first machine printed."
            )
        waited, report = time.monotonic() - started, describe(faults)
        is_odd = any(type(each) in (ConnectionError, ConnectionResetError) for each in faults.values())
        # The coordinator of a sweep's last job may be closing.
        first_odd_answer = (first_odd_answer or time.monotonic()) * is_odd
        if is_odd and first_odd_answer + timeouts().probe < time.monotonic():
            raise Unreachable(
                f"What answers for {who} has just stopped, or is another program or another release of "
                f"lightning-hetero. Tried {report}."
            )
        is_up = any(isinstance(each, ConnectionError) for each in faults.values())
        if waited > (refused_timeout if is_up else silent_timeout):
            raise Unreachable(f"There was no answer within {waited:.0f} s from {who}. Tried {report}.")
        if waited > _REMINDER and not reminded:
            reminded = True
            logger.info(f"still waiting for {who}, at {report}.")
        time.sleep(0.2)


def first_answer(endpoints: Iterable[Endpoint], key: str | None) -> tuple[Endpoint | None, Faults]:
    """Try all ``endpoints`` at once, and return the numeric one that answers first, and the faults until then.

    Raises `ProtocolMismatch` if the coordinator there has another release.
    """
    faults: Faults = {}
    names: dict[Endpoint, str] = {}
    for host, port in endpoints:
        name = network.format_endpoint(host, port)
        if not (addresses := network.resolve(host)):
            faults[name] = socket.gaierror(0, "the name does not resolve")
        names |= {(each, port): name if each == host else f"{name} = {each}" for each in addresses}
    threads = ThreadPoolExecutor(len(names) or 1, "hetero-dial")
    tries = {threads.submit(_probe, each, key): each for each in names}
    threads.shutdown(wait=False)
    for each in as_completed(tries):
        if (error := each.exception()) is None:
            return tries[each], faults
        if isinstance(error, ProtocolMismatch) or not isinstance(error, OSError | WrongSecret):
            raise error
        faults[names[tries[each]]] = error
    return None, faults


def describe(faults: Faults) -> str:
    def text(error: Exception) -> str:
        if isinstance(error, WrongSecret):
            return "a run with another secret"
        return "no answer" if isinstance(error, TimeoutError) else getattr(error, "strerror", None) or str(error)

    return network.list_faults({name: text(error) for name, error in sorted(faults.items())})


def _probe(endpoint: Endpoint, key: str | None) -> None:
    with socket.create_connection(endpoint, timeouts().probe) as connection:
        if key is not None:
            connection.sendall(preauth.request(name := preauth.signed_name(key, Purpose.PROBE)))
            with connection.makefile("rb") as answer:
                preauth.check_answer(key, name, answer.read(preauth.ANSWER_SIZE))
