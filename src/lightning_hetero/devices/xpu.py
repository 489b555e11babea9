"""Intel GPUs."""

import torch
from typing_extensions import override

from lightning_hetero.devices.streamed import StreamDevice


class Xpu(StreamDevice):
    relative_speed = 0.5

    @classmethod
    @override
    def count(cls) -> int:
        return torch.xpu.device_count()

    @property
    def has_scaler_kernels(self) -> bool:  # type: ignore[override]
        # torch's scaler inverts its scale in float64.
        return self.has(torch.float64)

    @override
    def has(self, dtype: torch.dtype) -> bool:
        return dtype not in (torch.float64, torch.complex128) or torch.xpu.get_device_properties(self.device).has_fp64

    @override
    def is_fast_in(self, dtype: torch.dtype) -> bool:
        properties = torch.xpu.get_device_properties(self.device)
        return bool(properties.has_bfloat16_conversions if dtype == torch.bfloat16 else properties.has_fp16)
