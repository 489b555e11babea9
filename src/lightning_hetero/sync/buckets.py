"""Grouping gradients into flat tensors, in an order that every rank derives alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SMALLEST = 1 << 20
_LARGEST = 25 << 20


def assign_buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Buckets of one dtype each, last layers first, which is roughly the order of backward."""
    # The last bucket cannot overlap backward, so even a small model gets several.
    capacity = min(max(sum(parameter.nbytes for parameter in parameters) // 4, _SMALLEST), _LARGEST)
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        bucket, size = filling.pop(parameter.dtype, ([], 0))
        bucket.append(parameter)
        if size + parameter.nbytes >= capacity:
            buckets.append(bucket)
        else:
            filling[parameter.dtype] = (bucket, size + parameter.nbytes)
    return buckets + [bucket for bucket, _ in filling.values()]


@torch.no_grad()
def pack(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """One new flat tensor, with zeros for the gradients that are missing."""
    return torch.cat(
        [
            torch.zeros(parameter.numel(), dtype=parameter.dtype, device=device)
            if gradient is None
            else gradient.to(device).reshape(-1)
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]
    )


@torch.no_grad()
def unpack(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Views of ``flat``, or copies where a parameter has another layout, which fused optimizers mind."""
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [
        part.view(parameter.shape)
        if parameter.is_contiguous() and parameter.device == part.device
        else torch.empty_like(parameter).copy_(part.view(parameter.shape))
        for parameter, part in zip(parameters, parts, strict=True)
    ]
