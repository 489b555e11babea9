"""The feed for an IterableDataset, whether every rank reads the same stream or its own shard."""

import pickle
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _DatasetKind
from typing_extensions import override

from lightning_hetero.data.feed import Feed, custom_iteration_error
from lightning_hetero.data.fetched import Cursor, FetchedBatch
from lightning_hetero.data.loaders import LoaderKind, copy_with
from lightning_hetero.data.samples import LoadedBatch, StreamedSamples
from lightning_hetero.data.sketches import differences
from lightning_hetero.data.splitter import Portion
from lightning_hetero.data.stream_reader import ReadRequest, ReadResult, StreamReader, identity_collate
from lightning_hetero.data.unsliced import in_lockstep


class StreamFeed(Feed):
    def __init__(self, loader: Any, cursor: Cursor, number: int, group_index: int) -> None:
        super().__init__(loader, cursor, number, group_index)
        self._shared = self.source.kind is LoaderKind.SHARED
        self._reader = StreamReader(loader)
        self._pass_number = 0

    @override
    def _fetch(self, seed: int) -> Iterator[FetchedBatch]:
        stream = self._postprocess(map(self._to_fetched, self._read(seed)))
        return self._check_across_ranks(stream) if self._shared else in_lockstep(stream, self.cursor.channel)

    def _check_across_ranks(self, stream: Iterator[FetchedBatch]) -> Iterator[FetchedBatch]:
        """Wait for all ranks to compare each batch. With windows, only the first: the loop compares the rest later."""
        is_first = True
        while True:
            fetched, splitter = next(stream, None), self.cursor.splitter
            if is_first or not (splitter and splitter.defers_checks):
                own = [fingerprint_of(fetched, False)] if fetched else []
                check_same_samples(
                    self.cursor.channel.exchange("reading a stream", own), type(self.loader.dataset).__name__
                )
            if fetched is None:
                return
            is_first = False
            yield fetched

    def _to_fetched(self, result: ReadResult) -> FetchedBatch:
        ready = {range(*rows): loaded for rows, loaded in result.batches}
        samples = StreamedSamples(self._collate, result.samples)
        digest, sketches = (result.digest, result.sketches) if self._shared else (0, b"")
        return FetchedBatch(result.size, samples, ready, full=result.full, digest=digest, sketches=sketches)

    def _collate(self, samples: list[Any]) -> LoadedBatch:
        loaded = self._reader.collate(samples)
        return loaded._replace(batch=next(self._apply_subclass_iter(iter([loaded.batch]))))

    def _apply_subclass_iter(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Return ``batches`` as transformed by the ``__iter__`` of the user's DataLoader subclass, if there is one."""
        original = self.source.original
        if type(original).__iter__ is DataLoader.__iter__ or hasattr(original, "load_state_dict"):
            return batches
        finished: Iterator[Any] = iter(copy_with(original, _get_iterator=lambda: batches, persistent_workers=False))
        return finished

    def _postprocess(self, stream: Iterator[FetchedBatch]) -> Iterator[FetchedBatch]:
        """Yield each item of ``stream`` once all its prefetched batches have been through `_apply_subclass_iter`."""
        waiting: deque[tuple[FetchedBatch, range | None]] = deque()

        def batches() -> Iterator[Any]:
            for fetched in stream:
                made = list(fetched.ready.items())
                waiting.extend([*((fetched, rows) for rows, _ in made), (fetched, None)])
                yield from (loaded.batch for _, loaded in made)

        def completed() -> Iterator[FetchedBatch]:
            while waiting and waiting[0][1] is None:
                yield waiting.popleft()[0]

        for batch in self._apply_subclass_iter(batches()):
            yield from completed()
            if not waiting:
                raise custom_iteration_error(self.source.original)
            fetched, rows = waiting.popleft()
            assert rows is not None
            fetched.ready[rows] = fetched.ready[rows]._replace(batch=batch)
            yield from completed()
        yield from completed()
        if waiting:
            raise custom_iteration_error(self.source.original)

    def _read(self, seed: int) -> Iterator[ReadResult]:
        """Yield a `ReadResult` for each step, until the stream has ended in every loader worker."""
        cursor, group_index, total = self.cursor, self._group_index, self.source.total
        if not self._workers_persist():
            self._reader = StreamReader(self._current_loader())
        self._pass_number += 1
        pass_number, unanswered = self._pass_number, 0

        def requests() -> Iterator[ReadRequest]:
            nonlocal unanswered
            for asked in count(cursor.fetched):
                own, size = cursor.portions(group_index, cursor.position + unanswered, total)[self._rank], total
                if not self._shared:
                    own = [
                        Portion(
                            tuple(range(sum(map(len, rows))) for rows in zip(*(each.rows for each in own), strict=True))
                        )
                    ]
                    size = len(own[0].rows[group_index])
                    if asked < len(cursor.replayed):
                        # Any other size would lead to another place in the shard.
                        assert cursor.splitter is not None
                        size = cursor.replayed[asked][self._rank] * total // cursor.splitter.totals[0]
                        own = [Portion(tuple(range(size) for _ in cursor.splitter.totals))]
                unanswered += 1
                yield ReadRequest(pass_number, seed, size, [rows[group_index] for rows in cursor.wanted(own)])

        changes = {
            "dataset": self._reader,
            "_dataset_kind": _DatasetKind.Map,
            "collate_fn": identity_collate,
            "worker_init_fn": self._reader.init_worker,
        }
        num_ended = 0
        for result in self._load(requests, seed, plain=True, **changes):
            unanswered -= 1
            num_ended = 0 if result.size else num_ended + 1
            if result.size:
                yield result
            elif num_ended >= self.loader.num_workers:
                return


class BatchFingerprint(NamedTuple):
    """The values by which ranks check that they have read the same global batch."""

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


def fingerprint_of(fetched: FetchedBatch, is_last: bool) -> BatchFingerprint:
    return BatchFingerprint(fetched.size, is_last, fetched.digest, fetched.sketches)


def check_same_samples(seen: list[list[BatchFingerprint]], stream: str) -> None:
    """Raise unless all ranks have read the same batches. ``seen`` holds each rank's fingerprints."""
    first = seen[0]
    if ranks := [
        n
        for n, other in enumerate(seen)
        if len(other) != len(first) or not all(map(BatchFingerprint.is_like, first, other))
    ]:
        raise ValueError(
            f"Ranks 0 and {ranks[0]} read different samples from {stream}. If it divides itself between ranks, pass "
            "HeteroStrategy(stream='sharded'). Otherwise make it yield the same samples in the same order on "
            "every rank."
        )
