"""Makes named ranks sit out at named steps, in place of the timings that would decide it."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from lightning_hetero.elastic.selection import SubsetSelector

IN_WORKER = ExitStack()
"""Holds a driver's worker's `scripted` context from one hook to another."""


@contextmanager
def scripted(absent_at):
    """Yield the obstacles that kept a rank in. ``absent_at`` maps a ``global_step`` to the ranks that sit out."""
    obstacles = set()

    def select(self, *_):
        wanted, slots = absent_at(self._constraints._trainer.global_step), self._membership.quorum.slots
        found = self._constraints.obstacles()
        obstacles.update(each for each, slot in zip(found, slots, strict=True) if each and slot in wanted)
        self._remember([rank for rank, slot in enumerate(slots) if slot in wanted], "The test says so.")
        blocked = {slot for each, slot in zip(found, slots, strict=True) if each}
        self._decided.schedule.reset(frozenset(wanted) - blocked)

    def is_due(self, _):
        # As with timings, the first step has shown what the user's code does.
        has_stepped = self._constraints._trainer.strategy.run.recovery.has_trained
        return has_stepped and absent_at(self._constraints._trainer.global_step) != self.planned_absent

    replaced = {"select": select, "is_due": is_due, "is_worth_leaving": lambda *_: True}
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(mock.patch.object(SubsetSelector, name, value))
        yield obstacles
