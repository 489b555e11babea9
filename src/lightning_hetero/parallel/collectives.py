"""Collectives inside a step: they carry gradients, take unequal batches, and leave borrowed samples out."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hetero.comm.world import World


class StepCollectives:
    """Runs a step's sums and gathers on the default group, so that they cannot interleave with the gradient buckets.

    All ranks call `sum`, `gather` and `gather_collection` together, and each blocks until all have.

    Args:
        borrowed: Returns whether this rank is running borrowed samples, which are another rank's, at weight zero.
    """

    def __init__(self, world: World, borrowed: Callable[[], bool]) -> None:
        self.world = world
        self.borrowed = borrowed
        self._outputs: list[Tensor] | None = None
        self._is_padding = False

    def start_recording(self) -> None:
        """Start recording the sums that backward will pass through, for `zero_loss`."""
        self._outputs = []

    def zero_loss(self) -> Tensor | None:
        """Stop recording, and return a zero that depends on the recorded sums, or ``None`` if there are none.

        Backward on it takes part in those sums' collectives, even on a rank whose own loss is not used.
        """
        outputs, self._outputs = self._outputs, None
        return torch.stack([output.reshape(-1)[:0].sum().float() for output in outputs]).sum() if outputs else None

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of ``tensor`` over the ranks. The backward pass of the result also blocks for all ranks."""
        output = _sum(tensor, self.world, self.borrowed())
        if self._outputs is not None and output.requires_grad:
            self._outputs.append(output)
        return output

    def gather_collection(self, data: Any, gather: Callable[[Any], Any], sync_grads: bool) -> Any:
        """Apply ``gather`` to ``data``. Lists may differ in length: an item is gathered from the ranks that have it."""
        if type(data) is dict:
            return {key: self.gather_collection(value, gather, sync_grads) for key, value in data.items()}
        if type(data) is not list:
            return gather(data)
        everyone = self.world.channel.exchange("gathering a list", (len(data), self.borrowed()))
        longest, neg_source = max((length * (not borrowed), -rank) for rank, (length, borrowed) in enumerate(everyone))
        if (shortest := min(length for length, _ in everyone)) >= longest:
            return gather(data[:longest])
        if sync_grads:
            raise ValueError(
                "all_gather cannot pass gradients through lists of unequal length. Concatenate them first."
            )
        tail = self.world.channel.broadcast("gathering a list", data[shortest:], -neg_source)
        gathered, self._is_padding = gather(data[:longest]), True
        try:
            return gathered + gather(tail[len(data) - shortest :])
        finally:
            self._is_padding = False

    def gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        """Return every rank's tensor, such that ``flatten(0, 1)`` gives all rows in the order of the global batch.

        Tensors of one shape are stacked, as under "ddp". Others are concatenated, under a first dimension of size 1.
        """
        own = None if self._is_padding or self.borrowed() else (tuple(tensor.shape), tensor.dtype)
        everyone = self.world.channel.exchange("gathering a tensor", own)
        shapes = [each[0] for each in everyone if each]
        filled = [each for each in everyone if each and 0 not in each[0]] or [each for each in everyone if each]
        if len({(shape[1:], len(shape), dtype.is_floating_point or dtype) for shape, dtype in filled}) != 1:
            raise ValueError(
                f"all_gather was given {', '.join(f'{dtype} of shape {shape}' for shape, dtype in filled)}. Only "
                "the first dimension may differ between ranks, so pad the others to one size."
            )
        lengths = [torch.Size(each[0]).numel() if each else 0 for each in everyone]
        # Under mixed precision, each rank computes in the float that suits its device.
        rank, shape, dtype = self.world.rank, filled[0][0], reduce(torch.promote_types, [each[1] for each in filled])
        wire_dtype = torch.int32 if dtype in (torch.bool, torch.int16) else dtype
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            flat = tensor.reshape(-1)[: lengths[rank]].to(self.world.device, wire_dtype)
            padded = torch.cat([flat.new_zeros(sum(lengths[:rank])), flat, flat.new_zeros(sum(lengths[rank + 1 :]))])
            joined = self.sum(padded).to(tensor.device, dtype)
            if len(set(shapes)) == 1:
                return joined.view(len(shapes), *shape)
            return joined.view(1, sum(each[0] for each in shapes if each and 0 not in each), *shape[1:])


def _sum(tensor: Tensor, world: World, borrowed: bool) -> Tensor:
    total: Tensor = _AllReduceSum.apply(tensor, world, borrowed)  # type: ignore[no-untyped-call]
    return total


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World, borrowed: bool) -> Tensor:
        ctx.world, ctx.borrowed = world, borrowed
        total = tensor.clone(memory_format=torch.contiguous_format)
        with world.guard.strategy_collective():
            world.finish(dist.all_reduce(total, async_op=True).wait)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # These zeros stay in the graph. A product with zero would let a borrowed sample's NaN through.
        own = gradient[:0].sum() + torch.zeros_like(gradient) if ctx.borrowed else gradient
        return _sum(own, ctx.world, False), None, None
