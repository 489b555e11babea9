"""Rewrite a traced scalar as a sum of terms, each of which is a factor times a sum or a mean over an array."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hetero.devices import device_for
from lightning_hetero.engine.pooling import Pooling, TermKey, TermValue
from lightning_hetero.engine.trace import DIVISIONS, Labels, Operation, Site

_UNCHANGED = {"clone", "detach", "to", "type", "type_as", "cpu", "cuda", "contiguous", "tensor", "as_tensor", "item"}
_UNCHANGED |= {"float", "double", "half", "bfloat16", "squeeze", "unsqueeze", "view", "reshape", "flatten"}
_SUMS = {
    **dict.fromkeys(["add", "add_", "iadd", "__radd__"], (1, 1)),
    **dict.fromkeys(["sub", "sub_", "isub", "subtract"], (1, -1)),
    **dict.fromkeys(["rsub", "__rsub__"], (-1, 1)),
    **dict.fromkeys(["neg", "neg_", "negative"], (-1,)),
}
_PRODUCTS = {"mul", "mul_", "imul", "multiply", "__rmul__"}


@dataclass(eq=False, slots=True)
class Node:
    """One scalar in the step's arithmetic."""

    value: Any
    name: str = "constant"
    operands: Sequence["Node"] = ()
    has_grad: bool = False
    elements: int | Labels | None = None
    """This is the divisor of a mean over an array, 1 for a sum over one, and otherwise ``None``."""
    site: Site = ("constant",)
    reduces: bool = False
    """Whether the scalar is, or is computed from, such a sum or mean."""


class Term(NamedTuple):
    """A term is ``reduction * multipliers / divisors``. A part that is linear in no reduction has only multipliers."""

    site: Site
    reduction: Node | None
    multipliers: tuple[tuple[Node, int], ...] = ()
    """Each multiplier comes with its power, 1 or -1."""
    divisors: tuple[Node, ...] = ()
    """These divisors have no gradient, and any of them may be a count of samples."""
    has_grad: bool = True


class Graph:
    """The graph of the scalar arithmetic that a `Tracer` has recorded so far."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations, self._taken = operations, 0
        self._nodes: dict[int, Node] = {}

    def origin(self, value: Tensor) -> Node:
        """Return the node for ``value``, following any copies and casts back to their source."""
        for operation in self._operations[self._taken :]:
            self._add(operation)
        self._taken = len(self._operations)
        node = self._node(value)
        while node.name == "copy":
            node = node.operands[0]
        return node

    def is_copy(self, value: Tensor, other: Tensor) -> bool:
        return value is other or self.origin(value) is self.origin(other)

    def terms(self, value: Tensor) -> "Terms":
        return Terms(
            [term._replace(has_grad=term.has_grad and value.requires_grad) for term in _expand(self.origin(value))]
        )

    def _node(self, value: Any) -> Node:
        node, has_grad = self._nodes.get(id(value)), getattr(value, "requires_grad", False)
        # A custom autograd function computes without a graph, and then gives its result a gradient of its own.
        return Node(value, has_grad=has_grad) if node is None or node.has_grad != has_grad else node

    def _add(self, operation: Operation) -> None:
        name, given, output, has_grad, elements, site, overwritten = operation
        operands = [self._nodes.get(id(each)) or Node(each) for each in given]
        for index, (each, node) in enumerate(zip(given, operands, strict=True)):
            if overwritten is not None and not index:
                node.value = overwritten
            if isinstance(node.value, Tensor) and node.has_grad != node.value.requires_grad:
                operands[index] = Node(node.value if overwritten is not None else each, has_grad=True)
        first = operands[0] if operands else Node(None)
        if name in ("sum", "mean") and first.name == "stack":
            node = Node(output, f"stack {name}", first.operands, has_grad, None, first.site, first.reduces)
        elif name in _UNCHANGED or (name in ("sum", "mean") and first.reduces):
            node = Node(output, "copy", (first,), has_grad, None, first.site, first.reduces)
            if first.value is output or not isinstance(first.value, Tensor | float):
                return
        elif elements is not None:
            node = Node(output, name, (), has_grad, elements, site, True)
        else:
            reducing = next((each for each in operands if each.reduces), None)
            node = Node(output, name, operands, has_grad, None, reducing.site if reducing else site, bool(reducing))
            # A per-sample array of a one-sample slice has the shape of a scalar loss, but is not one.
            if not reducing and name != "stack" and output.ndim:
                self._nodes.pop(id(output), None)
                return
        self._nodes[id(output)] = node


def _expand(node: Node) -> list[Term]:
    """Return the terms whose sum is ``node``."""
    if node.elements is not None:
        return [Term(node.site, node, has_grad=node.has_grad)]
    terms = list(_linear_terms(node)) if node.reduces else []
    if not terms:
        is_zero = isinstance(node.value, int | float) and not node.value
        return [] if is_zero else [Term(node.site, None, ((node, 1),))]
    return terms if node.has_grad else [term._replace(has_grad=False) for term in terms]


def _linear_terms(node: Node) -> Iterator[Term]:
    """Yield the terms of ``node``, or nothing if it is not linear in its reductions."""
    name, operands = node.name, node.operands
    if name in ("copy", "stack sum", "stack mean"):
        for each in operands:
            for term in _expand(each):
                yield _times(term, Node(len(operands)), -1) if name == "stack mean" else term
    elif name in _SUMS and len(operands) == len(_SUMS[name]):
        for each, sign in zip(operands, _SUMS[name], strict=True):
            yield from (term if sign > 0 else _times(term, Node(-1), 1) for term in _expand(each))
    elif name in _PRODUCTS and len(operands) == 2:
        factor, main = sorted(operands, key=lambda each: (each.reduces, each.has_grad))
        yield from (_times(term, factor, 1) for term in _expand(main))
    elif name in DIVISIONS and len(operands) == 2:
        dividend, divisor = operands
        if not divisor.has_grad:
            yield from (_over(term, divisor) for term in _expand(dividend))
        elif not divisor.reduces:
            yield from (_times(term, divisor, -1) for term in _expand(dividend))


def _times(term: Term, factor: Node, power: int) -> Term:
    return term._replace(multipliers=(*term.multipliers, (factor, power)))


def _over(term: Term, divisor: Node) -> Term:
    return term._replace(divisors=(*term.divisors, divisor)) if term.reduction else _times(term, divisor, -1)


class Terms:
    """The terms of one scalar. The constructor starts copying their values from the device, without blocking."""

    def __init__(self, terms: list[Term]) -> None:
        self._terms = terms
        self._readers = [_readers(term) for term in terms]

    def __iter__(self) -> Iterator[Term]:
        return iter(self._terms)

    def read(self) -> list[TermValue]:
        """Return the terms' values. Block until the device has computed them."""
        seen: Counter[Site] = Counter()
        term_values = []
        for term, (value, elements, multipliers, divisors) in zip(self._terms, self._readers, strict=True):
            count, below, reduction = elements(), [each() for each in divisors], term.reduction
            powers = [(read(), power) for read, (_, power) in zip(multipliers, term.multipliers, strict=True)]
            is_sum = reduction is not None and reduction.name != "mean" and reduction.elements == 1
            hidden = [
                each for each, node in zip(below, term.divisors, strict=True) if is_sum and not _is_unclamped_sum(node)
            ]
            term_values.append(
                TermValue(
                    TermKey(term.site, seen[term.site]),
                    total=value() * count if count else 0.0,
                    weight=count * math.prod(below),
                    scale=math.prod(each if power > 0 else 1 / each if each else math.nan for each, power in powers),
                    written_as=Pooling.CONSTANT
                    if not reduction
                    else Pooling.SUM
                    if is_sum and not below
                    else Pooling.MEAN,
                    hidden_count=min(hidden) if len(hidden) == len(below) > 0 else None,
                    is_clamped=1 in hidden,
                )
            )
            seen[term.site] += 1
        return term_values

    def reweighted(self, divisors: Sequence[float]) -> Tensor | None:
        """Rebuild the scalar with each term's summed elements over its new divisor. A divisor of 0 drops the term."""
        parts = []
        for term, divisor, (_, elements, _, _) in zip(self._terms, divisors, self._readers, strict=True):
            if term.has_grad and divisor and (count := elements()):
                part: Any = count / divisor
                for node, power in (*([(term.reduction, 1)] if term.reduction else []), *term.multipliers):
                    value = node.value.reshape(()) if isinstance(node.value, Tensor) else node.value
                    part = part * value if power > 0 else part / value
                if isinstance(part, Tensor) and part.requires_grad:
                    parts.append(part.to(torch.promote_types(part.dtype, torch.float32)))
        return sum(parts[1:], parts[0]) if parts else None


_Reader = Callable[[], float]


def _readers(term: Term) -> tuple[_Reader, _Reader, list[_Reader], list[_Reader]]:
    """Return functions that read a term's reduction, its element count, its multipliers and its divisors."""
    reduction = term.reduction
    elements = reduction.elements if reduction else 1
    return (
        _reader(reduction.value if reduction else 1.0),
        _reader(elements.total_weight() if isinstance(elements, Labels) else elements),
        [_reader(node.value) for node, _ in term.multipliers],
        [_reader(node.value) for node in term.divisors],
    )


def _reader(value: Any) -> _Reader:
    return device_for(value.device).read_later(value) if isinstance(value, Tensor) else lambda: value


def _is_unclamped_sum(node: Node) -> bool:
    """Return whether ``node`` is a sum over an array, perhaps cast or plus an epsilon, and so is 0 for no items."""
    return node.elements is not None or (
        (node.name == "copy" or node.name in _SUMS) and any(map(_is_unclamped_sum, node.operands))
    )
