"""One rank's part of one loader's global batch, and what decides it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import bounds
from lightning_hetero.comm.channel import Channel

T = TypeVar("T")


@dataclass
class Piece:
    batch: Any
    count: int
    """The real samples in ``batch``. At 0 the batch is borrowed, and nothing may come of it."""
    sizes: tuple[int, ...]
    """Every rank's part of the global batch."""
    full: bool = False
    """Whether this is the plan's own split, so that its timing says something about the plan."""
    digest: int = 0
    """Identifies the global batch, where all ranks know it."""
    indices: list[Any] | None = None
    final: bool = False
    """Whether the pass is known to end here, which may be short of the loader's stated length."""
    recut: "Callable[[tuple[int, ...]], Piece] | None" = None
    """Loads this rank's part of the same global batch under another split."""


@dataclass
class Cursor:
    """Where a loop is. The feeds that advance together share one."""

    channel: Channel
    balancer: Balancer | None
    minimum: int
    """The smallest batch that the model can run."""
    seed: int = 0
    """The same on every rank, and different for each epoch."""
    step: int = 0
    """The balancer's number for the step being fetched."""
    limit: int | None = None
    """The most steps that this epoch takes."""
    skipping: bool = False
    """Whether that step was trained on before a resume, so that it need not be loaded."""

    def split(self, step: int, total: int) -> tuple[int, ...]:
        """Split the global batch of ``step``, which may lie ahead of the one being fetched."""
        assert self.balancer is not None
        return self.balancer.split(step, total, self.minimum)


def own_part(samples: Sequence[T], sizes: Sequence[int], rank: int, minimum: int) -> list[T]:
    """This rank's samples. A rank with none borrows the fewest that the model can run."""
    if sizes[rank]:
        return list(samples[bounds(sizes, rank)])
    return [samples[index % len(samples)] for index in range(minimum)]
