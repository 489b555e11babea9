"""The CPU as a `Device`, with tuning of glibc's allocator."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from typing_extensions import override

from lightning_hetero.devices.base import Device

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_HEAP_GROWTH = 64 << 20
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Cpu(Device):
    backends = ("gloo", "bridge")
    relative_speed = 0.02
    _heap_end: int | None = None
    _freed = 0

    @classmethod
    @override
    def count(cls) -> int:
        return 1

    @override
    def read_later(self, scalar: torch.Tensor) -> Callable[[], float]:
        value = scalar.item()
        return lambda: value

    @override
    def prepare(self) -> None:
        keep_freed_memory()

    @override
    def release(self) -> None:
        if libc := _glibc():
            libc.malloc_trim(0)

    @override
    def before_backward(self) -> None:
        """Return free pages to the kernel whenever the heap has grown by `_MAX_HEAP_GROWTH`.

        glibc 2.36 often cannot fit an aligned block into the hole of an equal one, and grows the heap instead. At this
        point the last step's gradients are such holes.
        """
        if libc := _glibc():
            end = libc.sbrk(0)
            if self._heap_end is None:
                self._heap_end = end
            elif end > self._heap_end + _MAX_HEAP_GROWTH:
                self._heap_end = end
                self.release()

    @override
    def after_freeing(self, size: int) -> None:
        # The next gradients would not fill these holes, for the reason that `before_backward` gives.
        self._freed += size
        if self._freed >= _MAX_HEAP_GROWTH:
            self._freed = 0
            self.release()

    @override
    def stats(self) -> dict[str, Any]:
        return {
            "cpu_vm_percent": psutil.virtual_memory().percent,
            "cpu_percent": psutil.cpu_percent(),
            "cpu_swap_percent": psutil.swap_memory().percent,
        }

    @override
    def memory(self) -> int:
        return psutil.Process().memory_info().rss

    @override
    def free_memory(self) -> int:
        return self.available_memory()

    @override
    def allocated_memory(self) -> int:
        self.release()
        return self.memory()

    @override
    def available_memory(self, sharers: int = 1) -> int:
        return min([min([psutil.virtual_memory().available, *_room_in_cgroups()]) // sharers, *_room_under_ulimit()])

    @override
    def has(self, dtype: torch.dtype) -> bool:
        return True

    @override
    def is_fast_in(self, dtype: torch.dtype) -> bool:
        if dtype != torch.bfloat16:
            return False
        if platform.machine() == "aarch64":
            return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the kernel, only to fault them in again next step.

    The setting lasts for the life of the process, since glibc cannot undo it. Thresholds that the user
    set in the environment are left alone.
    """
    chosen = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if not (libc := _glibc()) or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that every glibc accepts.


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each cgroup's limit. The page cache counts as free: it is dropped before a kill."""
    with suppress(OSError):
        own = Path(_OWN_CGROUP.read_text().rpartition("0::/")[2].strip())
        for folder in (_CGROUPS / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):
                limit = int((folder / "memory.max").read_text())
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - int(used["anon"]) - int(used["shmem"])


def _room_under_ulimit() -> Iterator[int]:
    """Yield the bytes left under ``ulimit -v`` and ``ulimit -d``, which only Linux enforces."""
    if sys.platform == "linux":
        process = psutil.Process()
        for kind, name in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), name)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    return libc
