"""What samplers and streams carry from one pass to the next, so that an epoch's order can be drawn a second time."""

import copy
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from lightning_hetero.base.generators import GeneratorState, is_generator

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
            if isinstance(value, GeneratorState):
                value.put_into(getattr(sampler, name))
            else:
                setattr(sampler, name, _saved(value))


def _may_be_data(owner: Any, value: Any) -> bool:
    if not isinstance(owner, torch.utils.data.IterableDataset):
        return False
    is_names = isinstance(value, list) and all(isinstance(each, str | int | PurePath) for each in value[:1])
    return isinstance(value, list | np.ndarray | torch.Tensor) and not is_names


def _saved(value: Any) -> Any:
    if is_generator(value):
        return GeneratorState.of(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list):
        # Buckets of indices.
        return [copy.copy(each) for each in value] if value and isinstance(value[0], list) else list(value)
    return copy.copy(value) if isinstance(value, int | float | np.ndarray) else None
