"""The weight of each rank's loss, such that the ranks' gradients sum to the reference's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Stake(NamedTuple):
    """What one rank's loss is a mean over."""

    weight: float
    explicit: bool | None
    """Whether the weight is a ``loss_weight`` and not a count of samples; ``None`` with no loss of its own."""
    loss: float = 0.0


def stake_in(output: Any, count: int) -> Stake:
    """Read what a step returned, on a rank that holds ``count`` real samples."""
    if output is None or not count:
        return Stake(0.0, None)
    given = output.get("loss_weight") if isinstance(output, Mapping) else None
    if given is None:
        return Stake(count, False)
    scalar = isinstance(given, int | float) or getattr(given, "shape", None) in ((), (1,))
    if not scalar or not 0 <= (weight := float(given.detach() if isinstance(given, Tensor) else given)) < math.inf:
        raise ValueError(f"loss_weight must be one finite number, zero or more, but the step returned {given!r}.")
    return Stake(weight, True)


def combined(stakes: Sequence[Stake], summed: bool) -> Stake:
    """One stake for a rank's micro-batches."""
    if len(stakes) == 1:
        return stakes[0]
    total = _total(stakes)
    loss = sum(stake.loss * (1 if summed else stake.weight / total) for stake in stakes if stake.weight)
    return Stake(total, _one_kind([stake.explicit for stake in stakes]), loss)


def expected(first: Stake, samples: int, to_come: int) -> Stake:
    """A rank's likely stake, once its first micro-batch of ``samples`` has run and ``to_come`` are left."""
    return first._replace(weight=first.weight + to_come * (first.weight / samples if first.explicit else 1))


class Weights:
    """Weights for one accumulation window after another.

    A loss is weighted before backward, because collectives inside backward mix the ranks' gradients.
    The total weight is not always known by then, so a stand-in divisor is used, and `correction` gives
    the factor that puts the summed gradients right.
    """

    def __init__(self, summed: bool) -> None:
        self._summed = summed
        self._last_total: float | None = None
        self._divisor: float | None = None
        self._window_total = 0.0
        self._explicit: bool | None = None

    @property
    def empty(self) -> bool:
        """Whether nothing in this window has had any weight."""
        return not self._window_total

    def open_window(self) -> None:
        self._divisor, self._window_total, self._explicit = None, 0.0, None

    def forget_totals(self) -> None:
        """Be as a new rank is, which has no total to guess from."""
        self._last_total = None

    def needs_stakes(self, accumulation: int) -> bool:
        """Whether ranks must swap stakes before backward. Once batches are added up, none can be corrected alone."""
        return not self._summed and (accumulation > 1 or self._last_total is None)

    def factor(self, own: Stake, stakes: Sequence[Stake] | None, planned: int, accumulation: int) -> float:
        """What to multiply this rank's loss by, after Lightning has divided it by ``accumulation``.

        Args:
            stakes: Every rank's, if `needs_stakes` asked for them.
            planned: The samples in the global batch.
        """
        total = planned if stakes is None else _total(stakes)
        if self._divisor is None:
            # A power of two scales exactly, so the result does not depend on which was guessed.
            guess = (self._last_total if stakes is None else total * accumulation) or 1.0
            self._divisor = 2.0 ** math.ceil(math.log2(guess))
        if not own.weight:
            return 0.0
        if self._summed:
            return 1.0
        return own.weight * accumulation / self._divisor if own.explicit else own.weight / total

    def add(self, stakes: Sequence[Stake]) -> float | None:
        """Count a batch into the window, and return its loss, or ``None`` if no rank had one."""
        self._explicit = _one_kind([self._explicit, *(stake.explicit for stake in stakes)])
        if self._explicit and self._summed:
            raise ValueError("loss_weight describes a mean, but loss_reduction is 'sum'. Drop one of the two.")
        total = _total(stakes)
        self._window_total += total
        self._last_total = total or self._last_total
        if all(stake.explicit is None for stake in stakes) or self.empty:
            return None
        if self._summed:
            return sum(stake.loss for stake in stakes if stake.weight)
        return sum(stake.loss * stake.weight / total for stake in stakes if stake.weight)

    def correction(self, planned: float | None) -> float:
        """The factor for the window's summed gradients. ``planned`` is what `factor` divided a lone batch by."""
        if self._summed or self.empty:
            return 1.0
        if self._explicit:
            assert self._divisor is not None
            return self._divisor / self._window_total
        return planned / self._window_total if planned else 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"divisor": self._divisor, "total": self._window_total, "explicit": self._explicit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._divisor, self._window_total, self._explicit = (
            state["divisor"],
            state["total"],
            state["explicit"],
        )


def _one_kind(explicit: list[bool | None]) -> bool | None:
    if len(kinds := set(explicit) - {None}) > 1:
        raise ValueError(
            "training_step returned a loss_weight for only some batches or ranks. Return it always or never."
        )
    return kinds.pop() if kinds else None


def _total(stakes: Sequence[Stake]) -> float:
    return sum(stake.weight for stake in stakes)
