"""The cost model, which learns one rank's step time at each batch size from noisy timings.

The model trusts the batch size in use, which is timed at every step. Sizes that were timed earlier
give the curve its shape, and are rescaled when the rank as a whole speeds up or slows down. Timings
are kept as logarithms, because their noise is a factor.
"""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from lightning_hetero.balance.curve import Curve

_MAX_TIMINGS = 64  # Timings kept at the size in use.
_SAME_SIZE = 1.03  # Sizes within this ratio say nothing about a slope.
_MIN_SHIFT = 0.04  # A smaller change of speed is left to the average of the kept timings.
_MIN_SLOPE = 1e-3  # This fraction of proportional cost keeps the curve invertible.
_EXPONENT_SPREAD = 0.35  # How far below 1 the exponent in seconds = size ** exponent tends to lie.
_MAX_POINTS = 6
_FIRST_REACH = 1.5  # How far past the largest size timed its slope is trusted.
_LATER_REACH = 1.04  # A knee just past the largest size costs this much, so it stays under 5%.
_FIRST_DIFFS = 16  # Noise is the median of this many differences between successive timings, then a running mean.
_NOISE_MEMORY = 200
_MIN_DIFFS = 3
_MAX_SHIFTS = 8  # Changes of speed that are remembered.


class _Point(NamedTuple):
    """The estimated step time at one batch size, and the number of timings behind it."""

    size: float
    log_seconds: float
    timings: int
    drift: float = 0.0
    """The variance that changes of speed add to its comparison with another point."""


class CostModel:
    """Estimates one rank's step time from its timings, and follows changes in the rank's speed."""

    def __init__(self) -> None:
        self._size = 0.0
        self._log_seconds = 0.0
        self._log_timings: deque[float] = deque(maxlen=_MAX_TIMINGS)
        self._first_diffs: list[float] = []
        self._diffs = 0
        self._noise = 0.0
        self._earlier: list[_Point] = []
        self._shifts: deque[tuple[int, float]] = deque(maxlen=_MAX_SHIFTS)
        self._observed = 0

    @property
    def timings(self) -> int:
        """The number of timings behind the estimate at the size in use."""
        return len(self._log_timings)

    @property
    def is_empty(self) -> bool:
        return not (self._log_timings or self._earlier)

    @property
    def seconds(self) -> float:
        """The estimated step time at the size in use."""
        return math.exp(self._log_seconds)

    @property
    def noise(self) -> float:
        """The standard deviation of one timing, as a fraction. Outliers and shifts barely move it."""
        return self._noise

    @property
    def knows_noise(self) -> bool:
        return self._diffs >= _MIN_DIFFS

    def observe(self, size: float, seconds: float, noise: float, deviations: float) -> None:
        """Add a timing. One that differs from the rest by ``deviations`` times ``noise`` may mean a new speed."""
        timing = math.log(max(seconds, 1e-9))
        if size != self._size:
            self._move_to(size)
        if self._log_timings:
            self._update_noise(abs(timing - self._log_timings[-1]))
        self._log_timings.append(timing)
        self._observed += 1
        self._detect_shift(max(noise, self._noise), deviations)
        self._log_seconds = _interquartile_mean(self._log_timings)

    def residual(self, size: float, seconds: float, noise: float) -> float:
        """Return the logarithm of the ratio of a timing to its estimate."""
        expected = self.seconds if size == self._size else self.curve(noise, self.seconds).seconds(size)
        return math.log(max(seconds, 1e-9) / max(expected, 1e-9))

    def min_residual(self, size: float, seconds: float) -> float:
        """Return the part of a timing's `residual` that no slope of the curve explains, from flat to proportional."""
        if not self._log_timings:
            return 0.0
        gap, log_ratio = math.log(max(seconds, 1e-9)) - self._log_seconds, math.log(size / self._size)
        return gap - min(max(gap, min(log_ratio, 0.0)), max(log_ratio, 0.0))

    def observe_shift(self, size: float, seconds: float, shift: float) -> None:
        """Add a timing that shows a new speed, and add ``shift`` to the logarithm of every earlier estimate."""
        if size != self._size:
            self._move_to(size)
        self._log_seconds = math.log(max(seconds, 1e-9))
        self._change_speed(shift, [self._log_seconds])

    def curve(self, noise: float, seconds: float) -> Curve:
        """Return the curve on which the size in use takes ``seconds``, given the standard deviation of a timing."""
        current = self._current_point()
        earlier = sorted(self._earlier)
        below = _smooth_outwards(current, (point for point in reversed(earlier) if point.size < current.size), noise)
        above = _smooth_outwards(current, (point for point in earlier if point.size > current.size), noise)
        points = [
            (size, seconds * math.exp(log_seconds - current.log_seconds))
            for size, log_seconds, *_ in (*reversed(below), current, *above)
        ]
        if len(points) == 1:
            return Curve([(0.0, 0.0), *points])
        # Far past the largest size timed, cost is taken to be proportional, which is the worst case. A
        # flat curve carried on for ever would draw every sample to a GPU that may be nearly full.
        points = _with_knee(points)
        reach = points[-1][0] * (_FIRST_REACH if len(points) == 2 else _LATER_REACH)
        at_reach = Curve(points).seconds(reach)
        return Curve([*points, (reach, at_reach), (2 * reach, 2 * at_reach)])

    def state_dict(self) -> dict[str, list[list[float]]]:
        points = self._latest_points(_MAX_POINTS + 1) if self._log_timings else self._earlier
        return {"points": [list(point[:3]) for point in points]}

    def load_state_dict(self, state: dict[str, list[list[float]]]) -> None:
        self._earlier = [_Point(size, log_seconds, int(timings)) for size, log_seconds, timings in state["points"]]

    def _current_point(self) -> _Point:
        """Return the point for the size in use.

        Its drift allows for a change of speed that coincides with a change of size, and so looks like a slope. The
        largest change is left out, since a single one does not predict more.
        """
        squares = sorted(shift**2 for _, shift in self._shifts)[:-1]
        per_timing = sum(squares) / (self._observed - self._shifts[0][0] + 1) if squares else 0.0
        return _Point(self._size, self._log_seconds, self.timings, per_timing / 2)

    def _latest_points(self, most: int) -> list[_Point]:
        """Return the ``most`` latest points, in which the size in use replaces earlier points of about that size."""
        return [*(point for point in self._earlier if not _near(point.size, self._size)), self._current_point()][-most:]

    def _move_to(self, size: float) -> None:
        stretch = math.log(size / self._size) if self._log_timings else math.inf
        if abs(stretch) < self.noise / 2:
            # Starting afresh would cost more accuracy than a wrong guess at the slope can.
            self._log_timings = deque((timing + stretch for timing in self._log_timings), maxlen=_MAX_TIMINGS)
        elif self._log_timings:
            self._earlier = self._latest_points(_MAX_POINTS)
            self._log_timings.clear()
        self._size = size

    def _update_noise(self, diff: float) -> None:
        # The difference of two normal draws has a mean magnitude of 1.13 deviations, and a median of 0.95.
        self._diffs += 1
        if self._diffs <= _FIRST_DIFFS:
            self._first_diffs.append(diff)
            self._noise = median(self._first_diffs) / 0.95
        else:
            self._noise += (min(diff / 1.13, 3 * self._noise + 0.01) - self._noise) / min(self._diffs, _NOISE_MEMORY)

    def _detect_shift(self, noise: float, deviations: float) -> None:
        """Drop the older timings once the newest agree on another speed."""
        timings = list(self._log_timings)
        for span in (3, 8, 20):
            older, newer = timings[:-span], timings[-span:]
            if len(older) < 2:
                return
            before = _interquartile_mean(older)
            # Over the shortest span every timing must have moved, or two outliers would pass.
            after = min(newer, key=lambda timing: abs(timing - before)) if span == 3 else _interquartile_mean(newer)
            one_sided = span > 3 or min(newer) > before or max(newer) < before
            error = noise * math.sqrt(1 / span + 1 / len(older))
            if one_sided and abs(after - before) > max(deviations * error, _MIN_SHIFT):
                self._change_speed(_interquartile_mean(newer) - before, newer)
                return

    def _change_speed(self, shift: float, timings: list[float]) -> None:
        self._shifts.append((self._observed, shift))
        self._earlier = [point._replace(log_seconds=point.log_seconds + shift) for point in self._earlier]
        self._log_timings = deque(timings, maxlen=_MAX_TIMINGS)


def _interquartile_mean(values: Iterable[float]) -> float:
    """Return the mean of the middle half, or the lower of two values, since a disturbance only adds time."""
    ordered = sorted(values)
    if len(ordered) < 3:
        return ordered[0]
    trim = math.ceil(len(ordered) / 4)
    return sum(ordered[trim:-trim]) / (len(ordered) - 2 * trim)


def _near(size: float, other: float) -> bool:
    return max(size, other) < _SAME_SIZE * min(size, other)


def _smooth_outwards(start: _Point, points: Iterable[_Point], noise: float) -> list[_Point]:
    """Return ``points``, which lead away from ``start``, with each slope clamped between flat and proportional.

    A slope that noise or changes of speed could explain is shrunk towards proportional, which moves the plan least.
    """
    chain: list[_Point] = []
    measured = last = start
    for point in points:
        if _near(point.size, last.size):
            continue
        log_ratio = math.log(point.size / last.size)
        variance = (noise**2 * (1 / point.timings + 1 / measured.timings) + point.drift + measured.drift) / log_ratio**2
        trust = _EXPONENT_SPREAD**2 / (_EXPONENT_SPREAD**2 + variance)
        exponent = 1 - trust * (1 - (point.log_seconds - measured.log_seconds) / log_ratio)
        measured = point
        last = point._replace(log_seconds=last.log_seconds + log_ratio * min(max(exponent, _MIN_SLOPE), 1.0))
        chain.append(last)
    return chain


def _with_knee(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Bend the first rising segment after a flat one, as a GPU's curve bends once the device is full."""
    for index in range(1, len(points) - 1):
        (size0, seconds0), (size1, seconds1), (size2, seconds2) = points[index - 1 : index + 2]
        flat = math.log(seconds1 / seconds0) < 0.15 * math.log(size1 / size0)
        if not flat or seconds2 < 1.1 * seconds1:
            continue
        size3, seconds3 = points[index + 2] if index + 2 < len(points) else (0.0, 0.0)
        before, after = (seconds1 - seconds0) / (size1 - size0), (seconds3 - seconds2) / (size3 - size2)
        if after > before:
            knee = size1 + (seconds1 - seconds2 + after * (size2 - size1)) / (after - before)
            if size1 * 1.001 < knee < size2 * 0.999:
                points.insert(index + 1, (knee, seconds1 + before * (knee - size1)))
        break
    return points
