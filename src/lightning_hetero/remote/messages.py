"""What a driver and its workers send each other, in the order of a run. Both run the same release."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
from torch import Tensor

from lightning_hetero.launchers.provider import WorkerPlacement
from lightning_hetero.remote.ledger import KeptDataClaim
from lightning_hetero.remote.process_state import GlobalSettings, ProcessEnvironment
from lightning_hetero.remote.sources import Sources


class WorkerSetup(NamedTuple):
    """Sent once. The worker answers "ready"."""

    number: int
    placement: WorkerPlacement
    on_cluster: bool
    has_folder: bool


class ObjectHandle(NamedTuple):
    """Stands for an object that stays on the driver."""

    number: int
    is_callable: bool


class MembershipRules(NamedTuple):
    """How the ranks of a call may change."""

    starting_size: int
    extra_cpus: int
    fewest: int
    is_chosen: bool
    """Whether we chose the workers, and so may retire them."""
    is_joining: bool = False
    """Whether the worker is to join a fit under way."""
    prepares: bool = False
    """Whether such a worker is the first on its node."""


class CallSetup(NamedTuple):
    """What a worker needs before it imports anything of the user's."""

    sources: Sources
    surroundings: ProcessEnvironment
    packages: list[str]
    """Those that the order uses. The worker's answer gives their versions."""
    claim: KeptDataClaim
    terms: MembershipRules


class TrainerCall(NamedTuple):
    """Followed by the anchors. The worker answers "opened", and then gives its `Standing` to ask for a group."""

    trainer: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    datamodule: Any
    compiler: Any
    ambient: GlobalSettings
    in_notebook: bool


class RemoteError(NamedTuple):
    pickled: bytes | None
    summary: str
    traceback: str
    is_secondary: bool
    """Whether it only follows from another rank's."""
    exit_code: Any
    """Of a ``SystemExit``, which would lose it in a pickle."""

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
    assigned: list[AttributeChange]
    deleted: list[tuple[Any, str]]
    tensors: list[tuple[Tensor, Tensor, bool]]
    states: list[AttributeChange]
    """The ``state_dict`` of each callback of which a part stays behind."""
    left: list[str]
    """What changed, but neither goes back nor is kept."""


class CallResult(NamedTuple):
    """Rank 0's, whether or not the run failed, or another rank's if that one is lost."""

    result: Any
    changes: StateChanges
    strategy: dict[str, Any]
    precision: dict[str, Any]
    random: dict[str, Any]
    is_fit: bool
