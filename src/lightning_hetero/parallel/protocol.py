"""The protocol by which the replicas agree on an update.

A training step calls `backward` for each micro-batch. At the end of a window it calls `start`, sends the result to
all ranks with the step's report, and passes every rank's result to `finish`. It then calls `scale`, `before_update`
and `optimizer_step`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.world import World

T = TypeVar("T")

Destinations = Callable[[Tensor], Sequence[tuple[int, int]] | None]
"""Returns a parameter's consecutive runs of elements, each as its length and the one rank that needs its gradient."""


class ReplicaSync(Stateful, ABC):
    """A method of synchronising the replicas. All ranks call each method together, unless it is marked as local."""

    can_sum_to_owners: ClassVar[bool] = False
    """Whether this method heeds `destinations`."""

    def __init__(self, world: World, atomically: Callable[[Callable[[], Any]], Any]) -> None:
        """Keep ``atomically``, which runs work that needs all ranks, and repeats it if a rank is lost meanwhile."""
        self._world, self._atomically = world, atomically
        self.destinations: Destinations | None = None
        """If this is set, `finish` leaves each gradient's sum only on the ranks that it names."""
        self.frees_early = True
        """Whether to free each gradient as soon as it has reached its `destinations`, and not only in `finish`."""
        self.summed_elsewhere: set[Tensor] = set()
        """The parameters that have a gradient after `finish`, but whose ``grad`` this rank has freed."""

    @classmethod
    @abstractmethod
    def bytes_per_step(cls, module: nn.Module) -> int:
        """Return the bytes that one update sends, apart from sparse gradients, whose size varies. This is local."""

    @classmethod
    def obstacle(cls, optimizers: Sequence[Optimizer], is_manual: bool, repeats_closure: bool = False) -> str | None:
        """Return an error message if this method cannot train with these optimizers. This is local."""
        return None

    @abstractmethod
    def track(self, names: dict[Tensor, str], sparse: Iterable[Tensor]) -> None:
        """Register the parameters, and those known to get sparse gradients. Block until all ranks have called this."""

    @property
    @abstractmethod
    def reached(self) -> Counter[Tensor]:
        """Return how often the latest backward pass added to each parameter's gradient. This is local."""

    @property
    @abstractmethod
    def is_reduced(self) -> bool:
        """Return whether no rank holds a part of a gradient that the others lack. This is local."""

    @abstractmethod
    def backward(
        self, run: Callable[[], None], *, overlap: bool, discard: bool, already_reached: Counter[Tensor] | None = None
    ) -> None:
        """Call ``run``, which runs a backward pass. Block for all ranks if the trainable parameters have changed.

        Args:
            overlap: Whether `start` follows, so that gradients may be sent while backward runs.
            discard: Whether to throw away what this pass adds. Weighting it by zero would keep NaNs.
            already_reached: What a failed pass over the same samples `reached`. Those gradients are not added again.
        """

    @abstractmethod
    def start(self) -> Any:
        """Start summing the remaining gradients without blocking, and return what all ranks need for `finish`."""

    @abstractmethod
    def finish(self, everyone: Sequence[Any]) -> None:
        """Block for the sums that `start` began, given what it returned on each rank. `before_update` may follow."""

    @abstractmethod
    def reduce_now(self) -> None:
        """Block until every rank has the exact sum of all gradients that have accumulated."""

    @abstractmethod
    def scale(self, factor: float) -> None:
        """Multiply the gradients by ``factor``."""

    @abstractmethod
    def clear(self) -> None:
        """Set the gradients to ``None``."""

    def before_update(self, optimizers: Sequence[Optimizer], loss_scale: Callable[[], float | None]) -> None:
        """Complete the gradients that hooks and ``optimizers`` will see. This may block for all ranks.

        Args:
            loss_scale: Returns the loss scaler's scale, if there is one. Reading it waits for the device.
        """

    def optimizer_step(self, optimizer: Optimizer, step: Callable[[], T]) -> T:
        """Call ``step``, which runs the closure and the optimizer, and leave the weights that the next step needs."""
        return step()

    @abstractmethod
    def check_direct_backward(self) -> None:
        """Raise if a backward pass has bypassed `backward`, and so was not weighted. This is local."""

    def quick_checkpoint(self) -> AbstractContextManager[None] | None:
        """Return a context in which a checkpoint leaves out this method's state, if that is slow to gather."""
        return None

    @abstractmethod
    def reset(self) -> None:
        """Remove the hooks, and forget the parameters and any sum in progress. This is local."""
