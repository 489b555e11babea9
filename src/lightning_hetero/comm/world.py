"""The ranks of one run, and the groups that connect them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_hetero.comm.channel import Channel

BACKENDS = ("gloo", "nccl")


def choose_backend(requested: str | None, devices: list[torch.device]) -> str:
    """NCCL where every rank has a CUDA device to itself, and otherwise Gloo."""
    nccl_fits = all(device.type == "cuda" for device in devices) and len(set(devices)) == len(devices)
    if requested == "nccl" and not nccl_fits:
        raise ValueError(
            f"process_group_backend='nccl' needs a CUDA device for each rank, but the ranks are on "
            f"{', '.join(map(str, devices))}. Leave it unset, or pass 'gloo'."
        )
    return requested or ("nccl" if nccl_fits and dist.is_nccl_available() else "gloo")


class World:
    """Everything that a run sends travels here, apart from the default group that users' code uses.

    Made and closed on all ranks together.

    Args:
        waiting: Entered while this rank waits for others.
    """

    def __init__(
        self, device: torch.device, timeout: timedelta, waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = device
        self.waiting = waiting
        self._groups: list[dist.ProcessGroup] = []
        if self.size > 1:
            # The channel keeps the time limit itself, and names what it was waiting for.
            self._groups = [
                dist.new_group(backend="gloo", timeout=2 * timeout + timedelta(minutes=1)),
                dist.new_group(timeout=timeout + timedelta(seconds=10)),
            ]
        self.channel = Channel(self._groups[0] if self._groups else None, timeout, waiting)

    def start_sum(self, tensor: torch.Tensor) -> dist.Work:
        """Start summing ``tensor`` over the ranks, in place. All ranks start sums in the same order."""
        work: dist.Work = dist.all_reduce(tensor, group=self._groups[1], async_op=True)
        return work

    def finish(self, work: dist.Work) -> None:
        with self.waiting():
            work.wait()
            # NCCL's wait only orders streams. Left queued, the transfer would be timed as work.
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()

    def copy_from(self, source: int, tensors: list[torch.Tensor]) -> None:
        """Overwrite ``tensors`` with those of rank ``source``. Blocks."""
        if self.size == 1:
            return
        for tensor in tensors:
            if tensor.numel():
                # As bytes, since the backends do not know every dtype.
                flat = tensor.detach().to(self.device).reshape(-1).clone(memory_format=torch.contiguous_format)
                self.finish(dist.broadcast(flat.view(torch.uint8), source, self._groups[1], async_op=True))
                tensor.data.copy_(flat.view(tensor.shape))

    def close(self) -> None:
        self.channel.close()
        while self._groups:
            dist.destroy_process_group(self._groups.pop())
