"""Computes a rank's losses from a step function, on one batch or on several, for a single backward pass."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from typing_extensions import override

from lightning_hetero.base.state import Rollback
from lightning_hetero.data.samples import copy_samples
from lightning_hetero.data.step import Step
from lightning_hetero.devices import Device, device_for, rng
from lightning_hetero.engine.replay_probe import ReplayProbe
from lightning_hetero.engine.tape import Tape
from lightning_hetero.engine.trace import Operation, Tracer
from lightning_hetero.engine.written_terms import TermPooler
from lightning_hetero.fabric.losses import LoaderLoss, LossReport
from lightning_hetero.lightning import patches

T = TypeVar("T")

PROBED_ROWS = 8
"""A step function takes any number of samples, so its probes use only this many."""


class BatchResult(NamedTuple):
    """What a step function returns for one batch."""

    loss: Tensor
    weight: Tensor | None = None
    """The denominator of the loss, or ``None`` for the sample count. It weights the losses of whole loader batches."""
    counts: Tensor | None = None
    """Metric counts to sum over batches and ranks, such as the number of correct predictions."""


StepFunction = Callable[[Any], BatchResult]


class FunctionLoss(LoaderLoss):
    """Traces a step function directly, and so needs no tape. Call `compute` before each `report`.

    Args:
        loader_batches: The loader batches in a global batch.
        is_divided: Whether a global batch is several loader batches, or may be computed in parts.
    """

    def __init__(self, *args: Any, loader_batches: int, is_divided: bool) -> None:
        super().__init__(*args)
        self._pooler, self._is_divided = TermPooler(loader_batches), is_divided
        self._results: list[tuple[BatchResult, Sequence[Operation] | None]] = []
        self.counts: list[list[float]] = []
        """The `BatchResult.counts` of each of this rank's own batches in the latest report."""

    @property
    @override
    def is_traced(self) -> bool:
        return self.obstacle is None and self._is_divided

    @property
    @override
    def needs_tape(self) -> bool:
        return False

    def compute(self, function: StepFunction, batches: Sequence[Any], reset: Rollback, recomputes: bool) -> Tensor:
        """Run the forward pass of each batch, and return the sum of their losses. `call_each` explains the rest."""

        def traced(batch: Any) -> tuple[BatchResult, Sequence[Operation] | None]:
            if not self.is_traced:
                return function(batch), None
            with Tracer(sys._getframe()) as tracer:
                return function(batch), tracer.operations

        self._function, self._reset, device = function, reset, device_for(self._world.device)
        self._results = call_each(traced, batches, reset, device, recomputes)
        return sum(
            (result.loss for result, _ in self._results), torch.zeros((), requires_grad=True, device=device.device)
        )

    @override
    def report(
        self, loss: Tensor, step: Step, tape: Tape | None, prepare: Callable[[Any], Any], has_collective: bool
    ) -> list[LossReport]:
        (results, self._results), self._reported, self.counts = (self._results, []), [], []
        if not step.count:
            return [LossReport(0, 0.0)]
        reports = []
        for (result, operations), micro_batch in zip(results, step.micro_batches, strict=True):
            weight = float(result.weight) if self.obstacle and result.weight is not None else None
            reports.append(self._read(result.loss, micro_batch.samples, operations)._replace(weight=weight))
            self.counts += [] if result.counts is None else [result.counts.tolist()]
        if self.is_traced and not reports[0].obstacle and self._is_probe_due(step, reports[0].terms):
            reports[0] = self._probe(reports[0], step, prepare)
        return reports

    def _probe(self, report: LossReport, step: Step, prepare: Callable[[Any], Any]) -> LossReport:
        is_compiled, terms = patches.has_compiled_code(self._modules), report.terms
        probe = ReplayProbe(
            self._world, self._modules, lambda e: self._function(e).loss, prepare, is_compiled, self._reset
        )
        rows = step.portions[0].rows[0][: min(max(report.samples, PROBED_ROWS // 2), PROBED_ROWS)]
        obstacle = probe.find_obstacle(step, rows, terms, has_read_sizes=False)
        if probe.is_out_of_memory:
            obstacle = probe.find_obstacle(step, rows[:2], terms, has_read_sizes=False)
        if len(probe.poolings) == len(terms):
            terms = [term._replace(learned=pooling) for term, pooling in zip(terms, probe.poolings, strict=True)]
        return report._replace(terms=terms, obstacle=obstacle, constants=())


def call_each(
    function: Callable[[Any], T], batches: Sequence[Any], reset: Rollback, device: Device, recomputes: bool
) -> list[T]:
    """Call ``function`` on each micro-batch or loader batch.

    Args:
        reset: Rolls the model back before each call, so that its buffers and counters advance once in a step.
        recomputes: Whether to keep only the last call's activations, and to compute the others again in backward.
    """
    if len(batches) < 2:
        return list(map(function, batches))
    generators, seed = rng.capture(), torch.initial_seed()

    @contextmanager
    def starting(number: int) -> Iterator[None]:
        reset()
        rng.restore(generators)
        torch.default_generator.manual_seed(own := rng.derive_seed(seed, number))
        device.seed(own)
        yield

    def call(number: int, batch: Any) -> T:
        with starting(number):
            if not recomputes or number == len(batches) - 1:
                return function(batch)
            # The function may change its batch in place.
            run = partial(
                checkpoint, lambda: function(copy_samples(batch)), use_reentrant=False, preserve_rng_state=False
            )
            result: T = run(context_fn=lambda: (nullcontext(), starting(number)))
            return result

    with set_checkpoint_early_stop(False):
        return [call(number, batch) for number, batch in enumerate(batches)]
