"""What a driver and its workers send each other, in the order of a run. Both run the same release."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from lightning_hetero.launch.job import Role
from lightning_hetero.remote.ambient import Ambient, Surroundings
from lightning_hetero.remote.ledger import Claim
from lightning_hetero.remote.mirror import Changes
from lightning_hetero.remote.sources import Sources


class Welcome(NamedTuple):
    """Sent once. Rank 0 answers with the addresses and the port of its store, which all ranks are then sent."""

    role: Role
    devices: list[str]
    """Of the ranks on this node."""
    address: str | None
    """This node's, as Ray knows it, or ``None`` if all ranks are on one."""
    on_cluster: bool
    has_folder: bool


class Preface(NamedTuple):
    """What a worker needs before it imports anything of the user's."""

    sources: Sources
    surroundings: Surroundings
    packages: list[str]
    """Those that the order uses. The worker's answer gives their versions."""
    claim: Claim


class Order(NamedTuple):
    """Followed by the anchors. The worker answers "ready" once it has opened it, and is then told to go."""

    trainer: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    datamodule: Any
    compiler: Any
    ambient: Ambient
    in_notebook: bool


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
    """Rank 0's, whether or not the run failed."""

    result: Any
    changes: Changes
    strategy: dict[str, Any]
    precision: dict[str, Any]
    random: dict[str, Any]
    is_fit: bool
