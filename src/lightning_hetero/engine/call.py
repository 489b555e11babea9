"""Hold the results of one call of the user's step: its output, its logged values, and their terms."""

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
"""A name is a value's logging key, or "" for a loss, and its number among the call's values with that key."""
Rules = dict[Name, dict[TermKey, PoolingRule]]

LOSS: Name = ("", 0)
"""This names the loss that the step returns. Losses on which the step itself runs backward are numbered from 1."""
WHOLE = TermKey("whole", None)
"""This key stands for a value that is pooled as a whole, and not term by term."""


class TracedScalar:
    """A loss or a logged value, with the terms that it is a sum of.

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
        self.term_values: list[TermValue] = []
        """The terms' values are kept here in the form that is sent to the other ranks."""

    def local_term_values(self) -> list[TermValue]:
        """Return the terms' values under this rank's own keys. Block until the device has computed them."""
        return self.terms.read() if self.terms else [self.whole()]

    def read_as_written(self, tracer: Tracer) -> None:
        """Read the terms of a value that a batch hook logged, unless it does not come from tensors, such as a time."""
        assert self.tensor is not None
        graph = Graph(tracer.operations)
        if tracer.has_exported or isinstance(graph.origin(self.tensor).value, Tensor):
            with torch._C.DisableTorchFunction():
                self.term_values = labelled(graph.terms(self.tensor).read(), {})

    def whole(self) -> TermValue:
        """Return the whole value as a single weighted term."""
        weight = 1.0 if self.weight is None else self.weight
        return TermValue(TermKey(WHOLE.site, 0), self.read() * weight if weight else 0.0, weight)


@dataclass
class StepCall:
    """One call of the user's step on one micro-batch. It is filled in while the step runs."""

    samples: int
    """This counts the real samples, and is 0 if they are borrowed."""
    offset: int
    """The call's rows start at this index among the rows of all ranks."""
    part: int = 0
    """This numbers the rank's calls in the step, from 1. It is 0 for a dry run."""
    batch: int = 0
    """The samples come from the loader batch with this number."""
    rows: int | None = None
    """Lightning weights logged values by this row count of a pre-collated batch, which counts as one sample."""
    tracer: Tracer | None = None
    output: Any = None
    scalars: dict[Name, TracedScalar] = field(default_factory=dict)
    _graph: Graph | None = None
    _seen: Counter[str] = field(default_factory=Counter)

    @property
    def loss(self) -> TracedScalar | None:
        return self.scalars.get(LOSS)

    def note(self, name: str, scalar: TracedScalar) -> Name:
        """Add ``scalar`` to the call, and return its unique name."""
        self._seen[name] += 1
        self.scalars[key := (name, self._seen[name])] = scalar
        return key

    def note_backward(self, loss: Tensor, summed: bool) -> Name:
        return self.note("", self._loss(loss, None, summed))

    def finish(self, output: Any, summed: bool) -> None:
        """Store the step's output, and break its loss and its logged values into terms."""
        self.output = output
        if (tensor := loss_in(output)) is not None:
            self.scalars[LOSS] = self._loss(tensor, _loss_weight(output), summed)
        loss = self.loss
        for (name, _), scalar in self.scalars.items() if self.tracer else ():
            if name and scalar.tensor is not None:
                graph = self._get_graph()
                scalar.is_loss = bool(loss and loss.tensor is not None and graph.is_copy(scalar.tensor, loss.tensor))
                scalar.terms = None if scalar.is_loss else graph.terms(scalar.tensor)

    def label(self, rules: Rules) -> set[tuple[Name, Hashable]]:
        """Read and label every scalar's terms, which may wait for the device. Return the sites that have no rule."""
        return {(name, site) for name in self.scalars if self.tracer for site in self.label_one(name, rules)}

    def label_one(self, name: Name, rules: Rules) -> list[Hashable]:
        scalar, own = self.scalars[name], rules.get(name)
        if scalar.term_values or scalar.is_loss:
            return []
        if own and WHOLE in own:
            scalar.term_values = labelled([scalar.whole()], own) if own[WHOLE].pooling is Pooling.SUM else []
        elif scalar.terms and (own is not None or not name[0]):
            term_values, own = scalar.terms.read(), own or {}
            scalar.term_values = labelled(term_values, own)
            return [key.site for key, *_ in term_values if key not in own and TermKey(key.site, None) not in own]
        return [WHOLE.site] if own is None else []

    def slices(self, name: Name = LOSS) -> list[SliceTerms]:
        """Return a list with the named scalar's terms, or an empty one if it is missing or the samples are borrowed."""
        return (
            [SliceTerms(self.samples, self.scalars[name].term_values)] if self.samples and name in self.scalars else []
        )

    def release(self) -> None:
        """Drop the trace and the autograd graph, once backward has run."""
        self.tracer = self._graph = None
        for scalar in self.scalars.values():
            scalar.tensor = scalar.terms = None

    def _loss(self, loss: Tensor, weight: float | None, summed: bool) -> TracedScalar:
        """Wrap a loss, and break it into terms unless the user has declared its reduction."""
        scalar = TracedScalar(loss, "sum" if summed else "mean", weight)
        if self.tracer and weight is None and not summed:
            scalar.terms = self._get_graph().terms(loss)
        return scalar

    def _get_graph(self) -> Graph:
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
    is_scalar = isinstance(given, int | float) or getattr(given, "shape", None) in ((), (1,))
    if not is_scalar or not 0 <= (weight := float(given.detach() if isinstance(given, Tensor) else given)) < math.inf:
        raise ValueError(f"loss_weight must be one finite number, zero or more, but the step returned {given!r}.")
    return weight
