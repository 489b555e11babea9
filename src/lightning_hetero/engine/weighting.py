"""Weight a training step's micro-batches, and check afterwards that the weights were right.

A mean over samples needs no exchange before backward, since each slice counts by its size. That is assumed until a
probe or a step shows otherwise. A step whose weights were wrong is run again before the optimizer sees its gradients.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.splitter import SplitMethod
from lightning_hetero.data.step import MicroBatch, Step
from lightning_hetero.engine.call import LOSS, WHOLE, StepCall
from lightning_hetero.engine.findings import Findings
from lightning_hetero.engine.inspector import Recheck, StepInspector
from lightning_hetero.engine.pooling import BatchTotals, SliceTerms
from lightning_hetero.engine.runner import MicroBatchRunner
from lightning_hetero.engine.verdict import NONLINEAR
from lightning_hetero.engine.weights import LossWeight, WindowWeight, is_plain_mean


class LossWeighting:
    """Scales each micro-batch's loss so that the ranks' gradients sum to the reference's.

    All ranks call every method except `root` together. Only `before_backward` and `manual_root` wait for the others.
    """

    def __init__(self, channel: Channel, runner: MicroBatchRunner, inspector: StepInspector, summed: bool) -> None:
        self.window = WindowWeight(summed)
        self._channel, self._runner, self._inspector, self._summed = channel, runner, inspector, summed
        self._step: Step | None = None
        self._accumulation = 1
        self._exchanges_totals = False
        self._totals: dict[int, BatchTotals] = {}
        """The totals are keyed by the number of the loader batch."""

    def open_window(self) -> None:
        self.window.open()

    def start(self, step: Step, accumulation: int) -> bool:
        """Start a step, and return whether a portion's micro-batches must be counted before its first backward."""
        findings = self._inspector.findings
        self._step, self._accumulation, self._totals = step, accumulation, {}
        # Gradients cannot be rolled back once they are added to earlier ones, and neither can changed parameters.
        is_final = accumulation > 1 or (findings.single_call is not None and not findings.has_collective)
        self._exchanges_totals = step.loss_spans_slices and (findings.needs_totals or is_final)
        return (self._exchanges_totals or not step.loss_spans_slices) and not self._is_declared

    def before_backward(self) -> bool:
        """Exchange terms or weights, if needed, after the first forward. Return False if the step must run again."""
        step, runner = self._step, self._runner
        assert step is not None
        if not (self._exchanges_totals or self.window.needs_guess):
            return True
        weights = [each.weight * step.count / each.samples for each in runner.losses()]
        own = (runner.slices() if self._exchanges_totals else [], runner.recheck, sum(weights))
        everyone = self._channel.exchange("weighting a training step", own)
        if self.window.needs_guess:
            self.window.guess(self._accumulation * sum(weight for _, _, weight in everyone) or 1.0)
        if not self._exchanges_totals:
            return True
        self._totals[0] = BatchTotals([each for slices, _, _ in everyone for each in slices], step.loader_batches)
        return self._accept_totals(self._totals[0], max(recheck for _, recheck, _ in everyone))

    def root(
        self, micro_batch: MicroBatch, call: StepCall, loss: Tensor, scale: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        """Return the weighted loss to run backward on, or ``None`` if the call has no weight.

        Args:
            loss: The call's loss as Lightning passes it to backward: divided by the accumulation, and scaled.
            scale: Scales another loss in that way, for mixed precision.
        """
        step, scalar = self._step, call.loss
        assert step is not None
        if scalar is None or not call.samples or scalar.weight == 0:
            return None
        if self._summed:
            return loss
        if scalar.weight is not None:
            return loss * (scalar.weight * self._accumulation / self.window.divisor())
        portion = micro_batch.portion
        if not step.loss_spans_slices and micro_batch.rows != portion.rows and portion.number not in self._totals:
            self._totals[portion.number] = BatchTotals(self._runner.slices(), 1)
            if not self._totals[portion.number].is_consistent():
                raise ValueError(
                    f"Rank {self._channel.rank} cannot hold a whole batch, and can no longer run micro-batches because "
                    f"{NONLINEAR.cause}. Raise max_batch_size, or lower the loader's batch_size to fit it."
                )
        if (totals := self._totals.get(portion.number)) is None:
            return loss * (self._sample_count(micro_batch, call.samples) / step.total)
        share = (
            self._batch_fraction(step)
            if step.loss_spans_slices
            else self._sample_count(micro_batch, totals.samples) / step.total
        )
        if totals.is_sample_weighted() or scalar.terms is None:
            return loss * (share * call.samples / totals.samples)
        root = scalar.terms.reweighted(totals.divisors(*call.slices()))
        return None if root is None else scale(root * (share / self._accumulation))

    def manual_root(
        self, call: StepCall, unscaled: Tensor, loss: Tensor, scale: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        """Weight a loss passed to ``manual_backward``, as `root` does. A sliced step waits for all ranks' terms."""
        step, name = self._step, call.note_backward(unscaled, self._summed)
        assert step is not None
        scalar = call.scalars[name]
        if not step.loss_spans_slices or self._summed:
            return loss * (1.0 if self._summed else call.samples / step.total) if call.samples else None
        if call.tracer and call.samples and call.label_one(name, self._inspector.rules):
            self._runner.recheck = Recheck.PROBE
        everyone = self._channel.exchange("weighting a training step", call.slices(name))
        totals = BatchTotals([each for slices in everyone for each in slices], step.loader_batches)
        if not call.samples:
            return None
        if not totals.is_consistent():
            # An optimizer may have stepped already, so only later steps can be corrected.
            self._inspector.note(Findings(indivisible=NONLINEAR))
            self._runner.recheck = Recheck.PROBE
        elif scalar.terms and not totals.is_sample_weighted():
            root = scalar.terms.reweighted(totals.divisors(*call.slices(name)))
            return None if root is None else scale(root)
        return loss * (call.samples / totals.samples)

    def manual_loss(self, loss: Tensor) -> Tensor:
        """Return this rank's part of a closure's loss. The parts sum to the global loss."""
        assert self._step is not None
        if not self._step.count:
            return loss.new_zeros(loss.shape)
        return loss if self._summed else loss * (self._step.count / self._step.total)

    def weights_were_right(self, losses: Sequence[LossWeight], recheck: Recheck) -> bool:
        """Check the weights against all ranks' losses after backward. Return False if the step must run again."""
        step = self._step
        assert step is not None
        if recheck is not Recheck.RERUN and is_plain_mean(losses):
            return True
        totals = BatchTotals([SliceTerms(each.samples, each.term_values) for each in losses], step.loader_batches)
        if not self._accept_totals(totals, recheck):
            return False
        if self._exchanges_totals or totals.is_sample_weighted():
            return True
        self._inspector.add_shared_findings(Findings(needs_totals=True))
        return False

    def correction(self) -> float:
        """Close the window, and return the factor for its summed gradients."""
        assert self._step is not None
        return self.window.close(self._step.total if self._accumulation == 1 and not self._exchanges_totals else None)

    @property
    def _is_declared(self) -> bool:
        """Whether the user has said what the loss is a mean or a sum of."""
        return self._summed or WHOLE in self._inspector.rules.get(LOSS, ())

    def _batch_fraction(self, step: Step) -> float:
        """Return the fraction of a sliced step's global batch that its totals cover."""
        return 1.0

    def _accept_totals(self, totals: BatchTotals, recheck: Recheck) -> bool:
        """Return whether the step's result can be kept. If not, make a probe due or mark the step as indivisible."""
        if recheck is Recheck.RERUN:
            self._inspector.expire()
        elif not totals.is_consistent():
            self._inspector.add_shared_findings(Findings(indivisible=NONLINEAR))
        else:
            return True
        return False

    def _sample_count(self, micro_batch: MicroBatch, kept: int) -> int:
        """Count a portion's samples. With accumulation dropped ones count too, so other batches keep their weight."""
        assert self._step is not None
        counts_dropped = (
            self._accumulation > 1 and self._step.method is not SplitMethod.SLICED and self._step.first.sizes is None
        )
        return len(self._step.rows_of(micro_batch.portion.rows)) if counts_dropped else kept
