"""Large sums and broadcasts between the CPU ranks of one Linux node, through shared memory.

Gloo sends them through the kernel's TCP stack, which takes several times the processor time of a copy. Overlapping that
with backward hides nothing, since both need the same cores. So here a collective runs when it is waited for.

A collective is a series of rounds. In each, a rank writes to its own buffer, passes a barrier, and reads the others'
buffers. Each rank has two buffers and uses them in turn, so it can write the next round while the last is being read.
"""

import ctypes
import mmap
import os
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor

from lightning_hetero.comm.errors import ProtocolError
from lightning_hetero.comm.loopback import Loopback

BUFFER_BYTES = 4 << 20
_CLOSE_ON_EXEC = 1


class SharedMemory:
    """Sums and broadcasts flat CPU tensors through shared buffers.

    All ranks start the same collectives in the same order. A collective runs only inside a wait function, which blocks
    until all ranks have reached it.

    Args:
        memories: Each rank's two buffers.
        barriers: Sockets that nothing else uses. Aborting them ends any wait.
    """

    def __init__(self, rank: int, memories: list[Tensor], barriers: Loopback) -> None:
        self._rank, self._memories, self._barriers = rank, memories, barriers
        self._peers = [each for each in range(len(memories)) if each != rank]
        self._queue: deque[Callable[[], None]] = deque()
        self._finished = self._rounds = 0

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Return a function that blocks and sums ``tensor`` in place, to the same bits on all ranks."""
        return self._start("summing", tensor, self._sum)

    def start_reduce(self, tensor: Tensor, target: int) -> Callable[[], None]:
        return self._start(f"summing on rank {target}", tensor, partial(self._reduce, target))

    def start_broadcast(self, tensor: Tensor, source: int) -> Callable[[], None]:
        return self._start(f"copying from rank {source}", tensor, partial(self._broadcast, source))

    def _start(self, purpose: str, tensor: Tensor, run: Callable[[str, Tensor], None]) -> Callable[[], None]:
        def run_in_chunks() -> None:
            for chunk in tensor.detach().split(BUFFER_BYTES // tensor.element_size()):
                run(f"{purpose} {tensor.numel()} elements of {tensor.dtype}", chunk)

        self._queue.append(run_in_chunks)
        return partial(self._finish, self._finished + len(self._queue))

    def _finish(self, count: int) -> None:
        """Run the first ``count`` collectives, so that the order is the same whichever one a rank waits for."""
        while self._finished < count:
            self._queue.popleft()()
            self._finished += 1

    def _sum(self, purpose: str, chunk: Tensor) -> None:
        """Have each rank sum one part of ``chunk``, and then copy the other ranks' parts."""
        rank, parts = self._rank, chunk.tensor_split(len(self._memories))
        buffers = [each.tensor_split(len(parts)) for each in self._next_buffers(chunk)]
        for peer in self._peers:
            buffers[rank][peer].copy_(parts[peer])
        self._barrier(purpose)
        for peer in self._peers:
            parts[rank].add_(buffers[peer][rank])
        sums = self._next_buffers(parts[0])
        sums[rank][: len(parts[rank])].copy_(parts[rank])
        self._barrier(purpose)
        for peer in self._peers:
            parts[peer].copy_(sums[peer][: len(parts[peer])])

    def _reduce(self, target: int, purpose: str, chunk: Tensor) -> None:
        buffers = self._next_buffers(chunk)
        if self._rank != target:
            buffers[self._rank].copy_(chunk)
        self._barrier(purpose)
        for peer in self._peers if self._rank == target else ():
            chunk.add_(buffers[peer])

    def _broadcast(self, source: int, purpose: str, chunk: Tensor) -> None:
        buffer = self._next_buffers(chunk)[source]
        if self._rank == source:
            buffer.copy_(chunk)
        self._barrier(purpose)
        if self._rank != source:
            chunk.copy_(buffer)

    def _next_buffers(self, like: Tensor) -> list[Tensor]:
        """Start a round, and return each rank's buffer for it, with the dtype and length of ``like``."""
        self._rounds += 1
        return [each[self._rounds % 2].view(like.dtype)[: len(like)] for each in self._memories]

    def _barrier(self, purpose: str) -> None:
        if len(purposes := set(self._barriers.post(purpose.encode())())) > 1:
            raise ProtocolError(f"The ranks are out of step: they are {b' and '.join(sorted(purposes)).decode()}.")


def connect(rank: int, barriers: Loopback) -> SharedMemory | None:
    """Map all ranks' buffers. All ranks call this, and it blocks until all have.

    Returns ``None`` on all ranks if one cannot make its memory or open another's, as off Linux or in two containers.
    """
    with ExitStack() as stack:
        name, path = f"hetero-{secrets.token_hex(16)}", ""
        # Unlike a file in /dev/shm, this is not limited to a container's 64 MB, and cannot outlive the ranks.
        # conda-forge's Python has no `os.memfd_create`.
        create = getattr(ctypes.CDLL(None), "memfd_create", None)
        if create and (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) >= 0:
            stack.callback(os.close, descriptor)
            with suppress(OSError):
                os.ftruncate(descriptor, 2 * BUFFER_BYTES)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
        everyone = barriers.post(f"{path} {name}".encode())()
        memories = [found for each in everyone if (found := _map(*each.decode().split(" "))) is not None]
        counts = barriers.post(str(len(memories)).encode())()
    return SharedMemory(rank, memories, barriers) if set(map(int, counts)) == {len(everyone)} else None


def _map(path: str, name: str) -> Tensor | None:
    with suppress(OSError):
        # In another container, that process ID is some other process's.
        if name in os.readlink(path):
            with open(path, "rb+") as file, torch.inference_mode(False):
                return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).view(2, BUFFER_BYTES)
    return None
