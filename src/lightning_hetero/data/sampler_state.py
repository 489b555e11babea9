"""Saving and restoring the state of samplers and streams, so that an epoch's order can be drawn again."""

import copy
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from lightning_hetero.base.generators import GeneratorState, is_generator

State = list[dict[str, Any]]

_DATA_NAMES = ("data_source", "dataset")


def capture(samplers: Sequence[Any]) -> State:
    """Return copies of the samplers' generators and counters, and of index lists that they may shuffle in place."""
    return [
        {
            name: saved
            for name, value in getattr(sampler, "__dict__", {}).items()
            if name not in _DATA_NAMES and not _may_be_data(sampler, value) and (saved := _snapshot(value)) is not None
        }
        for sampler in samplers
    ]


def restore(samplers: Sequence[Any], state: State) -> None:
    for sampler, saved in zip(samplers, state, strict=True):
        for name, value in saved.items():
            if isinstance(value, GeneratorState):
                value.put_into(getattr(sampler, name))
            elif not _names_other_files(getattr(sampler, name, None), value):
                setattr(sampler, name, _snapshot(value))


def _names_other_files(own: Any, saved: Any) -> bool:
    """Return whether two lists have no name in common, as when machines keep a stream's files in different folders."""
    are_names = all(isinstance(each, list) and each and isinstance(each[0], str | PurePath) for each in (own, saved))
    return are_names and own[0] not in saved


def _may_be_data(owner: Any, value: Any) -> bool:
    if not isinstance(owner, torch.utils.data.IterableDataset):
        return False
    is_names = isinstance(value, list) and all(isinstance(each, str | int | PurePath) for each in value[:1])
    return isinstance(value, list | np.ndarray | torch.Tensor) and not is_names


def _snapshot(value: Any) -> Any:
    if is_generator(value):
        return GeneratorState.of(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list):
        # A sampler may also shuffle inner lists, such as buckets of indices.
        return [copy.copy(each) for each in value] if value and isinstance(value[0], list) else list(value)
    return copy.copy(value) if isinstance(value, int | float | np.ndarray) else None
