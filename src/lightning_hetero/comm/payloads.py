"""Sending a large pickled value from rank 0 to some ranks, in chunks."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from lightning_hetero.base.serialization import Payload, PayloadReader, as_tensor
from lightning_hetero.comm.world import World


def send_payload(world: World, targets: Sequence[int], pack: Callable[[], Payload]) -> Payload | None:
    """Return on the ``targets`` what ``pack`` returns on rank 0. All ranks call this, and it blocks those involved."""
    if (group := world.new_subgroup([0, *targets])) is None:
        return None
    received = None
    if world.rank == 0:
        for chunk in pack().chunks():
            dist.broadcast(torch.tensor([len(chunk)], device="cpu"), 0, group)
            dist.broadcast(as_tensor(chunk), 0, group)
    else:
        received = next(filter(None, map(PayloadReader().feed, _receive_chunks(group))))
    dist.barrier(group)
    dist.destroy_process_group(group)
    return received


def _receive_chunks(group: dist.ProcessGroup) -> Iterator[bytes]:
    while True:
        dist.broadcast(length := torch.zeros(1, dtype=torch.int64, device="cpu"), 0, group)
        dist.broadcast(chunk := torch.empty(int(length), dtype=torch.uint8, device="cpu"), 0, group)
        yield chunk.numpy().tobytes()
