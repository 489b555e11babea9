"""The batch that a feed yields for one step, and the cursor that tells a feed which rows to prefetch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.samples import LoadedBatch, Samples
from lightning_hetero.data.splitter import BatchSplitter, Portion, Rows, micro_batches


@dataclass
class FetchedBatch:
    """One loader's global batch, or this rank's own batch if each rank reads its own data."""

    size: int
    samples: Samples | None = None
    """The samples to collate other rows from, or ``None`` if the loader makes its batches in its own way."""
    ready: dict[range, LoadedBatch] = field(default_factory=dict)
    """The prefetched batches, keyed by their rows."""
    sizes: tuple[int, ...] | None = None
    """Every rank's number of samples, if each rank reads its own data."""
    full: bool = False
    """Whether the batch has the planned size, so that its timing says something about the plan."""
    digest: int = 0
    """A checksum that identifies the global batch, if all ranks know that batch."""
    sketches: bytes = b""
    """For a shared stream, the pickled sketches of some samples. They are compared if the ranks' digests differ."""
    final: bool = False
    """Whether the pass is known to end here, which may be short of the loader's stated length."""

    def take(self, rows: range) -> LoadedBatch:
        """Return an unused batch of ``rows``. It was prefetched, unless the split method or cap has just changed."""
        if (loaded := self.ready.pop(rows, None)) is None:
            assert self.samples is not None
            loaded = self.samples.load(rows)
        return loaded


@dataclass
class Cursor:
    """A loop's position in the data, and its settings for loading. Feeds that advance together share one cursor."""

    channel: Channel
    splitter: BatchSplitter | None
    """The splitter, or ``None`` for unsliced loaders."""
    evaluates: bool
    """Whether the loop evaluates. Lightning then sees each portion as a batch, and none on a rank with no portion."""
    cap: int | None = None
    """The most samples in a micro-batch."""
    hooks_need_whole_batch: bool = False
    """Whether batch hooks need a whole portion as well as its micro-batches."""
    seed: int = 0
    """The epoch's seed, which is the same on every rank."""
    position: int = 0
    """The index in the epoch of the step that is being fetched."""
    fetched: int = 0
    """The number of steps fetched in this pass, including skipped ones."""
    limit: int | None = None
    """The most steps that this epoch takes."""
    skipping: bool = False
    """Whether the step being fetched was trained on before a resume, so that it need not be loaded."""
    replayed: Sequence[tuple[int, ...]] = ()
    """Every rank's batch size in each skipped step, if each rank reads its own stream."""
    idle: tuple[frozenset[int], int] = (frozenset(), 0)
    """The ranks that get no share, and the position from which they get one again."""

    @property
    def floor(self) -> int:
        return self.splitter.floor if self.splitter else 1

    def portions(self, loader: int, position: int, size: int) -> list[list[Portion]]:
        """Return every rank's portions of the step at ``position``, assuming that other loaders' batches are full."""
        assert self.splitter is not None
        sizes = [size if number == loader else total for number, total in enumerate(self.splitter.totals)]
        return self.splitter.assign(position, sizes, self.idle_at(position))

    def idle_at(self, position: int) -> frozenset[int]:
        return self.idle[0] if position < self.idle[1] else frozenset()

    def wanted(self, portions: Sequence[Portion]) -> list[Rows]:
        """Return the rows of each batch to prefetch for ``portions``. There is at least one, to pace the loader."""
        wanted = [rows for portion in portions for rows in micro_batches(portion.rows, self.cap, self.floor)]
        shown = portions if self.evaluates else portions[:1]
        wanted += [portion.rows for portion in shown if self.hooks_need_whole_batch and portion.rows not in wanted]
        return wanted or [self.borrowed()]

    def borrowed(self) -> Rows:
        """Return the rows that a rank with no portion borrows, which are the fewest that the model can run."""
        splitter = self.splitter
        assert splitter is not None
        sizes = [total // splitter.loader_batches if splitter.borrows_whole else 0 for total in splitter.totals]
        return tuple(range(max(splitter.minimum, min(size, self.cap or size))) for size in sizes)
