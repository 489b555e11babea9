"""A split of the global batch, and the arithmetic that scales it to other sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Plan:
    """The split of a full global batch, or of a whole window if the ranks are assigned whole loader batches.

    ``batch_sizes`` holds each rank's samples, in rank order.
    """

    batch_sizes: tuple[int, ...]


def apportion(total: int, shares: Sequence[float], minimum: int = 1) -> tuple[int, ...]:
    """Divide ``total`` in proportion to ``shares``, by largest remainder. Ties go to the lower rank.

    A rank gets nothing or at least ``minimum``, unless ``total`` itself is smaller than that.
    """
    # Exact arithmetic, so that every rank rounds alike.
    weights = [share if isinstance(share, int) else Fraction(share) for share in shares]
    while True:
        whole = sum(weights)
        parts = [divmod(total * weight, whole) for weight in weights]
        sizes = [int(size) for size, _ in parts]
        by_remainder = sorted(range(len(sizes)), key=lambda rank: -parts[rank][1])
        for rank in by_remainder[: total - sum(sizes)]:
            sizes[rank] += 1
        short = [rank for rank, size in enumerate(sizes) if 0 < size < minimum]
        if not short or max(sizes) == total:
            return tuple(sizes)
        weights[min(reversed(short), key=lambda rank: weights[rank])] = 0


def bounds(sizes: Sequence[int], rank: int) -> slice:
    """Return the contiguous slice of a global batch that belongs to ``rank``."""
    start = sum(sizes[:rank])
    return slice(start, start + sizes[rank])
