"""Staging of tensors as bytes in host memory, whatever their device and memory layout."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_hetero.comm.bridge.mesh import Bytes
from lightning_hetero.devices import device_for


class BufferPool:
    """A pool of host buffers that collectives reuse. It holds no more of them than were ever in use at once."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._lock = threading.Lock()

    def acquire(self, size: int, pinned: bool) -> Tensor:
        with self._lock:
            self._free.sort(key=len)
            for index, buffer in enumerate(self._free):
                # A copy into unpinned memory would make the host wait for all of the device's queue.
                if len(buffer) >= size and (not pinned or buffer.is_pinned()):
                    return self._free.pop(index)
            del self._free[-1:]
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def release(self, buffer: Tensor) -> None:
        with self._lock:
            self._free.append(buffer)


class StagedTensors:
    """Moves the tensors of one collective to host memory, and its results back.

    Only the threads that start and finish the collective touch a device. The group's background thread never does,
    because MPS cannot be driven from two threads.
    """

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._buffers: list[Tensor] = []
        self._copy_waits: list[Callable[[], None]] = []
        self._results: list[tuple[Tensor, Tensor]] = []

    def bytes_of(self, tensor: Tensor, *, read: bool = True, write: bool = False) -> Bytes:
        """Return the memory of a contiguous CPU tensor, or a host buffer in place of any other tensor.

        With ``read`` the tensor is copied to that buffer, and with ``write`` `finish` copies the buffer back.
        """
        if tensor.layout != torch.strided:
            raise ValueError("The bridge carries dense tensors only. Call `to_dense()` first.")
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        device = device_for(tensor.device)
        with torch.inference_mode():
            self._buffers.append(self._pool.acquire(max(tensor.nbytes, 1), device.pins_memory))
            raw = self._buffers[-1][: tensor.nbytes]
            host = raw.view(tensor.dtype).view(tensor.shape)
            if read:
                self._copy_waits.append(device.copy_to_host(tensor, host))
        if write:
            self._results.append((tensor, host))
        return raw.numpy()

    def wait_for_inputs(self) -> None:
        """Block until the copies to the host have finished."""
        for wait in self._copy_waits:
            wait()

    def finish(self) -> None:
        """Copy the results back. The copies block, since the next collective may write to their buffers at once."""
        while self._results:
            tensor, host = self._results.pop()
            with torch.inference_mode():
                tensor.copy_(host)
        while self._buffers:
            self._pool.release(self._buffers.pop())
