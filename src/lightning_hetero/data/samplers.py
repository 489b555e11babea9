"""What samplers and streams carry from one pass to the next, so that an epoch's order can be drawn a second time."""

import copy
import random
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

State = list[dict[str, Any]]

_DATA = ("data_source", "dataset")


def capture(samplers: Sequence[Any]) -> State:
    """Their generators and counters, and the lists of indices that they may shuffle in place."""
    return [
        {
            name: saved
            for name, value in getattr(sampler, "__dict__", {}).items()
            if name not in _DATA and not _may_be_data(sampler, value) and (saved := _saved(value)) is not None
        }
        for sampler in samplers
    ]


def restore(samplers: Sequence[Any], state: State) -> None:
    for sampler, saved in zip(samplers, state, strict=True):
        for name, value in saved.items():
            # The user may hold the same generator.
            held = getattr(sampler, name, None)
            if isinstance(held, torch.Generator | np.random.RandomState):
                held.set_state(value)
            elif isinstance(held, np.random.Generator):
                held.bit_generator.state = value
            elif isinstance(held, random.Random):
                held.setstate(value)
            else:
                setattr(sampler, name, _saved(value))


def _may_be_data(owner: Any, value: Any) -> bool:
    if not isinstance(owner, torch.utils.data.IterableDataset):
        return False
    is_names = isinstance(value, list) and all(isinstance(each, str | int | PurePath) for each in value[:1])
    return isinstance(value, list | np.ndarray | torch.Tensor) and not is_names


def _saved(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list):
        # Buckets of indices.
        return [copy.copy(each) for each in value] if value and isinstance(value[0], list) else list(value)
    return copy.copy(value) if isinstance(value, int | float | np.ndarray) else None
