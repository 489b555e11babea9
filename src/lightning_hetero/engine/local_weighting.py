"""Weight a local step's micro-batches, so that a rank's own samples estimate the gradient of the global batch."""

from collections.abc import Sequence

from typing_extensions import override

from lightning_hetero.data.step import Step
from lightning_hetero.engine.pooling import BatchTotals, Pooling
from lightning_hetero.engine.weighting import LossWeighting
from lightning_hetero.engine.weights import LossWeight, pooled_loss


class LocalLossWeighting(LossWeighting):
    """Weights a loss as in exact training, and then divides the gradient by this rank's fraction of the samples.

    No method waits for other ranks, and no step is run again.
    """

    _batches, _fractions = 0, 0.0
    """The global batches of the open window, and the sum of this rank's fractions of them."""

    @override
    def open_window(self) -> None:
        super().open_window()
        self._batches, self._fractions = 0, 0.0

    @override
    def start(self, step: Step, accumulation: int) -> bool:
        super().start(step, accumulation)
        return not self._is_declared

    @override
    def before_backward(self) -> bool:
        step = self._step
        assert step is not None
        if self.window.needs_guess and (losses := self._runner.losses()):
            self.window.guess(self._accumulation * step.count * losses[0].weight / losses[0].samples or 1.0)
        if step.loss_spans_slices and step.count:
            totals = BatchTotals(self._runner.slices(), step.loader_batches * self._batch_fraction(step))
            self._totals = {0: totals} if totals.is_consistent() else {}
        return True

    def add(self, losses: Sequence[LossWeight]) -> float | None:
        """Add this rank's ``losses`` of a step to the window, and return its estimate of the global batch's loss."""
        step = self._step
        assert step is not None
        self.window.add(losses)
        fraction = self._batch_fraction(step)
        self._batches, self._fractions = self._batches + 1, self._fractions + fraction
        scale = fraction if step.loss_spans_slices else 1
        loss = pooled_loss([each._replace(loader_batches=each.loader_batches * scale) for each in losses], self._summed)
        return loss / fraction if loss is not None and self._summed else loss

    @override
    def correction(self) -> float:
        return self.window.close(None) if self.window.is_explicit else self._batches / self._fractions

    @override
    def _batch_fraction(self, step: Step) -> float:
        return step.count / step.total


def tokens_of(loss: LossWeight) -> float | None:
    """Return the number of items that a loss is the mean of, or ``None`` if it is not known to be one mean."""
    if loss.explicit:
        return loss.weight
    terms = [each for each in loss.term_values if each.pooling is not Pooling.CONSTANT]
    if len(terms) != 1 or terms[0].pooling is not Pooling.MEAN:
        return None
    return 0.0 if terms[0].is_clamped else terms[0].weight
