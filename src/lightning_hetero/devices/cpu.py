"""The CPU."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Cpu:
    kind = "cpu"

    def prepare(self) -> None:
        keep_freed_memory()

    def synchronize(self) -> None:
        """Nothing is queued."""

    def rng_state(self) -> None:
        return None

    def set_rng_state(self, state: torch.Tensor) -> None:
        raise TypeError("The CPU has no second generator.")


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
