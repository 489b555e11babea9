"""The split that minimises the slowest rank's finish."""

import heapq
import math
from collections.abc import Sequence

from lightning_hetero.balance.caps import Capped
from lightning_hetero.balance.curve import Curve

Cost = Curve | Capped

_BISECTIONS = 40


def best_split(curves: Sequence[Cost], total: int, minimum: int = 1) -> tuple[int, ...]:
    """Split ``total`` so that the slowest rank finishes soonest.

    A rank with no share still runs ``minimum`` borrowed samples, so that many real ones cost it
    nothing. A rank is therefore left empty only when there are too few samples to go round.
    """
    minimum = min(minimum, total)
    seats = min(len(curves), total // minimum)
    fullest = total - minimum * (seats - 1)
    seated = sorted(sorted(range(len(curves)), key=lambda rank: curves[rank].seconds(fullest))[:seats])
    sizes = [0] * len(curves)
    for rank, size in zip(seated, _fill([curves[rank] for rank in seated], total, minimum), strict=True):
        sizes[rank] = size
    return tuple(sizes)


def finish(curves: Sequence[Cost], sizes: Sequence[int], minimum: int = 1) -> float:
    """The seconds that the slowest rank takes."""
    return max(curve.seconds(max(size, minimum)) for curve, size in zip(curves, sizes, strict=True))


def _fill(curves: Sequence[Cost], total: int, minimum: int) -> list[int]:
    # Handing each sample to the rank that would finish it soonest is optimal but slow, so a
    # bisection on the deadline first places all but about one sample a rank.
    sizes = [minimum] * len(curves)
    early, late = 0.0, min(curve.seconds(total) for curve in curves)
    if late == math.inf:
        late = max(curve.seconds(curve.most) for curve in curves if isinstance(curve, Capped))
    for _ in range(_BISECTIONS):
        if total - sum(sizes) <= len(curves):
            break
        deadline = (early + late) / 2
        fitted = [max(minimum, int(curve.size(deadline))) for curve in curves]
        if sum(fitted) <= total:
            early, sizes = deadline, fitted
        else:
            late = deadline

    queue = [(curve.seconds(sizes[rank] + 1), rank) for rank, curve in enumerate(curves)]
    heapq.heapify(queue)
    for _ in range(total - sum(sizes)):
        rank = queue[0][1]
        sizes[rank] += 1
        heapq.heapreplace(queue, (curves[rank].seconds(sizes[rank] + 1), rank))
    return sizes
