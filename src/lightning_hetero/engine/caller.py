"""Call the user's step, either for real or as a dry run."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from torch import nn

from lightning_hetero.base.state import Rollback, Scope
from lightning_hetero.comm.guard import AllowedCollectives
from lightning_hetero.comm.world import World
from lightning_hetero.engine.call import StepCall
from lightning_hetero.engine.scalar_draws import SharedScalarDraws
from lightning_hetero.engine.trace import Tracer


class StepFunction(NamedTuple):
    prepare: Callable[[list[Any]], Any]
    """This passes a collated batch from each loader through the transfer hooks."""
    run: Callable[[Any], Any]
    """This calls the user's step."""


class Framework(Protocol):
    """The interface that the engine needs from the training framework."""

    is_compiled: bool
    has_end_hooks: bool
    hooks_read_batch: bool
    hooks_read_outputs: bool
    """These three flags describe the user's batch hooks, which run once a step however many micro-batches it has."""

    @property
    def module(self) -> nn.Module: ...

    def savepoint(self, scope: Scope) -> Rollback:
        """Return a rollback for what is logged, counted in metrics or appended later. A scope holds one at a time."""

    def seed_transfer(self, batch: object) -> None:
        """Seed the generators for the transfer hooks of the micro-batch that ``batch`` identifies."""

    def seeded(self, batch: object) -> AbstractContextManager[int]:
        """Return a context that seeds a call on the micro-batch ``batch``, and yields a seed that all ranks share."""

    def uniform_draws(self, handle: Callable[..., Any]) -> AbstractContextManager[None]:
        """Return a context in which each uniform draw of Python or NumPy becomes ``handle(draw, ...)``."""

    def dry_run(self) -> AbstractContextManager[None]:
        """Return a context for dry runs, which keeps the optimizers, gradients and loop counters unchanged."""


class StepCaller:
    """Calls the user's step for one loop, such as training or validation, with seeding and tracing.

    Args:
        summed: Whether the user has said that the loss is a sum over samples.
    """

    def __init__(self, world: World, framework: Framework, summed: bool) -> None:
        self.world, self.framework, self.summed = world, framework, summed
        self.function = StepFunction(_unset, _unset)
        self.is_manual = False
        """Whether the step runs backward and the optimizers itself."""
        self.running: StepCall | None = None

    def prepare(self, batches: list[Any], key: object) -> Any:
        """Pass a micro-batch through the transfer hooks. The same ``key`` gives the same random numbers."""
        self.framework.seed_transfer(key)
        return self.function.prepare(batches)

    def run(
        self, call: StepCall, batch: Any, allowed: AllowedCollectives, traced: bool, key: object = None
    ) -> StepCall:
        """Run the step on a prepared ``batch``, and fill ``call`` in. With no ``key``, nothing is seeded."""
        call.tracer = Tracer(None if self.framework.is_compiled else sys._getframe()) if traced else None
        self.running = call
        try:
            with (
                nullcontext(0) if key is None else self.framework.seeded(key) as seed,
                self.world.guard.allowing(allowed),
                call.tracer or nullcontext(),
                SharedScalarDraws(seed) if self.is_manual and not self.framework.is_compiled else nullcontext(),
            ):
                output = self.function.run(batch)
        finally:
            self.running = None
        call.finish(output, self.summed)
        return call

    def clear_function(self) -> None:
        """Drop the step function when a step ends."""
        self.function = StepFunction(_unset, _unset)


def _unset(_: Any) -> Any:
    raise RuntimeError("No step is in progress.")
