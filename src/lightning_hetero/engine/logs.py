"""Buffer logged values until the ranks' next exchange, and then merge them by name.

Each rank ends up logging the merged value with the global batch's size, just as one process would
have. Lightning's own aggregation over the epoch then needs no communication.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchmetrics import Metric

from lightning_hetero.engine.call import TracedScalar
from lightning_hetero.engine.pooling import BatchTotals, SliceTerms, TermValue
from lightning_hetero.engine.weights import LossWeight, mean, pooled_loss
from lightning_hetero.metrics.sync import State, compute_on_states

_SAME_IN_HOOKS = 1e-4


class LogContext(NamedTuple):
    """The step and the samples that a logged value comes from."""

    samples: int
    """This counts the real samples of the micro-batch or the step, or of the epoch outside a step."""
    in_step: bool = False
    loader: int = 0
    position: int = 0
    batch: int = 0
    """This numbers the loader batch within the step."""
    part: int = 0
    """This numbers the micro-batch, from 1. It is 0 outside the step's own method."""
    loader_batches: int = 1


class LogEntry(NamedTuple):
    """One call of ``self.log``."""

    hook: str
    name: str
    options: dict[str, Any]
    """These are the arguments of the call, as plain values."""
    value: Any
    """The value is a number, or a `TracedScalar` while buffered. A metric gives its value on this rank's batch."""
    batch_size: int | None
    where: LogContext
    states: list[State]
    """A metric that is logged each step gives its state on each batch that went into the value."""
    term_values: Sequence[TermValue] = ()


class MergedLog(NamedTuple):
    entry: LogEntry
    value: Any
    batch_size: int
    entries: Sequence[LogEntry] = ()
    """These are the entries that were merged."""


@dataclass
class _FirstLog:
    """The ``batch_size`` and sample count with which a name was first logged."""

    batch_size: int | None
    samples: int
    weight: int
    slices_varied: bool = False


class LogBuffer:
    """Buffers this rank's log entries and merges those of all ranks. The caller does the exchange.

    Args:
        find_metric: Returns the module's metric with a given attribute name.
        summed: Whether the loss is a sum over samples.
    """

    def __init__(self, find_metric: Callable[[str], Metric], summed: bool) -> None:
        self._find_metric, self._summed = find_metric, summed
        self.held: list[LogEntry] = []
        self.first_logs: dict[tuple[str, str, int], _FirstLog] = {}
        self.on_unpoolable: Callable[[str], None] = lambda _: None
        """This is called with the name of a value that a hook has logged, if its slices cannot be combined."""

    def take(self) -> list[LogEntry]:
        """Remove and return the entries for the next exchange. Block until the device has computed their values."""
        held, self.held = self.held, []
        return [
            entry._replace(value=number.read(), term_values=number.term_values)
            if isinstance(number := entry.value, TracedScalar)
            else entry
            for entry in held
        ]

    def merge(self, entries: Sequence[Sequence[LogEntry]], losses: Sequence[Sequence[LossWeight]]) -> list[MergedLog]:
        """Merge the ranks' entries by step. A name's nth value in one micro-batch goes with the nth in all others.

        Args:
            losses: Every rank's losses for the micro-batches that these entries are from.
        """
        groups: defaultdict[tuple[int, str, str, int], list[tuple[LogEntry, LossWeight | None]]] = defaultdict(list)
        for own, own_losses in zip(entries, losses, strict=True):
            known = {(each.position, each.batch, each.part): each for each in own_losses}
            seen: Counter[tuple[object, ...]] = Counter()
            for entry in own:
                where = entry.where
                seen[key := (entry.hook, entry.name, where.position, where.batch, where.part)] += 1
                # A hook's value may be the loss of the only micro-batch.
                part = where.part or ((where.position, where.batch, 2) not in known)
                loss = known.get((where.position, where.batch, part)) if where.in_step else None
                groups[where.position, entry.hook, entry.name, seen[key]].append((entry, loss))
        in_order = sorted(groups.items(), key=lambda item: item[0][0])
        return [merged for _, group in in_order if (merged := self._merge(group))]

    def _merge(self, group: list[tuple[LogEntry, LossWeight | None]]) -> MergedLog | None:
        """Merge the entries of one logged value, or return ``None`` if a step logged it only on borrowed samples."""
        first = group[0][0]
        real = [(entry, loss) for entry, loss in group if entry.where.samples]
        if not real and first.where.in_step:
            return None
        real = real or [(entry._replace(where=entry.where._replace(samples=1)), loss) for entry, loss in group]
        entries = [entry for entry, _ in real]
        are_whole = first.where.loader_batches == 1 and len({each.where.batch for each in entries}) == len(entries)
        fixed = None if are_whole else self._fixed_weight(entries)
        sizes = [each.where.samples if fixed or each.batch_size is None else each.batch_size for each in entries]
        batch_size = fixed or sum(sizes)
        values = [entry.value for entry in entries]

        if attribute := first.options["metric_attribute"]:
            if all(entry.states for entry in entries):
                states = [state for entry in entries for state in entry.states]
                return MergedLog(first, compute_on_states(self._find_metric(attribute), states), batch_size)
            if not all(isinstance(value, int | float) for value in values):
                return MergedLog(first, None, batch_size)

        reduction, value = first.options["reduce_fx"], None
        losses = [loss for entry, loss in real if loss and _same(entry.value, loss.loss)]
        if reduction in ("min", "max"):
            value = math.nan if any(map(math.isnan, values)) else min(values) if reduction == "min" else max(values)
        elif reduction == "sum":
            # Outside a step, a value that was not marked for syncing may be a global one already.
            value = sum(values) if first.where.in_step or first.options["sync_dist"] else values[0]
        elif len(losses) == len(real) and (self._summed or any(each.explicit or each.term_values for each in losses)):
            value = pooled_loss(losses, self._summed)
        elif not first.where.part and len(group) > 1 and all(entry.value == values[0] for entry, _ in group):
            # A hook's value that borrowed samples give too, such as a sum over weights, is not about the samples.
            value = values[0]
        else:
            value = _pooled(entries, sizes)
            if not first.where.part and any(each.term_values for each in entries):
                self._check_hooks_value(entries)
        return MergedLog(first, value, batch_size, entries)

    def _check_hooks_value(self, entries: list[LogEntry]) -> None:
        totals = BatchTotals([SliceTerms(each.where.samples, each.term_values) for each in entries], 1)
        if not totals.is_consistent(_SAME_IN_HOOKS):
            self.on_unpoolable(entries[0].name)

    def _fixed_weight(self, entries: list[LogEntry]) -> int | None:
        """Return a constant weight for the step, if this name's ``batch_size`` has stayed the same while slices varied.

        Such a ``batch_size`` is a hyperparameter and no measure of a slice, so it cannot weight the ranks.
        """
        first = entries[0]
        sizing = self.first_logs.setdefault(
            (first.hook, first.name, first.where.loader),
            _FirstLog(first.batch_size, first.where.samples, (first.batch_size or 0) * len(entries)),
        )
        if any(entry.batch_size != sizing.batch_size for entry in entries):
            sizing.batch_size = None
        sizing.slices_varied |= any(entry.where.samples != sizing.samples for entry in entries)
        # A change in the number of equal micro-batches also counts.
        sizing.slices_varied |= first.batch_size not in (None, first.where.samples) and sizing.weight != len(
            entries
        ) * (first.batch_size or 0)
        return sizing.weight if sizing.batch_size is not None and sizing.slices_varied else None


def _same(value: float, other: float) -> bool:
    return value == other or (math.isnan(value) and math.isnan(other))


def _pooled(entries: Sequence[LogEntry], sizes: Sequence[int]) -> float:
    """Combine the slices of each batch term by term, and return the weighted mean over the batches."""
    batches: defaultdict[int, list[tuple[LogEntry, int]]] = defaultdict(list)
    for entry, size in zip(entries, sizes, strict=True):
        batches[entry.where.batch].append((entry, size))
    weighted = []
    for own in batches.values():
        # A value of 0 may just lack the terms. Any other lacks them because no dry run on its rank has seen it yet.
        if any(entry.term_values for entry, _ in own) and all(entry.term_values or not entry.value for entry, _ in own):
            slices = [SliceTerms(entry.where.samples, entry.term_values) for entry, _ in own]
            weighted.append((BatchTotals(slices, own[0][0].where.loader_batches).value(), sum(size for _, size in own)))
        else:
            weighted += [(entry.value, size) for entry, size in own]
    return mean(*zip(*weighted, strict=True))
