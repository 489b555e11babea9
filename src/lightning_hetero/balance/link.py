"""A correction to the ranks' working times for when the network link is the bottleneck."""

from collections.abc import Sequence


def effective_working_seconds(working: Sequence[float], sending: Sequence[float], stalled: float) -> list[float]:
    """Return each rank's working time, less the part that delays no other rank.

    An all-reduce starts when the last rank has its first gradients. While the link is the bottleneck, a rank whose
    backward is longer may therefore finish later: the link is still busy with what it has sent.

    Args:
        sending: For each rank, the seconds from its first gradients to its last.
        stalled: The seconds for which all ranks waited for the link.
    """
    shortest = min(sending)
    return [seconds - min(span - shortest, stalled) for seconds, span in zip(working, sending, strict=True)]
