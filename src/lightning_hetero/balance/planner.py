"""The planner, which finds the split that minimises the slowest rank's step time."""

import heapq
import math
from collections.abc import Sequence
from statistics import median

from lightning_hetero.balance.caps import CappedCost
from lightning_hetero.balance.curve import Curve

Cost = Curve | CappedCost

_MAX_SEARCH_STEPS = 60


def best_split(curves: Sequence[Cost], total: int, minimum: int = 1, idles: bool = False) -> tuple[int, ...]:
    """Split ``total`` so that the slowest rank finishes soonest.

    Unless a rank with no share ``idles``, it still runs ``minimum`` borrowed samples, so that many real ones cost it
    nothing. It is then left empty only when there are too few samples to go round.
    """
    if idles:
        return _best_split_with_idle_ranks(curves, total, min(minimum, total))
    minimum = min(minimum, total)
    most_ranks = min(len(curves), total // minimum)
    if most_ranks == len(curves):
        return tuple(_split_among_all(curves, total, minimum))
    fullest = total - minimum * (most_ranks - 1)
    chosen = sorted(sorted(range(len(curves)), key=lambda rank: curves[rank].seconds(fullest))[:most_ranks])
    sizes = [0] * len(curves)
    for rank, size in zip(chosen, _split_among_all([curves[rank] for rank in chosen], total, minimum), strict=True):
        sizes[rank] = size
    return tuple(sizes)


def slowest_seconds(curves: Sequence[Cost], sizes: Sequence[int], minimum: int = 1, idles: bool = False) -> float:
    """Return the seconds that the slowest rank takes under the split ``sizes``."""
    pairs = zip(curves, sizes, strict=True)
    return max(curve.seconds(max(size, minimum)) for curve, size in pairs if size or not idles)


def _best_split_with_idle_ranks(curves: Sequence[Cost], total: int, minimum: int) -> tuple[int, ...]:
    """Return the best split, leaving out the ranks that are slowest on the smallest share while they delay the rest."""
    ranks = sorted(range(len(curves)), key=lambda rank: curves[rank].seconds(minimum))[: total // minimum]
    ranks = [rank for rank in ranks if curves[rank].seconds(minimum) < math.inf] or ranks
    best, soonest = [0] * len(curves), math.inf
    while ranks:
        own = [curves[rank] for rank in sorted(ranks)]
        sizes = dict(zip(sorted(ranks), _split_among_all(own, total, minimum), strict=True))
        if (seconds := slowest_seconds(own, list(sizes.values()))) < soonest or not any(best):
            best, soonest = [sizes.get(rank, 0) for rank in range(len(curves))], seconds
        if sizes[ranks.pop()] > minimum:
            break
    return tuple(best)


def _split_among_all(curves: Sequence[Cost], total: int, minimum: int) -> list[int]:
    """Return the best split in which every rank gets at least ``minimum``."""
    # Handing each sample to the rank that would finish it soonest is optimal but slow, so a
    # search for the deadline first places all but about one sample a rank.
    sizes, equal = [minimum] * len(curves), -(-total // len(curves))
    finishes = [curve.seconds(equal) for curve in curves]
    early, late = 0.0, max(finishes)
    if late == math.inf:
        late = max(curve.seconds(curve.most if isinstance(curve, CappedCost) else total) for curve in curves)
    deadline, last, aim = min(median(finishes), late), (0.0, 0), total - len(curves) / 2
    for _ in range(_MAX_SEARCH_STEPS):
        if total - sum(sizes) <= len(curves):
            break
        fitted = [max(minimum, int(curve.size(deadline))) for curve in curves]
        if (count := sum(fitted)) <= total:
            early, sizes = deadline, fitted
        else:
            late = deadline
        secant = deadline + (aim - count) * (deadline - last[0]) / (count - last[1] or math.nan)
        deadline, last = secant if early < secant < late else (early + late) / 2, (deadline, count)

    queue = [(curve.seconds(sizes[rank] + 1), rank) for rank, curve in enumerate(curves)]
    heapq.heapify(queue)
    for _ in range(total - sum(sizes)):
        rank = queue[0][1]
        sizes[rank] += 1
        heapq.heapreplace(queue, (curves[rank].seconds(sizes[rank] + 1), rank))
    return sizes
