"""Map-style loaders: each rank loads only its slice of the global order."""

import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.data import default_collate
from typing_extensions import override

from lightning_hetero.data.batches import surviving
from lightning_hetero.data.feed import Feed, Seeded, foreign_iteration, prefetch_depth, seeds_are_ours
from lightning_hetero.data.loaders import Kind, altered
from lightning_hetero.data.order import Order
from lightning_hetero.data.piece import Piece, own_part
from lightning_hetero.devices.rng import derive_seed


class IndexedFeed(Feed):
    @override
    def _pieces(self, seed: int) -> Iterator[Piece]:
        cursor = self.cursor
        lead = max(cursor.channel.exchange("starting a pass over the data", prefetch_depth(self.loader)))
        order = Order(self.loader.batch_sampler, cursor.channel, seed, lead, cursor.limit)
        position = 0
        order.reach(position)
        while cursor.skipping:
            if (indices := order.batch(position)) is None:
                return
            yield Piece(None, 0, (len(indices),), digest=_digest(indices))
            position += 1
            order.reach(position)

        # Workers fetch ahead, so the split of each batch is noted as it is asked for.
        asked: deque[tuple[list[Any], tuple[int, ...]]] = deque()
        first, first_step = position, cursor.step
        reseeding = self.loader.num_workers and seeds_are_ours(self.loader)

        def requests() -> Iterator[list[Any]]:
            for ahead in count():
                if (indices := order.batch(first + ahead)) is None:
                    return
                sizes = cursor.split(first_step + ahead, len(indices))
                asked.append((indices, sizes))
                own = own_part(indices, sizes, self._rank, cursor.minimum)
                yield Seeded(own, derive_seed(seed, self._rank, first + ahead)) if reseeding else own

        for batch in self._load(requests, derive_seed(seed, self._rank)):
            if not asked:
                raise foreign_iteration(self.loader)
            piece = self._piece(batch, *asked.popleft())
            position += 1
            piece.final = order.batch(position) is None
            yield piece
            order.reach(position)
        if order.batch(position) is not None:
            raise foreign_iteration(self.loader)

    def _piece(self, batch: Any, indices: list[Any], sizes: tuple[int, ...]) -> Piece:
        own = own_part(indices, sizes, self._rank, self.cursor.minimum)
        kept = len(own) if self._current().collate_fn is default_collate else surviving(batch, len(own))
        if not kept:
            batch = self._load_now(indices)
        return Piece(
            batch,
            kept if sizes[self._rank] else 0,
            sizes,
            full=len(indices) == self.source.total or self.source.kind is Kind.BATCH_SAMPLER,
            digest=_digest(indices),
            indices=own,
            recut=partial(self._recut, indices),
        )

    def _recut(self, indices: list[Any], sizes: tuple[int, ...]) -> Piece:
        batch = self._load_now(own_part(indices, sizes, self._rank, self.cursor.minimum))
        piece = self._piece(batch, indices, sizes)
        piece.full = False
        return piece

    def _load_now(self, indices: list[Any]) -> Any:
        settings = {"num_workers": 0, "timeout": 0, "_iterator": None, "generator": torch.Generator()}
        return next(iter(altered(self._current(), batch_sampler=[indices], **settings)))


def _digest(indices: list[Any]) -> int:
    return zlib.crc32(repr(indices[:8]).encode())
