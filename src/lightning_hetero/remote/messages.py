"""The messages between a driver and its workers, in the order in which they are sent. Both run the same release."""

import pickle
import traceback
from typing import Any, NamedTuple

import cloudpickle
from torch import Tensor

from lightning_hetero.launchers.provider import WorkerPlacement
from lightning_hetero.remote.ledger import KeptDataClaim
from lightning_hetero.remote.process_state import ProcessEnvironment
from lightning_hetero.remote.sources import Sources


class WorkerSetup(NamedTuple):
    """The first message to a new worker, which answers "ready"."""

    number: int
    placement: WorkerPlacement
    has_folder: bool
    """Whether the worker keeps the working folder in which it has started."""


class ObjectHandle(NamedTuple):
    """A reference to an object that stays on the driver."""

    number: int
    is_callable: bool


class MembershipRules(NamedTuple):
    """The rules by which the ranks of a call may change."""

    starting_size: int
    extra_cpus: int
    fewest: int
    keeps_order: bool
    """Whether the ranks keep the order of their slots. Otherwise rank 0 is on the driver's node if possible."""
    is_joining: bool = False
    """Whether the worker is to join a fit under way."""
    prepares: bool = False
    """Whether the joining worker is the first on its node, and so runs ``prepare_data``."""


class CallSetup(NamedTuple):
    """The settings that a worker needs for a call before it imports any of the user's code.

    The pickled `WorkerCall` and its shared objects follow. The worker answers "opened", and then asks for a quorum.
    """

    sources: Sources
    environment: ProcessEnvironment
    packages: list[str]
    """The packages that the call uses. The worker's answer gives their versions."""
    claim: KeptDataClaim
    rules: MembershipRules


class RemoteError(NamedTuple):
    """An exception in a form that reaches another process even if it cannot be pickled."""

    pickled: bytes | None
    summary: str
    traceback: str
    is_secondary: bool
    """Whether the error only follows from another rank's."""
    exit_code: Any
    """The code of a ``SystemExit``, which pickling would lose."""

    @classmethod
    def of(cls, error: BaseException, is_secondary: bool = False) -> "RemoteError":
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        summary, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        return cls(pickled, summary, trace, is_secondary, error.code if isinstance(error, SystemExit) else None)

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(self.summary)
        if isinstance(error, SystemExit):
            error.code = self.exit_code
        return error


class AttributeChange(NamedTuple):
    owner: Any
    name: str
    value: Any
    in_place: bool
    """Whether the value is still the object that the run began with."""

    def __str__(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"


class StateChanges(NamedTuple):
    """The changes that a call made to the shared objects, for the driver to apply."""

    assigned: list[AttributeChange]
    deleted: list[tuple[Any, str]]
    tensors: list[tuple[Tensor, Tensor, bool]]
    """Each shared tensor, its new data (or itself if unchanged), and its ``requires_grad``."""
    states: list[AttributeChange]
    """The ``state_dict`` of each callback that has an attribute which cannot be sent."""
    left: list[str]
    """The names of the changed attributes that are neither sent to the driver nor kept on the worker."""


class CallResult(NamedTuple):
    """The result and state that rank 0 sends, even if the call failed. If rank 0 is lost, another rank sends it."""

    result: Any
    changes: StateChanges
    random: dict[str, Any]
    extras: Any = None
    """What this kind of call sends besides."""
