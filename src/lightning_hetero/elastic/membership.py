"""Who a run's ranks are, and how that changes."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.comm.errors import lost_contact
from lightning_hetero.control.network import LOOPBACK, Unreachable
from lightning_hetero.control.quorum import QuorumRequest


class RankInfo(NamedTuple):
    """This process's numbers. ``node`` is ``None`` until the ranks have met, if the launcher gives none."""

    rank: int
    size: int
    local_rank: int
    node: int | None

    def variables(self) -> dict[str, str]:
        return dict(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK"), map(str, self), strict=True))


class Member(NamedTuple):
    number: int
    """It stays with the process, and is never given to another."""
    slot: int
    """Its rank at the start, or that of the process it stands in for. Settings with a value a rank go by it."""
    place: RankLocation


class Quorum(NamedTuple):
    """The ranks from one change to the next."""

    members: tuple[Member, ...]
    rank: int
    newcomers: tuple[int, ...] = ()
    """The ranks that have yet to be given the training's state."""

    @property
    def numbers(self) -> list[int]:
        return [member.number for member in self.members]

    @property
    def places(self) -> list[RankLocation]:
        return [member.place for member in self.members]

    @property
    def role(self) -> RankInfo:
        nodes = [place.node for place in self.places]
        node = nodes[self.rank]
        return RankInfo(self.rank, len(nodes), nodes[: self.rank].count(node), node)


class Membership:
    """Ranks that stay as they are. A loss ends the run.

    Args:
        starting_size: The ranks that there were at first.
        aborter: Aborts the groups after a loss.
    """

    survives = False
    """Whether the other ranks go on when one is lost."""
    may_change = False
    fewest = 1

    def __init__(self, quorum: Quorum, starting_size: int, aborter: GroupAborter | None = None) -> None:
        self.quorum, self.starting_size, self.aborter = quorum, starting_size, aborter or GroupAborter()
        self.is_joining = False
        """Whether this process is starting up alone, to join a fit that is under way."""
        self.has_arrivals = self.must_stop = False
        """Set by another thread."""
        self.extra_cpus = 0
        """How many of the starting ranks are CPUs that we added beside GPUs."""
        self.address = LOOPBACK
        """Where ranks on other machines reach this one, now or once they join."""

    @property
    def batch_ranks(self) -> int:
        """The number of ranks by which the default global batch is counted."""
        return self.starting_size - self.extra_cpus

    @property
    def is_broken(self) -> bool:
        """Whether the groups have been aborted, because of a loss."""
        return self.aborter.aborted.done()

    def is_recoverable(self, error: BaseException) -> bool:
        """Whether ``error`` is cured by forming the group again. A live rank that is too slow is not."""
        if not self.survives or isinstance(error, RankFailure):
            return False
        if self.is_broken:
            return isinstance(error, RuntimeError | PeerTimeout | Unreachable)
        return isinstance(error, Unreachable) or (lost_contact(error) and not isinstance(error, PeerTimeout))

    def describe_fault(self, error: BaseException) -> dict[str, Any]:
        """The part of a `QuorumRequest` that describes ``error``."""
        suspect = error.suspect if isinstance(error, Unreachable) else None
        return {
            "fault": str(error) or repr(error),
            "suspect": None if suspect is None else self.quorum.numbers[suspect],
        }

    def note_step(self) -> None:
        """Called at the end of each training step."""

    def finish_joining(self) -> None:
        self.is_joining = False

    def may_retire(self, rank: int) -> bool:
        """Whether its device was our choice, and its process may leave."""
        return False

    def regroup(self, request: QuorumRequest) -> Sequence[bytes] | None:
        """Block until all ranks have come, close all groups and take the new `quorum`. Ranks that leave end here.

        Returns:
            If another rank is an exchange ahead, that exchange's messages. Then nothing has changed yet.
        """
        raise TypeError("These ranks cannot change.")

    def connect(self, backend: str, timeout: timedelta) -> None:
        """Make the default group for the `quorum`, on all ranks together."""
        raise TypeError("These ranks cannot change.")


def renumber(role: RankInfo) -> None:
    """Correct the variables that name this process's numbers."""
    os.environ.update({name: value for name, value in role.variables().items() if name in os.environ})
