"""The "bridge" backend of `torch.distributed`, which joins any devices and systems. See `docs/bridge.md`."""

from datetime import timedelta

import torch.distributed as dist

from lightning_hetero.comm.bridge.group import Bridge
from lightning_hetero.comm.bridge.meeting import ADDRESS, TOKEN, is_encryption_disabled, meet, route_to, token

__all__ = ["ADDRESS", "TOKEN", "Bridge", "is_encryption_disabled", "route_to", "token"]


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Bridge:
    return Bridge(meet(store, rank, size, timeout.total_seconds()))


# Only the CPU is named, so that the bridge does not become torch's default for a device that has none.
dist.Backend.register_backend("bridge", _create, devices=["cpu"])
