"""NVIDIA GPUs, and AMD's under ROCm, which torch also calls "cuda"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from typing_extensions import override

from lightning_hetero.devices.streamed import StreamDevice


class Cuda(StreamDevice):
    backends = ("nccl", "gloo", "bridge")
    team_backend = "nccl"
    out_of_memory_phrases = (
        *StreamDevice.out_of_memory_phrases,
        "CUDA out of memory",
        "HIP out of memory",
        "error: out of memory",
        "_STATUS_ALLOC_FAILED",
    )

    @classmethod
    @override
    def count(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    @override
    def why_unusable(cls, index: int) -> str | None:
        try:
            gpu = torch.cuda.get_device_properties(index)
        except RuntimeError as error:
            # GPUs are counted even where the driver is too old for this torch.
            return str(error).partition("\n")[0].removesuffix(".")
        if not (built := torch.cuda.get_arch_list()):
            return None
        if torch.version.hip:
            own = gpu.gcnArchName.partition(":")[0]
            fits = any(each.partition(":")[0] == own or "generic" in each for each in built)
        else:
            own, capability = f"sm_{gpu.major}{gpu.minor}", (gpu.major, gpu.minor)
            # Machine code runs on later GPUs of its generation, and PTX on all later ones.
            fits = any(
                (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == gpu.major)
                for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built))
            )
        return None if fits else f"this torch has kernels for {', '.join(built)}, and none for its {gpu.name} ({own})"

    @override
    def prepare(self) -> None:
        if reason := self.why_unusable(self.device.index):
            raise ValueError(
                f"{self.device} cannot be used: {reason}. Leave it out of `devices`, or install another build of torch."
            )
        super().prepare()

    @override
    @contextmanager
    def memory_limit(self, limit: int) -> Iterator[None]:
        before, (_, total) = self._api.get_per_process_memory_fraction(self.device), self._api.mem_get_info(self.device)
        self._api.set_per_process_memory_fraction(min(limit / total, 1.0), self.device)
        try:
            yield
        finally:
            self._api.set_per_process_memory_fraction(before, self.device)

    @override
    def has(self, dtype: torch.dtype) -> bool:
        return True

    @override
    def is_fast_in(self, dtype: torch.dtype) -> bool:
        properties = torch.cuda.get_device_properties(self.device)
        if torch.version.hip:
            # The generations before MI100 and RDNA 3 emulate bfloat16.
            return dtype != torch.bfloat16 or not properties.gcnArchName.startswith(("gfx900", "gfx906", "gfx10"))
        return bool(properties.major >= (8 if dtype == torch.bfloat16 else 7))
