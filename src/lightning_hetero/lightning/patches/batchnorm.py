"""These patches of torch synchronise batch normalisation without replacing the model's layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_hetero.lightning.patches.wrapping import wrapped
from lightning_hetero.parallel.batchnorm import global_batch_norm
from lightning_hetero.parallel.collectives import StepCollectives


@contextmanager
def synchronise_batchnorm(collectives: StepCollectives, in_step: Callable[[], bool]) -> Iterator[None]:
    """Make each BatchNorm layer in training mode a collective of all ranks, whenever ``in_step()`` is true.

    Patching the function, rather than swapping the layers, keeps the behaviour of subclasses and the model unaltered.
    """
    depth = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def in_layer(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            depth -= 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def batch_norm(
        local: Callable[..., Tensor],
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not (training and depth and in_step()):
            return local(input, running_mean, running_var, weight, bias, training, momentum, eps)
        return global_batch_norm(collectives, input, running_mean, running_var, weight, bias, momentum, eps)

    def as_plain_layer(_: Any, layer: _BatchNorm, input: Tensor) -> Any:
        return _BatchNorm.forward(layer, input)

    with (
        # The statistics of one rank's slice would depend on the split.
        wrapped(nn.functional, "batch_norm", batch_norm),
        # Only layers are synchronised: adaptive instance normalisation, for one, also calls the function.
        wrapped(_BatchNorm, "__call__", in_layer),
        # Code that calls `layer.forward` directly bypasses `__call__`.
        wrapped(_BatchNorm, "forward", in_layer),
        # torch's SyncBatchNorm runs only on GPUs, and would count borrowed samples.
        wrapped(nn.SyncBatchNorm, "forward", as_plain_layer),
    ):
        yield
