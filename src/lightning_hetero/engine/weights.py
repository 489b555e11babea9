"""The weight of each micro-batch's loss, such that the ranks' gradients sum to the reference's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lightning_hetero.engine.pooling import BatchTotals, Pooling, SliceTerms, TermValue


class LossWeight(NamedTuple):
    """One micro-batch's loss and its weight: its sample count, or ``loss_weight``."""

    position: int
    batch: int
    part: int
    """These three say which step, loader batch and call it is from."""
    samples: int
    weight: float
    explicit: bool
    """Whether the weight is a ``loss_weight``."""
    loss: float
    readings: Sequence[TermValue] = ()
    loader_batches: int = 1


def pooled_loss(losses: Sequence[LossWeight], summed: bool) -> float | None:
    """The loss of one global batch, given all of its micro-batches."""
    if not losses or summed:
        return sum(each.loss for each in losses) if losses else None
    batches: defaultdict[int, list[LossWeight]] = defaultdict(list)
    for each in losses:
        batches[each.batch].append(each)
    values, weights = [], []
    for own in batches.values():
        is_sliced = len(own) > 1 or own[0].loader_batches > 1
        if is_sliced and any(each.readings for each in own) and not is_plain_mean(own):
            values.append(
                BatchTotals([SliceTerms(each.samples, each.readings) for each in own], own[0].loader_batches).value()
            )
            weights.append(sum(each.weight for each in own))
        else:
            values += [each.loss for each in own]
            weights += [each.weight for each in own]
    return mean(values, weights)


def is_plain_mean(losses: Sequence[LossWeight]) -> bool:
    """Whether the slices have one term, a mean over as many elements for each sample. It spares most steps `BatchTotals`."""
    forms = set()
    for each in losses:
        if len(each.readings) != 1 or (term := each.readings[0]).pooling is not Pooling.MEAN or term.is_clamped:
            return False
        forms.add((term.key, term.scale, term.weight / each.samples))
    return len(forms) == 1


def mean(values: Sequence[float], weights: Sequence[float]) -> float:
    # A value of no weight may be NaN, and equal values must come back unrounded.
    weighted = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if len({value for value, _ in weighted}) <= 1:
        return weighted[0][0] if weighted else values[0]
    return sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)


class WindowWeight:
    """The total weight of one accumulation window after another.

    A loss is weighted before backward, because collectives inside backward mix the ranks' gradients. The total of
    the ``loss_weight``s is not known by then, so a stand-in divisor is used, and `close` gives the factor that
    puts the summed gradients right.
    """

    def __init__(self, summed: bool) -> None:
        self._summed = summed
        self._guess: float | None = None
        self._divisor: float | None = None
        self._total = 0.0
        self._explicit: bool | None = None

    @property
    def empty(self) -> bool:
        """Whether nothing in this window has had any weight."""
        return not self._total

    @property
    def needs_guess(self) -> bool:
        return self._guess is None and not self._summed

    def guess(self, total: float | None) -> None:
        """Take a rough total for the windows to come. All ranks must give the same."""
        self._guess = total

    def open(self) -> None:
        self._divisor, self._total, self._explicit = None, 0.0, None

    def divisor(self) -> float:
        if self._divisor is None:
            # A power of two scales exactly, so the result does not depend on which was guessed.
            self._divisor = 2.0 ** math.ceil(math.log2(self._guess or 1.0))
        return self._divisor

    def add(self, losses: Iterable[LossWeight]) -> None:
        """Count the micro-batches of all ranks into the window."""
        for each in losses:
            if self._explicit not in (None, each.explicit):
                raise ValueError(
                    "training_step returned a loss_weight for only some batches or ranks. Return it always or never."
                )
            if each.explicit and self._summed:
                raise ValueError("loss_weight describes a mean, but loss_reduction is 'sum'. Drop one of the two.")
            self._explicit = each.explicit
            self._total += each.weight

    def close(self, planned: float | None) -> float:
        """The factor for the window's summed gradients. ``planned`` is what a lone batch's samples were divided by."""
        if self._summed or self.empty:
            return 1.0
        if self._explicit:
            factor, self._guess = self.divisor() / self._total, self._total
            return factor
        return planned / self._total if planned else 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"divisor": self._divisor, "total": self._total, "explicit": self._explicit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._divisor, self._total, self._explicit = state["divisor"], state["total"], state["explicit"]
