"""Compute the weight of each micro-batch's loss, such that the ranks' gradients sum to the reference's."""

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
    """These three fields identify the step, the loader batch and the call."""
    samples: int
    weight: float
    explicit: bool
    """Whether the weight is a ``loss_weight``."""
    loss: float
    term_values: Sequence[TermValue] = ()
    loader_batches: float = 1


def pooled_loss(losses: Sequence[LossWeight], summed: bool) -> float | None:
    """Return the loss of one global batch, given all of its micro-batches."""
    if not losses or summed:
        return sum(each.loss for each in losses) if losses else None
    batches: defaultdict[int, list[LossWeight]] = defaultdict(list)
    for each in losses:
        batches[each.batch].append(each)
    values, weights = [], []
    for own in batches.values():
        is_sliced = len(own) > 1 or own[0].loader_batches != 1
        if is_sliced and any(each.term_values for each in own) and not is_plain_mean(own):
            values.append(
                BatchTotals([SliceTerms(each.samples, each.term_values) for each in own], own[0].loader_batches).value()
            )
            weights.append(sum(each.weight for each in own))
        else:
            values += [each.loss for each in own]
            weights += [each.weight for each in own]
    return mean(values, weights)


def is_plain_mean(losses: Sequence[LossWeight]) -> bool:
    """Return whether the loss is one mean with equally many elements for each sample, which needs no `BatchTotals`."""
    forms = set()
    for each in losses:
        if len(each.term_values) != 1 or (term := each.term_values[0]).pooling is not Pooling.MEAN or term.is_clamped:
            return False
        forms.add((term.key, term.scale, term.weight / each.samples))
    return len(forms) == 1


def mean(values: Sequence[float], weights: Sequence[float]) -> float:
    # A value of zero weight may be NaN, and equal values must come back unrounded.
    weighted = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if len({value for value, _ in weighted}) <= 1:
        return weighted[0][0] if weighted else values[0]
    return sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)


class WindowWeight:
    """Tracks the total loss weight of the current accumulation window.

    A loss is weighted before backward, because collectives inside backward mix the ranks' gradients. The total of
    the ``loss_weight``s is not known by then, so a provisional divisor is used, and `close` gives the factor that
    corrects the summed gradients.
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
    def is_explicit(self) -> bool:
        """Whether the window's losses have a ``loss_weight``."""
        return bool(self._explicit)

    @property
    def needs_guess(self) -> bool:
        return self._guess is None and not self._summed

    def guess(self, total: float | None) -> None:
        """Set an estimate of the total weight of later windows, or clear it. All ranks must pass the same value."""
        self._guess = total

    def open(self) -> None:
        self._divisor, self._total, self._explicit = None, 0.0, None

    def divisor(self) -> float:
        if self._divisor is None:
            # A power of two scales exactly, so the result does not depend on which was guessed.
            self._divisor = 2.0 ** math.ceil(math.log2(self._guess or 1.0))
        return self._divisor

    def add(self, losses: Iterable[LossWeight]) -> None:
        """Add the weights of all ranks' micro-batches to the window."""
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
        """Return the factor for the summed gradients. ``planned`` is the divisor that a one-batch window has used."""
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
