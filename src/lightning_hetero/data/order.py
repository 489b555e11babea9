"""The order of samples in one pass over a map-style loader, which rank 0 draws and broadcasts."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning_hetero.comm.channel import Channel, PendingExchange
from lightning_hetero.devices.rng import PrivateRandomness

_CHUNK = 256
_PURPOSE = "drawing the order of samples"


class GlobalOrder:
    """The indices of each global batch, broadcast in chunks ahead of their use.

    Only rank 0's draw is used, however the sampler gets its randomness. The global generators are swapped for private
    ones during the draw, which makes it repeatable on resume. If the run can survive the loss of rank 0, the other
    ranks draw too, so that their samplers advance as far as rank 0's.
    """

    def __init__(
        self, batch_sampler: Iterable[Any], channel: Channel, seed: int, lookahead: int, limit: int | None
    ) -> None:
        self._channel = channel
        self._randomness = PrivateRandomness(seed)
        self._source = islice(_batches(batch_sampler), limit)
        self._lookahead = max(_CHUNK, 2 * lookahead)
        self._batches: dict[int, list[Any]] = {}
        self._drawn = 0
        self._ended = False
        self._posted: tuple[list[list[Any]], PendingExchange[list[list[list[Any]]]]] | None = None

    def advance_to(self, position: int) -> None:
        """Advance to the batch at ``position``. All ranks call this together, and it may block for the next chunk."""
        self._batches.pop(position - 1, None)
        while not self._ended and self._drawn < position + 2 * self._lookahead:
            if self._posted is None:
                own = self._draw()
                self._posted = (own, self._channel.post(_PURPOSE, [] if self._channel.rank else [own]))
            # A chunk is sent long before it is needed, so that a local step does not wait for it.
            if self._drawn >= position + self._lookahead:
                return
            (own, pending), self._posted = self._posted, None
            sent = [each for chunks in pending.result() for each in chunks]
            chunk = sent[0] if sent else self._channel.broadcast(_PURPOSE, own)
            self._batches.update(enumerate(chunk, self._drawn))
            self._drawn += len(chunk)
            self._ended = len(chunk) < _CHUNK

    def batch(self, position: int) -> list[Any] | None:
        """Return the indices of the batch at ``position``, or ``None`` past the end."""
        if position >= self._drawn and not self._ended:
            raise RuntimeError(
                f"The loader reads more than {self._lookahead} batches ahead, so its batches cannot follow the "
                "plan. Prefetch less, or pass Trainer(use_distributed_sampler=False)."
            )
        return self._batches.get(position)

    def _draw(self) -> list[list[Any]]:
        if self._channel.rank and not self._channel.on_failure:
            return []
        with self._randomness.in_use():
            return list(islice(self._source, _CHUNK))


def _batches(batch_sampler: Iterable[Any]) -> Iterator[list[Any]]:
    # Being a generator, this leaves the sampler untouched until the first draw.
    for batch in batch_sampler:
        if indices := batch.tolist() if hasattr(batch, "tolist") else list(batch):
            yield indices
