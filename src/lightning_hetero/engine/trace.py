"""Record the operations by which a step reduces arrays to scalars, such as its loss.

The record is made by a `TorchFunctionMode` and not read from the autograd graph, because evaluation and logged
accuracies have no graph, `torch.compile` hides it, and it holds no values.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Site = tuple[object, ...]
"""A site is an operation's place in the user's code. It tells two terms of a loss apart when a slice lacks one."""

IN_PLACE = frozenset({"add_", "sub_", "mul_", "div_", "neg_", "iadd", "isub", "imul", "itruediv"})
DIVISIONS = frozenset({"div", "divide", "true_divide", "truediv", "div_", "itruediv"})
EXPORTS = frozenset({"item", "__float__", "__int__", "tolist", "numpy", "__array__"})

_LOSSES = {
    name: {each.name: each.default for each in parameters.values()}
    for name, function in vars(torch.nn.functional).items()
    if inspect.isfunction(function) and "reduction" in (parameters := inspect.signature(function).parameters)
}
"""This maps the name of each of torch's loss functions to its parameters and their defaults."""


class Labels(NamedTuple):
    """The arguments of a cross-entropy that decide what its mean divides by."""

    target: Tensor
    weight: Tensor | None
    ignore_index: int

    def total_weight(self) -> Tensor:
        counted = self.target != self.ignore_index
        if self.weight is None:
            return counted.sum()
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return (self.weight[self.target.long() * counted] * counted).sum(dtype=dtype)


class Operation(NamedTuple):
    """One torch call that returned a scalar, or a stack of scalars."""

    name: str
    operands: tuple[Any, ...]
    """Tensors of two or more dimensions are left out as ``None``, so that they can be freed."""
    output: Any
    has_grad: bool = False
    elements: int | Labels | None = None
    """This is the divisor of a mean, 1 for a sum, and ``None`` for any other operation."""
    site: Site = ()
    overwritten: Tensor | None = None
    """An in-place operation keeps here a copy of its first operand's earlier value."""


class Tracer(TorchFunctionMode):
    """Records scalar operations while it is entered. `torch.compile` traces into it, so it only appends to a list.

    Args:
        entry: The frame that calls the step, where the stack walk for a site stops. With ``None`` there is no walk.
    """

    def __init__(self, entry: FrameType | None) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.has_exported = False
        """Whether values have left torch, as through ``item()`` or ``numpy()``, where the trace cannot follow them."""
        self._entry, self._calls = entry, 0

    @property
    def path(self) -> tuple[int, int]:
        """The number of torch calls made and the number recorded. A change means that the step took another path."""
        return self._calls, len(self.operations)

    def __exit__(self, *error: Any) -> None:
        self._entry = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._entry is not None and not torch.compiler.is_compiling():
            self._calls += 1
        overwritten = args[0].clone() if name in IN_PLACE and _is_scalar(args[0]) else None
        output = func(*args, **kwargs)
        if isinstance(output, Tensor):
            if output.ndim > 1:
                return output
            if _is_scalar(output):
                output = self._record(name, args, kwargs, output, overwritten)
            elif name == "stack" and output.ndim == 1 and args:
                self.operations.append(Operation(name, tuple(args[0]), output, output.requires_grad))
        elif name in EXPORTS:
            self.has_exported = True
            if type(output) is float:
                self.operations.append(Operation("item", (args[0],), output))
        return output

    def _record(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor, overwritten: Tensor | None
    ) -> Tensor:
        operands = tuple(None if isinstance(each, Tensor) and each.ndim > 1 else each for each in args)
        elements = _reduction_divisor(name, args, kwargs)
        if kwargs.get("alpha", 1) != 1 or kwargs.get("rounding_mode"):
            name = "other"
        site: Site = (name,)
        has_frames = self._entry is not None and not torch.compiler.is_compiling()
        if has_frames and args and isinstance(args[0], Tensor) and args[0].ndim:
            site = self._site(name)
        if torch.compiler.is_compiling() and name in DIVISIONS and overwritten is None and output.requires_grad:
            output = _with_finite_gradient(output, *args)
        self.operations.append(Operation(name, operands, output, output.requires_grad, elements, site, overwritten))
        return output

    def _site(self, name: str) -> Site:
        """Return the line numbers of the call stack. Bytecode offsets would change as Python optimises the code."""
        frame: FrameType | None = sys._getframe(3)
        site: list[object] = [name]
        while frame is not None and frame is not self._entry:
            site.append(frame.f_lineno)
            frame = frame.f_back
        return tuple(site)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and (not (ndim := value.ndim) or (ndim == 1 and value.numel() == 1))


def _reduction_divisor(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int | Labels | None:
    """Return the divisor of a mean, 1 for a sum, or ``None`` if the call is neither."""
    if name in ("sum", "mean") and args:
        return args[0].numel() if name == "mean" else 1
    if name not in _LOSSES:
        return None
    given = {**_LOSSES[name], **dict(zip(_LOSSES[name], args, strict=False)), **kwargs}
    first, second, third = list(given.values())[:3]
    if given["reduction"] == "sum" or False in (given.get("size_average"), given.get("reduce")):
        return 1
    if given["reduction"] == "batchmean":
        return len(first)
    if given["reduction"] != "mean":
        return None
    if "ignore_index" in given and not second.is_floating_point():
        return Labels(second, given["weight"], given["ignore_index"])
    return len(third) if name == "ctc_loss" else max(first.numel(), second.numel())


def _with_finite_gradient(quotient: Tensor, dividend: Any, divisor: Any = None) -> Tensor:
    """Guard a division by 0: a compiled backward sends zeros through an unused quotient, and 0 / 0 would give NaN."""
    if not isinstance(divisor, Tensor):
        return quotient
    empty = divisor == 0
    return torch.where(empty, quotient.detach(), dividend / torch.where(empty, 1, divisor))
