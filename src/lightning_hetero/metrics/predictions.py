"""Gathering of every rank's predictions, in the order of the data."""

from collections import defaultdict
from typing import Any

from lightning_hetero.comm.channel import Channel


class PredictionGatherer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._steps: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def note(self, loader_idx: int, batch_idx: int, number: int) -> None:
        """Record that this rank's next output is for loader batch ``number`` of the global batch ``batch_idx``."""
        self._steps[loader_idx].append((batch_idx, number))

    def gather(self, loader_idx: int, own: list[Any]) -> list[Any]:
        """Return all ranks' outputs for a loader, in data order. Every rank calls this, and waits for all others."""
        numbered = list(zip(self._steps[loader_idx], own, strict=True))
        everyone = self._channel.exchange("gathering predictions", numbered)
        return [
            output for _, output in sorted((item for items in everyone for item in items), key=lambda item: item[0])
        ]
