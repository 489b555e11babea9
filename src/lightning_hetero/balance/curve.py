"""A rank's step time as a function of its batch size."""

from bisect import bisect_right
from collections.abc import Sequence


class Curve:
    """A rising, piecewise-linear curve through two or more ``(size, seconds)`` points.

    The end segments extend beyond the points.
    """

    def __init__(self, points: Sequence[tuple[float, float]]) -> None:
        self._sizes = [size for size, _ in points]
        self._seconds = [seconds for _, seconds in points]

    def seconds(self, size: float) -> float:
        return _interpolate(self._sizes, self._seconds, size)

    def size(self, seconds: float) -> float:
        """Return the batch size that takes ``seconds``."""
        return _interpolate(self._seconds, self._sizes, seconds)


def _interpolate(xs: list[float], ys: list[float], x: float) -> float:
    right = bisect_right(xs, x, 1, len(xs) - 1)
    left = right - 1
    return ys[left] + (x - xs[left]) * (ys[right] - ys[left]) / (xs[right] - xs[left])
