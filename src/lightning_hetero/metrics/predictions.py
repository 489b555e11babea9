"""Putting every rank's predictions back in the order of the data."""

from collections import defaultdict
from typing import Any

from lightning_hetero.comm.channel import Channel


class PredictionGatherer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._steps: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def note(self, loader_idx: int, batch_idx: int, number: int) -> None:
        """Note that this rank has an output for the loader batch of this ``number`` in this step."""
        self._steps[loader_idx].append((batch_idx, number))

    def gather(self, loader_idx: int, own: list[Any]) -> list[Any]:
        """All ranks' outputs for a loader, in the order of the data. Called on all ranks."""
        numbered = list(zip(self._steps[loader_idx], own, strict=True))
        everyone = self._channel.exchange("gathering predictions", numbered)
        return [
            output for _, output in sorted((item for items in everyone for item in items), key=lambda item: item[0])
        ]
