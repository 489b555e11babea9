"""This process's workers, which outlive a Trainer so that the next one finds them started.

There is one set at a time: a second would wait for the GPUs that the first holds.
"""

import atexit
import copy
import itertools
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_hetero.comm.errors import PeerTimeout
from lightning_hetero.launch.command import is_interactive
from lightning_hetero.launch.network import START_UP
from lightning_hetero.launch.watch import RankFailure
from lightning_hetero.remote import parcel, sources
from lightning_hetero.remote.crew import Crew, Ground, ThisMachine
from lightning_hetero.remote.ledger import Ledger
from lightning_hetero.remote.messages import Failure, Welcome

if TYPE_CHECKING:
    from lightning_hetero.remote.cluster import RayCluster


ledger = Ledger()
_numbers = itertools.count()
_UNPACKING = 30.0  # Seconds that a worker always has to open an order.


class WorkerTraceback(Exception):
    """Shows where on a worker an error was raised."""


class Session:
    def __init__(self, wanted: Any, ground: Ground) -> None:
        self.wanted, self.crew = wanted, Crew(ground)
        self.number = next(_numbers)
        self.code: dict[tuple[str, str], bytes] = {}
        self.remarks: set[str] = set()
        self.owner = os.getpid()

    def start(self) -> None:
        crew, posts = self.crew, self.crew.ground.posts
        crew.start()
        for rank, post in enumerate(posts):
            devices = [each.device for each in posts if each.node == post.node]
            address = post.address if len(devices) < len(posts) else None
            welcome = Welcome(crew.role(rank), devices, address, not crew.ground.is_local, crew.ground.has_folder)
            crew.send([rank], parcel.pack(welcome))
        crew.send(crew.ranks, parcel.pack(self.gather(START_UP.seconds)[0]))
        self.gather(START_UP.seconds)

    def gather(self, timeout: float) -> list[Any]:
        """Block until every worker is ready, and return what each said. Raises the first failure."""
        answers: dict[int, Any] = {}
        started, timeout = time.monotonic(), max(timeout, _UNPACKING)
        while silent := [rank for rank in self.crew.ranks if rank not in answers]:
            if time.monotonic() - max(started, self.crew.last_data) > timeout:
                raise PeerTimeout(
                    f"{self.names(silent)} did not answer within {timeout:.0f} s. If it is only slow, pass a longer "
                    "HeteroStrategy(timeout=...)."
                )
            if (event := self.crew.hear(0.2)) is None:
                continue
            if isinstance(event.content, RankFailure):
                raise event.content
            kind, answer, *_ = parcel.unpacker(event.content)()
            if kind == "done":
                raise self.error_of(event.rank, answer)
            answers[event.rank] = answer
        return [answers[rank] for rank in self.crew.ranks]

    def error_of(self, rank: int, failure: Failure) -> BaseException:
        error = failure.error()
        where = f"on rank {rank}, on {self.crew.ground.posts[rank].host}"
        error.__cause__ = WorkerTraceback(f"{where}\n\n{failure.traceback.rstrip()}")
        return error

    def names(self, ranks: Sequence[int]) -> str:
        return ", ".join(f"rank {rank} on {self.crew.ground.posts[rank].host}" for rank in ranks)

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

    def is_stale(self, found: sources.Sources) -> bool:
        """Whether a notebook may have reloaded a module that the workers hold."""
        code = ((name, digest) for name, digest in sources.digests(found).items() if name[1].endswith(".py"))
        return is_interactive() and any(self.code.get(name, digest) != digest for name, digest in code)


_sessions: list[Session] = []


def open_for(cluster: "RayCluster | None", devices: Sequence[str], found: sources.Sources) -> Session:
    """The workers of the last run if they suit, and otherwise new ones."""
    wanted = _wanted(cluster) if cluster else list(devices)
    if _sessions and (_sessions[0].wanted != wanted or _sessions[0].is_stale(found) or not _sessions[0].crew.wake()):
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


def _on_ray(cluster: "RayCluster") -> Ground:
    from lightning_hetero.remote.actors import RayGround

    return RayGround(cluster)


def _wanted(cluster: "RayCluster") -> dict[str, Any]:
    return {name: value for name, value in vars(cluster).items() if name != "placement_timeout"}
