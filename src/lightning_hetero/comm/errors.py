"""What a rank sees when the others fail it."""

import torch.distributed as dist


class PeerTimeout(TimeoutError):
    """Other ranks kept this one waiting for too long."""


class PeerLost(dist.DistError):
    """The connection to another rank has ended."""


class ProtocolError(RuntimeError):
    """Another rank sent something other than what was due."""
