"""Savepoints of tensors' values."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_hetero.base.state import Rollback


def save_tensors(tensors: Iterable[Tensor], on_host: bool) -> Rollback:
    """Copy ``tensors``, to the CPU if ``on_host``, and return a function that restores their values in place."""
    # Each tensor's `.data` is saved too, since a swap may exchange it between two tensors.
    saved = [(each, each.data, each.detach().to("cpu" if on_host else each.device, copy=True)) for each in tensors]

    def rollback() -> None:
        for tensor, memory, value in saved:
            overwrite(memory, value)
            with suppress(RuntimeError):
                tensor.data = memory

    return rollback


def save_small_tensors(tensors: list[Tensor]) -> Rollback:
    """Save like `save_tensors`, but with one ``cat`` for each device and dtype: a kernel each would slow the step."""
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for each in tensors:
        groups[each.device, each.dtype].append(each.data)
    saved = [(group, torch.cat([each.reshape(-1) for each in group])) for group in groups.values()]

    def rollback() -> None:
        for group, flat in saved:
            for each, value in zip(group, flat.split([each.numel() for each in group]), strict=True):
                overwrite(each, value.view(each.shape))

    return rollback


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Copy ``value`` into ``tensor``, unless that is an expanded or inference tensor, which cannot have changed."""
    with suppress(RuntimeError):
        tensor.copy_(value)
