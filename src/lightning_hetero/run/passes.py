"""One rank's share of a step, run as micro-batches where it does not fit at once. No other rank takes part."""

import gc
import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from lightning_hetero.balance import caps
from lightning_hetero.comm.world import World
from lightning_hetero.data.batches import leaves
from lightning_hetero.data.cutting import Cut, Cutter, Uncuttable, join
from lightning_hetero.data.steps import Step
from lightning_hetero.devices import device_for
from lightning_hetero.sync.weights import Stake, combined, stake_in

_PROBES = 3  # Steps. A moving average of weights may not move in the first, when both copies are equal.

Savepoint = Callable[[], Callable[[], None]]
"""Notes what has been logged and counted so far. The result takes back all that came after."""


class Part(NamedTuple):
    """A micro-batch that has run forward."""

    span: range
    """In units that hold the same fraction of every loader's batch."""
    samples: int
    output: Any
    stake: Stake
    read_loss: Callable[[], float] | None


class Passes:
    """Serves one loop.

    Args:
        cap: The most samples to run at once. Running out of memory lowers it.
    """

    def __init__(self, world: World, savepoint: Savepoint, cap: int | None) -> None:
        self.cap = cap
        self.obstacle: str | None = None
        """Why no step of this loop can be split."""
        self.running: tuple[int, int] | None = None
        """The number and the samples of the micro-batch whose forward is running."""
        self.disturbed = False
        """Whether this step ran out of memory, so that its timing means nothing."""
        self.fingerprint: Callable[[], object] = _idle
        """Of what a step must leave alone to be run more than once."""
        self._probes, self._versions = _PROBES, 0
        self._fitted, self._times_fitted = 0, 0
        self._room: int | None = None
        self._world, self._savepoint, self._device = world, savepoint, device_for(world.device)
        self._cutter = Cutter()
        self._parts: list[Part] = []
        self._spans: deque[range] = deque()
        self._cut: Cut | None = None
        self._run: Callable[[Any], Any] = _idle
        self._batch: Any = None
        self._take_back: Callable[[], None] = _idle
        self._hindrance: str | None = None
        self._units = self._unit = self._count = 0

    @property
    def is_split(self) -> bool:
        return len(self._parts) + len(self._spans) > 1

    @property
    def samples_to_come(self) -> int:
        return sum(map(self._samples_in, self._spans))

    def plannable(self) -> int | None:
        """The cap for the planner. A step that cannot be split must not be given more than memory allows."""
        held = self._units * self._unit
        if self.obstacle and self.cap is None and held >= self._fitted:
            self._fitted, self._times_fitted = held, self._times_fitted + 1 if held == self._fitted else 1
            # The optimizer's state appears only after the first step.
            if self._times_fitted <= _PROBES and (headroom := self._device.headroom()) is not None:
                self._room = max(held, int(held * headroom), 1)
        return self.cap or self._room

    def begin(self, step: Step, batch: Any, run: Callable[[Any], Any]) -> None:
        """Start on ``batch``. ``run`` is the user's step."""
        self.end()
        self._batch, self._run, self._count = batch, run, step.count
        self._units = math.gcd(*step.counts) if step.count else 1
        self._unit = sum(step.counts) // self._units
        self._hindrance, self._probes = self.obstacle, self._probes - 1
        if self._units > 1 and not self.obstacle:
            try:
                self._cut = self._cutter.look(batch, step.counts, step.stock_collate)
            except Uncuttable as error:
                self._hindrance = str(error)
                self.obstacle = self._hindrance if error.lasting else None
        self._spans.append(range(self._units))
        if step.count and self.cap is not None and sum(step.counts) > self.cap:
            if self._hindrance:
                raise self._refusal()
            if self._unit > self.cap:
                warnings.warn(
                    "hetero: combined loaders' batches have too small a common factor to be cut to max_batch_size, so "
                    "they run in larger parts. If that is an epoch's last batch, pass drop_last=True.",
                    stacklevel=1,
                )
            self._fit_spans(self.cap)

    def forward(self) -> Part | None:
        """Run the next micro-batch, if there is one, in smaller ones if it runs out of memory."""
        while self._spans:
            span, before, self._versions = self._spans[0], self._effects(), _versions(self._batch)
            samples, self._take_back = self._samples_in(span), self._savepoint()
            self.running = (len(self._parts) + 1, samples)
            try:
                output = self._run(self._cut(span.start, span.stop) if self._cut and self.is_split else self._batch)
            except Exception as error:
                self._note_effects(before)
                self._shrink_or_raise(error, span)
            else:
                self._note_effects(before)
                loss = _loss_in(output)
                read = None if loss is None else device_for(loss.device).read_later(loss)
                stake = stake_in(None if loss is None else output, samples)
                self._parts.append(Part(self._spans.popleft(), samples, output, stake, read))
                return self._parts[-1]
            finally:
                self.running = None
            # Out here the exception is gone, and with it the frames that held the activations.
            self._free()
        return None

    def backward(self, run: Callable[[], None], *roots: Tensor) -> bool:
        """Run the latest micro-batch's backward. False if it ran out of memory, and is now to run again."""
        part = self._parts[-1]
        try:
            run()
        except Exception as error:
            self._spans.appendleft(self._parts.pop().span)
            self._shrink_or_raise(error, part.span)
        else:
            return True
        # Lightning still holds the loss, and through it whatever backward had not yet freed.
        for tensor in leaves([part.output, roots]):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                with suppress(RuntimeError):
                    tensor.detach_()
        self._free()
        return False

    def stakes(self, summed: bool) -> list[Stake]:
        """This rank's stake in the step, and then each micro-batch's. Reading the losses waits for them."""
        stakes = [part.stake._replace(loss=part.read_loss()) if part.read_loss else part.stake for part in self._parts]
        return [combined(stakes, summed), *stakes]

    def output(self, summed: bool, predicting: bool = False) -> Any:
        """What the step returned, over all of its micro-batches."""
        if len(self._parts) == 1:
            return self._parts[0].output
        outputs = [part.output for part in self._parts]
        joined = join(outputs, [part.samples for part in self._parts], predicting)
        if (loss := _loss_in(joined)) is None or (stake := self.stakes(summed)[0]).explicit is None:
            return joined
        loss = loss.new_full(loss.shape, stake.loss)
        if not isinstance(joined, dict):
            return loss if isinstance(joined, Tensor) else joined
        return joined | {"loss": loss} | ({"loss_weight": stake.weight} if stake.explicit else {})

    def end(self) -> None:
        self._parts, self._cut, self._batch, self._run, self._take_back = [], None, None, _idle, _idle
        self._spans.clear()
        self.disturbed = False

    def _samples_in(self, span: range) -> int:
        return self._count * len(span) // self._units

    def _fit_spans(self, cap: int) -> None:
        spans, self._spans = self._spans, deque()
        for span in spans:
            count = caps.passes(len(span), max(1, cap // self._unit))
            edges = [span.start - (-len(span) * index // count) for index in range(count + 1)]
            self._spans.extend(range(*pair) for pair in pairwise(edges))

    def _effects(self) -> dict[str, object]:
        probing = self._probes >= 0 and not self.obstacle
        return {
            "the step calls a collective": self._world.collectives_made(),
            "the step changes parameters or buffers": self.fingerprint() if probing else None,
        }

    def _note_effects(self, before: dict[str, object]) -> None:
        if not self.obstacle and (changed := [why for why, now in self._effects().items() if now != before[why]]):
            self.obstacle = self._hindrance = changed[0]
            if self.is_split:
                raise self._refusal()

    def _shrink_or_raise(self, error: Exception, span: range) -> None:
        if not self._device.is_out_of_memory(error):
            raise error
        held, where = len(span) * self._unit, f"rank {self._world.rank} ({self._world.device}) ran out of memory"
        if len(span) == 1:
            size = "one sample" if held <= 1 else f"{held} samples, the fewest that its loaders allow"
            raise MemoryError(f"{where} on {size}. Use a smaller model, or leave that device out.") from error
        if not self._hindrance and _versions(self._batch) != self._versions:
            self._hindrance = "the step has changed its batch in place"
        if self._hindrance:
            raise MemoryError(
                f"{where} on {held} samples, and cannot split them because {self._hindrance}. "
                "Balancing may have raised its share: limit that with HeteroStrategy(max_batch_size=...)."
            ) from error
        self.cap, self.disturbed = (len(span) + 1) // 2 * self._unit, True
        print(f"hetero: {where} on {held} samples, and now runs at most {self.cap} at once.", file=sys.stderr)
        self._take_back()
        self._fit_spans(self.cap)

    def _free(self) -> None:
        gc.collect()
        self._device.release()

    def _refusal(self) -> ValueError:
        return ValueError(
            f"Rank {self._world.rank} has a share of {self._units * self._unit} and may hold {self.cap} at once, but "
            f"cannot run micro-batches because {self._hindrance}. Make max_batch_size total at least the global batch, "
            "and keep any pinned shares within it."
        )


def _loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point() else None


def _versions(batch: Any) -> int:
    return sum(each._version for each in leaves(batch) if isinstance(each, Tensor) and not each.is_inference())


def _idle(*_: Any) -> None:
    pass
