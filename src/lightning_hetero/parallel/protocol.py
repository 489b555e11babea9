"""The protocol by which the replicas agree on an update.

A training step calls `backward` for each micro-batch. At the end of a window it calls `start`, sends the result to
all ranks with the step's report, and gives everyone's to `finish`. Then follow `scale`, `before_update` and
`optimizer_step`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hetero.base.state import Stateful

T = TypeVar("T")


class ReplicaSync(Stateful, ABC):
    """One way to make the replicas agree. All ranks call each method together, unless it says otherwise."""

    @classmethod
    @abstractmethod
    def bytes_per_step(cls, module: nn.Module) -> int:
        """Return the bytes that one update of ``module`` sends, without sparse gradients, whose size varies. Local."""

    @classmethod
    def obstacle(cls, optimizers: Sequence[Optimizer], is_manual: bool, repeats_closure: bool = False) -> str | None:
        """Return the error message if this method cannot train with these optimizers. Local."""
        return None

    @abstractmethod
    def track(self, names: dict[Tensor, str], sparse: Iterable[Tensor]) -> None:
        """Take the model's parameters, and those of them that are known to get sparse gradients. Blocks."""

    @property
    @abstractmethod
    def reached(self) -> Counter[Tensor]:
        """How often the latest backward added to each parameter's gradient."""

    @property
    @abstractmethod
    def is_reduced(self) -> bool:
        """Whether no rank holds a part of a gradient that the others lack."""

    @abstractmethod
    def backward(
        self, run: Callable[[], None], *, overlap: bool, discard: bool, served: Counter[Tensor] | None = None
    ) -> None:
        """Run a backward pass.

        Args:
            overlap: Whether `start` follows, so that gradients may be sent while backward runs.
            discard: Whether to throw away what this pass adds. Weighting it by zero would keep NaNs.
            served: What a failed pass over the same samples `reached`.
        """

    @abstractmethod
    def start(self) -> Any:
        """Start sending what is left, and return what the other ranks need for `finish`. Does not block."""

    @abstractmethod
    def finish(self, everyone: Sequence[Any]) -> None:
        """Block for the sums that `start` began, given what it returned on each rank. `before_update` may follow."""

    @abstractmethod
    def reduce_now(self) -> None:
        """Block until every rank has the exact sum of all that has accumulated."""

    @abstractmethod
    def scale(self, factor: float) -> None:
        """Multiply the gradients by ``factor``."""

    @abstractmethod
    def clear(self) -> None:
        """Drop the gradients."""

    def before_update(self, optimizers: Sequence[Optimizer], loss_scale: Callable[[], float | None]) -> None:
        """Complete the gradients that hooks and ``optimizers`` will see. May block.

        Args:
            loss_scale: Reads the loss scaler's scale, if there is one. That waits for the device.
        """

    def optimizer_step(self, optimizer: Optimizer, step: Callable[[], T]) -> T:
        """Call ``step``, which runs the closure and the optimizer, and leave the weights that the next step needs."""
        return step()

    @abstractmethod
    def check_strays(self) -> None:
        """Raise if a backward pass has gone around `backward`, and so had no weight. Local."""

    def quick_checkpoint(self) -> AbstractContextManager[None] | None:
        """If this method's state is slow to gather, return a context in which a checkpoint leaves it out."""
        return None

    @abstractmethod
    def reset(self) -> None:
        """Remove the hooks, and forget the parameters and any sum under way. Local."""
