"""Grouping gradients into flat tensors, in an order that every rank derives alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SMALLEST = 1 << 20
_LARGEST = 25 << 20  # Above 32 MB, glibc maps fresh memory every time, and each page of it faults.
# A gradient of this size is summed where it is. A copy would leave a hole that glibc cannot give to the next one.
_ALONE = 4 << 20


def assign_buckets(parameters: Sequence[Tensor], parts: int) -> list[list[Tensor]]:
    """About ``parts`` buckets of one dtype each, last layers first, which is roughly the order of backward."""
    capacity = min(max(sum(parameter.nbytes for parameter in parameters) // parts, _SMALLEST), _LARGEST)
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        if parameter.nbytes >= _ALONE:
            buckets.append([parameter])
            continue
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
            else gradient.to(device).resolve_conj().reshape(-1)
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]
    )


def is_unshared(gradient: Tensor) -> bool:
    """Whether it may be overwritten. Backward can give one block of memory to several gradients, as views."""
    if type(gradient) is not Tensor or gradient.requires_grad or not gradient.is_contiguous():
        return False
    if gradient.is_conj() or gradient.is_neg():
        return False
    storage = gradient.untyped_storage()
    # The tensor and `storage` hold one reference each.
    return storage.nbytes() == gradient.nbytes and torch._C._storage_Use_Count(storage._cdata) == 2


def can_narrow(tensor: Tensor) -> bool:
    """Whether it is smaller in bfloat16."""
    return tensor.dtype in (torch.float32, torch.float64)


@torch.no_grad()
def unpack(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Views of ``flat``, or copies where a parameter has another layout, which fused optimizers mind."""
    parts = flat.to(parameters[0].dtype).split([parameter.numel() for parameter in parameters])
    return [
        part.view(parameter.shape)
        if parameter.is_contiguous() and parameter.device == part.device
        else torch.empty_like(parameter).copy_(part.view(parameter.shape))
        for parameter, part in zip(parameters, parts, strict=True)
    ]
