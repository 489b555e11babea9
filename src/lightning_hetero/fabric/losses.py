"""Decides whether the steps on one loader's batches can be sliced, and weights their losses."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_hetero.comm.world import World
from lightning_hetero.data.step import Step
from lightning_hetero.engine.findings import COLLECTIVE, Obstacle
from lightning_hetero.engine.replay_probe import NOT_A_SUM, SIZE_DEPENDENT, ReplayProbe, gradient_terms, tape_obstacle
from lightning_hetero.engine.settings import Settings
from lightning_hetero.engine.tape import Tape
from lightning_hetero.engine.terms import Terms
from lightning_hetero.engine.trace import Operation
from lightning_hetero.engine.weights import mean
from lightning_hetero.engine.written_terms import RankTerms, TermPooler, TracedTerm, read_terms
from lightning_hetero.fabric.rescue import CannotContinue
from lightning_hetero.lightning import patches

EQUAL_STEPS = 8
"""A loader is sliced after this many steps, in which a loop is likely to take each of its branches."""

_SAME_ON_ANY_DEVICE = 1e-2
_SKETCHED_ELEMENTS, _PROJECTIONS = 4096, 8
_UNTRACED = Obstacle("the loss cannot be traced to the latest batch, as when a compiled function computes it")
_OTHER_SAMPLES = Obstacle(
    "the loss uses a tensor that is not computed from the latest batch, and that differs between the ranks",
    "take all tensors from one loader's latest batch, and tokenise in the collate function",
)


class LossReport(NamedTuple):
    """What one rank tells the others of one batch's loss, before backward."""

    samples: int
    value: float
    terms: Sequence[TracedTerm] = ()
    obstacle: Obstacle | None = None
    factors: frozenset[float] = frozenset()
    constants: Sequence[list[float]] | None = None
    """If the step was probed, a sketch of each tensor that the loss reads besides the batch and the parameters."""
    weight: float | None = None
    """The denominator of a whole loader batch's loss, or ``None`` for its sample count."""


class WeightedLoss(NamedTuple):
    root: Tensor | None
    """The tensor to run backward on, or ``None`` if this rank's loss has no weight."""
    value: float
    """The loss of the global batch."""


class LoaderLoss:
    """Holds what is known about the losses on one loader's batches. No method communicates.

    All ranks call `report`, exchange the results, and pass those to `weigh`.
    """

    def __init__(
        self,
        world: World,
        modules: nn.Module,
        settings: Settings,
        say: Callable[[str], None],
        obstacle: Obstacle | None,
    ) -> None:
        self._world, self._modules, self._say, self._summed = world, modules, say, settings.loss_reduction == "sum"
        self.obstacle, self.steps = obstacle, 0
        """`steps` counts the batches that have had a backward pass."""
        self._stays_equal = world.size == 1 or (settings.shares is not None and len(set(settings.shares)) == 1)
        self._pooler, self._probed = TermPooler(), set[Hashable]()
        self._reported: list[tuple[Tensor, Terms | None]] = []
        """This rank's loss for each of its reports, with its terms."""

    @property
    def is_traced(self) -> bool:
        return self.obstacle is None and self._world.size > 1

    @property
    def needs_tape(self) -> bool:
        return self.is_traced

    @property
    def pools_terms(self) -> bool:
        """Whether the loader is known to be for training, with the global batch as the reference."""
        return self.obstacle is None and self.steps > 0

    @property
    def may_slice(self) -> bool:
        return self.obstacle is None and self.steps >= EQUAL_STEPS and not self._stays_equal

    def report(
        self, loss: Tensor, step: Step, tape: Tape | None, prepare: Callable[[Any], Any], has_collective: bool
    ) -> list[LossReport]:
        """Read the loss's terms, which waits for the device, and probe the step if it is of a new form.

        Args:
            prepare: Makes a collated batch what the loop would be given.
            has_collective: Whether the loop has called ``torch.distributed`` since it took the batch.
        """
        self._reported = []
        replay = tape.replay_of(loss) if tape and self.is_traced else None
        own = self._read(loss, step.count, tape.operations if tape and replay else None)
        if not (tape and replay):
            return [own._replace(obstacle=_UNTRACED if self.is_traced else None)]
        if own.obstacle:
            return [own]
        own = own._replace(factors=replay.factors)
        if not self._is_probe_due(step, own.terms, frozenset(each.name for each in replay.calls), replay.uses_batch):
            return [own]
        probe = ReplayProbe(self._world, self._modules, replay.run, prepare, patches.has_compiled_code(self._modules))
        obstacle = COLLECTIVE if has_collective else tape_obstacle(replay, step, own.terms, tape.has_read_sizes)
        obstacle = obstacle or probe.find_obstacle(step, step.portions[0].rows[0], own.terms, tape.has_read_sizes)
        constants = [each for each in replay.constants if not isinstance(each, nn.Parameter)]
        if len(set(step.sizes)) > 1:
            constants = [each for each in constants if each.numel() > 1]  # A scalar may be the size of the slice.
        return [own._replace(obstacle=obstacle, constants=list(map(sketch, constants)))]

    def weigh(self, everyone: Sequence[Sequence[LossReport]], is_sliced: bool) -> WeightedLoss:
        """Weight the losses so that the ranks' gradients sum to the reference's. All raise if that is not possible."""
        (own, self._reported), reports = (self._reported, []), [each for rank in everyone for each in rank]
        pooled, first = None, sum(map(len, everyone[: self._world.rank]))
        if self.is_traced:
            self.obstacle = _differing_inputs(reports) or next(filter(None, (e.obstacle for e in reports)), None)
            pooled = None if self.obstacle else self._pooler.pool([RankTerms(e.samples, e.terms) for e in reports])
            self.obstacle = self.obstacle or (None if pooled else NOT_A_SUM)
        if self.obstacle and is_sliced:
            raise CannotContinue(
                f"This step's batch was split unequally, and now {self.obstacle.cause}. A hand-written loop cannot run "
                f"a step again, so no update is made from it. To go on, {equal_batches(len(everyone))}."
            )
        if self.obstacle and self._world.size > 1:
            remedy = f". To balance the ranks, {self.obstacle.remedy}" * bool(self.obstacle.remedy)
            self._say(f'each rank runs whole loader batches, as under "ddp", because {self.obstacle.cause}{remedy}.')
        counted = [(number, *each) for number, each in enumerate(own, first) if reports[number].samples]
        if self._summed:
            return WeightedLoss(_sum([loss for _, loss, _ in counted]), sum(e.value for e in reports if e.samples))
        if pooled and not pooled.is_sample_weighted:
            parts = [terms.reweighted(pooled.divisors[number]) for number, _, terms in counted if terms is not None]
            return WeightedLoss(_sum(parts), pooled.totals.value())
        weights = [each.samples if each.weight is None else each.weight for each in reports]
        root = _sum([loss * (weights[number] / sum(weights)) for number, loss, _ in counted if weights[number]])
        return WeightedLoss(root, mean([each.value for each in reports], weights))

    def _read(self, loss: Tensor, samples: int, operations: Sequence[Operation] | None) -> LossReport:
        """Return the report on one loss, with its terms if it was traced, and keep the loss for `weigh`."""
        own = LossReport(samples, float(loss.detach().sum()))
        terms = gradient_terms(operations, loss) if operations is not None and loss.numel() == 1 else None
        self._reported.append((loss, terms))
        if operations is None:
            return own
        values = None if terms is None else read_terms(terms)
        return own._replace(obstacle=NOT_A_SUM) if values is None else own._replace(terms=values)

    def _is_probe_due(self, step: Step, terms: Sequence[TracedTerm], *details: Hashable) -> bool:
        form = (tuple(each.value.key for each in terms), *details)
        # State that a step carries over shows only in the second, and a layer that starts at zero hides coupling.
        if step.count < 2 or (form in self._probed and self.steps not in (2, EQUAL_STEPS)):
            return False
        self._probed.add(form)
        return True


def _sum(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [each for each in parts if each is not None]
    return sum(present[1:], present[0]) if present else None


def equal_batches(size: int) -> str:
    """Return the remedy for any loop that cannot take slices."""
    return f"keep the batches equal by passing lightning_hetero.fabric.HeteroStrategy(shares={[1] * size})"


def sketch(tensor: Tensor) -> list[float]:
    """Return a few random projections of a tensor, which are about as far from another's as the tensors are."""
    flat = tensor.detach().to_dense().reshape(-1)
    values = flat[:: len(flat) // _SKETCHED_ELEMENTS + 1].cpu().to(torch.complex64).real.nan_to_num(0, 0, 0)
    directions = torch.randn(_PROJECTIONS, len(values), generator=torch.Generator().manual_seed(0), device="cpu")
    return (directions.float() * values).sum(1).tolist()


def _differing_inputs(reports: Sequence[LossReport]) -> Obstacle | None:
    """Return an obstacle if the ranks' losses differ in anything but their batches."""
    if len({each.factors for each in reports if each.terms}) > 1:
        return SIZE_DEPENDENT
    first, *others = [each.constants for each in reports if each.constants is not None] or [[]]
    is_same = all(
        len(other) == len(first)
        and all(math.dist(a, b) <= _SAME_ON_ANY_DEVICE * math.hypot(*a) for a, b in zip(first, other, strict=True))
        for other in others
    )
    return None if is_same else _OTHER_SAMPLES
