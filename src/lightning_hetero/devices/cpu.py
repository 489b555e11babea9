"""The CPU."""

import ctypes
import os
import platform
from typing import Any

import psutil
import torch
from typing_extensions import override

from lightning_hetero.devices.base import Device

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Cpu(Device):
    backends = ("gloo", "bridge")

    @classmethod
    @override
    def count(cls) -> int:
        return 1

    @override
    def prepare(self) -> None:
        keep_freed_memory()

    @override
    def release(self) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    @override
    def stats(self) -> dict[str, Any]:
        return {
            "cpu_vm_percent": psutil.virtual_memory().percent,
            "cpu_percent": psutil.cpu_percent(),
            "cpu_swap_percent": psutil.swap_memory().percent,
        }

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
    if platform.libc_ver()[0] != "glibc" or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that every glibc accepts.
