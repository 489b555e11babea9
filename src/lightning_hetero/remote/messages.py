"""What a driver and its workers send each other, in the order of a run. Both run the same release."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from lightning_hetero.launch.membership import Lineup, Member
from lightning_hetero.remote.ambient import Ambient, Surroundings
from lightning_hetero.remote.ledger import Claim
from lightning_hetero.remote.mirror import Changes
from lightning_hetero.remote.sources import Sources


class Welcome(NamedTuple):
    """Sent once. The worker answers "ready", with its `Card`."""

    device: str
    address: str
    """This node's, as Ray knows it."""
    on_cluster: bool
    has_folder: bool


class Card(NamedTuple):
    system: str
    nccl: str
    networks: tuple[str, ...]


class Handle(NamedTuple):
    """Stands for an object that stays on the driver."""

    number: int
    is_callable: bool


class Terms(NamedTuple):
    """How the ranks of a call may change."""

    starting_size: int
    extra_cpus: int
    fewest: int
    is_chosen: bool
    """Whether we chose the workers, and so may retire them."""
    alone: Member | None = None
    """For a worker that is to join a fit under way, its place until it does."""
    prepares: bool = False
    """Whether such a worker is the first on its node."""


class Preface(NamedTuple):
    """What a worker needs before it imports anything of the user's."""

    sources: Sources
    surroundings: Surroundings
    packages: list[str]
    """Those that the order uses. The worker's answer gives their versions."""
    claim: Claim
    terms: Terms


class Order(NamedTuple):
    """Followed by the anchors. The worker answers "opened", and then gives its `Standing` to ask for a group."""

    trainer: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    datamodule: Any
    compiler: Any
    ambient: Ambient
    in_notebook: bool


class Formation(NamedTuple):
    """The answer to a `Standing`, like the next three. All from here to `Release` are urgent."""

    generation: int
    lineup: Lineup


class Replay(NamedTuple):
    messages: Sequence[bytes]


class Again(NamedTuple):
    """The order follows once more."""


class Stop(NamedTuple):
    """It may also come unasked."""

    cause: str


class Door(NamedTuple):
    """Where rank 0 holds a new group's store. The driver passes it on to the others."""

    generation: int
    hosts: list[str]
    port: int


class Dissolve(NamedTuple):
    """A member is lost, so the others must stop waiting on that group."""

    generation: int


class Arrivals(NamedTuple):
    """A new worker is waiting for the end of a step."""


class Halt(NamedTuple):
    """The driver has received SIGTERM."""


class Report(NamedTuple):
    """To a worker that is done: rank 0's outcome has not come, so send your own."""


class Release(NamedTuple):
    """To a worker that is done: let go of this call."""


class Failure(NamedTuple):
    pickled: bytes | None
    summary: str
    traceback: str
    is_echo: bool
    """Whether it only follows from another rank's."""
    exit_code: Any
    """Of a ``SystemExit``, which would lose it in a pickle."""

    @classmethod
    def of(cls, error: BaseException, is_echo: bool = False) -> "Failure":
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        summary, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        return cls(pickled, summary, trace, is_echo, error.code if isinstance(error, SystemExit) else None)

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(self.summary)
        if isinstance(error, SystemExit):
            error.code = self.exit_code
        return error


class Outcome(NamedTuple):
    """Rank 0's, whether or not the run failed, or another rank's if that one is lost."""

    result: Any
    changes: Changes
    strategy: dict[str, Any]
    precision: dict[str, Any]
    random: dict[str, Any]
    is_fit: bool
