"""Averages the tensors that local steps change besides the trained weights: buffers, and frozen moving averages."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_hetero.comm.world import World
from lightning_hetero.parallel.local.outer import flatten, unflatten
from lightning_hetero.parallel.replicas import checksums

Summary = dict[str, tuple[torch.Size, tuple[int, ...]]]
"""The shape and the checksum of each floating-point tensor, by name."""


def summarize(tensors: Mapping[str, Tensor]) -> Summary:
    floats = {name: each for name, each in tensors.items() if each.is_floating_point() and each.layout == torch.strided}
    return {name: (floats[name].shape, sums) for name, sums in zip(floats, checksums(floats.values()), strict=True)}


def differing(everyone: Sequence[Summary]) -> list[str]:
    """Return the names of the tensors that have one shape on all ranks, but not the same values."""
    found = {name: [each.get(name) for each in everyone] for name in everyone[0]}
    return [
        name
        for name, (first, *others) in found.items()
        if first and all(each and each[0] == first[0] for each in others) and set(others) - {first}
    ]


@torch.no_grad()
def average(world: World, tensors: Sequence[Tensor], samples: float) -> None:
    """Replace ``tensors`` by their means over the ranks, weighted by ``samples``. Block until all ranks call this."""
    if not tensors:
        return
    values = [each.to(world.device, torch.promote_types(each.dtype, torch.float32)) for each in tensors]
    flat = flatten([*values, values[0].new_ones(1)]).mul_(samples or 1e-12)
    world.finish(world.start_sum(flat))
    world.wait_for_nccl()
    for tensor, mean in zip(tensors, unflatten(flat[:-1] / flat[-1], values), strict=True):
        tensor.data.copy_(mean)
