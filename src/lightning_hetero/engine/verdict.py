"""Judge from dry runs whether the parts of a batch add up to the whole."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from lightning_hetero.engine.call import WHOLE, Name, Rules, StepCall
from lightning_hetero.engine.effects import Place, SideEffect, equal
from lightning_hetero.engine.findings import Obstacle
from lightning_hetero.engine.pooling import (
    BatchTotals,
    NotPoolable,
    Pooling,
    PoolingRule,
    SliceTerms,
    TermKey,
    TermValue,
    agree,
    labelled,
    learn,
)

_MIN_TOLERANCE = 1e-4  # Kernels sum in an order that depends on the size of the batch.
_TIGHT_TOLERANCE = 3e-6


class ObservedValue(NamedTuple):
    """A loss or a logged value in one dry run."""

    value: float
    term_values: list[TermValue]
    reduction: str
    weight: float | None


class Observation(NamedTuple):
    """The losses and logged values of one dry run, in a form that can be sent to other ranks."""

    samples: int
    values: dict[Name, ObservedValue]
    precision: float


class DryRun(NamedTuple):
    observed: Observation
    changes: dict[Place, SideEffect]
    written: Mapping[int, tuple[Tensor, object]]
    """This maps the ``id`` of each tensor that was written to the tensor, and to a checksum if its values changed."""
    has_outputs: bool


class Verdict(NamedTuple):
    obstacle: Obstacle | None
    rules: Rules
    is_sure: bool = True
    needs_totals: bool = False
    may_be_clamped: bool = False
    """Whether a slice's count may have to be checked by calling the step once more."""


def dry_run_of(
    call: StepCall, precision: float, changes: dict[Place, SideEffect], written: Mapping[int, tuple[Tensor, object]]
) -> DryRun:
    values = {
        name: ObservedValue(each.read(), each.local_term_values(), each.reduction, each.weight)
        for name, each in call.scalars.items()
        if not (each.is_loss and each.reduction == "mean")
    }
    has_outputs = isinstance(call.output, Mapping) and bool(call.output.keys() - {"loss", "loss_weight"})
    return DryRun(Observation(call.samples, values, precision), changes, written, has_outputs)


def losses_in(observed: Observation) -> list[float]:
    return [each.value for (name, _), each in observed.values.items() if not name]


def classify_side_effects(dry_runs: Sequence[DryRun]) -> tuple[list[SideEffect], list[SideEffect]]:
    """Return the side effects that are the same on any samples, and those that depend on the samples."""
    counters: list[SideEffect] = []
    dependent: list[SideEffect] = []
    for place, change in {place: one for each in reversed(dry_runs) for place, one in each.changes.items()}.items():
        is_same = all(place in each.changes and equal(each.changes[place].value, change.value) for each in dry_runs)
        (counters if is_same and not change.is_cache else dependent).append(change._replace(value=None))
    return counters, dependent


class AccumulatedAttribute(NamedTuple):
    name: str
    is_read: bool
    """Whether the loss depends on the attribute."""


def find_accumulated(
    dry_runs: Sequence[DryRun], later: DryRun, again: Callable[[], DryRun]
) -> AccumulatedAttribute | None:
    """Return an attribute that the step sets from its samples and that a later step builds on, if there is one.

    Args:
        later: A repeat of the first dry run, starting from the state that the first one left.
        again: Repeats the first dry run from the start, which shows whether a value is noise, such as a time.
    """
    first, dependent = dry_runs[0], classify_side_effects(dry_runs)[1]
    losses = losses_in(first.observed)
    is_read = not equal(losses, losses_in(later.observed)) and equal(losses, losses_in(again().observed))
    for each in dependent:
        place = (id(each.holder), each.key)
        if not each.is_appended and place in first.changes and place in later.changes:
            repeated = again().changes.get(place)
            if repeated is not None and equal(repeated.value, first.changes[place].value):
                return AccumulatedAttribute(each.name, is_read)
    return AccumulatedAttribute(dependent[0].name, True) if dependent and is_read else None


def judge_scalars(splits: Sequence[Sequence[Observation]], again: Callable[[], Observation] | None) -> Verdict:
    """Return a pooling rule for every loss and logged value, or the obstacle to pooling one of them.

    Args:
        splits: The dry runs for each way of splitting the same samples.
        again: Repeats the first dry run, which shows whether a value is noise. ``None`` if ranks have gathered.
    """
    everything = [each for split in splits for each in split]
    tolerance = max(_MIN_TOLERANCE, *(each.precision for each in everything))
    rules: Rules = {}
    is_sure, needs_totals, may_be_clamped = True, False, False
    for name in sorted({name for each in everything for name in each.values}):
        found = [[(each.samples, each.values[name]) for each in split if name in each.values] for split in splits]
        slices = [[SliceTerms(samples, value.term_values) for samples, value in split] for split in found]
        if not all(found):
            is_sure = False
            continue
        try:
            rules[name] = (
                _logged_value_rules(found, slices, tolerance) if name[0] else _loss_rules(found, slices, tolerance)
            )
        except NotPoolable as failure:
            is_noise = again is not None and not equal(
                again().values.get(name, found[0][0][1]).value, found[0][0][1].value
            )
            if not (is_noise and name[0]):
                return Verdict(_obstacle(name, failure, is_noise, gathers=again is None), {})
            rules[name] = {WHOLE: PoolingRule(WHOLE, Pooling.SAMPLES)}
        is_sure &= all(rule.is_sure for rule in rules[name].values())
        if not name[0] and WHOLE not in rules[name]:
            parts = [SliceTerms(each.samples, labelled(each.term_values, rules[name])) for each in slices[-1]]
            needs_totals |= not BatchTotals(parts, 1).is_sample_weighted()
            may_be_clamped |= BatchTotals(parts, 1).may_be_clamped()
    return Verdict(None, rules, is_sure, needs_totals, may_be_clamped)


_Found = Sequence[Sequence[tuple[int, ObservedValue]]]


def _loss_rules(found: _Found, slices: Sequence[Sequence[SliceTerms]], tolerance: float) -> dict[TermKey, PoolingRule]:
    first = found[0][0][1]
    if first.weight is None and first.reduction == "mean":
        return learn(slices, tolerance)
    if not (_adds_up(found, tolerance) if first.weight is None else _averages(found, tolerance)):
        raise NotPoolable(is_nonlinear=False)
    return {WHOLE: PoolingRule(WHOLE, Pooling.SAMPLES)}


def _logged_value_rules(
    found: _Found, slices: Sequence[Sequence[SliceTerms]], tolerance: float
) -> dict[TermKey, PoolingRule]:
    reduction, values = found[0][0][1].reduction, [[each.value for _, each in split] for split in found]
    varies = not agree([value for split in values for value in split], tolerance)
    as_logged = {WHOLE: PoolingRule(WHOLE, Pooling.SAMPLES, is_sure=varies)}
    if reduction in ("min", "max"):
        if agree(list(map(min if reduction == "min" else max, values)), tolerance):
            return as_logged
    elif reduction == "sum":
        if _adds_up(found, tolerance):
            return as_logged
    else:
        with suppress(NotPoolable):
            rules = learn(slices, tolerance)
            if any(rule.pooling is not Pooling.CONSTANT for rule in rules.values()):
                return rules
        # A value computed outside the trace, by NumPy or from a confusion matrix, may still be a mean or a sum.
        unweighted = [[(samples, each._replace(weight=None)) for samples, each in split] for split in found]
        is_constant = len({each.weight for split in found for _, each in split}) == 1
        # A square root nearly passes as a mean on similar parts, so the check is tighter and is repeated later.
        tight = _TIGHT_TOLERANCE if tolerance == _MIN_TOLERANCE else tolerance
        if _averages(unweighted if is_constant else found, tight):
            return {WHOLE: PoolingRule(WHOLE, Pooling.SAMPLES, is_sure=False)}
        if _adds_up(found, tolerance):
            return {WHOLE: PoolingRule(WHOLE, Pooling.SUM)}
    raise NotPoolable(is_nonlinear=True)


def _adds_up(found: _Found, tolerance: float) -> bool:
    """Return whether the values of every split have the same sum."""
    size = sum(abs(each.value) for _, each in found[-1])
    return agree([sum(each.value for _, each in split) for split in found], tolerance, size)


def _averages(found: _Found, tolerance: float) -> bool:
    """Return whether the values of every split have the same weighted mean."""
    means = []
    for split in found:
        weighted = [(samples if each.weight is None else each.weight, each.value) for samples, each in split]
        total = sum(weight for weight, _ in weighted)
        means.append(sum(weight * value / total for weight, value in weighted if weight))
    return agree(means, tolerance)


def _obstacle(name: Name, failure: NotPoolable, is_noise: bool, gathers: bool) -> Obstacle:
    if name[0]:
        return Obstacle(
            f"the logged value {name[0]!r} cannot be put together from parts of a batch",
            "log a torchmetrics metric in its place",
        )
    if is_noise:
        return Obstacle("the loss draws on something besides its batch, so that its parts cannot be checked")
    if gathers:
        return Obstacle(
            "the loss gathers, and changes with the sizes of the ranks' batches",
            "write self.trainer.strategy.batch_offset for rank * batch_size, and use self.all_gather(x).flatten(0, 1)",
        )
    if failure.is_nonlinear:
        return NONLINEAR
    return Obstacle(
        "a sample's loss depends on the other samples in its batch",
        "compare samples through self.all_gather(x, sync_grads=True).flatten(0, 1)",
    )


NONLINEAR = Obstacle(
    "the loss cannot be seen to be a weighted sum of means and sums over the samples",
    "return {'loss': loss, 'loss_weight': count} if it is a mean all the same",
)
