"""What one rank's steps cost, learned from noisy timings.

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

_WINDOW = 64  # Timings kept at the size in use.
_SAME_SIZE = 1.03  # Sizes within this ratio say nothing about a slope.
_LEAST_SHIFT = 0.04  # A smaller change of speed is left to the window's average.
_LEAST_SLOPE = 1e-3  # As a fraction of proportional cost. It keeps the curve invertible.
_EXPONENT_SPREAD = 0.35  # How far below 1 the exponent in seconds = size ** exponent tends to lie.
_POINTS = 6
_FIRST_PROBE = 1.5  # How far past the largest size timed its slope is trusted.
_LATER_PROBE = 1.04  # A knee just past the largest size costs this much, so it stays under 5%.
_FIRST_JUMPS = 16  # Until there are this many, the noise comes from their median. Then it is a running mean.
_NOISE_MEMORY = 200
_LEAST_JUMPS = 3
_SHIFTS = 8  # Changes of speed that are remembered.


class _Point(NamedTuple):
    size: float
    level: float
    timings: int
    drift: float = 0.0
    """The variance that changes of speed add to its comparison with another point."""


class CostModel:
    def __init__(self) -> None:
        self._size = 0.0
        self._level = 0.0
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._first_jumps: list[float] = []
        self._jumps = 0
        self._noise = 0.0
        self._earlier: list[_Point] = []
        self._shifts: deque[tuple[int, float]] = deque(maxlen=_SHIFTS)
        self._observed = 0

    @property
    def timings(self) -> int:
        """How many timings stand behind the estimate at the size in use."""
        return len(self._window)

    @property
    def is_empty(self) -> bool:
        return not (self._window or self._earlier)

    @property
    def seconds(self) -> float:
        """The estimate at the size in use."""
        return math.exp(self._level)

    @property
    def noise(self) -> float:
        """The standard deviation of one timing, as a fraction. Outliers and shifts barely move it."""
        return self._noise

    @property
    def knows_noise(self) -> bool:
        return self._jumps >= _LEAST_JUMPS

    def observe(self, size: float, seconds: float, noise: float, deviations: float) -> None:
        """Add a timing. One that differs from the rest by ``deviations`` times ``noise`` may mean a new speed."""
        timing = math.log(max(seconds, 1e-9))
        if size != self._size:
            self._move_to(size)
        if self._window:
            self._note_jump(abs(timing - self._window[-1]))
        self._window.append(timing)
        self._observed += 1
        self._follow_shift(max(noise, self._noise), deviations)
        self._level = _middle(self._window)

    def surprise(self, size: float, seconds: float, noise: float) -> float:
        """The logarithm of a timing over its estimate."""
        expected = self.seconds if size == self._size else self.curve(noise, self.seconds).seconds(size)
        return math.log(max(seconds, 1e-9) / max(expected, 1e-9))

    def least_surprise(self, size: float, seconds: float) -> float:
        """The part of a timing's `surprise` that no shape of the curve explains, from flat to proportional."""
        if not self._window:
            return 0.0
        gap, run = math.log(max(seconds, 1e-9)) - self._level, math.log(size / self._size)
        return gap - min(max(gap, min(run, 0.0)), max(run, 0.0))

    def jump(self, size: float, seconds: float, surprise: float) -> None:
        """Add a timing that shows a new speed."""
        if size != self._size:
            self._move_to(size)
        self._level = math.log(max(seconds, 1e-9))
        self._change_speed(surprise, [self._level])

    def curve(self, noise: float, seconds: float) -> Curve:
        """The curve on which the size in use takes ``seconds``, given the standard deviation of a timing."""
        here = self._here()
        earlier = sorted(self._earlier)
        below = _walk(here, (point for point in reversed(earlier) if point.size < here.size), noise)
        above = _walk(here, (point for point in earlier if point.size > here.size), noise)
        points = [
            (size, seconds * math.exp(level - here.level)) for size, level, *_ in (*reversed(below), here, *above)
        ]
        if len(points) == 1:
            return Curve([(0.0, 0.0), *points])
        # Far past the largest size timed, cost is taken to be proportional, which is the worst case. A
        # flat curve carried on for ever would draw every sample to a GPU that may be nearly full.
        points = _with_knee(points)
        reach = points[-1][0] * (_FIRST_PROBE if len(points) == 2 else _LATER_PROBE)
        at_reach = Curve(points).seconds(reach)
        return Curve([*points, (reach, at_reach), (2 * reach, 2 * at_reach)])

    def state_dict(self) -> dict[str, list[list[float]]]:
        points = self._with_here(_POINTS + 1) if self._window else self._earlier
        return {"points": [list(point[:3]) for point in points]}

    def load_state_dict(self, state: dict[str, list[list[float]]]) -> None:
        self._earlier = [_Point(size, level, int(timings)) for size, level, timings in state["points"]]

    def _here(self) -> _Point:
        """A change of speed that comes with a change of size looks like a slope. One change says nothing of more."""
        squares = sorted(shift**2 for _, shift in self._shifts)[:-1]
        per_timing = sum(squares) / (self._observed - self._shifts[0][0] + 1) if squares else 0.0
        return _Point(self._size, self._level, self.timings, per_timing / 2)

    def _with_here(self, most: int) -> list[_Point]:
        """The latest points, in which the size in use replaces its earlier timings."""
        return [*(point for point in self._earlier if not _near(point.size, self._size)), self._here()][-most:]

    def _move_to(self, size: float) -> None:
        stretch = math.log(size / self._size) if self._window else math.inf
        if abs(stretch) < self.noise / 2:
            # Starting afresh would cost more accuracy than a wrong guess at the slope can.
            self._window = deque((timing + stretch for timing in self._window), maxlen=_WINDOW)
        elif self._window:
            self._earlier = self._with_here(_POINTS)
            self._window.clear()
        self._size = size

    def _note_jump(self, jump: float) -> None:
        # The difference of two normal draws has a mean magnitude of 1.13 deviations, and a median of 0.95.
        self._jumps += 1
        if self._jumps <= _FIRST_JUMPS:
            self._first_jumps.append(jump)
            self._noise = median(self._first_jumps) / 0.95
        else:
            self._noise += (min(jump / 1.13, 3 * self._noise + 0.01) - self._noise) / min(self._jumps, _NOISE_MEMORY)

    def _follow_shift(self, noise: float, deviations: float) -> None:
        """Drop the older timings once the newest agree on another speed."""
        timings = list(self._window)
        for span in (3, 8, 20):
            older, newer = timings[:-span], timings[-span:]
            if len(older) < 2:
                return
            before = _middle(older)
            # Over the shortest span every timing must have moved, or two outliers would pass.
            after = min(newer, key=lambda timing: abs(timing - before)) if span == 3 else _middle(newer)
            one_sided = span > 3 or min(newer) > before or max(newer) < before
            error = noise * math.sqrt(1 / span + 1 / len(older))
            if one_sided and abs(after - before) > max(deviations * error, _LEAST_SHIFT):
                self._change_speed(_middle(newer) - before, newer)
                return

    def _change_speed(self, shift: float, timings: list[float]) -> None:
        self._shifts.append((self._observed, shift))
        self._earlier = [point._replace(level=point.level + shift) for point in self._earlier]
        self._window = deque(timings, maxlen=_WINDOW)


def _middle(values: Iterable[float]) -> float:
    """The mean of the middle half. Of two values it is the lower, since a disturbance only adds time."""
    ordered = sorted(values)
    if len(ordered) < 3:
        return ordered[0]
    cut = math.ceil(len(ordered) / 4)
    return sum(ordered[cut:-cut]) / (len(ordered) - 2 * cut)


def _near(size: float, other: float) -> bool:
    return max(size, other) < _SAME_SIZE * min(size, other)


def _walk(start: _Point, points: Iterable[_Point], noise: float) -> list[_Point]:
    """Chain ``points`` outwards from ``start``, each costing between the same and proportionally more.

    A slope that noise or changes of speed could explain is drawn towards proportional, the smallest move.
    """
    chain: list[_Point] = []
    measured = last = start
    for point in points:
        if _near(point.size, last.size):
            continue
        run = math.log(point.size / last.size)
        variance = (noise**2 * (1 / point.timings + 1 / measured.timings) + point.drift + measured.drift) / run**2
        trust = _EXPONENT_SPREAD**2 / (_EXPONENT_SPREAD**2 + variance)
        exponent = 1 - trust * (1 - (point.level - measured.level) / run)
        measured = point
        last = point._replace(level=last.level + run * min(max(exponent, _LEAST_SLOPE), 1.0))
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
