"""The errors that a rank sees when another rank fails or disagrees with it."""

import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout, RankFailure


class PeerLost(dist.DistError):
    """The connection to another rank has ended."""


class ProtocolError(RuntimeError):
    """Another rank sent a message that this rank did not expect."""


class OutOfStep(RuntimeError):
    """The ranks have called different exchanges. All of them raise this error, and the channel stays usable."""


class Regrouped(BaseException):
    """Ranks were lost, the others have formed a new group, and the uncommitted work must be done again.

    This is a ``BaseException`` because it passes through users' code, which may catch any ``Exception``.
    """


def lost_contact(error: BaseException) -> bool:
    """Return whether ``error`` is what a rank sees when another has died or is stuck."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/" in str(error)
    return from_gloo or isinstance(error, PeerTimeout | dist.DistError)


def is_secondary(error: BaseException) -> bool:
    """Return whether ``error`` is only a consequence of a failure on another rank."""
    return isinstance(error, RankFailure) or lost_contact(error)
