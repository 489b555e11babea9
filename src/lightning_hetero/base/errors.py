"""The errors that ranks and the control plane share."""


class RankFailure(RuntimeError):
    """Raised when this rank cannot continue because another rank has failed."""


class PeerTimeout(TimeoutError):
    """Raised when this rank has waited too long for other ranks."""
