"""A worker's membership of its driver's ranks."""

import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.control import network
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.elastic.membership import Membership, Quorum, open_default_group, renumber
from lightning_hetero.launchers import store, topology
from lightning_hetero.launchers.store import StoreConnection
from lightning_hetero.remote.messages import (
    AbortGroup,
    Endpoint,
    MembershipRules,
    NewQuorum,
    Replay,
    RestartCall,
    Stop,
    Terminate,
    WorkerWaiting,
)

_REACH = 5.0  # Seconds to reach a store that is known to be up.
_PROOF = 3  # Steps, after which a new worker's loss is not put down to its machine being unfit.
_POLL = 0.1


class CallRestarted(BaseException):
    """A rank was lost while nothing had been trained, so the driver sends the call again."""


class ElasticMembership(Membership):
    """One for the life of the process. The driver decides who the ranks are, and each group has a new store.

    Args:
        send: Tells the driver.
        address: This node's, as Ray knows it.
    """

    survives = may_change = True

    def __init__(self, send: Callable[..., None], address: str) -> None:
        super().__init__(Quorum((), 0), 1)
        self.on_quorum: Callable[[], None] = lambda: None
        self._send, self._address = send, address
        self.address = network.candidates(address)[0] if address else network.LOOPBACK
        self._inbox: queue.Queue[Any] = queue.Queue()
        self._lock = threading.Lock()
        self._generation: int | None = None
        self._dissolved = -1
        self._cause: str | None = None
        self._connection: StoreConnection | None = None
        self._exported: list[str] = []
        self._is_chosen = False
        self._steps = 0

    def begin(self, terms: MembershipRules) -> None:
        self.starting_size, self.fewest, self._is_chosen = terms.starting_size, terms.fewest, terms.is_chosen
        self.extra_cpus = terms.extra_cpus
        self.is_joining, self.has_arrivals = terms.alone is not None, False
        if terms.alone:
            self.quorum = Quorum((terms.alone,), 0)

    def hear(self, message: Any) -> None:
        """Called by the thread that listens to the driver."""
        if isinstance(message, Terminate):
            self.must_stop = True
        elif isinstance(message, WorkerWaiting):
            self.has_arrivals = True
        elif isinstance(message, AbortGroup | Stop):
            self._dissolved = max(self._dissolved, getattr(message, "generation", -1))
            self._cause = self._cause or getattr(message, "cause", None)
            threading.Thread(target=self._keep_cutting, name="hetero-cut", daemon=True).start()
        if isinstance(message, NewQuorum):
            self.has_arrivals = False
        if not isinstance(message, Terminate | WorkerWaiting | AbortGroup):
            self._inbox.put(message)

    def await_one_of(self, *kinds: type) -> Any:
        while not isinstance(message := self._inbox.get(), kinds):
            pass
        return message

    @property
    @override
    def is_broken(self) -> bool:
        return self._generation is not None and (self._cause is not None or self._dissolved >= self._generation)

    @override
    def note_step(self) -> None:
        self._steps += 1
        if self._steps == _PROOF:
            self._send("proven")

    @override
    def may_retire(self, rank: int) -> bool:
        return self._is_chosen

    @override
    def regroup(self, quorum_request: QuorumRequest) -> Sequence[bytes] | None:
        if self._cause is not None:
            raise RankFailure(self._cause)
        self._send("standing", quorum_request)
        answer = self.await_one_of(Replay, NewQuorum, RestartCall, Stop)
        if isinstance(answer, Replay):
            return answer.messages
        if isinstance(answer, Stop):
            raise RankFailure(answer.cause)
        self.leave_group()
        if isinstance(answer, RestartCall):
            raise CallRestarted
        self.quorum = answer.quorum
        with self._lock:
            self._generation = answer.generation
        if self.is_broken:
            self.hear(AbortGroup(answer.generation))
        renumber(self.quorum.role)
        self.on_quorum()
        return None

    @override
    def connect(self, backend: str, timeout: timedelta) -> None:
        for name in self._exported:
            os.environ.pop(name, None)
        role, hook = self.quorum.role, sys.excepthook
        alone = StoreConnection(dist.HashStore(), network.LOOPBACK, 0), network.settings_for(network.LOOPBACK)
        self._connection, variables = self._meet() if role.size > 1 else alone
        self._exported = [name for name in variables if name not in os.environ]
        os.environ.update({name: variables[name] for name in self._exported})
        try:
            open_default_group(backend, self._connection.under("group").store, role, timeout)
        finally:
            sys.excepthook = hook  # torch wraps it once more each time.

    def leave_group(self) -> None:
        with self._lock:
            self._generation = None
        self._aborter.destroy()
        self._connection = None

    def _meet(self) -> tuple[StoreConnection, dict[str, str]]:
        """The store, which this group's rank 0 holds, and the variables that name this node's address."""
        quorum, generation = self.quorum, self._generation
        at = [place.node for place in quorum.places]
        leaders = {at.index(node): f"rank {at.index(node)}'s node" for node in at}
        assert generation is not None
        spans_nodes = len(leaders) > 1
        if quorum.rank == 0:
            connection = store.serve(encrypted=spans_nodes)
            hosts = network.candidates(self._address) if spans_nodes else [network.LOOPBACK]
            self._send("door", Endpoint(generation, hosts, connection.port))
            reached = self._address if spans_nodes else network.LOOPBACK
        else:
            _, hosts, port = self._door(generation)
            try:
                connection = store.reach(
                    hosts, port, "rank 0", encrypted=spans_nodes, refused_timeout=0, silent_timeout=_REACH
                )
            except network.Unreachable as error:
                advice = "Let its firewall admit the other nodes on every port."
                raise network.Unreachable(f"{error} {advice}", quorum.rank) from None
            reached = connection.address
        address = network.LOOPBACK
        if spans_nodes:
            chosen = topology.addresses(partial(self._swap, connection.store), quorum.rank, leaders, reached)
            address = chosen[at.index(at[quorum.rank])]
        variables = {"MASTER_ADDR": reached, "MASTER_PORT": str(connection.port)}
        return connection, network.settings_for(address) | variables

    def _door(self, generation: int) -> Endpoint:
        while True:
            self._check()
            with suppress(queue.Empty):
                if isinstance(door := self._inbox.get(timeout=_POLL), Endpoint) and door.generation == generation:
                    return door

    def _swap(self, shared: dist.Store, topic: str, value: Any) -> list[Any]:
        keys = [f"{topic}/{rank}" for rank in range(len(self.quorum.members))]
        shared.set(keys[self.quorum.rank], json.dumps(value))
        while not shared.check(keys):
            self._check()
            time.sleep(0.005)
        return [json.loads(each) for each in shared.multi_get(keys)]

    def _check(self) -> None:
        if self.is_broken:
            raise PeerLost("A rank was lost while the group was forming.")

    def _keep_cutting(self) -> None:
        """More than once, since the main thread may be making connections."""
        while True:
            with self._lock:
                if not self.is_broken:
                    return
                self._aborter.cut()
            time.sleep(2 * _POLL)
