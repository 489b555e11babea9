"""The interface between a worker and the kinds of call that it runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_hetero.base import serialization
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.launchers.provider import WorkerPlacement
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import CallResult, CallSetup
from lightning_hetero.remote.shared_objects import SharedObjects
from lightning_hetero.remote.state_diff import StateDiff
from lightning_hetero.remote.worker.connection import DriverConnection
from lightning_hetero.remote.worker.membership import ElasticMembership


class WorkerContext(NamedTuple):
    """What a worker gives a call."""

    link: DriverConnection
    membership: ElasticMembership
    placement: WorkerPlacement
    setup: CallSetup
    shared: SharedObjects
    changeable: list[Any]
    """The shared objects that the call may change, which are all but the classes and functions."""
    key: serialization.Key
    find: serialization.Key
    """These two turn a shared object into its key in a pickle, and back."""
    kept: dict[int, dict[str, tuple[Any, bool]]]
    """The data that earlier calls have left on this worker."""

    def restore_kept(self, owners: Sequence[Any]) -> None:
        """Restore the claimed attributes from earlier calls, and drop those whose owners no longer exist."""
        for number in self.kept.keys() - self.setup.claim.alive:
            del self.kept[number]
        for owner, (number, names) in self._claimed(owners):
            kept = self.kept.get(number, {})
            vars(owner).update({name: kept[name][0] for name in names if name in kept})

    def store_kept(self, owners: Sequence[Any], diff: StateDiff) -> list[Kept]:
        """Store the attributes that stay on this worker, and return their names for the driver's ledger."""
        for owner, (number, _) in self._claimed(owners):
            self.kept[number] = diff.kept(owner)
        kept = [self.kept[each[0]] if each else {} for each in self.setup.claim.owners]
        return [{name: is_data for name, (_, is_data) in each.items()} for each in kept]

    def _claimed(self, owners: Sequence[Any]) -> list[tuple[Any, tuple[int, list[str]]]]:
        return [(owner, each) for owner, each in zip(owners, self.setup.claim.owners, strict=True) if each]


class WorkerCall(ABC):
    """A driver makes and pickles this object. A worker calls `open`, `run`, `close`, and perhaps `outcome`."""

    quorum_request = QuorumRequest()
    """This rank's state once `run` has ended, for the coordinator."""
    must_start_again = False
    """Whether a rank was lost before any training, so that the driver has to send the call again."""

    @property
    @abstractmethod
    def is_global_zero(self) -> bool:
        """Whether this worker sends its outcome without being asked."""

    @abstractmethod
    def open(self, worker: WorkerContext) -> None:
        """Adapt the driver's objects to this worker, and record their state. No other rank takes part."""

    @abstractmethod
    def run(self) -> Any:
        """Run the call together with the other workers, and return its result."""

    @abstractmethod
    def close(self, has_failed: bool) -> list[Kept]:
        """End the call, and return the names of the attributes that this worker keeps for later ones."""

    @abstractmethod
    def outcome(self, result: Any) -> CallResult:
        """Return what goes back to the driver, even after a failure. Any rank may be asked for it."""
