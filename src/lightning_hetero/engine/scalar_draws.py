"""Make scalar random draws equal on all ranks under manual optimisation, where one may decide if an optimizer steps."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_hetero.devices.rng import derive_seed

_DRAWS = {torch.rand, torch.randint, torch.randn}


class SharedScalarDraws(TorchFunctionMode):
    """Makes each draw of one number from torch's global generator equal on all ranks. Arrays are left as noise.

    A draw is seeded by its line within its function, so that a loop over unequal slices does not shift later draws.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._seen: Counter[tuple[str, int]] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func in _DRAWS and output.numel() == 1 and kwargs.get("generator") is None:
            caller = sys._getframe(1)
            self._seen[line := (caller.f_code.co_name, caller.f_lineno - caller.f_code.co_firstlineno)] += 1
            generator = torch.Generator().manual_seed(derive_seed(self._seed, line, self._seen[line]))
            output.data.copy_(func(*args, **kwargs | {"device": "cpu", "generator": generator, "out": None}))
        return output
