"""Finds out whether a hand-written step can be sliced, by replaying its tape on other choices of the same samples.

The loop may have put the number of samples into its calls, so the main replays keep that number. With halves A and B,
they compare the batches AB, AA and BB. If no sample depends on another, twice AB's total is the sum of the others'.
A and B are then tried alone, to find code that depends on the batch size.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import compress
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_hetero.base.reachable import ReachableState
from lightning_hetero.base.state import Rollback
from lightning_hetero.comm.guard import AllowedCollectives, BlockedCollective
from lightning_hetero.comm.world import World
from lightning_hetero.data.batches import leaves
from lightning_hetero.data.splitter import SplitMethod
from lightning_hetero.data.step import Step
from lightning_hetero.devices import device_for, rng
from lightning_hetero.engine.effects import Snapshot
from lightning_hetero.engine.findings import COLLECTIVE, Obstacle, summarize_error
from lightning_hetero.engine.pooling import NotPoolable, Pooling, SliceTerms, agree, learn
from lightning_hetero.engine.sandbox import Sandbox
from lightning_hetero.engine.tape import PIECES, Replay
from lightning_hetero.engine.terms import Graph, Terms
from lightning_hetero.engine.trace import Tracer
from lightning_hetero.engine.written_terms import TracedTerm, read_terms
from lightning_hetero.parallel.batchnorm import batchnorm_in_eval_mode

_MIN_TOLERANCE = 1e-4

NOT_A_SUM = Obstacle("the loss cannot be seen to be a weighted sum of means and sums")
_COUPLED = Obstacle("a sample's loss depends on the other samples in its batch")
_EXPORTED = Obstacle(
    "the loop turns values from the batch into Python values before it has the loss", "do that after `fabric.backward`"
)
SIZE_DEPENDENT = Obstacle(
    "the loss or the model depends on the batch size", "divide by the batch size after the sum, or take a mean"
)
_OPAQUE = Obstacle("the model is given text, or tensors inside an object", "pass it tensors, as in model(**batch)")
_GRADIENT = Obstacle("the loss is computed from a gradient")
STATEFUL = Obstacle("the step changes a buffer or another tensor that outlasts it")
_LOOPED = Obstacle("the loss has a term for each sample or chunk", "concatenate them, and take one sum or mean")


def gradient_terms(operations: Any, loss: Tensor) -> Terms:
    return Terms([term for term in Graph(operations).terms(loss) if term.has_grad])


def tape_obstacle(replay: Replay, step: Step, terms: Sequence[TracedTerm], has_read_sizes: bool) -> Obstacle | None:
    """Return why the step, whose real loss has these ``terms``, cannot be sliced, if its tape alone shows that."""
    size = len(step.portions[0].rows[0])
    repeats = [count for count in Counter(each.value.key.site for each in terms).values() if count > 1]
    if repeats and (any(e % size == 0 for e in repeats) or any(e.name in PIECES for e in replay.calls)):
        return _LOOPED
    # Once the slices differ, so would such a number, and the ranks compare those.
    is_equal = step.full and step.method is SplitMethod.EQUAL
    if is_equal and has_read_sizes and any(_is_multiple(each, size) for each in replay.factors):
        return SIZE_DEPENDENT
    has_gradient = any(each.name in ("grad", "backward") for each in replay.calls)
    flags = (replay.uses_exported_values, replay.writes_constants, replay.has_opaque_argument, has_gradient)
    return next(compress((_EXPORTED, STATEFUL, _OPAQUE, _GRADIENT), flags), None)


@contextmanager
def sandboxed(world: World, reachable: ReachableState, is_compiled: bool) -> Iterator[Sandbox]:
    """Yield a `Sandbox` for this rank alone, and afterwards undo all changes to ``reachable`` and the generators."""
    device = device_for(world.device)
    with ExitStack() as stack:
        stack.callback(rng.restore, rng.capture(device), device)
        stack.callback(reachable.generators_savepoint())
        stack.enter_context(torch.compiler.set_stance("force_eager") if is_compiled else nullcontext())
        stack.enter_context(world.guard.allowing(AllowedCollectives.NONE))
        # The real step's activations may still be held, so none are kept.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
        stack.callback(Snapshot(reachable).rollback)
        sandbox = Sandbox([*reachable.small, *reachable.large], uniform=0.01)
        stack.callback(sandbox.rollback)
        yield sandbox


class ReplayProbe:
    """Replays one step on this rank alone. Only the samples are loaded again, and every side effect is undone.

    Args:
        replay: Returns the loss of a batch.
        prepare: Makes a collated batch what the loop would be given.
        is_compiled: Whether ``torch.compile`` is in use.
        reset: Restores the state from before the step, for each replay. Without it, a step must change no tensor.
    """

    def __init__(
        self,
        world: World,
        module: nn.Module,
        replay: Callable[[Any], Tensor],
        prepare: Callable[[Any], Any],
        is_compiled: bool,
        reset: Rollback | None = None,
    ) -> None:
        self._world, self._module, self._replay, self._prepare = world, module, replay, prepare
        self._is_compiled, self._reset, self._tolerance = is_compiled, reset, _MIN_TOLERANCE
        self.is_out_of_memory = False
        self.poolings: list[Pooling] = []
        """How each term pools, if the replays have shown that. On a tape, a batch size looks like a constant."""

    def find_obstacle(
        self, step: Step, rows: range, terms: Sequence[TracedTerm], has_read_sizes: bool
    ) -> Obstacle | None:
        """Return why the step, whose real loss has these ``terms``, cannot be sliced. It takes two ``rows`` or more."""
        with sandboxed(self._world, ReachableState([self._module]), self._is_compiled) as sandbox:
            assert step.first.samples is not None
            samples = step.first.samples.held(rows)

            def load(positions: Sequence[int]) -> Any:
                rng.seed_host(0)
                return self._prepare(samples.load([rows[each] for each in positions]).batch)

            try:
                with sandbox:
                    obstacle = self._compare(load, len(rows), terms, sandbox, has_read_sizes)
            except BlockedCollective:
                return COLLECTIVE
            except Exception as error:
                self.is_out_of_memory = device_for(self._world.device).is_out_of_memory(error)
                return Obstacle(
                    f"the step fails when it is replayed on other samples or on fewer ({summarize_error(error)})"
                )
            has_written = any(has_changed for _, has_changed in sandbox.written())
            return STATEFUL if has_written and not self._reset else obstacle

    def _compare(
        self,
        load: Callable[[Sequence[int]], Any],
        size: int,
        real: Sequence[TracedTerm],
        sandbox: Sandbox,
        has_read_sizes: bool,
    ) -> Obstacle | None:
        half, everyone = size // 2, list(range(size))
        first, second, rest = everyone[:half], everyone[half : 2 * half], everyone[2 * half :]
        shapes = _shapes(batch := load(everyone))
        whole, doubled = self._run(batch), []
        for positions in (first + first + rest, second + second + rest):
            try:
                if _shapes(batch := load(positions)) != shapes:
                    self._tolerance = max(self._tolerance, sandbox.precision)
                doubled.append(self._run(batch))
            except Exception:
                # Other padding has broken a size on the tape. A loss that counts its items may keep the old padding.
                if not (all(each.is_counted for each in real) and all(each[:1] == (size,) for each in shapes)):
                    raise
                doubled.append(self._run(apply_to_collection(load(everyone), Tensor, Tensor.__getitem__, positions)))
        again = self._run(load(everyone))
        forms = {tuple(each.written_as for each in one.term_values) for one in (whole, *doubled, again)}
        if forms != {tuple(each.value.written_as for each in real)}:
            return NOT_A_SUM
        pairs = zip(whole.term_values, again.term_values, strict=True)
        if not all(agree([before.total, after.total], self._tolerance) for before, after in pairs):
            return STATEFUL
        try:
            learn([[whole, whole], doubled], self._tolerance)
        except NotPoolable as error:
            return NOT_A_SUM if error.is_nonlinear else _COUPLED
        return self._compare_halves(load, whole, [first, second + rest], sandbox, has_read_sizes) if half > 1 else None

    def _compare_halves(
        self,
        load: Callable[[Sequence[int]], Any],
        whole: SliceTerms,
        halves: Sequence[Sequence[int]],
        sandbox: Sandbox,
        has_read_sizes: bool,
    ) -> Obstacle | None:
        """Try smaller batches, to find a model that uses their size, or a loop that has its size written in it."""
        try:
            parts = [self._run(load(each)) for each in halves]
        except Exception:
            if has_read_sizes:
                return None  # The loop itself would have taken the new size.
            raise
        try:
            rules = learn([[whole], parts], max(self._tolerance, sandbox.precision)).values()
        except NotPoolable:
            return SIZE_DEPENDENT
        self.poolings = [each.pooling for each in rules] if all(each.is_sure for each in rules) else []
        return None

    def _run(self, batch: Any) -> SliceTerms:
        if self._reset:
            self._reset()
        with batchnorm_in_eval_mode(self._module), Tracer(None) as tracer:
            loss = self._replay(batch)
        terms = gradient_terms(tracer.operations, loss)
        for value in (term.reduction.value for term in terms if term.reduction):
            self._tolerance = max(self._tolerance, torch.finfo(value.dtype).eps if value.is_floating_point() else 0)
        values = [each.value for each in read_terms(terms) or ()]
        return SliceTerms(
            1, [each._replace(key=each.key._replace(site=n, occurrence=0)) for n, each in enumerate(values)]
        )


def _is_multiple(factor: float, size: int) -> bool:
    """Return whether ``factor`` or its reciprocal is a multiple of ``size``."""
    ratio = max(abs(factor), 1 / abs(factor)) / size if 0 < abs(factor) < math.inf else 0
    return ratio > 0.5 and math.isclose(ratio, round(ratio))


def _shapes(batch: Any) -> list[torch.Size]:
    return [each.shape for each in leaves(batch) if isinstance(each, Tensor)]
