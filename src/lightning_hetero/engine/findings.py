"""Describe the properties of the user's step that limit how its batches can be split."""

from typing import NamedTuple


class Obstacle(NamedTuple):
    """A reason why a step cannot be split, worded for a message to the user."""

    cause: str
    """The cause is a clause that can follow "because"."""
    remedy: str = ""
    """The remedy is a clause that can follow "To balance the ranks,"."""


class Findings(NamedTuple):
    """What is known about a step. The ranks merge their findings, and a finding holds for the rest of the run."""

    indivisible: Obstacle | None = None
    """This says why the parts of a batch do not add up to the whole."""
    single_call: Obstacle | None = None
    """This says why every rank must call the step exactly once for each global batch."""
    stateful: Obstacle | None = None
    """This says why the state that the step leaves on the module depends on which samples a rank gets."""
    hooks_need_each_step: Obstacle | None = None
    """This says why a rank cannot run several loader batches between two calls of the batch hooks."""
    loss_reads_state: Obstacle | None = None
    """This says why the loss depends on a rank's earlier samples, and so on which ranks are present."""
    has_collective: bool = False
    has_counters: bool = False
    """Whether the step changes the module regardless of its samples, so that a rank with none must still call it."""
    has_loss_weight: bool = False
    needs_totals: bool = False
    """Whether the loss is anything but a mean over samples, so that slices must be counted before backward."""

    @property
    def against_micro_batches(self) -> Obstacle | None:
        return self.single_call or self.indivisible or self.stateful

    def merged(self, *others: "Findings") -> "Findings":
        """Return findings in which each field has the first value that is set, here or in ``others``."""
        return Findings(*(next(filter(None, values), values[0]) for values in zip(self, *others, strict=True)))


DIRECT_COLLECTIVE = Obstacle(
    "the step calls torch.distributed itself, which needs equal batches",
    "gather with self.all_gather(x, sync_grads=True).flatten(0, 1)",
)
COLLECTIVE = Obstacle("the step calls a collective")
CLAMPED = Obstacle("the loss divides by a count that may have been raised to a minimum", "divide by the count itself")
SYNCHRONISED = Obstacle("batch normalisation is synchronised")


def summarize_error(error: Exception) -> str:
    """Return an error's type and the start of its message, to quote in an `Obstacle`."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:120] if lines else ''}"


def for_hook_that_logs(name: str) -> Findings:
    cause = f"the logged value {name!r} comes from a batch hook, and cannot be put together from parts of a batch"
    return Findings(indivisible=Obstacle(cause, "log it in training_step, or log a torchmetrics metric"))


def for_collective(is_direct: bool) -> Findings:
    direct = DIRECT_COLLECTIVE if is_direct else None
    return Findings(indivisible=direct, single_call=direct or COLLECTIVE, has_collective=True)
