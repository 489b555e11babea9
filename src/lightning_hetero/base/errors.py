"""The errors that ranks and the control plane share."""


class RankFailure(RuntimeError):
    """Another rank failed, so this one cannot go on."""


class PeerTimeout(TimeoutError):
    """Other ranks kept this one waiting for too long."""
