"""The "bridge" backend of `torch.distributed`, which connects any devices and systems. See `docs/bridge.md`."""

from datetime import timedelta

import torch.distributed as dist

from lightning_hetero.comm.bridge.group import BridgeProcessGroup
from lightning_hetero.comm.bridge.handshake import connect_mesh

__all__ = ["BridgeProcessGroup"]


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> BridgeProcessGroup:
    return BridgeProcessGroup(connect_mesh(store, rank, size, timeout.total_seconds()))


# Only the CPU is named, so that the bridge does not become torch's default for a device that has none.
dist.Backend.register_backend("bridge", _create, devices=["cpu"])
