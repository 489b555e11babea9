"""Run backward on a rank's micro-batches, each scaled by its loss weight."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hetero.data.splitter import SplitMethod
from lightning_hetero.data.step import MicroBatch, Step
from lightning_hetero.engine.call import StepCall, loss_in
from lightning_hetero.engine.runner import MicroBatchRunner
from lightning_hetero.engine.weighting import LossWeighting
from lightning_hetero.parallel.collectives import StepCollectives
from lightning_hetero.parallel.protocol import ReplicaSync


class BackwardFunction(NamedTuple):
    run: Callable[[Tensor], None]
    """This calls the framework's backward."""
    scale: Callable[[Tensor], Tensor]
    """This scales a loss for mixed precision."""
    accumulation: int
    reduces: bool
    """Whether the ranks sum their gradients afterwards. The sum may start while backward runs."""


class BackwardRunner:
    """Runs a step's backward passes. All ranks call `run` or `run_manual`, which wait in any collective of the step."""

    def __init__(self, runner: MicroBatchRunner, weighting: LossWeighting, collectives: StepCollectives) -> None:
        self._runner, self._weighting, self._collectives = runner, weighting, collectives

    def run(self, step: Step, sync: ReplicaSync, function: BackwardFunction, given: tuple[Tensor, ...]) -> None:
        """Run backward on the micro-batch that has run forward, and then forward and backward on each of the others.

        Args:
            given: The first micro-batch's scaled and unscaled loss, if the framework has passed them.
        """
        failures: list[tuple[range, Counter[Tensor]]] = []
        if not self._runner.done:
            sync.backward(lambda: None, overlap=False, discard=False)
        while self._runner.done:
            micro_batch, call = self._runner.done[-1]
            rows, already_reached = step.rows_of(micro_batch.rows), Counter[Tensor]()
            for failed, reached in failures:
                already_reached |= reached if rows and rows[0] in failed else Counter()
            given = given or self._losses(call, function)
            root, discard = self._root(step, micro_batch, call, given[0], function)
            run = partial(
                sync.backward,
                (lambda: None) if root is None else partial(function.run, root),
                overlap=function.reduces and self._runner.is_last,
                discard=discard,
                already_reached=already_reached,
            )
            if not self._runner.backward(run, *([] if root is None else [root]), *given):
                failures.append((rows, sync.reached))
            given = ()
            if self._runner.forward() is None:
                return

    def run_manual(
        self, call: StepCall, sync: ReplicaSync, function: BackwardFunction, loss: Tensor, unscaled: Tensor
    ) -> None:
        """Run backward on a loss passed to ``manual_backward``. Wait for the other ranks' terms and gradients."""
        root = self._weighting.manual_root(call, unscaled, loss, function.scale)
        weighted = loss * 0.0 if root is None else root
        sync.backward(lambda: function.run(weighted), overlap=function.reduces, discard=root is None)
        if function.reduces:
            sync.reduce_now()

    def no_loss(self) -> Tensor:
        """Return a zero that stands in for the loss of a step that returned ``None``."""
        return torch.zeros((), device=self._collectives.world.device, requires_grad=True)

    def _losses(self, call: StepCall, function: BackwardFunction) -> tuple[Tensor, Tensor]:
        loss = loss_in(call.output)
        unscaled = (self.no_loss() if loss is None else loss) / function.accumulation
        return function.scale(unscaled), unscaled

    def _root(
        self, step: Step, micro_batch: MicroBatch, call: StepCall, loss: Tensor, function: BackwardFunction
    ) -> tuple[Tensor | None, bool]:
        """Return the tensor to run backward on, if any, and whether to discard the resulting gradients."""
        root, zero = self._weighting.root(micro_batch, call, loss, function.scale), self._collectives.zero_loss()
        # Samples of zero weight must still pass on other ranks' gradients, through the statistics that they shared.
        if zero is not None and (call.samples or call.output is None):
            return zero if root is None else root + zero, not call.samples
        if root is None:
            return None if step.method is SplitMethod.WHOLE_BATCHES else loss * 0.0, True
        return root, False
