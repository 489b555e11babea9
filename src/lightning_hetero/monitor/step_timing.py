"""The timings that ranks report to each other after a step."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.monitor.clock import Timing


class StepTiming(NamedTuple):
    """A rank's account of the steps from one report to the next: a single step, or a window."""

    samples: int
    timing: Timing
    full: bool
    memory: int = 0
    steps: int = 1


def duration(step_timings: Sequence[StepTiming]) -> float:
    """Of the step that these are every rank's laps of."""
    return sum(lap.timing.working + lap.timing.waiting for lap in step_timings) / len(step_timings)


def stall(step_timings: Sequence[StepTiming]) -> float:
    """How long even the last rank waited, and so for the link and not for another rank."""
    return min(lap.timing.waiting for lap in step_timings)
