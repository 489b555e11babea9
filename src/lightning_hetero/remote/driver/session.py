"""This process's workers, which outlive a Trainer so that the next one finds them started.

There is one set at a time: a second would wait for the GPUs that the first holds.
"""

import atexit
import copy
import itertools
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_hetero.comm.backends import DECLARED, Place
from lightning_hetero.comm.bridge import is_encryption_disabled
from lightning_hetero.comm.errors import PeerTimeout
from lightning_hetero.launch.command import is_interactive
from lightning_hetero.launch.membership import Lineup, Member, Role
from lightning_hetero.launch.network import START_UP
from lightning_hetero.launch.watch import RankFailure
from lightning_hetero.remote import parcel, sources
from lightning_hetero.remote.driver.crew import Crew, Exited
from lightning_hetero.remote.driver.recruiter import Vacancies
from lightning_hetero.remote.ground.base import Ground, ThisMachine
from lightning_hetero.remote.ledger import Ledger
from lightning_hetero.remote.messages import Card, Failure, Formation, Welcome

if TYPE_CHECKING:
    from lightning_hetero.remote.cluster import RayCluster


ledger = Ledger()
_numbers = itertools.count()


class WorkerTraceback(Exception):
    """Shows where on a worker an error was raised."""


class Session:
    def __init__(self, wanted: Any, ground: Ground) -> None:
        self.wanted, self.crew = wanted, Crew(ground)
        self.number = next(_numbers)
        self.members = list(ground.posts)
        """The workers that are ranks, in order."""
        self.starting_size = len(self.members)
        self.fewest = wanted["min_workers"] if isinstance(wanted, dict) else 1
        self.generation = 0
        """The number of the latest group."""
        self.vacancies = Vacancies()
        self.cards: dict[int, Card] = {}
        self.code: dict[tuple[str, str], bytes] = {}
        self.remarks: set[str] = set()
        self.owner = os.getpid()
        self._seated = {worker: (worker, post.host) for worker, post in ground.posts.items()}
        """The rank and the host of each member of the latest group."""

    def start(self) -> None:
        """Block until every worker's process is up. Raises the first failure."""
        for worker in self.members:
            self.welcome(worker)
        deadline = time.monotonic() + START_UP.seconds
        while silent := [each for each in self.members if each not in self.cards]:
            if time.monotonic() > deadline:
                raise PeerTimeout(f"{', '.join(map(self.name, silent))} did not start within {START_UP}.")
            if (event := self.crew.hear(0.2)) is None:
                continue
            if isinstance(event.content, RankFailure):
                loss = f"{self.name(event.worker)} {event.content}"
                if isinstance(event.content, Exited) or len(self.members) <= self.fewest:
                    raise RankFailure(loss)
                say(loss)
                self.dismiss(event.worker, failed_to_join=True)
                continue
            kind, answer, *_ = parcel.unpacker(event.content)()
            if kind == "done":
                raise self.error_of(event.worker, answer)
            self.cards[event.worker] = answer

    def welcome(self, worker: int) -> None:
        """Start its process."""
        ground = self.crew.ground
        post = ground.posts[worker]
        nodes = [ground.posts[each].node for each in dict.fromkeys([*self.members, worker])]
        rank = self.members.index(worker) if worker in self.members else len(nodes) - 1
        node = list(dict.fromkeys(nodes)).index(post.node)
        self.crew.start(worker, Role(rank, len(nodes), nodes[:rank].count(post.node), node))
        welcome = Welcome(post.device, post.address, not ground.is_local, ground.has_folder)
        self.crew.send([worker], parcel.pack(welcome))

    def member(self, worker: int, node: int) -> Member:
        post, card = self.crew.ground.posts[worker], self.cards[worker]
        # Workers take HETERO_ENCRYPT from the driver at each call, long after they have sent their cards.
        networks = card.networks + (DECLARED,) * is_encryption_disabled()
        return Member(worker, post.seat, Place(node, card.system, post.device, card.nccl, networks=networks))

    def form(self, workers: Sequence[int], newcomers: Sequence[int]) -> list[int]:
        """Have ``workers`` make a group, and return them in rank order. A node's ranks are together."""
        posts = self.crew.ground.posts
        nodes = list(dict.fromkeys(posts[each].node for each in workers))
        self.members = sorted(workers, key=lambda each: nodes.index(posts[each].node))
        self.generation += 1
        self._seated = {worker: (rank, posts[worker].host) for rank, worker in enumerate(self.members)}
        members = tuple(self.member(each, nodes.index(posts[each].node)) for each in self.members)
        for rank, worker in enumerate(self.members):
            lineup = Lineup(members, rank, tuple(map(self.members.index, newcomers)))
            self.crew.notify([worker], Formation(self.generation, lineup))
        return list(self.members)

    def dismiss(self, worker: int, failed_to_join: bool = False, is_retired: bool = False) -> None:
        post = self.crew.ground.posts[worker]
        self.members = [each for each in self.members if each != worker]
        self.cards.pop(worker, None)
        self.crew.dismiss(worker)
        if is_retired:
            self.vacancies.retire(post)
        else:
            self.vacancies.add(post, failed_to_join)

    def error_of(self, worker: int, failure: Failure) -> BaseException:
        error = failure.error()
        rank, host = self._seated[worker]
        error.__cause__ = WorkerTraceback(f"on rank {rank}, on {host}\n\n{failure.traceback.rstrip()}")
        return error

    def rank_of(self, worker: int) -> int:
        return self._seated[worker][0]

    def name(self, worker: int) -> str:
        if worker not in self._seated:
            return f"a new worker on {self.crew.ground.posts[worker].host}"
        return "rank {} on {}".format(*self._seated[worker])

    def suits(self, wanted: Any, found: sources.Sources, is_by_rank: bool) -> bool:
        """Whether the next call can have these workers. If so, they are put in order and listened to again."""
        posts = self.crew.ground.posts
        has_grown = any(posts[each].seat >= self.starting_size for each in self.members)
        if self.wanted != wanted or len(self.members) < self.fewest or (is_by_rank and has_grown):
            return False
        # Losses have renumbered the ranks. A new call finds each device under the rank that it first had.
        self.members.sort(key=lambda each: posts[each].seat)
        return not self._is_stale(found) and self.crew.wake()

    def new_sources(self, found: sources.Sources) -> sources.Sources:
        """Whole packages that have a new file, or changed data. Edits to code do not affect a running script."""
        digests = sources.digests(found)
        fresh = {
            (root, name.partition("/")[0])
            for (root, name), digest in digests.items()
            if (root, name) not in self.code or (digest != self.code[root, name] and not name.endswith(".py"))
        }
        self.code |= digests
        wanted = {
            root: {name: data for name, data in files.items() if (root, name.partition("/")[0]) in fresh}
            for root, files in found.items()
        }
        return {root: files for root, files in wanted.items() if files}

    def _is_stale(self, found: sources.Sources) -> bool:
        """Whether a notebook may have reloaded a module that the workers hold."""
        code = ((name, digest) for name, digest in sources.digests(found).items() if name[1].endswith(".py"))
        return is_interactive() and any(self.code.get(name, digest) != digest for name, digest in code)


_sessions: list[Session] = []


def open_for(cluster: "RayCluster | None", devices: Sequence[str], found: sources.Sources, is_by_rank: bool) -> Session:
    """The workers of the last run if they suit, and otherwise new ones.

    Args:
        is_by_rank: Whether the call has settings with a value for each starting rank.
    """
    wanted = _wanted(cluster) if cluster else list(devices)
    if _sessions and not _sessions[0].suits(wanted, found, is_by_rank):
        close()
    if not _sessions:
        _sessions.append(Session(copy.deepcopy(wanted), _on_ray(cluster) if cluster else ThisMachine(devices)))
        # Registered anew, so that it runs before Ray's own.
        atexit.unregister(close)
        atexit.register(close)
        try:
            _sessions[0].start()
        except BaseException:
            close()
            raise
    return _sessions[0]


def close(only: "RayCluster | None" = None) -> None:
    if _sessions and _sessions[0].owner == os.getpid() and (only is None or _sessions[0].wanted == _wanted(only)):
        _sessions.pop().crew.close()


def say(message: str) -> None:
    print(f"hetero: {message}", file=sys.stderr)


def _on_ray(cluster: "RayCluster") -> Ground:
    from lightning_hetero.remote.ground.actors import RayGround

    return RayGround(cluster)


def _wanted(cluster: "RayCluster") -> dict[str, Any]:
    return {name: value for name, value in vars(cluster).items() if name != "placement_timeout"}
