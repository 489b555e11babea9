"""A worker's side of the `QuorumManager`: asking for a group, joining it, and leaving it when a rank is lost."""

import os
import platform
import queue
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.comm import nccl
from lightning_hetero.comm.backends import RankLocation, trusted_networks
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.comm.groups import open_default_group
from lightning_hetero.comm.store import CoordinatorStore
from lightning_hetero.control import network
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.control.quorum_manager import request_frame
from lightning_hetero.control.wire import Frame, split
from lightning_hetero.elastic.membership import Member, Membership, Quorum, update_rank_variables
from lightning_hetero.launchers.route_finder import NodeName, RouteFinder
from lightning_hetero.remote.messages import MembershipRules, RemoteError, WorkerSetup
from lightning_hetero.remote.worker.connection import ORPHANED

_STEPS_UNTIL_STABLE = 3  # Steps, after which a new worker's loss is not put down to its machine being unfit.
_ANSWERS = ("replay", "quorum", "restart", "stop")


class CallRestarted(BaseException):
    """A rank was lost while nothing had been trained, so the driver sends the call again."""


class ElasticMembership(Membership):
    """Asks the coordinator who the ranks are, and connects to them. It lasts as long as the worker's process.

    Args:
        send: Sends a message to the driver.
    """

    survives = may_change = has_driver = True

    def __init__(self, client: ControlClient, setup: WorkerSetup, send: Callable[..., None]) -> None:
        super().__init__(Quorum((), 0), 1)
        self.on_quorum: Callable[[], None] = lambda: None
        self._client, self._setup, self._send = client, setup, send
        self.address = network.LOOPBACK if setup.placement.is_local else network.candidates(setup.placement.address)[0]
        self.rescue_path: str | None = None
        """Where to save a checkpoint, once the driver is out of reach. Another thread sets it."""
        self._routes, self._keeps_order = RouteFinder(client), True
        self._nodes: dict[int, NodeName] = {}
        """The first rank of each node, and that node's name."""
        self._store = CoordinatorStore(client, self.aborter)
        self._inbox: queue.Queue[Frame] = queue.Queue()
        self._generation: int | None = None
        """The number of the group that this worker is in."""
        self._aborted_generation = -1
        self._cause: str | None = None
        self._first: dict[str, Any] = {}
        """The description of rank 0."""
        self._port = network.free_port()
        self._exported: list[str] = []
        self._steps = 0

    def begin(self, rules: MembershipRules) -> None:
        """Prepare for a call. A worker that is to join starts as a group of its own."""
        self.starting_size, self.min_ranks = rules.starting_size, rules.fewest
        self.extra_cpus, self.is_joining, self.has_arrivals = rules.extra_cpus, rules.is_joining, False
        self._keeps_order, self._steps, self._routes.is_stale = rules.keeps_order, 0, not rules.is_joining
        if rules.is_joining:
            self.quorum = Quorum((_member(self._setup.number, self._describe(), node=1),), 0)

    def on_frame(self, frame: Frame) -> None:
        """Act on a frame from the coordinator or the driver. Called by the client's thread."""
        if frame.op == "terminate":
            self.must_stop = True
        elif frame.op == "orphaned":
            self.rescue_path = frame.fields["path"]
            self.on_frame(Frame("stop", {"cause": ORPHANED}))
            self._inbox.put(Frame("release"))
        elif frame.op in ("worker_waiting", "quorum"):
            self.has_arrivals = frame.op == "worker_waiting"
        elif frame.op in ("abort_group", "stop"):
            self._aborted_generation = max(self._aborted_generation, frame.fields.get("generation", -1))
            self._cause = self._cause or frame.fields.get("cause")
            self._start_aborting()
        if frame.op in (*_ANSWERS, "send_result", "release"):
            self._inbox.put(frame)

    def wait_for(self, *ops: str) -> Frame:
        """Block for the next frame of one of these kinds."""
        while (frame := self._inbox.get()).op not in ops:
            pass
        return frame

    def report_failure(self, failure: RemoteError) -> None:
        """Have the coordinator stop the call, or go on without this worker if it is joining or optional."""
        name = f"rank {self.quorum.rank} on {self._setup.placement.host}"
        fields = {
            "cause": f"{name} failed: {failure.summary}",
            "details": failure.traceback.rstrip(),
            "summary": failure.summary,
        }
        is_own = not failure.is_secondary and isinstance(failure.error(), Exception)
        kinds = {"is_joining": self.is_joining, "is_optional": is_own and self._setup.placement.is_optional}
        self._client.send(Frame("call_failed", fields | kinds))

    def report_end(self, request: QuorumRequest) -> None:
        """Tell the coordinator that this worker's call has ended, having come as far as ``request`` says."""
        self._client.send(request_frame("call_ended", request))

    @property
    def is_rank_zero(self) -> bool:
        """Whether this worker is rank 0 of the run, and not of the group that it is alone in before it joins."""
        return self.quorum.rank == 0 and not self.is_joining

    @property
    @override
    def is_broken(self) -> bool:
        generation = self._generation
        return generation is not None and (self._cause is not None or self._aborted_generation >= generation)

    @override
    def note_step(self) -> None:
        if self.rescue_path:
            raise RankFailure(ORPHANED)  # A rank that trains alone makes no exchange that would fail.
        self._steps += 1
        if self._steps == _STEPS_UNTIL_STABLE:
            self._send("proven")

    @override
    def bring_back(self, slots: Collection[int]) -> None:
        self._send("call back", list(slots))

    @override
    def regroup(self, request: QuorumRequest) -> Sequence[bytes] | None:
        if self._cause is not None:
            raise RankFailure(self._cause)
        self._client.send(request_frame("quorum_request", request, description=self._describe()))
        answer = self.wait_for(*_ANSWERS)
        if answer.op == "replay":
            return split(answer.body)
        if answer.op == "stop":
            raise RankFailure(answer.fields["cause"])
        self.leave_group()
        if answer.op == "restart":
            raise CallRestarted
        numbers, descriptions = answer.fields["members"], answer.fields["descriptions"]
        nodes = list(dict.fromkeys(each["node"] for each in descriptions))
        members = (_member(n, each, nodes.index(each["node"])) for n, each in zip(numbers, descriptions, strict=True))
        newcomers = tuple(map(numbers.index, answer.fields["newcomers"]))
        # If a fault has cost no member, a link between two of them has failed.
        self._routes.is_stale |= bool(request.fault) and numbers == self.quorum.numbers
        self.is_misordered = not descriptions[0]["prefers_zero"] and any(each["prefers_zero"] for each in descriptions)
        on_node = [each["node"] for each in descriptions]
        self._nodes = {on_node.index(each["node"]): NodeName(each["node"], each["host"]) for each in descriptions}
        self.quorum, self._first = Quorum(tuple(members), numbers.index(self._setup.number), newcomers), descriptions[0]
        self._generation = answer.fields["generation"]
        self._start_aborting()
        update_rank_variables(self.quorum.role)
        self.on_quorum()
        return None

    @override
    def connect(self, backend: str, timeout: timedelta) -> None:
        for name in self._exported:
            os.environ.pop(name, None)
        role, hook = self.quorum.role, sys.excepthook
        variables = self._choose_addresses(backend) if role.size > 1 else network.settings_for(network.LOOPBACK)
        self._exported = [name for name in variables if name not in os.environ]
        os.environ.update({name: variables[name] for name in self._exported})
        store = dist.PrefixStore(f"group{self._generation}", self._store if role.size > 1 else dist.HashStore())
        try:
            open_default_group(backend, store, role.rank, role.size, timeout, self.aborter)
        finally:
            sys.excepthook = hook  # torch wraps it once more each time.

    def leave_group(self) -> None:
        self._generation = None
        self.aborter.destroy()

    def _describe(self) -> dict[str, Any]:
        """Return what the other workers need to know of this one. The networks may change with each call."""
        placement = self._setup.placement
        location = [
            platform.system(),
            placement.device,
            nccl.release(),
            () if placement.is_optional else trusted_networks(),
        ]
        own = {"node": placement.node, "slot": placement.slot, "address": placement.address, "port": self._port}
        prefers_zero = placement.is_on_drivers_node and not self._keeps_order
        flags = {"is_optional": placement.is_optional, "prefers_zero": prefers_zero}
        return own | flags | {"host": placement.host, "location": location}

    def _choose_addresses(self, backend: str) -> dict[str, str]:
        """Block until the nodes know how to reach each other, and return the variables that say so."""
        variables, first = network.settings_for(network.LOOPBACK), network.LOOPBACK
        if len(self._nodes) > 1:
            own, towards = self._setup.placement.node, self._first["address"]
            found = self._routes.find(self._all_gather, self.quorum.rank, self._nodes, own, towards)
            if found.fault and backend != "bridge":
                raise found.fault
            variables, first = found.variables(), found.addresses[self._first["node"]]
        return variables | {"MASTER_ADDR": first, "MASTER_PORT": str(self._first["port"])}

    def _all_gather(self, topic: str, value: Any) -> list[Any]:
        rank, size, *_ = self.quorum.role
        try:
            return self._client.all_gather(
                f"group{self._generation}/{topic}", rank, range(size), value, None, self.aborter.aborted
            )
        except CancelledError:
            raise PeerLost("A rank was lost while the group was forming.") from None

    def _start_aborting(self) -> None:
        self.aborter.abort_while(lambda: self.is_broken)


def _member(number: int, description: dict[str, Any], node: int) -> Member:
    system, device, release, networks = description["location"]
    place = RankLocation(node, system, device, release, networks=tuple(networks))
    return Member(number, description["slot"], place, description["is_optional"])
