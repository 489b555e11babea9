"""Splits a training batch again in the middle of its step, when a dry run shows that the method must change."""

from collections.abc import Callable
from typing import Any

from lightning_hetero.data.splitter import SplitMethod
from lightning_hetero.data.step import Step
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.lightning.run.reports import StepExchange


class StepRedistribution:
    """Checks and reassigns a fetched step. All ranks call each method together, and it may block for the others.

    Args:
        cap: The smallest ``max_batch_size`` of any rank.
        may_change: Whether ranks may join or leave.
        on_method: Called when the split method may have changed.
    """

    def __init__(
        self, loop: Loop, reports: StepExchange, cap: int | None, may_change: bool, on_method: Callable[[], None]
    ) -> None:
        self._loop, self._reports, self._cap = loop, reports, cap
        self._may_change, self._on_method = may_change, on_method

    def inspect(self, step: Step) -> None:
        """Make a dry run of the step, unless one rank runs every batch whole anyway."""
        loop, splitter, cap = self._loop, step.cursor.splitter, self._cap
        assert loop.steps is not None
        loop.inspector.is_stale = False
        if splitter is None or not (loop.caller.world.size > 1 or self._may_change or splitter.loader_batches > 1):
            return
        batch_size = -(-splitter.totals[0] // splitter.loader_batches)
        divide = splitter.method is SplitMethod.SLICED or (cap is not None and cap < splitter.balancer.unit)
        loop.timer.stop()
        loop.inspector.inspect(step, batch_size, cap, divide)
        loop.steps.review_splitters(step.position)
        if not divide and step.cursor.splitter and step.cursor.splitter.method is SplitMethod.SLICED:
            loop.inspector.inspect(step, batch_size, cap, divide=True)
        loop.timer.start()

    def reassign(self, step: Step, reload: bool) -> list[Any]:
        """Split the step by the latest findings. Return a list of its new batch for Lightning's hooks, or ``[]``.

        Args:
            reload: Whether to load the batches again even if this rank keeps the same samples.
        """
        loop, before, was_borrowed = self._loop, step.portions, not step.count
        assert loop.steps is not None
        loop.steps.review_splitters(step.position)
        self._on_method()
        step.assign()
        self._reports.at_own_pace = step.method is SplitMethod.WHOLE_BATCHES
        borrows_alike = (
            step.portions or step.first.sizes is not None or step.micro_batches[0].rows == step.cursor.borrowed()
        )
        if step.portions == before and borrows_alike and not reload:
            return []
        loop.load(step)
        if was_borrowed == bool(step.count):
            loop.on_borrowing(not step.count)
        return [loop.caller.function.prepare(step.take_shown())]
