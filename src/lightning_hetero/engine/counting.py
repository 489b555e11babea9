"""Extra calls of the step that only read the counts of its loss."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lightning_hetero.comm.guard import AllowedCollectives
from lightning_hetero.data.samples import copied
from lightning_hetero.data.splitter import Rows
from lightning_hetero.data.step import MicroBatch, Step
from lightning_hetero.engine.call import StepCall
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.findings import CLAMPED, Findings
from lightning_hetero.engine.inspector import StepInspector
from lightning_hetero.engine.pooling import SliceTerms
from lightning_hetero.parallel.batchnorm import on_running_statistics

_DOUBLED = 1.99


class CountingPass:
    """Serves one loop. No other rank takes part.

    Args:
        savepoint: Its result undoes a call.
    """

    def __init__(
        self, caller: StepCaller, inspector: StepInspector, savepoint: Callable[[], Callable[[], None]]
    ) -> None:
        self._caller, self._inspector, self._savepoint = caller, inspector, savepoint
        self._counted: dict[Rows, list[SliceTerms]] = {}

    def has(self, micro_batch: MicroBatch) -> bool:
        return micro_batch.rows in self._counted

    def slices(self, micro_batches: Iterable[MicroBatch]) -> list[SliceTerms]:
        return [one for each in micro_batches if self.has(each) for one in self._counted[each.rows]]

    def count(self, step: Step, micro_batch: MicroBatch) -> None:
        """Run a later micro-batch forward now, while no other's activations are held."""
        micro_batch.batches = step.take(micro_batch)
        call = self._rehearse(copied(micro_batch.batches), micro_batch.samples, step.key_of(micro_batch))
        self.resolve_clamps(step, micro_batch, call)
        self._counted[micro_batch.rows] = call.slices()

    def resolve_clamps(self, step: Step, micro_batch: MicroBatch, call: StepCall) -> bool:
        """Tell a count of 1 from ``max(1, 0)``, by calling the step with each sample twice. Only a real count doubles.

        Returns False if the step must not be divided any longer: it cannot be called once more, or a higher floor,
        as in ``max(10, count)``, hides what the count was.
        """
        if not any(each.is_clamped for number in call.numbers.values() for each in number.readings):
            return True
        if not self._inspector.can_rehearse_alone:
            self._inspector.note(Findings(indivisible=CLAMPED))
            return False
        loaders = zip(step.pieces, micro_batch.rows, strict=True)
        twice = [
            piece.samples.load([*rows, *rows]).batch if piece and piece.samples else None for piece, rows in loaders
        ]
        with on_running_statistics(self._caller.host.module):
            doubled = self._rehearse(twice, 2 * call.samples, step.key_of(micro_batch)).numbers
        for name, number in call.numbers.items():
            weights = {each.key: each.weight for each in doubled[name].readings} if name in doubled else {}
            for index, each in enumerate(number.readings):
                growth = weights.get(each.key, math.inf) / each.weight if each.is_clamped else math.inf
                is_raised = growth < _DOUBLED
                if is_raised and not (each.hidden_count == 1 and math.isclose(growth, 1)):
                    self._inspector.note(Findings(indivisible=CLAMPED))
                    return False
                number.readings[index] = each._replace(is_clamped=is_raised)
        return True

    def clear(self) -> None:
        self._counted.clear()

    def _rehearse(self, batches: list[Any], samples: int, key: object) -> StepCall:
        """With the random numbers of the real call, since a count may depend on them."""
        rollback, call = self._savepoint(), StepCall(samples, 0)
        try:
            self._caller.run(call, self._caller.prepare(batches, key), AllowedCollectives.NONE, True, key)
        finally:
            rollback()
        call.label(self._inspector.rules)
        return call
