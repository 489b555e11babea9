"""The timings that ranks report to each other after a step."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.monitor.clock import Timing


class StepTiming(NamedTuple):
    """One rank's sample count and timing for the steps between two reports: a single step, or a window."""

    samples: int
    timing: Timing
    full: bool
    """Whether the steps were full-sized and undisturbed, so that their timing says something about the plan."""
    memory: int = 0
    steps: int = 1


def duration(step_timings: Sequence[StepTiming]) -> float:
    """Return the seconds that a step took, as the mean over every rank's timing of it."""
    return sum(each.timing.working + each.timing.waiting for each in step_timings) / len(step_timings)


def stall(step_timings: Sequence[StepTiming]) -> float:
    """Return the shortest wait of any rank, which was spent on the link and not on waiting for another rank."""
    return min(each.timing.waiting for each in step_timings)
