"""The process of `hetero join`: it offers this machine's devices to a shared run, and connects again if it is cut off.

Its agent starts the workers that the run's driver asks for. Nothing here imports torch.
"""

import hashlib
import queue
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import dial, discovery, network, versions
from lightning_hetero.control.agent_process import AgentProcess, keys_for
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.dial import Faults
from lightning_hetero.control.join_code import JoinCode
from lightning_hetero.control.network import Endpoint, Unreachable
from lightning_hetero.control.preauth import WrongSecret
from lightning_hetero.control.server import Keys
from lightning_hetero.control.shared_nodes import NodeOffer
from lightning_hetero.control.wire import Frame

_MDNS_TIMEOUT, _PAUSE = 3.0, 1.0  # Seconds.


class _Ending(Enum):
    FINISHED = "the script has ended"
    DIED = "the driver has died in the middle of a call"
    CLOSED = "the other side has closed the connection"
    SILENT = "nothing has come for too long"


class Joiner:
    """Serves one shared run until it ends.

    Args:
        extra_endpoints: Endpoints to try besides those in the code, such as the near end of a tunnel.
    """

    def __init__(self, code: JoinCode, offer: NodeOffer, extra_endpoints: Sequence[Endpoint]) -> None:
        self._offer, self._keys = offer, keys_for(code.secret)
        # `ssh -L` usually forwards a port to the same number.
        self._endpoints = [*extra_endpoints, *((host, code.port) for host in (*code.hosts, "localhost"))]
        self._is_same_machine = not code.hosts or code.hosts[0] in network.interfaces()
        name = hashlib.sha256(self._keys.request_key.encode()).hexdigest()[:8]
        self._checkpoint = Path(f"interrupted-{name}.ckpt").absolute()
        self._link: _NodeLink | None = None
        self._has_checked_versions = False

    def serve(self) -> bool:
        """Block until the run has ended, and return whether it ended normally.

        Raises ``Unreachable`` if the run is never found, and ``ValueError`` if this machine cannot work with it.
        """
        endpoint = self._find_first()
        while (ending := self._serve_at(endpoint)) is not _Ending.FINISHED:
            assert self._link is not None
            if ending is _Ending.DIED or not (found := self._find_again(endpoint, ending)):
                logger.error("the run has ended unexpectedly on the machine that launched it.")
                self._link.save_and_stop_workers(self._checkpoint)
                self._link.wait_for_workers(timeouts().saving)
                self._say_how_to_resume()
                return False
            endpoint = found
        logger.info("the script has ended. The launching machine shows whether it succeeded.")
        return True

    def leave(self) -> None:
        """Block until the workers have left at the end of a step, or have saved their checkpoint."""
        if link := self._link:
            logger.info("leaving at the end of this step. Press Ctrl-C again to leave at once.")
            link.withdraw()
            self._say_how_to_resume()

    def close(self) -> None:
        """End the agent and any workers. Blocks."""
        link, self._link = self._link, None
        if link:
            link.close()

    def _serve_at(self, endpoint: Endpoint) -> _Ending:
        self.close()
        link = self._link = _NodeLink(endpoint, self._keys)
        try:
            run = link.request("describe_run")
            self._check_versions(run)
            link.request("offer", node=self._offer)
        except (ConnectionError, TimeoutError):
            return _Ending.CLOSED
        # The run has gone on without this machine, so what its workers saved is out of date.
        self._checkpoint.unlink(missing_ok=True)
        devices, where = ", ".join(self._offer.devices), network.format_endpoint(*endpoint)
        logger.info(f"connected to {run['script']} on {run['host']}, at {where}. Offering {devices}.")
        return link.wait_until_closed()

    def _check_versions(self, run: dict[str, Any]) -> None:
        if self._has_checked_versions:
            return
        theirs, own = run["versions"], versions.installed()
        machines = {run["host"]: theirs, "this machine": own}
        if run["source"] != (source := versions.source_digest()):
            theirs["lightning-hetero"] += f" (source {run['source']})"
            own["lightning-hetero"] += f" (source {source})"
        said = {
            name: f"{clause}. {versions.remedy(name, theirs[name])}"
            for name, clause in versions.differences(machines).items()
        }
        if versions.pickle_conflicts(machines):
            raise ValueError("\n  ".join(["This machine cannot join with these versions:", *said.values()]))
        for each in said.values():
            logger.warning(f"{each} Until then, results may differ slightly.")
        self._has_checked_versions = True

    def _search(self) -> tuple[Endpoint | None, Faults]:
        found, faults = dial.first_answer(self._endpoints, self._keys.request_key)
        if not found and (announced := discovery.find(self._keys.request_key, _MDNS_TIMEOUT)):
            found, more = dial.first_answer(announced, self._keys.request_key)
            faults |= more
        if found and found not in self._endpoints:
            self._endpoints.append(found)
        return found, faults

    def _find_first(self) -> Endpoint:
        deadline = time.monotonic() + timeouts().silence
        logger.info("looking for the run.")
        while not (found := self._search())[0]:
            tried = f"Tried {dial.describe(found[1])}, and mDNS."
            if any(isinstance(each, WrongSecret) for each in found[1].values()):
                raise Unreachable(f"The run that answers has a different join code. Copy its latest line. {tried}")
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"The run does not answer. {tried} Check that it is still running, and that its machine's firewall "
                    "allows that port. To reach it at another address, pass --coordinator HOST:PORT."
                )
            time.sleep(_PAUSE)
        return found[0]

    def _find_again(self, last: Endpoint, ending: _Ending) -> Endpoint | None:
        """Block until the run answers again, or return ``None`` once it is known to be over."""
        assert self._link is not None
        # A tunnel that has closed refuses connections too, and so may a firewall, so the run may not be over.
        was_closed = ending is _Ending.CLOSED and (self._is_same_machine or not network.is_loopback(last[0]))
        failures = 0
        while not (found := self._search())[0]:
            fault, failures = found[1].get(network.format_endpoint(*last)), failures + 1
            # The first try may reach the port of a process that is still dying, and be reset and not refused.
            has_ended = failures <= 2 and was_closed and isinstance(fault, ConnectionRefusedError)
            if has_ended or isinstance(fault, WrongSecret):
                return None
            if failures == 1:
                logger.warning("the run does not answer. Waiting to join it again; press Ctrl-C to stop.")
                self._link.save_and_stop_workers(self._checkpoint)
            time.sleep(_PAUSE)
        return found[0]

    def _say_how_to_resume(self) -> None:
        if self._checkpoint.exists():
            logger.warning(
                f"if the run has stopped, copy {self._checkpoint} to a machine that has the script, pass it as "
                "ckpt_path, and launch again there."
            )


class _NodeLink:
    """One connection to the run, through an agent of its own."""

    def __init__(self, endpoint: Endpoint, keys: Keys) -> None:
        self._frames: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._agent = AgentProcess(endpoint, keys=keys, for_driver=True, is_shared=True)
        self._client = ControlClient(self._agent.socket, self._frames.put)
        self._is_orphaned = False

    def request(self, op: str, **fields: Any) -> Any:
        return self._client.request(Frame(op, fields), timeouts().connect).fields["result"]

    def wait_until_closed(self) -> _Ending:
        """Print what the driver says of this machine, and block until the connection ends."""
        while True:
            if ending := self._handle(self._frames.get()):
                return ending

    def save_and_stop_workers(self, checkpoint: Path) -> None:
        """Have the workers end, after those that hold a fit's state have saved it."""
        if not self._is_orphaned:
            self._is_orphaned = True
            self._client.send(Frame("orphaned", {"path": str(checkpoint)}))

    def withdraw(self) -> None:
        """Ask for no more workers, and block until the present ones have gone or the connection has."""
        if self._is_orphaned:
            self.wait_for_workers(timeouts().saving)
            return
        self._client.send(Frame("offer", {"node": None, "id": -1}))
        # The signal is repeated for a worker that the driver has already asked for.
        while True:
            self._client.send(Frame("signal_workers", {"number": signal.SIGTERM}))
            if self.wait_for_workers(_PAUSE) or any(
                self._handle(self._frames.get()) for _ in range(self._frames.qsize())
            ):
                return

    def wait_for_workers(self, timeout: float) -> bool:
        """Block until all workers have ended, for at most ``timeout`` seconds, and return whether they have."""
        try:
            with suppress(ConnectionError):
                self._client.request(Frame("wait_for_ranks"), timeout)
        except TimeoutError:
            return False
        return True

    def close(self) -> None:
        self._client.flush(timeouts().shutdown)
        self._agent.close()

    @staticmethod
    def _handle(frame: Frame) -> _Ending | None:
        if frame.op == "notice":
            logger.warning(frame.fields["text"])
        elif frame.op == "run_ended":
            return _Ending.DIED if frame.fields["is_abrupt"] else _Ending.FINISHED
        return {"closed": _Ending.CLOSED, "agent_lost": _Ending.SILENT, "unreachable": _Ending.SILENT}.get(frame.op)
