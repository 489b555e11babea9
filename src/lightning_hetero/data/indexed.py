"""Map-style loaders: each rank loads only its rows of the global order."""

import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from typing_extensions import override

from lightning_hetero.data.feed import Feed, foreign_iteration, prefetch_depth
from lightning_hetero.data.fetched import FetchedBatch
from lightning_hetero.data.loaders import LoaderKind
from lightning_hetero.data.order import GlobalOrder
from lightning_hetero.data.samples import IndexedSamples
from lightning_hetero.devices.rng import derive_seed


class IndexedFeed(Feed):
    @override
    def _pieces(self, seed: int) -> Iterator[FetchedBatch]:
        cursor = self.cursor
        lead = max(cursor.channel.exchange("starting a pass over the data", prefetch_depth(self.loader)))
        order = GlobalOrder(self.loader.batch_sampler, cursor.channel, seed, lead, cursor.limit)
        position = 0
        order.reach(position)
        filler = order.batch(position) or []
        while cursor.skipping:
            if (indices := order.batch(position)) is None:
                return
            yield FetchedBatch(len(indices), digest=_digest(indices))
            position += 1
            order.reach(position)

        first, first_step = position, cursor.position

        def jobs() -> Iterator[tuple[FetchedBatch, IndexedSamples, list[range], int]]:
            for ahead in count():
                if (indices := order.batch(first + ahead)) is None:
                    return
                own = cursor.portions(self._slot, first_step + ahead, len(indices))[self._rank]
                samples = IndexedSamples(self._current, indices, filler, self.source.is_unbatched)
                full = len(indices) == self.source.total or self.source.kind is LoaderKind.BATCH_SAMPLER
                piece = FetchedBatch(len(indices), samples, full=full, digest=_digest(indices))
                wanted = [rows[self._slot] for rows in cursor.wanted(own)]
                yield piece, samples, wanted, derive_seed(seed, self._rank, first + ahead)

        for piece in self._prefetched(jobs, derive_seed(seed, self._rank)):
            position += 1
            piece.final = order.batch(position) is None
            yield piece
            order.reach(position)
        if order.batch(position) is not None:
            raise foreign_iteration(self.loader)


def _digest(indices: list[Any]) -> int:
    return zlib.crc32(repr(indices[:8]).encode())
