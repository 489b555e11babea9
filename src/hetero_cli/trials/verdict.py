"""`hetero test SCRIPT` compares the script's first updates on the ranks with those of a reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import click

from hetero_cli.output import Check
from hetero_cli.placement import Placement
from hetero_cli.trials import running

LIMIT, LIMIT_IN_16_BITS = 2e-3, 0.1
_NEGLIGIBLE = 1e-4  # Adam turns a gradient that is only rounding error into a whole step.
_UNIFORM_DRAWS = (0.5, 0.01, 0.99)
"""The constants to try for a draw between 0 and 1. With the first, a mask such as ``rand() < 0.15`` is empty."""
_UNBALANCED = ("whole loader batches", "balancing is off", "are not balanced", "batches stay equal")
_REMEDY = (
    "Look for code that depends on `world_size`, on the rank or on the size of a batch, such as a scaled learning rate "
    "or loss. Random numbers from a generator of the script's own, or from Python's in a collate function, also "
    "differ. If there are none, please report this, with all of this output."
)

Update = dict[str, list[list[float]]]


class Difference(NamedTuple):
    """The largest relative differences of any update, and where the gradients differ most."""

    gradients: float
    weights: float
    place: str

    def __str__(self) -> str:
        return f"the gradients differ by {self.gradients:.1e}, and the weights' change by {self.weights:.1e}"


def check_script(placement: Placement, script: str, arguments: Sequence[str]) -> list[Check]:
    """Run the script on the ranks and then as the reference, and return what that has shown."""

    def run(what: str, where: Placement, **trial: Any) -> dict[str, Any]:
        click.echo(f"hetero: taking the script's first updates {what}.", err=True)
        try:
            return running.run(where, script, arguments, {"kind": "updates", **trial})
        except running.TrialError as failure:
            raise running.TrialError(f"training {what} has failed. Its output ended as follows.\n\n{failure}") from None

    flaw = None
    for uniform in _UNIFORM_DRAWS:
        what = f"with other random numbers, since the gradients were {flaw}" if flaw else "on the ranks"
        found = run(what, placement, uniform=uniform)
        if not (flaw := _flaw(found["updates"][0])):
            break
    (first, *others), ranks = found["updates"], found["ranks"]
    checks = [Check(f"rank {each['rank']}", "{device} on {host}, in {precision}".format(**each)) for each in ranks]
    for applies, cause, advice in (
        (not first, "the script took no optimizer step", "Pass arguments with which it takes a step."),
        (len(ranks) == 1, "there is only one rank", "Pass --devices, such as cpu,cpu."),
        (flaw, f"the gradients are {flaw}", "Check whether they are so without this strategy too."),
    ):
        if applies:
            return [*checks, Check("updates", f"were not compared, because {cause}", advice)]
    limit = LIMIT_IN_16_BITS if found["is_16_bit"] else LIMIT
    worst = max(compare(each, first) for each in others)
    checks.append(Check("replicas", f"between the ranks, {worst}", _remedy(worst, limit)))
    alone = Placement("1", global_batch_size=found["global_batch_size"])
    run_reference = partial(run, is_reference=True, uniform=uniform)
    expected = run_reference("in one process", alone, loader_batches=found["loader_batches"])
    name, difference = (
        f"one process, with the {found['reference'] or 'loader batch'} as the reference",
        compare(first, expected["updates"][0]),
    )
    if found["is_equal"] and _remedy(difference, limit):
        # With a batch or a state for each rank, the result can differ from one process's, so "ddp" is the reference.
        expected = run_reference('under "ddp"', replace(alone, global_batch_size=None), ddp_ranks=len(ranks))
        name, difference = (
            '"ddp" on as many ranks, which are not those of one process',
            compare(first, expected["updates"][0]),
        )
    elif found["is_equal"]:
        name = "one process"
    elif found["reference"] == "loader batch":
        name += ', as under "ddp"'
    remedy = _remedy(difference, limit)
    verdict = f"the first {len(first)} {'differ from' if remedy else 'match'} those of {name}"
    checks.append(Check("updates", f"{verdict}: {difference}; the limit is {limit:.0e}", remedy))
    return [*checks, Check("balance", _balance(found))]


def _flaw(updates: Sequence[Update]) -> str | None:
    """Return what makes the gradients of these ``updates`` useless for a comparison, if anything does."""
    values = [value for update in updates for each in update.values() for value in each[0]]
    if not all(map(math.isfinite, values)):
        return "NaN or infinite"
    return "all zero" if values and not any(values) else None


def compare(found: Sequence[Update], expected: Sequence[Update]) -> Difference:
    """Return how far ``found`` is from ``expected``, in the Euclidean norm and relative to that of ``expected``."""
    if [list(each) for each in found] != [list(each) for each in expected]:
        return Difference(math.inf, math.inf, "the number of updates, or in their parameters")
    worst, weights, noise = (0.0, "nothing"), 0.0, set[tuple[str, int]]()
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        errors = {name: math.dist(ours[name][0], theirs[name][0]) for name in theirs}
        gradients = [value for each in theirs.values() for value in each[0]]
        size, farthest = math.hypot(*gradients), max(errors, key=errors.__getitem__, default="nothing")
        error = _ratio(math.hypot(*errors.values()), size)
        # Once an update has gone wrong, all later ones do.
        worst = (max(error, worst[0]), f"{farthest}, in update {number}" if error > 10 * worst[0] else worst[1])
        least = _NEGLIGIBLE * size / math.sqrt(len(gradients) or 1)
        noise |= {
            (name, n)
            for name in theirs
            for n, (a, b) in enumerate(zip(ours[name][0], theirs[name][0], strict=True))
            if abs(b) < least and (a or b)
        }
        kept = [(name, n) for name, each in theirs.items() for n in range(len(each[0])) if (name, n) not in noise]
        distance = math.hypot(*(ours[name][1][n] - theirs[name][1][n] for name, n in kept))
        weights = max(weights, _ratio(distance, math.hypot(*(theirs[name][2][n] for name, n in kept))))
    return Difference(worst[0], weights, worst[1])


def _ratio(error: float, size: float) -> float:
    """Return ``error`` relative to ``size``. Values that are not finite cannot be shown to match."""
    return math.inf if not math.isfinite(error + size) or (error and not size) else error / (size or 1)


def _remedy(difference: Difference, limit: float) -> str | None:
    if difference.gradients > limit:
        return f"The difference starts in {difference.place}. {_REMEDY}"
    return (
        f"The gradients match, but the optimizer's updates or the initial weights differ. {_REMEDY}"
        if difference.weights > limit
        else None
    )


def _balance(found: dict[str, Any]) -> str:
    if found["is_balanced"]:
        return f"the job can be balanced, and this test split its samples as {found['split']}"
    causes = [each for each in found["messages"] if any(phrase in each for phrase in _UNBALANCED)]
    return (
        f"the job is not balanced: {' '.join(causes) or 'its `shares` are equal, or its batches too small to divide.'}"
    )
