"""Gradient buckets, which are flat tensors that every rank fills in the same order."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C._nn import flatten_dense_tensors, unflatten_dense_tensors

_MIN_BYTES = 1 << 20
_MAX_BYTES = 25 << 20  # Above 32 MB, glibc maps fresh memory every time, and each page of it faults.
# A gradient this large is summed in place. A copy would leave a hole that glibc cannot give to the next one.
_OWN_BUCKET_BYTES = 4 << 20


def assign_buckets(parameters: Sequence[Tensor], parts: int) -> list[list[Tensor]]:
    """Return about ``parts`` buckets of one dtype each, last layers first, which is roughly the order of backward."""
    capacity = min(max(sum(parameter.nbytes for parameter in parameters) // parts, _MIN_BYTES), _MAX_BYTES)
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        if parameter.nbytes >= _OWN_BUCKET_BYTES:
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
    """Return the gradients as one new flat tensor, with zeros for those that are missing."""
    parts = [
        torch.zeros(parameter.numel(), dtype=parameter.dtype, device=device)
        if gradient is None
        else (gradient if gradient.device == device else gradient.to(device))
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]
    # torch would return a single tensor without copying it.
    return flatten_dense_tensors(parts) if len(parts) > 1 else torch.cat([parts[0].resolve_conj().reshape(-1)])


def is_unshared(gradient: Tensor) -> bool:
    """Return whether ``gradient`` may be overwritten. Backward can make several gradients views of one storage."""
    if type(gradient) is not Tensor or gradient.requires_grad or not gradient.is_contiguous():
        return False
    return not (gradient.is_conj() or gradient.is_neg()) and owns_storage(gradient)


def owns_storage(tensor: Tensor) -> bool:
    """Return whether ``tensor`` fills its storage, and no other tensor or array uses that."""
    storage = tensor.untyped_storage()
    # The tensor and `storage` hold one reference each.
    return storage.nbytes() == tensor.nbytes and torch._C._storage_Use_Count(storage._cdata) == 2


def is_wider_than_bf16(tensor: Tensor) -> bool:
    """Return whether ``tensor`` would be smaller in bfloat16."""
    return tensor.dtype in (torch.float32, torch.float64)


@torch.no_grad()
def unpack(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Split ``flat`` into gradients: views, or copies where fused optimizers need a parameter's layout or device."""
    parts, device = unflatten_dense_tensors(flat.to(parameters[0].dtype), list(parameters)), flat.device
    return [
        part
        if parameter.is_contiguous() and parameter.device == device and part.numel()
        else torch.empty_like(parameter).copy_(part.view(parameter.shape))
        for parameter, part in zip(parameters, parts, strict=True)
    ]
