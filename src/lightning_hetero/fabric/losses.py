"""Decides whether the steps on one loader's batches can be sliced, and weights their losses."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_hetero.comm.world import World
from lightning_hetero.data.step import Step
from lightning_hetero.engine.findings import COLLECTIVE, Obstacle
from lightning_hetero.engine.replay_probe import NOT_A_SUM, SIZE_DEPENDENT, ReplayProbe, gradient_terms
from lightning_hetero.engine.settings import Settings
from lightning_hetero.engine.tape import Tape
from lightning_hetero.engine.terms import Terms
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
    """What one rank tells the others of its loss, before backward."""

    samples: int
    value: float
    terms: Sequence[TracedTerm] = ()
    obstacle: Obstacle | None = None
    factors: frozenset[float] = frozenset()
    constants: Sequence[list[float]] | None = None
    """If the step was probed, a sketch of each tensor that the loss reads besides the batch and the parameters."""
    weight: float | None = None
    """What the loss is a mean over, if that is not its samples and no terms say so."""
    extra: Any = None


class WeightedLoss(NamedTuple):
    root: Tensor | None
    """The tensor to run backward on, or ``None`` if this rank's loss has no weight."""
    value: float
    """The loss of the global batch."""


class LoaderLoss:
    """Holds what is known about the losses on one loader's batches. No method communicates.

    All ranks call `report`, exchange the results, and pass those to `weigh`.

    Args:
        loader_batches: The loader batches in a global batch. Pass it only if the step is one call of a function.
    """

    def __init__(
        self,
        world: World,
        modules: nn.Module,
        settings: Settings,
        say: Callable[[str], None],
        obstacle: Obstacle | None,
        loader_batches: int | None = None,
    ) -> None:
        self._loader_batches = loader_batches
        self.is_divided = max(world.size, loader_batches or 1) > 1
        """Whether any global batch may be computed in parts, or be more than one loader batch."""
        self._world, self._modules, self._say, self._summed = world, modules, say, settings.loss_reduction == "sum"
        self.obstacle, self.steps = obstacle, 0
        """`steps` counts the batches that have had a backward pass."""
        self._stays_equal = world.size == 1 or (settings.shares is not None and len(set(settings.shares)) == 1)
        self._pooler, self._probed = TermPooler(loader_batches), set[Hashable]()
        self._terms: Terms | None = None

    @property
    def is_traced(self) -> bool:
        return self.obstacle is None and self.is_divided

    @property
    def pools_terms(self) -> bool:
        """Whether the loader is known to be for training, with the global batch as the reference."""
        return self.obstacle is None and self.steps > 0

    @property
    def may_slice(self) -> bool:
        return self.obstacle is None and self.steps >= EQUAL_STEPS and not self._stays_equal

    def report(
        self, loss: Tensor, step: Step, tape: Tape | None, prepare: Callable[[Any], Any], has_collective: bool
    ) -> LossReport:
        """Read the loss's terms, which waits for the device, and probe the step if it is of a new form.

        Args:
            prepare: Makes a collated batch what the loop would be given.
            has_collective: Whether the loop has called ``torch.distributed`` since it took the batch.
        """
        own = LossReport(step.count, float(loss.detach().sum()))
        self._terms = None
        if not (self.is_traced and step.count):
            return own
        if tape is None or (replay := tape.replay_of(loss)) is None:
            return own._replace(obstacle=_UNTRACED)
        self._terms = gradient_terms(tape.operations, loss) if loss.numel() == 1 else None
        if self._terms is None or (terms := read_terms(self._terms)) is None:
            return own._replace(obstacle=NOT_A_SUM)
        own = own._replace(terms=terms, factors=replay.factors)
        form = (
            tuple(each.value.key for each in terms),
            frozenset(each.name for each in replay.calls),
            replay.uses_batch,
        )
        # State that a step carries over shows only in the second, and a layer that starts at zero hides coupling.
        if step.count < 2 or (form in self._probed and self.steps not in (2, EQUAL_STEPS)):
            return own
        self._probed.add(form)
        probe = ReplayProbe(self._world, self._modules, replay, prepare, patches.has_compiled_code(self._modules))
        obstacle = COLLECTIVE if has_collective else probe.find_obstacle(step, terms, tape.has_read_sizes)
        if self._loader_batches and len(probe.poolings) == len(terms):
            own = own._replace(terms=[e._replace(learned=p) for e, p in zip(terms, probe.poolings, strict=True)])
        constants = [each for each in replay.constants if not isinstance(each, nn.Parameter)]
        if len(set(step.sizes)) > 1:
            constants = [each for each in constants if each.numel() > 1]  # A scalar may be the size of the slice.
        return own._replace(obstacle=obstacle, constants=list(map(sketch, constants)))

    def weigh(self, loss: Tensor, reports: Sequence[LossReport], is_sliced: bool) -> WeightedLoss:
        """Weight ``loss`` so that the ranks' gradients sum to the reference's. All raise if that is not possible."""
        (terms, self._terms), own, pooled = (self._terms, None), reports[self._world.rank], None
        if self.is_traced:
            self.obstacle = _differing_inputs(reports) or next(filter(None, (e.obstacle for e in reports)), None)
            pooled = None if self.obstacle else self._pooler.pool([RankTerms(e.samples, e.terms) for e in reports])
            self.obstacle = self.obstacle or (None if pooled else NOT_A_SUM)
        if self.obstacle and is_sliced:
            raise CannotContinue(
                f"This step's batch was split unequally, and now {self.obstacle.cause}. A hand-written loop cannot run "
                f"a step again, so no update is made from it. To go on, {equal_batches(len(reports))}."
            )
        if self.obstacle and self._world.size > 1:
            remedy = f". To balance the ranks, {self.obstacle.remedy}" * bool(self.obstacle.remedy)
            self._say(f'each rank runs whole loader batches, as under "ddp", because {self.obstacle.cause}{remedy}.')
        if self._summed:
            return WeightedLoss(loss if own.samples else None, sum(e.value for e in reports if e.samples))
        if not pooled or pooled.is_sample_weighted:
            weights = [each.samples if each.weight is None else each.weight for each in reports]
            share = weights[self._world.rank] / (sum(weights) or 1)
            return WeightedLoss(loss * share if share else None, mean([each.value for each in reports], weights))
        root = terms.reweighted(pooled.divisors[self._world.rank]) if terms is not None else None
        return WeightedLoss(root, pooled.totals.value())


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
