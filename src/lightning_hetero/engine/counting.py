"""Make extra forward passes of the step, only to read the counts that its loss divides by."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lightning_hetero.base.state import Rollback
from lightning_hetero.comm.guard import AllowedCollectives
from lightning_hetero.data.samples import copy_samples
from lightning_hetero.data.splitter import Rows
from lightning_hetero.data.step import MicroBatch, Step
from lightning_hetero.engine.call import StepCall
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.findings import CLAMPED, Findings
from lightning_hetero.engine.inspector import StepInspector
from lightning_hetero.engine.pooling import SliceTerms
from lightning_hetero.parallel.batchnorm import batchnorm_in_eval_mode

_DOUBLED = 1.99


class CountingPass:
    """Makes the extra forward passes of one loop on one rank, without communication.

    Args:
        savepoint: Returns a rollback that undoes one call of the step.
    """

    def __init__(self, caller: StepCaller, inspector: StepInspector, savepoint: Callable[[], Rollback]) -> None:
        self._caller, self._inspector, self._savepoint = caller, inspector, savepoint
        self._counted: dict[Rows, list[SliceTerms]] = {}

    def has(self, micro_batch: MicroBatch) -> bool:
        return micro_batch.rows in self._counted

    def slices(self, micro_batches: Iterable[MicroBatch]) -> list[SliceTerms]:
        return [one for each in micro_batches if self.has(each) for one in self._counted[each.rows]]

    def count(self, step: Step, micro_batch: MicroBatch) -> None:
        """Run a later micro-batch forward and keep its terms. Call this while no other activations are held."""
        micro_batch.batches = step.take(micro_batch)
        call = self._dry_run(copy_samples(micro_batch.batches), micro_batch.samples, step.key_of(micro_batch))
        self.resolve_clamps(step, micro_batch, call)
        self._counted[micro_batch.rows] = call.slices()

    def resolve_clamps(self, step: Step, micro_batch: MicroBatch, call: StepCall) -> bool:
        """Tell a count of 1 from ``max(1, 0)``, by calling the step with each sample twice. Only a real count doubles.

        Return False if the step must not be split any longer: either it cannot be called once more, or a higher
        minimum, as in ``max(10, count)``, hides the count.
        """
        if not any(each.is_clamped for scalar in call.scalars.values() for each in scalar.term_values):
            return True
        if not self._inspector.can_dry_run_alone:
            self._inspector.note(Findings(indivisible=CLAMPED))
            return False
        loaders = zip(step.fetched_batches, micro_batch.rows, strict=True)
        twice = [
            fetched.samples.load([*rows, *rows]).batch if fetched and fetched.samples else None
            for fetched, rows in loaders
        ]
        with batchnorm_in_eval_mode(self._caller.framework.module):
            doubled = self._dry_run(twice, 2 * call.samples, step.key_of(micro_batch)).scalars
        for name, scalar in call.scalars.items():
            weights = {each.key: each.weight for each in doubled[name].term_values} if name in doubled else {}
            for index, each in enumerate(scalar.term_values):
                growth = weights.get(each.key, math.inf) / each.weight if each.is_clamped else math.inf
                is_raised = growth < _DOUBLED
                if is_raised and not (each.hidden_count == 1 and math.isclose(growth, 1)):
                    self._inspector.note(Findings(indivisible=CLAMPED))
                    return False
                scalar.term_values[index] = each._replace(is_clamped=is_raised)
        return True

    def clear(self) -> None:
        self._counted.clear()

    def _dry_run(self, batches: list[Any], samples: int, key: object) -> StepCall:
        """Call the step and roll it back. The real call's random numbers are used, since a count may depend on them."""
        rollback, call = self._savepoint(), StepCall(samples, 0)
        try:
            self._caller.run(call, self._caller.prepare(batches, key), AllowedCollectives.NONE, True, key)
        finally:
            rollback()
        call.label(self._inspector.rules)
        return call
