"""Batch normalisation over the global batch, for unequal batches and any kind of device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_hetero.parallel.collectives import StepCollectives


def has_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(each, _BatchNorm) for each in module.modules())


def has_training_batchnorm(module: nn.Module) -> bool:
    """Return whether any batch normalisation layer of ``module`` is in training mode."""
    return any(isinstance(each, _BatchNorm) and each.training for each in module.modules())


def has_sync_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())


@contextmanager
def batchnorm_in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put batch normalisation in eval mode, so that it treats each sample by itself and involves no other rank."""
    layers = [each for each in module.modules() if isinstance(each, _BatchNorm) and each.training]
    try:
        for layer in layers:
            layer.training = False
        yield
    finally:
        for layer in layers:
            layer.training = True


def global_batch_norm(
    collectives: StepCollectives,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise ``input`` by the statistics of the global batch. All ranks call it, and it blocks until all have."""
    precise = input if input.dtype == torch.float64 else input.float()
    count, mean, variance = _global_moments(collectives, precise)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    shape = (-1,) + (1,) * (input.ndim - 2)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    output = (precise - mean.view(shape)) * scale.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(input.dtype)


def _global_moments(collectives: StepCollectives, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance of the global batch. All ranks call it, and it blocks until all have."""
    world, channels = collectives.world, input.shape[1]
    count = 0 if collectives.borrowed() else input.numel() // channels
    variance, mean = torch.var_mean(input, dim=[0, *range(2, input.ndim)], correction=0)
    # Each rank fills its own row of a table of moments, since summed squares would lose precision.
    row = torch.cat([mean.new_full((1,), count), mean, variance])
    own = (torch.arange(world.size, device=input.device) == world.rank) & bool(count)
    counts, means, variances = collectives.sum(torch.where(own[:, None], row, 0)).split([1, channels, channels], 1)
    counts = counts.detach()
    total = counts.sum()
    if count <= 1 and total <= 1:
        raise ValueError(
            "Batch normalisation needs more than 1 value a channel in the global batch. If this is an "
            "epoch's last batch, pass drop_last=True."
        )
    mean = (counts * means).sum(0) / total
    return total, mean, (counts * (variances + (means - mean) ** 2)).sum(0) / total
