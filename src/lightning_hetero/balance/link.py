"""What a busy link does to the ranks' finish."""

from collections.abc import Sequence


def lateness(working: Sequence[float], sending: Sequence[float], stalled: float) -> list[float]:
    """Each rank's working time, less the part that holds up nobody.

    A sum starts when the last rank has its first gradients. While the link is the bottleneck, a rank whose backward
    is longer may therefore finish later: the link is still busy with what it has sent.

    Args:
        sending: For each rank, the seconds from its first gradients to its last.
        stalled: The seconds for which all ranks waited for the link.
    """
    shortest = min(sending)
    return [seconds - min(span - shortest, stalled) for seconds, span in zip(working, sending, strict=True)]
