"""The set of ranks in a run, and the interface through which it changes."""

import os
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.backends import RankLocation, teams
from lightning_hetero.comm.errors import lost_contact
from lightning_hetero.comm.world import World
from lightning_hetero.control.network import LOOPBACK, Unreachable, bind_nccl
from lightning_hetero.control.quorum import QuorumRequest


class RankInfo(NamedTuple):
    """This process's rank and the world size. If the launcher gives no ``node``, it is ``None`` until rendezvous."""

    rank: int
    size: int
    local_rank: int
    node: int | None

    def variables(self) -> dict[str, str]:
        return dict(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK"), map(str, self), strict=True))


class Member(NamedTuple):
    number: int
    """The ID of the process, which it keeps when ranks change and which is never reused."""
    slot: int
    """The starting rank of this process, or of the one that it replaces. Per-rank settings are indexed by slot."""
    place: RankLocation
    is_optional: bool = False
    """Whether the run goes on without this process if it raises an error, as it does for a machine that has joined."""


class Quorum(NamedTuple):
    """The members of the group between two changes of ranks, in rank order, and this process's rank among them."""

    members: tuple[Member, ...]
    rank: int
    newcomers: tuple[int, ...] = ()
    """The ranks that have yet to receive the training state."""

    @property
    def numbers(self) -> list[int]:
        return [member.number for member in self.members]

    @property
    def slots(self) -> list[int]:
        return [member.slot for member in self.members]

    @property
    def places(self) -> list[RankLocation]:
        return [member.place for member in self.members]

    @property
    def role(self) -> RankInfo:
        nodes = [place.node for place in self.places]
        node = nodes[self.rank]
        return RankInfo(self.rank, len(nodes), nodes[: self.rank].count(node), node)


class Membership:
    """A fixed set of ranks, in which a lost rank ends the run. Subclasses let the ranks change.

    Args:
        starting_size: The number of ranks at the start of the run.
        aborter: Aborts the process groups when a rank is lost.
    """

    survives = False
    """Whether the other ranks go on when one is lost."""
    has_driver = False
    """Whether ranks that leave end, and those that join are new processes. Otherwise each rank runs the script."""
    may_change = False
    min_ranks = 1

    def __init__(self, quorum: Quorum, starting_size: int, aborter: GroupAborter | None = None) -> None:
        self.quorum, self.starting_size, self.aborter = quorum, starting_size, aborter or GroupAborter()
        self.is_joining = False
        """Whether this process is to join a fit that is under way, and has yet to get its state."""
        self.lacks_rank_zero = False
        """Whether the first rank of the group is not the process that holds the loggers and the files."""
        self.has_arrivals = self.must_stop = False
        """Whether a new worker is waiting to join, and whether the run must stop. Another thread sets both."""
        self.lost_slots: frozenset[int] = frozenset()
        """The slots of the ranks that the others go on without, where nothing can replace them."""
        self.is_misordered = False
        """Whether a worker on the driver's node has just joined, and should be rank 0 now that it has the state."""
        self.extra_cpus = 0
        """The number of starting ranks that are CPUs added automatically beside GPUs."""
        self.address = LOOPBACK
        """The address at which ranks on other nodes reach this one, including ranks that join later."""

    @property
    def default_loader_batches(self) -> int:
        """The number by which a loader's batch size is multiplied to give the default global batch."""
        return self.starting_size - self.extra_cpus

    @property
    def numbers(self) -> list[int]:
        """The numbers of all live members, including those that wait while they sit out."""
        return self.quorum.numbers

    @property
    def can_recover(self) -> bool:
        """Whether the others would go on if a rank were lost now."""
        return self.survives

    @property
    def is_broken(self) -> bool:
        """Whether the process groups have been aborted, because a rank was lost."""
        return self.aborter.aborted.done()

    def is_recoverable(self, error: BaseException) -> bool:
        """Return whether forming a new group cures ``error``. It does not cure a live rank that is too slow."""
        if not self.can_recover or isinstance(error, RankFailure):
            return False
        if self.is_broken:
            return isinstance(error, RuntimeError | PeerTimeout | Unreachable)
        return isinstance(error, Unreachable) or (lost_contact(error) and not isinstance(error, PeerTimeout))

    def describe_fault(self, error: BaseException) -> dict[str, Any]:
        """Return the fields of a `QuorumRequest` that describe ``error``."""
        suspect = error.suspect if isinstance(error, Unreachable) else None
        return {
            "fault": str(error) or repr(error),
            "suspect": None if suspect is None else self.quorum.numbers[suspect],
        }

    def open_world(self, world: World, backend: str, named_backend: str | None) -> None:
        """Open the run's groups for the `quorum`, given the backend that the user has named. Blocks for all ranks."""
        places, rank = self.quorum.places, self.quorum.rank
        if backend == "nccl" or any(rank in team for team in teams(backend, places)):
            is_trusted = named_backend == "nccl" or (named_backend is None and places[rank].networks)
            spans_nodes = backend == "nccl" and len({place.node for place in places}) > 1
            bind_nccl(self.address if is_trusted else LOOPBACK, spans_nodes)
        world.channel.optional_ranks = [number for number, each in enumerate(self.quorum.members) if each.is_optional]
        world.open(backend, places)

    def start_training(self) -> None:
        """Record that all ranks hold a fit's state."""

    def take_losses(self) -> list[str]:
        """Return a message for each loss since the last call, unless a driver reports those."""
        return []

    def note_step(self) -> None:
        """Record that a training step has ended. Each rank calls this after every step."""

    def finish_joining(self) -> None:
        self.is_joining = False

    def bring_back(self, slots: Collection[int]) -> None:
        """Have new workers started in the ``slots`` of retired ones. This does not block."""
        raise TypeError("These ranks cannot change.")

    def regroup(self, request: QuorumRequest) -> Sequence[bytes] | None:
        """Block until all ranks have called this, close all groups and adopt the new `quorum`. Leaving ranks end here.

        Returns:
            ``None``, or the messages of an exchange that another rank is ahead by. In that case nothing has changed.
        """
        raise TypeError("These ranks cannot change.")

    def connect(self, backend: str, timeout: timedelta) -> None:
        """Create the default process group for the `quorum`. It blocks until all ranks have called it."""
        raise TypeError("These ranks cannot change.")


def update_rank_variables(role: RankInfo) -> None:
    """Update those of ``RANK``, ``WORLD_SIZE``, ``LOCAL_RANK`` and ``NODE_RANK`` that are set in the environment."""
    os.environ.update({name: value for name, value in role.variables().items() if name in os.environ})
