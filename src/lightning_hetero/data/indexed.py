"""The feed for map-style loaders, in which each rank loads only its own rows of each global batch."""

import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from typing_extensions import override

from lightning_hetero.data.feed import Feed, custom_iteration_error, prefetch_depth
from lightning_hetero.data.fetched import FetchedBatch
from lightning_hetero.data.loaders import LoaderKind
from lightning_hetero.data.order import GlobalOrder
from lightning_hetero.data.samples import IndexedSamples
from lightning_hetero.devices.rng import derive_seed


class IndexedFeed(Feed):
    @override
    def _fetch(self, seed: int) -> Iterator[FetchedBatch]:
        cursor = self.cursor
        lookahead = max(cursor.channel.exchange("starting a pass over the data", prefetch_depth(self.loader)))
        order = GlobalOrder(self.loader.batch_sampler, cursor.channel, seed, lookahead, cursor.limit)
        position = 0
        order.advance_to(position)
        padding = order.batch(position) or []
        while cursor.skipping:
            if (indices := order.batch(position)) is None:
                return
            yield FetchedBatch(len(indices), digest=_digest(indices))
            position += 1
            order.advance_to(position)

        first, first_step = position, cursor.position

        def jobs() -> Iterator[tuple[FetchedBatch, IndexedSamples, list[range], int]]:
            for ahead in count():
                if (indices := order.batch(first + ahead)) is None:
                    return
                own = cursor.portions(self._group_index, first_step + ahead, len(indices))[self._rank]
                samples = IndexedSamples(self._current_loader, indices, padding, self.source.is_unbatched)
                full = len(indices) == self.source.total or self.source.kind is LoaderKind.BATCH_SAMPLER
                fetched = FetchedBatch(len(indices), samples, full=full, digest=_digest(indices))
                wanted = [rows[self._group_index] for rows in cursor.wanted(own)]
                yield fetched, samples, wanted, derive_seed(seed, self._rank, first + ahead)

        for fetched in self._prefetch(jobs, derive_seed(seed, self._rank)):
            position += 1
            fetched.final = order.batch(position) is None
            yield fetched
            order.advance_to(position)
        if order.batch(position) is not None:
            raise custom_iteration_error(self.loader)


def _digest(indices: list[Any]) -> int:
    return zlib.crc32(repr(indices[:8]).encode())
