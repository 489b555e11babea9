"""IterableDatasets, whether every rank reads the same stream or its own shard."""

import pickle
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _DatasetKind
from typing_extensions import override

from lightning_hetero.data.contents import differences
from lightning_hetero.data.feed import Feed, foreign_iteration
from lightning_hetero.data.fetched import Cursor, FetchedBatch
from lightning_hetero.data.loaders import LoaderKind, altered
from lightning_hetero.data.reader import ReadRequest, ReadResult, StreamReader, unchanged
from lightning_hetero.data.samples import LoadedBatch, StreamedSamples
from lightning_hetero.data.splitter import Portion
from lightning_hetero.data.unsliced import in_step


class StreamFeed(Feed):
    def __init__(self, loader: Any, cursor: Cursor, number: int, slot: int) -> None:
        super().__init__(loader, cursor, number, slot)
        self._shared = self.source.kind is LoaderKind.SHARED
        self._reader = StreamReader(loader)
        self._turn = 0

    @override
    def _pieces(self, seed: int) -> Iterator[FetchedBatch]:
        pieces = self._finished(map(self._piece, self._read(seed)))
        return self._agreed(pieces) if self._shared else in_step(pieces, self.cursor.channel)

    def _agreed(self, pieces: Iterator[FetchedBatch]) -> Iterator[FetchedBatch]:
        """Check the global batches with the other ranks. Inside a window, the exchange that ends it does."""
        is_first = True
        while True:
            piece, splitter = next(pieces, None), self.cursor.splitter
            if is_first or not splitter or splitter.window == 1:
                seen = self.cursor.channel.exchange("reading a stream", [fingerprint_of(piece, False)] if piece else [])
                check_same_samples(seen, type(self.loader.dataset).__name__)
            if piece is None:
                return
            is_first = False
            yield piece

    def _piece(self, reply: ReadResult) -> FetchedBatch:
        ready = {range(*rows): loaded for rows, loaded in reply.batches}
        samples = StreamedSamples(self._collate, reply.samples)
        digest, sketches = (reply.digest, reply.sketches) if self._shared else (0, b"")
        return FetchedBatch(reply.size, samples, ready, full=reply.full, digest=digest, sketches=sketches)

    def _collate(self, samples: list[Any]) -> LoadedBatch:
        loaded = self._reader.collate(samples)
        return loaded._replace(batch=next(self._through_subclass(iter([loaded.batch]))))

    def _through_subclass(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches as a DataLoader subclass's own ``__iter__`` leaves them."""
        original = self.source.original
        if type(original).__iter__ is DataLoader.__iter__ or hasattr(original, "load_state_dict"):
            return batches
        finished: Iterator[Any] = iter(altered(original, _get_iterator=lambda: batches, persistent_workers=False))
        return finished

    def _finished(self, pieces: Iterator[FetchedBatch]) -> Iterator[FetchedBatch]:
        waiting: deque[tuple[FetchedBatch, range | None]] = deque()

        def batches() -> Iterator[Any]:
            for piece in pieces:
                made = list(piece.ready.items())
                waiting.extend([*((piece, rows) for rows, _ in made), (piece, None)])
                yield from (loaded.batch for _, loaded in made)

        def whole_pieces() -> Iterator[FetchedBatch]:
            while waiting and waiting[0][1] is None:
                yield waiting.popleft()[0]

        for batch in self._through_subclass(batches()):
            yield from whole_pieces()
            if not waiting:
                raise foreign_iteration(self.source.original)
            piece, rows = waiting.popleft()
            assert rows is not None
            piece.ready[rows] = piece.ready[rows]._replace(batch=batch)
            yield from whole_pieces()
        yield from whole_pieces()
        if waiting:
            raise foreign_iteration(self.source.original)

    def _read(self, seed: int) -> Iterator[ReadResult]:
        cursor, slot, total = self.cursor, self._slot, self.source.total
        if not self._workers_persist():
            self._reader = StreamReader(self._current())
        self._turn += 1
        turn, unanswered = self._turn, 0

        def requests() -> Iterator[ReadRequest]:
            nonlocal unanswered
            for asked in count(cursor.fetched):
                own, size = cursor.portions(slot, cursor.position + unanswered, total)[self._rank], total
                if not self._shared:
                    own = [
                        Portion(
                            tuple(range(sum(map(len, rows))) for rows in zip(*(each.rows for each in own), strict=True))
                        )
                    ]
                    size = len(own[0].rows[slot])
                    if asked < len(cursor.replayed):
                        # Any other size would lead to another place in the shard.
                        assert cursor.splitter is not None
                        size = cursor.replayed[asked][self._rank] * total // cursor.splitter.totals[0]
                        own = [Portion(tuple(range(size) for _ in cursor.splitter.totals))]
                unanswered += 1
                yield ReadRequest(turn, seed, size, [rows[slot] for rows in cursor.wanted(own)])

        changes = {
            "dataset": self._reader,
            "_dataset_kind": _DatasetKind.Map,
            "collate_fn": unchanged,
            "worker_init_fn": self._reader.init_worker,
        }
        dry = 0
        for reply in self._load(requests, seed, plain=True, **changes):
            unanswered -= 1
            dry = 0 if reply.size else dry + 1
            if reply.size:
                yield reply
            elif dry >= self.loader.num_workers:
                return


class BatchFingerprint(NamedTuple):
    """What identifies a global batch that a rank has read."""

    size: int
    is_last: bool
    digest: int
    sketches: bytes

    def is_like(self, other: "BatchFingerprint") -> bool:
        if self[:2] != other[:2] or self.digest == other.digest:
            return self[:2] == other[:2]
        return bool(self.sketches and other.sketches) and not differences(
            *(pickle.loads(e.sketches) for e in (self, other))
        )


def fingerprint_of(piece: FetchedBatch, is_last: bool) -> BatchFingerprint:
    return BatchFingerprint(piece.size, is_last, piece.digest, piece.sketches)


def check_same_samples(seen: list[list[BatchFingerprint]], stream: str) -> None:
    """Given what each rank has read."""
    first = seen[0]
    if odd := [
        n
        for n, other in enumerate(seen)
        if len(other) != len(first) or not all(map(BatchFingerprint.is_like, first, other))
    ]:
        raise ValueError(
            f"Ranks 0 and {odd[0]} read different samples from {stream}. If it divides itself between ranks, pass "
            "HeteroStrategy(stream='sharded'). Otherwise make it yield the same samples in the same order on "
            "every rank."
        )
