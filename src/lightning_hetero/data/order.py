"""The global order of one pass over a map-style loader: drawn on rank 0, known to all."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning_hetero.comm.channel import Channel
from lightning_hetero.devices.rng import PrivateRandomness

_CHUNK = 256


class GlobalOrder:
    """Global batches of indices, sent ahead in chunks.

    Only rank 0's draw counts, however the sampler gets its randomness. The global generators are swapped
    for private ones meanwhile, which makes the draw repeatable on resume. Where rank 0 may be lost, the other
    ranks draw too, so that their samplers stay as far on as its.
    """

    def __init__(self, batch_sampler: Iterable[Any], channel: Channel, seed: int, lead: int, limit: int | None) -> None:
        self._channel = channel
        self._randomness = PrivateRandomness(seed)
        self._source = islice(_batches(batch_sampler), limit)
        self._lead = max(_CHUNK, 2 * lead)
        self._batches: dict[int, list[Any]] = {}
        self._drawn = 0
        self._ended = False

    def reach(self, position: int) -> None:
        """Move on to the batch at ``position``. All ranks call this together, and it may block."""
        self._batches.pop(position - 1, None)
        while not self._ended and self._drawn < position + self._lead:
            chunk = self._channel.broadcast("drawing the order of samples", self._draw())
            self._batches.update(enumerate(chunk, self._drawn))
            self._drawn += len(chunk)
            self._ended = len(chunk) < _CHUNK

    def batch(self, position: int) -> list[Any] | None:
        """The indices at ``position``, or ``None`` past the end."""
        if position >= self._drawn and not self._ended:
            raise RuntimeError(
                f"The loader reads more than {self._lead} batches ahead, so its batches cannot follow the "
                "plan. Prefetch less, or pass Trainer(use_distributed_sampler=False)."
            )
        return self._batches.get(position)

    def _draw(self) -> list[list[Any]]:
        if self._channel.rank and not self._channel.mend:
            return []
        with self._randomness.in_use():
            return list(islice(self._source, _CHUNK))


def _batches(batch_sampler: Iterable[Any]) -> Iterator[list[Any]]:
    # As a generator, it leaves the sampler untouched until the first draw.
    for batch in batch_sampler:
        if indices := batch.tolist() if hasattr(batch, "tolist") else list(batch):
            yield indices
