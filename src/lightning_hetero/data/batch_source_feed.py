"""The feed for a `BatchSource`, in which the ranks take turns to load a global batch and send each other their rows.

A call of ``get_batch`` for a rank's share alone would give samples that depend on the split. Ranks can take
turns only if a batch depends on nothing but its seed. To check that, every rank loads the first two batches and tests
whether the loader has changed.
"""

import pickle
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import override

from lightning_hetero.base.serialization import as_tensor, dumps
from lightning_hetero.comm.world import World
from lightning_hetero.data.batch_source import BatchSource, Columns, HeldRows, LoaderFingerprint, select_rows
from lightning_hetero.data.feed import Feed
from lightning_hetero.data.fetched import FetchedBatch
from lightning_hetero.data.sketches import differences, digest, sketch

_CHECKED_STEPS = 2
_TOLERATED_SECONDS = 1e-3  # Sending a batch may cost this much more than the loading that it saves.
_MAX_WASTED_SECONDS = 0.05  # Once the time lost beyond that adds up to this, every rank loads every batch.


@dataclass
class BatchSourceLoader:
    """Takes the place of a ``DataLoader``, for the source's batches from its present iteration up to ``stop``."""

    source: BatchSource
    size: int
    stop: int
    world: World

    def __len__(self) -> int:
        return self.stop - self.source.iteration


class _Turn(NamedTuple):
    """What one rank tells the others once it has loaded its batch of a round."""

    has_changed: bool
    """Whether loading has changed the loader."""
    loading: float
    sending: float
    """The seconds that loading took, and the seconds that taking turns cost in the round before."""


class BatchSourceFeed(Feed):
    loader: BatchSourceLoader
    _last: Columns
    _sending = 0.0
    """The seconds that taking turns has cost this rank in the present round."""

    @override
    def _fetch(self, seed: int) -> Iterator[FetchedBatch]:
        source, world, stop = self.loader.source, self.loader.world, self.loader.stop
        start, fingerprints = source.iteration, []
        if world.size > 1 and stop - start > _CHECKED_STEPS + 1:
            # The first call may change a stateless loader, as by opening files, so its state is compared after that.
            for iteration in range(start, start := start + _CHECKED_STEPS):
                yield self._load_on_all(iteration)
                fingerprints.append(source.fingerprint())
            if all(world.channel.exchange("checking a loader", self._is_stateless(start, *fingerprints))):
                start = yield from self._load_in_turns(start, fingerprints[-1])
        yield from map(self._load_on_all, range(start, stop))

    def _load_on_all(self, iteration: int) -> FetchedBatch:
        size, channel = self.loader.size, self.cursor.channel
        columns = self.loader.source.batch(iteration, size)
        ends = [sketch([each[row] for each in columns]) for row in (0, -1)] if channel.size > 1 else []
        self._last = columns
        while ranks := _differing(channel.exchange("comparing batches", ends)):
            error = ValueError(
                f"get_batch gives different samples on ranks 0 and {ranks[0]}. Give each the same data. Draw from the "
                "global random generators, or keep a position or a seeded generator in an attribute of the loader."
            )
            channel.blame(ranks[0], error)
        return FetchedBatch(size, HeldRows(columns, range(size)), full=True)

    def _is_stateless(self, following: int, before: LoaderFingerprint | None, after: LoaderFingerprint | None) -> bool:
        """Return whether the last batch has left the loader as it was, and comes again from the same seed."""
        source, size = self.loader.source, self.loader.size
        if not _is_same(before, after) or source.pending:
            return False
        expected, again = digest(self._last), source.draw(following - 1, size)
        if digest(again) == expected:
            return True
        # The loader keeps a position elsewhere, such as in a global variable, so that call has taken the next batch.
        source.pending[source.key(following, size)] = again
        return False

    def _load_in_turns(self, start: int, unchanged: LoaderFingerprint | None) -> Generator[FetchedBatch, None, int]:
        """Yield batches in rounds, each of which has one from every rank. Return the iteration at which that ends."""
        source, world, size, stop = self.loader.source, self.loader.world, self.loader.size, self.loader.stop
        wasted = 0.0
        for first in range(start, stop, world.size):
            began, owners = time.perf_counter(), range(min(world.size, stop - first))
            columns = source.draw(first + world.rank, size) if world.rank in owners else []
            loaded, now = time.perf_counter(), source.fingerprint()
            own = _Turn(not _is_same(unchanged, now), loaded - began, self._sending)
            self._sending = time.perf_counter() - loaded
            turns = world.channel.exchange("loading batches", own)
            if changed := [rank for rank, each in enumerate(turns) if each.has_changed]:
                self._adopt_loader(changed[0], first, columns)
                return first
            for owner in owners:
                yield self._send_rows(owner, columns)
            saved = (world.size - 1) * max(each.loading for each in turns)
            wasted = max(0.0, wasted + max(each.sending for each in turns) - saved - world.size * _TOLERATED_SECONDS)
            if wasted > _MAX_WASTED_SECONDS:
                return first + len(owners)
        return stop

    def _send_rows(self, owner: int, columns: Columns) -> FetchedBatch:
        """Return the rows of the ``owner``'s batch that this rank needs. Blocks for all ranks."""
        cursor, world, size = self.cursor, self.loader.world, self.loader.size
        everyone = cursor.portions(self._group_index, cursor.position, size)
        rows = [[row for (part,) in cursor.wanted(portions) for row in part] for portions in everyone]
        began, is_owner = time.perf_counter(), world.rank == owner
        parts = [
            dumps(select_rows(columns, own)) if rank != owner else b"" for rank, own in enumerate(rows) if is_owner
        ]
        data = as_tensor(b"".join(parts)) if is_owner else None
        self._sending += time.perf_counter() - began
        sizes = world.channel.broadcast("sending a batch", list(map(len, parts)), owner)
        began = time.perf_counter()
        received = world.scatter(data, sizes, owner).cpu().numpy().data
        held = HeldRows(columns, range(size)) if is_owner else HeldRows(pickle.loads(received), rows[world.rank])
        self._sending += time.perf_counter() - began
        return FetchedBatch(size, held, full=True)

    def _adopt_loader(self, owner: int, first: int, columns: Columns) -> None:
        """Give all ranks the loader that the ``owner``'s batch has changed, and the round's batches up to that one."""
        source, rank, size = self.loader.source, self._rank, self.loader.size
        own = (columns if rank <= owner else None, source.loader if rank == owner else None)
        batches, loaders = zip(*self.cursor.channel.exchange("sharing a loader", own), strict=True)
        if rank != owner:
            vars(source.loader).update(vars(loaders[owner]))
        source.pending |= {source.key(first + number, size): batches[number] for number in range(owner + 1)}


def _is_same(before: LoaderFingerprint | None, after: LoaderFingerprint | None) -> bool:
    return bool(before and after and before.digest == after.digest)


def _differing(everyone: list[Any]) -> list[int]:
    return [rank for rank, each in enumerate(everyone) if differences(everyone[0], each)]
