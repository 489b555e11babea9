"""Make a dry run repeatable, so that it can be compared with another, and undo its changes to tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_DROPOUT_OFF = {"train": False, "training": False, "dropout_p": 0.0, "dropout": 0.0}
_FILLED_WITH_HALF = {"randn", "randn_like", "normal_", "exponential_"}
_MAX_CONSTANT_DRAWS = 2000  # Later draws stay random, since rejection sampling would never end on constants.


class Sandbox(TorchDispatchMode):
    """While entered, turns dropout off and replaces random draws with constants.

    A sample then gets the same noise wherever it is in a batch. From Python's and NumPy's global generators, only
    uniform draws are replaced. A draw that has no suitable constant, such as a permutation, is left alone.

    Args:
        tensors: The tensors to copy before their first change, so that `rollback` can undo it.
        uniform: The constant that replaces a draw between 0 and 1.
    """

    def __init__(self, tensors: Iterable[Tensor], uniform: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.precision = torch.finfo(torch.float64).eps
        """This is the relative rounding error of the coarsest float type that has been computed."""
        self._data = [(each, each.data) for each in tensors]
        self._by_storage: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for pair in self._data:
            self._by_storage.setdefault(_storage(pair[1]), []).append(pair)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self._uniform, self.draws = uniform, 0
        self.has_drawn_uniform = False
        """Whether a uniform draw was made, so that another ``uniform`` might send the step down another path."""

    def constant_draw(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a uniform ``draw`` of Python or NumPy, and return the constant in the shape of its result."""
        value, self.draws, self.has_drawn_uniform = draw(*args, **kwargs), self.draws + 1, True
        return value if self.draws > _MAX_CONSTANT_DRAWS else value * 0 + self._uniform

    def written(self) -> list[tuple[Tensor, bool]]:
        """Return the tensors that have been written to, each with whether its values have changed."""
        found = []
        for tensor, data in self._data:
            before = self._copies[id(tensor)][1] if id(tensor) in self._copies else data
            if before is not data or _storage(tensor.data) != _storage(data):
                found.append((tensor, before.shape != tensor.shape or not torch.equal(before, tensor.data)))
        return found

    def rollback(self) -> None:
        with torch.inference_mode():
            for data, before in self._copies.values():
                data.copy_(before)
        for tensor, data in self._data:
            if _storage(tensor.data) != _storage(data):
                tensor.data = data
        for generator, state in self._generators.items():
            generator.set_state(state)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if schema.is_mutable or is_random:
            named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
            for argument in schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    self._copy_before_write(named.get(argument.name))
        output = self._draw(func, named) if is_random else func(*args, **kwargs)
        if isinstance(output, Tensor) and output.is_floating_point() and output.element_size() > 1:
            self.precision = max(self.precision, torch.finfo(output.dtype).eps)
        return output

    def _copy_before_write(self, written: Any) -> None:
        for each in written if isinstance(written, list | tuple) else [written]:
            for tensor, data in self._by_storage.pop(_storage(each), ()) if isinstance(each, Tensor) else ():
                self._copies[id(tensor)] = (data, data.clone())

    def _draw(self, func: Any, named: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if (generator := named.get("generator")) is not None:
            self._generators.setdefault(generator, generator.get_state())
        named |= {key: value for key, value in _DROPOUT_OFF.items() if key in named}
        output = func(**named)
        if name in ("bernoulli", "bernoulli_"):
            return output.copy_(torch.as_tensor(named.get("p", named["self"] if name == "bernoulli" else 1)) > 0)
        self.draws += not named.keys() & _DROPOUT_OFF.keys()
        if self.draws > _MAX_CONSTANT_DRAWS:
            return output
        if name in _FILLED_WITH_HALF:
            return output.fill_(0.5)
        if name == "normal":
            return output.copy_(torch.as_tensor(named.get("mean", 0.0) + named.get("std", 1.0) / 2))
        if name in ("rand", "rand_like", "uniform_"):
            low, self.has_drawn_uniform = named.get("from", 0.0), True
            return output.fill_(low + self._uniform * (named.get("to", 1.0) - low))
        if name in ("randint", "randint_like"):
            return output.fill_((named.get("low", 0) + named["high"]) // 2)
        return output


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0
