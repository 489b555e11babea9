"""Holds this process's workers, which outlive a Trainer so that the next one finds them started.

There is one set at a time: a second would wait for the GPUs that the first holds.
"""

import atexit
import copy
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers import shared_run
from lightning_hetero.launchers.command import is_interactive
from lightning_hetero.launchers.provider import LocalProvider, ResourceProvider
from lightning_hetero.launchers.ray.config import RayConfig
from lightning_hetero.launchers.shared_run import SharedProvider
from lightning_hetero.remote import sources
from lightning_hetero.remote.driver.scaler import VacantSlots
from lightning_hetero.remote.driver.worker_group import WorkerGroup, WorkerMessage
from lightning_hetero.remote.ledger import WorkerDataLedger
from lightning_hetero.remote.messages import RemoteError, WorkerSetup

ledger = WorkerDataLedger()
_numbers = itertools.count()


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the error that the driver raises."""


class Session:
    """A set of workers and their ranks. ``wanted`` is the cluster settings or the devices that it was started for."""

    def __init__(self, wanted: Any, provider: ResourceProvider) -> None:
        self.wanted, self.worker_group = wanted, WorkerGroup(provider)
        self.number = next(_numbers)
        self.members = list(provider.placements)
        """The workers that are ranks, in rank order."""
        self.idle: list[int] = []
        """The optional workers that have started up, and wait for a fit."""
        self.starting_size = sum(not each.is_optional for each in provider.placements.values())
        self.fewest = wanted["min_workers"] if isinstance(wanted, dict) else 1
        self.vacancies = VacantSlots()
        self._digests: dict[tuple[str, str], bytes] = {}
        self.warnings_shown: set[str] = set()
        self.owner = os.getpid()
        self._rank_and_host = {worker: (each.slot, each.host) for worker, each in provider.placements.items()}
        """The rank and the host of each member of the latest group."""

    def start(self) -> None:
        """Block until every worker's process is up, or raise the first failure."""
        group, limit = self.worker_group, timeouts().start_up
        self.begin_call(limit)
        for worker in self.members:
            self.start_worker(worker)
        deadline, ready = time.monotonic() + limit, set[int]()
        while silent := [each for each in self.members if each not in ready]:
            if time.monotonic() > deadline:
                raise PeerTimeout(f"{', '.join(map(self.name, silent))} did not start within {limit:.0f} s.")
            event = group.receive(0.2)
            if isinstance(event, WorkerMessage):
                kind, *answer = serialization.unpacker(event.payload)()
                if kind == "done":
                    raise self.error_of(event.worker, answer[0])
                ready.add(event.worker)
            elif event and event.op == "lost":
                loss = f"{self.name(worker := event.fields['worker'])} {event.fields['what']}"
                # A worker that exits by itself, as when it cannot import a package, would do so again.
                if not self.is_optional(worker) and (event.fields["has_exited"] or len(self.required) <= self.fewest):
                    raise RankFailure(loss)
                logger.warning(loss)
                self.notify(worker, loss)
                self.dismiss(worker, failed_to_join=True)

    def is_optional(self, worker: int) -> bool:
        return self.worker_group.provider.placements[worker].is_optional

    def notify(self, worker: int, text: str) -> None:
        """Show ``text`` on a worker's own machine too, if someone has run `hetero join` there."""
        if self.is_optional(worker):
            self.worker_group.tell("notice", [self.worker_group.provider.agent_of(worker)], text=text)

    def set_aside_optional(self) -> None:
        """Move the optional members to `idle`, so that a call's ``world_size`` does not depend on who is there."""
        self.idle += filter(self.is_optional, self.members)
        self.set_members(self.required)

    @property
    def required(self) -> list[int]:
        """The members that are not optional."""
        return [each for each in self.members if not self.is_optional(each)]

    def begin_call(self, timeout: float) -> None:
        """Have the coordinator watch the members, each of which may keep the others waiting for ``timeout`` seconds."""
        self.worker_group.tell("begin_call", members=self.members, fewest=self.fewest, timeout=timeout)

    def start_worker(self, worker: int) -> None:
        provider = self.worker_group.provider
        placement = provider.placements[worker]
        nodes = [provider.placements[each].node for each in dict.fromkeys([*self.members, worker])]
        rank = self.members.index(worker) if worker in self.members else len(nodes) - 1
        node = list(dict.fromkeys(nodes)).index(placement.node)
        self.worker_group.start(worker, RankInfo(rank, len(nodes), nodes[:rank].count(placement.node), node))
        setup = WorkerSetup(worker, placement, provider.has_folder and not placement.is_local)
        self.worker_group.send([worker], serialization.pack(setup))

    def set_members(self, members: Sequence[int]) -> None:
        """Note the ranks of a new group, of which the driver may already have dismissed some."""
        placements = self.worker_group.provider.placements
        self.members = [each for each in members if each in self.worker_group.workers]
        self._rank_and_host = {each: (members.index(each), placements[each].host) for each in self.members}

    def dismiss(self, worker: int, failed_to_join: bool = False, is_retired: bool = False) -> None:
        """End a worker and free its slot. A retired worker's slot stays empty until it is called back."""
        placement = self.worker_group.provider.placements[worker]
        self.members = [each for each in self.members if each != worker]
        self.idle = [each for each in self.idle if each != worker]
        self.worker_group.dismiss(worker)
        if is_retired:
            self.vacancies.retire(placement)
        else:
            self.vacancies.add(placement, failed_to_join)

    def error_of(self, worker: int, failure: RemoteError) -> BaseException:
        error = failure.error()
        rank, host = self._rank_and_host[worker]
        error.__cause__ = WorkerTraceback(f"on rank {rank}, on {host}\n\n{failure.traceback.rstrip()}")
        return error

    def rank_of(self, worker: int) -> int:
        return self._rank_and_host[worker][0]

    def name(self, worker: int) -> str:
        if worker not in self._rank_and_host:
            return f"a new worker on {self.worker_group.provider.placements[worker].host}"
        return "rank {} on {}".format(*self._rank_and_host[worker])

    def can_reuse(self, wanted: Any, found: sources.Sources, has_per_rank_values: bool) -> bool:
        """Return whether the next call can reuse these workers, and sort them by slot. Block while they are pinged."""
        placements = self.worker_group.provider.placements
        has_grown = any(placements[each].slot >= self.starting_size for each in self.required)
        if self.wanted != wanted or len(self.required) < self.fewest or (has_per_rank_values and has_grown):
            return False
        # Losses have renumbered the ranks. A new call finds each device under the rank that it first had.
        self.members.sort(key=lambda each: placements[each].slot)
        if self._is_stale(found) or not all(map(self.is_optional, lost := self.worker_group.find_lost())):
            return False
        for worker in lost:
            self.dismiss(worker)
        return True

    def new_sources(self, found: sources.Sources) -> sources.Sources:
        """Return each package with a new file or changed data, and note it as sent. Edits to code do not count."""
        digests = sources.digests(found)
        # Edits to code do not affect a running script either.
        fresh = {
            (root, name.partition("/")[0])
            for (root, name), digest in digests.items()
            if (root, name) not in self._digests or (digest != self._digests[root, name] and not name.endswith(".py"))
        }
        self._digests |= digests
        wanted = {
            root: {name: data for name, data in files.items() if (root, name.partition("/")[0]) in fresh}
            for root, files in found.items()
        }
        return {root: files for root, files in wanted.items() if files}

    def _is_stale(self, found: sources.Sources) -> bool:
        """Return whether a notebook may have reloaded a module that the workers hold."""
        code = ((name, digest) for name, digest in sources.digests(found).items() if name[1].endswith(".py"))
        return is_interactive() and any(self._digests.get(name, digest) != digest for name, digest in code)


_sessions: list[Session] = []


def open_for(
    cluster: RayConfig | None, devices: Sequence[str], found: sources.Sources, has_per_rank_values: bool
) -> Session:
    """Return the last call's session if it can be reused. Otherwise start one, and block until its workers are up.

    Args:
        has_per_rank_values: Whether the call has settings with a value for each starting rank.
    """
    wanted = _wanted(cluster) if cluster else list(devices)
    if _sessions and not _sessions[0].can_reuse(wanted, found, has_per_rank_values):
        close()
    if not _sessions:
        _sessions.append(Session(copy.deepcopy(wanted), _new_provider(cluster, devices)))
        # Registering the handler again makes it run before Ray's own.
        atexit.unregister(close)
        atexit.register(close)
        try:
            _sessions[0].start()
        except BaseException:
            close()
            raise
    return _sessions[0]


def close(only: RayConfig | None = None) -> None:
    """Release this process's workers. With ``only``, do so only if they were started for those cluster settings."""
    if _sessions and _sessions[0].owner == os.getpid() and (only is None or _sessions[0].wanted == _wanted(only)):
        _sessions.pop().worker_group.provider.release()


def _new_provider(cluster: RayConfig | None, devices: Sequence[str]) -> ResourceProvider:
    if cluster is None:
        return SharedProvider(shared_run.runs[0], devices) if shared_run.runs else LocalProvider(devices)
    from lightning_hetero.launchers.ray.provider import RayProvider

    return RayProvider(cluster)


def _wanted(cluster: RayConfig) -> dict[str, Any]:
    return {name: value for name, value in vars(cluster).items() if name != "placement_timeout"}
