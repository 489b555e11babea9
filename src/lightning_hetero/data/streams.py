"""IterableDatasets, whether every rank reads the same stream or its own shard."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _DatasetKind
from typing_extensions import override

from lightning_hetero.data.feed import Feed, foreign_iteration
from lightning_hetero.data.loaders import Kind, altered
from lightning_hetero.data.piece import Cursor, Piece
from lightning_hetero.data.reader import Reader, Reply, Request, unchanged
from lightning_hetero.data.unsliced import in_step


class StreamFeed(Feed):
    def __init__(self, loader: Any, cursor: Cursor, number: int, *, alone: bool) -> None:
        super().__init__(loader, cursor, number)
        self._shared = self.source.kind is Kind.SHARED
        self._new_reader = partial(
            Reader, rank=self._rank, minimum=cursor.minimum, shared=self._shared, keep_samples=not alone
        )
        self._reader = self._new_reader(loader)
        self._turn = 0

    @override
    def _pieces(self, seed: int) -> Iterator[Piece]:
        if self._shared:
            return self._agreed(self._replies(seed))
        replies = self._replies(seed)
        pieces = (Piece(reply.batch, reply.kept, reply.sizes, full=self._is_full(reply)) for reply in replies)
        return in_step(pieces, self.cursor.channel)

    def _is_full(self, reply: Reply) -> bool:
        return sum(reply.sizes) == self.source.total and (self._shared or reply.kept == reply.sizes[self._rank])

    def _agreed(self, replies: Iterator[Reply]) -> Iterator[Piece]:
        """Check every global batch with the other ranks before anything is done with it."""
        while True:
            reply = next(replies, None)
            seen = self.cursor.channel.exchange("reading a stream", reply and (reply.sizes, reply.digest))
            if odd := [rank for rank, other in enumerate(seen) if other != seen[0]]:
                raise ValueError(
                    f"Ranks 0 and {odd[0]} read different samples from {type(self.loader.dataset).__name__}. "
                    "If it divides itself between ranks, pass HeteroStrategy(stream='sharded'). Otherwise "
                    "make it yield the same samples in the same order on every rank."
                )
            if reply is None:
                return
            yield self._piece(reply)

    def _piece(self, reply: Reply) -> Piece:
        recut = partial(self._recut, reply.samples) if reply.samples else None
        return Piece(reply.batch, reply.kept, reply.sizes, self._is_full(reply), reply.digest, recut=recut)

    def _recut(self, samples: list[Any], sizes: tuple[int, ...]) -> Piece:
        piece = self._piece(self._reader.cut(samples, sizes))
        piece.full = False
        return piece

    def _replies(self, seed: int) -> Iterator[Reply]:
        """The stream's replies, with batches as a DataLoader subclass's own ``__iter__`` leaves them."""
        original = self.source.original
        if type(original).__iter__ is DataLoader.__iter__ or hasattr(original, "load_state_dict"):
            yield from self._read(seed)
            return
        read: deque[Reply] = deque()

        def batches() -> Iterator[Any]:
            for reply in self._read(seed):
                read.append(reply)
                yield reply.batch

        for batch in altered(original, _get_iterator=batches, persistent_workers=False):
            if not read:
                raise foreign_iteration(original)
            yield read.popleft()._replace(batch=batch)
        if read:
            raise foreign_iteration(original)

    def _read(self, seed: int) -> Iterator[Reply]:
        cursor = self.cursor
        if not self._workers_persist():
            self._reader = self._new_reader(self._current())
        self._turn += 1
        turn, unanswered = self._turn, 0

        def requests() -> Iterator[Request]:
            nonlocal unanswered
            while True:
                sizes = cursor.split(cursor.step + unanswered, self.source.total)
                unanswered += 1
                yield Request(turn, seed, sizes)

        changes = {
            "dataset": self._reader,
            "_dataset_kind": _DatasetKind.Map,
            "collate_fn": unchanged,
            "worker_init_fn": self._reader.init_worker,
        }
        dry = 0
        for reply in self._load(requests, seed, plain=True, **changes):
            unanswered -= 1
            dry = 0 if reply.sizes else dry + 1
            if reply.sizes:
                yield reply
            elif dry >= self.loader.num_workers:
                return
