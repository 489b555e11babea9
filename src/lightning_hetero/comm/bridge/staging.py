"""Tensors as bytes in host memory, wherever they live and however they are laid out."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_hetero.comm.bridge.mesh import Bytes
from lightning_hetero.devices import device_for


class BufferPool:
    """Host buffers, reused from one collective to the next. It holds no more than were ever in use at once."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._lock = threading.Lock()

    def take(self, size: int, pinned: bool) -> Tensor:
        with self._lock:
            self._free.sort(key=len)
            for index, buffer in enumerate(self._free):
                # A copy into unpinned memory would make the host wait for all of the device's queue.
                if len(buffer) >= size and (not pinned or buffer.is_pinned()):
                    return self._free.pop(index)
            del self._free[-1:]
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def give_back(self, buffer: Tensor) -> None:
        with self._lock:
            self._free.append(buffer)


class StagedTensors:
    """The tensors of one collective.

    A device is touched only by the threads that start and finish the collective, and never by the
    group's own, because MPS cannot be driven from two threads.
    """

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._buffers: list[Tensor] = []
        self._arrivals: list[Callable[[], None]] = []
        self._results: list[tuple[Tensor, Tensor]] = []

    def bytes_of(self, tensor: Tensor, *, read: bool = True, write: bool = False) -> Bytes:
        """The tensor's own memory if it is plain, and otherwise a buffer that stands for it."""
        if tensor.layout != torch.strided:
            raise ValueError("The bridge carries dense tensors only. Call `to_dense()` first.")
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        device = device_for(tensor.device)
        with torch.inference_mode():
            self._buffers.append(self._pool.take(max(tensor.nbytes, 1), device.pins_memory))
            raw = self._buffers[-1][: tensor.nbytes]
            host = raw.view(tensor.dtype).view(tensor.shape)
            if read:
                self._arrivals.append(device.copy_to_host(tensor, host))
        if write:
            self._results.append((tensor, host))
        return raw.numpy()

    def wait_for_inputs(self) -> None:
        for arrived in self._arrivals:
            arrived()

    def finish(self) -> None:
        """Copy the results back. The copies block, since the next collective may write to their buffers at once."""
        while self._results:
            tensor, host = self._results.pop()
            with torch.inference_mode():
                tensor.copy_(host)
        while self._buffers:
            self._pool.give_back(self._buffers.pop())
