"""One call of the user's step: what it returned, what it logged, and the terms of those numbers."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_hetero.devices import device_for
from lightning_hetero.engine.pooling import Pooling, PoolingRule, SliceTerms, TermKey, TermValue, labelled
from lightning_hetero.engine.terms import Graph, Terms
from lightning_hetero.engine.trace import Tracer

Name = tuple[str, int]
"""What a value is logged as, or "" for a loss, and its number among such values of the call."""
Rules = dict[Name, dict[TermKey, PoolingRule]]

LOSS: Name = ("", 0)
"""The loss that the step returns. Those that it runs backward on itself count from 1."""
WHOLE = TermKey("whole", None)
"""Stands for a value that is pooled as it is, and not term by term."""


class TracedScalar:
    """A loss or a logged value.

    Args:
        reduction: How a logged value is to be reduced over an epoch.
        weight: The ``batch_size`` that it was logged with, or a loss's ``loss_weight``.
    """

    def __init__(self, tensor: Tensor, reduction: str = "mean", weight: float | None = None) -> None:
        self.tensor: Tensor | None = tensor
        with torch._C.DisableTorchFunction():
            self.read = device_for(tensor.device).read_later(tensor)
        self.reduction, self.weight = reduction, weight
        self.terms: Terms | None = None
        self.is_loss = False
        """Whether a logged value is a copy of the loss."""
        self.readings: list[TermValue] = []
        """The terms as the other ranks get them."""

    def raw(self) -> list[TermValue]:
        """The terms under this rank's own keys. Blocks until the device has computed them."""
        return self.terms.read() if self.terms else [self.whole()]

    def read_as_written(self, tracer: Tracer) -> None:
        """Give readings to a value that a batch hook has logged, unless it owes nothing to tensors, as a time does."""
        assert self.tensor is not None
        graph = Graph(tracer.operations)
        if tracer.has_exported or isinstance(graph.origin(self.tensor).value, Tensor):
            with torch._C.DisableTorchFunction():
                self.readings = labelled(graph.terms(self.tensor).read(), {})

    def whole(self) -> TermValue:
        weight = 1.0 if self.weight is None else self.weight
        return TermValue(TermKey(WHOLE.site, 0), self.read() * weight if weight else 0.0, weight)


@dataclass
class StepCall:
    """Filled in while the step runs."""

    samples: int
    """Its real samples. At 0 they are borrowed."""
    offset: int
    """Of its rows among those of all ranks."""
    part: int = 0
    """Its number among this rank's calls in the step, from 1. It is 0 if the call is to leave no trace."""
    batch: int = 0
    """The number of the loader batch that its samples are from."""
    rows: int | None = None
    """Of a ready-made batch, which counts as one sample. Lightning weights logged values by them."""
    tracer: Tracer | None = None
    output: Any = None
    numbers: dict[Name, TracedScalar] = field(default_factory=dict)
    _graph: Graph | None = None
    _seen: Counter[str] = field(default_factory=Counter)

    @property
    def loss(self) -> TracedScalar | None:
        return self.numbers.get(LOSS)

    def note(self, name: str, number: TracedScalar) -> Name:
        self._seen[name] += 1
        self.numbers[key := (name, self._seen[name])] = number
        return key

    def note_backward(self, loss: Tensor, summed: bool) -> Name:
        return self.note("", self._loss(loss, None, summed))

    def finish(self, output: Any, summed: bool) -> None:
        self.output = output
        if (tensor := loss_in(output)) is not None:
            self.numbers[LOSS] = self._loss(tensor, _loss_weight(output), summed)
        loss = self.loss
        for (name, _), number in self.numbers.items() if self.tracer else ():
            if name and number.tensor is not None:
                graph = self._traced()
                number.is_loss = bool(loss and loss.tensor is not None and graph.is_copy(number.tensor, loss.tensor))
                number.terms = None if number.is_loss else graph.terms(number.tensor)

    def label(self, rules: Rules) -> set[tuple[Name, Hashable]]:
        """Give each number its readings, which may wait for the device. Returns the sites that have no rule."""
        return {(name, site) for name in self.numbers if self.tracer for site in self.label_one(name, rules)}

    def label_one(self, name: Name, rules: Rules) -> list[Hashable]:
        number, own = self.numbers[name], rules.get(name)
        if number.readings or number.is_loss:
            return []
        if own and WHOLE in own:
            number.readings = labelled([number.whole()], own) if own[WHOLE].pooling is Pooling.SUM else []
        elif number.terms and (own is not None or not name[0]):
            readings, own = number.terms.read(), own or {}
            number.readings = labelled(readings, own)
            return [key.site for key, *_ in readings if key not in own and TermKey(key.site, None) not in own]
        return [WHOLE.site] if own is None else []

    def slices(self, name: Name = LOSS) -> list[SliceTerms]:
        """One, or none if the call has no such number of its own."""
        return [SliceTerms(self.samples, self.numbers[name].readings)] if self.samples and name in self.numbers else []

    def release(self) -> None:
        """Let go of the graph, once backward has run."""
        self.tracer = self._graph = None
        for number in self.numbers.values():
            number.tensor = number.terms = None

    def _loss(self, loss: Tensor, weight: float | None, summed: bool) -> TracedScalar:
        """A loss whose reduction the user has declared is not looked into."""
        number = TracedScalar(loss, "sum" if summed else "mean", weight)
        if self.tracer and weight is None and not summed:
            number.terms = self._traced().terms(loss)
        return number

    def _traced(self) -> Graph:
        assert self.tracer is not None
        self._graph = self._graph or Graph(self.tracer.operations)
        return self._graph


def loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point() else None


def _loss_weight(output: Any) -> float | None:
    given = output.get("loss_weight") if isinstance(output, Mapping) else None
    if given is None:
        return None
    scalar = isinstance(given, int | float) or getattr(given, "shape", None) in ((), (1,))
    if not scalar or not 0 <= (weight := float(given.detach() if isinstance(given, Tensor) else given)) < math.inf:
        raise ValueError(f"loss_weight must be one finite number, zero or more, but the step returned {given!r}.")
    return weight
