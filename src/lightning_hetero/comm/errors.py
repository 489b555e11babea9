"""What a rank sees when the others fail it."""

import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout, RankFailure


class PeerLost(dist.DistError):
    """The connection to another rank has ended."""


class ProtocolError(RuntimeError):
    """Another rank sent something other than what was due."""


class OutOfStep(RuntimeError):
    """The ranks have come to different exchanges. Each of them raises it, and they can go on to another."""


class Regrouped(BaseException):
    """Ranks were lost, the others have formed a new group, and the work in flight must be done again.

    It passes through users' code, which may catch any ``Exception``.
    """


def lost_contact(error: BaseException) -> bool:
    """Whether ``error`` is what a rank sees when another has died or is stuck."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/" in str(error)
    return from_gloo or isinstance(error, PeerTimeout | dist.DistError)


def is_echo(error: BaseException) -> bool:
    """Whether ``error`` only follows from something that happened on another rank."""
    return isinstance(error, RankFailure) or lost_contact(error)
