"""Costs and splits for ranks with a cap, which is the most samples that a rank can hold at once."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from lightning_hetero.balance.curve import Curve
from lightning_hetero.balance.plan import apportion


def num_micro_batches(size: int, cap: int | None) -> int:
    """Return the number of micro-batches that a share of ``size`` needs under ``cap``."""
    return 1 if cap is None else max(1, -(-size // cap))


class CappedCost:
    """The cost of a rank whose share runs as equal micro-batches of at most ``cap``.

    Args:
        curve: The cost of a step of one micro-batch.
        once: The part of that cost which further micro-batches do not repeat.
        most: The largest share that the rank may be given.
    """

    def __init__(self, curve: Curve, cap: int, once: float, most: int) -> None:
        self._curve, self._cap, self._once, self.most = curve, cap, once, most

    def seconds(self, size: int) -> float:
        if size > self.most:
            return math.inf
        count = num_micro_batches(size, self._cap)
        # Two small micro-batches are never cheaper than one full one.
        return self._once + max(
            count * self._micro_batch_seconds(size / count), (count - 1) * self._micro_batch_seconds(self._cap)
        )

    def size(self, seconds: float) -> float:
        """Return the largest share that takes at most ``seconds``."""
        return bisect_right(range(1, self.most + 1), seconds, key=self.seconds)

    def _micro_batch_seconds(self, size: float) -> float:
        seconds = self._curve.seconds(size)
        return max(seconds - self._once, seconds / 100)


def fit_to_caps(sizes: Sequence[int], caps: Sequence[int | None]) -> tuple[int, ...]:
    """Move what exceeds ``caps`` to ranks with room, in proportion. If the total cannot fit, change nothing."""
    total = sum(sizes)
    limits = [total if cap is None else cap for cap in caps]
    if sum(limits) < total:
        return tuple(sizes)
    fitted = list(map(min, sizes, limits))
    while spare := total - sum(fitted):
        room = [size < limit for size, limit in zip(fitted, limits, strict=True)]
        shares = [size * has_room for size, has_room in zip(sizes, room, strict=True)]
        extra = apportion(spare, shares if any(shares) else room)
        fitted = [min(size + more, limit) for size, more, limit in zip(fitted, extra, limits, strict=True)]
    return tuple(fitted)
