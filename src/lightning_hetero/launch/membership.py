"""Who a run's ranks are, and how that changes."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_hetero.comm import nccl
from lightning_hetero.comm.backends import Place
from lightning_hetero.comm.cords import Cords
from lightning_hetero.comm.errors import PeerTimeout, lost_contact
from lightning_hetero.comm.world import connected, connecting_time
from lightning_hetero.launch.network import LOOPBACK, Unreachable
from lightning_hetero.launch.watch import RankFailure


class Role(NamedTuple):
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
    seat: int
    """Its rank at the start, or that of the process it stands in for. Settings with a value a rank go by it."""
    place: Place


class Lineup(NamedTuple):
    """The ranks from one change to the next."""

    members: tuple[Member, ...]
    rank: int
    newcomers: tuple[int, ...] = ()
    """The ranks that have yet to be given the training's state."""

    @property
    def numbers(self) -> list[int]:
        return [member.number for member in self.members]

    @property
    def places(self) -> list[Place]:
        return [member.place for member in self.members]

    @property
    def role(self) -> Role:
        nodes = [place.node for place in self.places]
        node = nodes[self.rank]
        return Role(self.rank, len(nodes), nodes[: self.rank].count(node), node)


class Standing(NamedTuple):
    """What a rank says when it needs a new group."""

    completed: int = 0
    last: Sequence[bytes] = ()
    """Both are its channel's."""
    is_training: bool = False
    """Whether it holds the state of a fit that can go on with other ranks."""
    is_planned: bool = False
    """Whether it has stopped between two steps, as all ranks agreed, and not for a fault."""
    retiring: tuple[int, ...] = ()
    departing: tuple[int, ...] = ()
    """Both hold members' numbers. Those that depart, such as for a reboot, are replaced if they can be."""
    admits: bool = False
    """Whether it has made ready to hand its state to new ranks."""
    is_stuck: bool = False
    """Whether the fault has ended its call of the Trainer."""
    fault: str = ""
    suspect: int | None = None
    """The member that this rank could not reach, which may be itself."""


class Membership:
    """Ranks that stay as they are. A loss ends the run.

    Args:
        starting_size: The ranks that there were at first.
        cords: Gets the connections of the groups.
    """

    survives = False
    """Whether the other ranks go on when one is lost."""
    may_change = False
    fewest = 1

    def __init__(self, lineup: Lineup, starting_size: int, cords: Cords | None = None) -> None:
        self.lineup, self.starting_size, self._cords = lineup, starting_size, cords or Cords()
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
        """Whether the groups have been cut, because of a loss."""
        return self._cords.are_cut

    def excuses(self, error: BaseException) -> bool:
        """Whether ``error`` is cured by forming the group again. A live rank that is too slow is not."""
        if not self.survives or isinstance(error, RankFailure):
            return False
        if self.is_broken:
            return isinstance(error, RuntimeError | PeerTimeout | Unreachable)
        return isinstance(error, Unreachable) or (lost_contact(error) and not isinstance(error, PeerTimeout))

    def complaint(self, error: BaseException) -> dict[str, Any]:
        """The part of a `Standing` that describes ``error``."""
        suspect = error.suspect if isinstance(error, Unreachable) else None
        return {
            "fault": str(error) or repr(error),
            "suspect": None if suspect is None else self.lineup.numbers[suspect],
        }

    def note_step(self) -> None:
        """Called at the end of each training step."""

    def finish_joining(self) -> None:
        self.is_joining = False

    def may_retire(self, rank: int) -> bool:
        """Whether its device was our choice, and its process may leave."""
        return False

    def regroup(self, standing: Standing) -> Sequence[bytes] | None:
        """Block until all ranks have come, close all groups and take the new `lineup`. Ranks that leave end here.

        Returns:
            If another rank is an exchange ahead, that exchange's messages. Then nothing has changed yet.
        """
        raise TypeError("These ranks cannot change.")

    def connect(self, backend: str, timeout: timedelta) -> None:
        """Make the default group for the `lineup`, on all ranks together."""
        raise TypeError("These ranks cannot change.")

    def connecting(self) -> AbstractContextManager[None]:
        """Groups are made in here, so that a loss can end the waits on them."""
        return self._cords.noting()


def open_default_group(backend: str, store: dist.Store, role: Role, timeout: timedelta) -> None:
    """Called on all ranks together, once they have met.

    No ``device_id`` is given. With one, the ranks that a Gloo subgroup leaves out would wait for the others in NCCL.
    """
    if dist.is_nccl_available():
        nccl.disable_watchdog()
    timeout = max(timeout, timedelta(seconds=10))
    dist.init_process_group(
        backend,
        store=store,
        rank=role.rank,
        world_size=role.size,
        timeout=connecting_time(backend, timeout),
    )
    connected(None, timeout)


def renumber(role: Role) -> None:
    """Correct the variables that name this process's numbers."""
    os.environ.update({name: value for name, value in role.variables().items() if name in os.environ})
