"""NVIDIA GPUs, and AMD's under ROCm, which torch also calls "cuda"."""

import torch
from typing_extensions import override

from lightning_hetero.devices.streamed import Streamed


class Cuda(Streamed):
    backends = ("nccl", "gloo", "bridge")
    team_backend = "nccl"
    out_of_memory_phrases = (
        *Streamed.out_of_memory_phrases,
        "CUDA out of memory",
        "HIP out of memory",
        "error: out of memory",
        "_STATUS_ALLOC_FAILED",
    )

    @classmethod
    @override
    def count(cls) -> int:
        return torch.cuda.device_count()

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
