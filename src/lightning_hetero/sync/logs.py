"""Logged values: held back until the ranks' next exchange, then merged by name.

Each rank ends up logging the merged value with the global batch's size, just as one process would
have. Lightning's own aggregation over the epoch then needs no communication.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchmetrics import Metric

from lightning_hetero.sync.metrics import State, value_on
from lightning_hetero.sync.weights import Stake


class Entry(NamedTuple):
    """One call of ``self.log``."""

    hook: str
    name: str
    options: dict[str, Any]
    """Lightning's arguments for it, as plain values."""
    value: Any
    """A number, or while it is held a reader of one. For a metric, its value on this rank's batch."""
    batch_size: int | None
    samples: int
    """The real samples behind the value: the step's, or the epoch's outside a step."""
    in_step: bool
    loader: int
    part: int
    """The number of the micro-batch, from 1, or 0 outside the step's own method."""
    states: list[State]
    """For a metric that is logged each step, its state on each batch behind the value."""


class Merged(NamedTuple):
    entry: Entry
    value: Any
    batch_size: int


@dataclass
class _Sizing:
    """What a name was first logged with."""

    batch_size: int | None
    samples: int
    weight: int
    slices_varied: bool = False


class Logs:
    """This rank's waiting entries, and the rules for merging everyone's.

    Args:
        find_metric: Gives the module's metric of this attribute name.
        summed: Whether the loss is a sum over samples.
    """

    def __init__(self, find_metric: Callable[[str], Metric], summed: bool) -> None:
        self._find_metric, self._summed = find_metric, summed
        self.held: list[Entry] = []
        self.sizings: dict[tuple[str, str, int], _Sizing] = {}

    def take(self) -> list[Entry]:
        """The entries for the next exchange. Reading their values waits until the device has computed them."""
        held, self.held = self.held, []
        return [entry._replace(value=entry.value()) if callable(entry.value) else entry for entry in held]

    def merge(self, entries: Sequence[Sequence[Entry]], stakes: Sequence[Sequence[Stake]]) -> list[Merged]:
        """Merge every rank's entries. The nth value of a name in one micro-batch goes with the nth in all others.

        Args:
            stakes: For each rank, its stake in the step and then each micro-batch's, if they are known.
        """
        groups: dict[tuple[str, str, int], list[tuple[Entry, Stake | None]]] = {}
        for own, known in zip(entries, stakes, strict=True):
            seen: Counter[tuple[str, str, int]] = Counter()
            for entry in own:
                seen[key := (entry.hook, entry.name, entry.part)] += 1
                stake = known[entry.part] if entry.part < len(known) else None
                groups.setdefault((entry.hook, entry.name, seen[key]), []).append((entry, stake))
        return [merged for group in groups.values() if (merged := self._merge(group))]

    def _merge(self, group: list[tuple[Entry, Stake | None]]) -> Merged | None:
        first = group[0][0]
        real = [(entry, stake) for entry, stake in group if entry.samples]
        if not real and first.in_step:
            return None
        real = real or [(entry._replace(samples=1), stake) for entry, stake in group]
        entries = [entry for entry, _ in real]
        fixed = self._fixed_weight(entries)
        sizes = [entry.samples if fixed or entry.batch_size is None else entry.batch_size for entry in entries]
        batch_size = fixed or sum(sizes)
        values = [entry.value for entry in entries]

        if attribute := first.options["metric_attribute"]:
            if all(entry.states for entry in entries):
                states = [state for entry in entries for state in entry.states]
                return Merged(first, value_on(self._find_metric(attribute), states), batch_size)
            numbers = all(isinstance(value, int | float) for value in values)
            return Merged(first, _mean(values, sizes) if numbers else None, batch_size)

        reduction = first.options["reduce_fx"]
        stakes = [
            stake for entry, stake in real if stake and stake.explicit is not None and _same(entry.value, stake.loss)
        ]
        is_loss = len(stakes) == len(real) and reduction == "mean"
        if reduction in ("min", "max"):
            value = math.nan if any(map(math.isnan, values)) else min(values) if reduction == "min" else max(values)
        elif reduction == "sum" or (is_loss and self._summed):
            # Outside a step, a value that was not marked for syncing may be a global one already.
            value = sum(values) if first.in_step or first.options["sync_dist"] else values[0]
        else:
            value = _mean(values, [stake.weight for stake in stakes] if is_loss and stakes[0].explicit else sizes)
        return Merged(first, value, batch_size)

    def _fixed_weight(self, entries: list[Entry]) -> int | None:
        """The weight of a step, if this name's ``batch_size`` has stayed the same while slices varied.

        Such a ``batch_size`` is a hyperparameter and no measure of a slice, so it cannot weight the ranks.
        """
        first = entries[0]
        sizing = self.sizings.setdefault(
            (first.hook, first.name, first.loader),
            _Sizing(first.batch_size, first.samples, (first.batch_size or 0) * len(entries)),
        )
        if any(entry.batch_size != sizing.batch_size for entry in entries):
            sizing.batch_size = None
        sizing.slices_varied |= any(entry.samples != sizing.samples for entry in entries)
        # More or fewer micro-batches of one size.
        sizing.slices_varied |= first.batch_size not in (None, first.samples) and sizing.weight != len(entries) * (
            first.batch_size or 0
        )
        return sizing.weight if sizing.batch_size is not None and sizing.slices_varied else None


def _same(value: float, other: float) -> bool:
    return value == other or (math.isnan(value) and math.isnan(other))


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    # A value of no weight may be NaN, and equal values must come back unrounded.
    weighted = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if len({value for value, _ in weighted}) <= 1:
        return weighted[0][0] if weighted else values[0]
    return sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)
