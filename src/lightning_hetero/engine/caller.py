"""Calling the user's step, for real or as a rehearsal that leaves no trace."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from torch import nn

from lightning_hetero.base.state import Rollback, Scope
from lightning_hetero.comm.guard import AllowedCollectives
from lightning_hetero.comm.world import World
from lightning_hetero.engine.call import StepCall
from lightning_hetero.engine.choices import SharedChoices
from lightning_hetero.engine.trace import Tracer


class StepFunction(NamedTuple):
    prepare: Callable[[list[Any]], Any]
    """Takes a collated batch from each loader through the transfer hooks."""
    run: Callable[[Any], Any]
    """The user's step."""


class Framework(Protocol):
    """What the engine needs of the framework that it runs in."""

    is_compiled: bool
    has_end_hooks: bool
    hooks_read_batch: bool
    hooks_read_outputs: bool
    """These are about the user's hooks that are called once a step, however often the step itself is."""

    @property
    def module(self) -> nn.Module: ...

    def savepoint(self, scope: Scope) -> Rollback:
        """The result undoes what has been logged, counted in metrics, or appended since. One scope holds one."""

    def seed_transfer(self, batch: object) -> None:
        """Seed the generators for the transfer hooks of the micro-batch that ``batch`` identifies."""

    def seeded(self, batch: object) -> AbstractContextManager[int]:
        """Around a call on that micro-batch. Gives a seed that all ranks share."""

    def uniform_draws(self, handle: Callable[..., Any]) -> AbstractContextManager[None]:
        """Return a context in which each uniform draw of Python or NumPy becomes ``handle(draw, ...)``."""

    def rehearsal(self) -> AbstractContextManager[None]:
        """Around calls that are to leave the optimizers, the gradients and the loop's counters as they are."""


class StepCaller:
    """Serves one loop.

    Args:
        summed: Whether the user has said that the loss is a sum over samples.
    """

    def __init__(self, world: World, host: Framework, summed: bool) -> None:
        self.world, self.host, self.summed = world, host, summed
        self.function = StepFunction(_unset, _unset)
        self.is_manual = False
        """Whether the step runs backward and the optimizers itself."""
        self.running: StepCall | None = None

    def prepare(self, batches: list[Any], key: object) -> Any:
        """Take a micro-batch through the transfer hooks. The same ``key`` gives the same random numbers."""
        self.host.seed_transfer(key)
        return self.function.prepare(batches)

    def run(
        self, call: StepCall, batch: Any, allowed: AllowedCollectives, traced: bool, key: object = None
    ) -> StepCall:
        """Run the step on a prepared ``batch``, and fill ``call`` in. With no ``key``, nothing is seeded."""
        call.tracer = Tracer(None if self.host.is_compiled else sys._getframe()) if traced else None
        self.running = call
        try:
            with (
                nullcontext(0) if key is None else self.host.seeded(key) as seed,
                self.world.guard.allowing(allowed),
                call.tracer or nullcontext(),
                SharedChoices(seed) if self.is_manual and not self.host.is_compiled else nullcontext(),
            ):
                output = self.function.run(batch)
        finally:
            self.running = None
        call.finish(output, self.summed)
        return call

    def forget(self) -> None:
        self.function = StepFunction(_unset, _unset)


def _unset(_: Any) -> Any:
    raise RuntimeError("No step is in progress.")
