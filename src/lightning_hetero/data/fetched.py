"""What a feed gives for one step, and what tells it which batches to make ahead."""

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
    """``None`` if the loader makes batches in a way of its own."""
    ready: dict[range, LoadedBatch] = field(default_factory=dict)
    """The batches that were made ahead, by their rows."""
    sizes: tuple[int, ...] | None = None
    """If each rank reads its own data, the samples that each has."""
    full: bool = False
    """Whether it has the planned size, so that its timing says something about the plan."""
    digest: int = 0
    """Identifies the global batch, where all ranks know it."""
    sketches: bytes = b""
    """For a shared stream, a pickle of some samples' sketches. They count where the ranks' digests differ."""
    final: bool = False
    """Whether the pass is known to end here, which may be short of the loader's stated length."""

    def take(self, rows: range) -> LoadedBatch:
        """A batch that nothing has used yet. Unless the method or the cap has just changed, it is ready."""
        if (loaded := self.ready.pop(rows, None)) is None:
            assert self.samples is not None
            loaded = self.samples.load(rows)
        return loaded


@dataclass
class Cursor:
    """Where a loop is. The feeds that advance together share one."""

    channel: Channel
    splitter: BatchSplitter | None
    """``None`` for loaders that are left alone."""
    evaluates: bool
    """Whether each portion is a batch of its own to Lightning, and a rank with none has no batch."""
    cap: int | None = None
    """The most samples in a micro-batch."""
    shows_whole: bool = False
    """Whether batch hooks need a whole portion as well as its micro-batches."""
    seed: int = 0
    """The same on every rank, and different for each epoch."""
    position: int = 0
    """In the epoch, of the step being fetched."""
    fetched: int = 0
    """The steps of this pass that have been fetched, skipped ones included."""
    limit: int | None = None
    """The most steps that this epoch takes."""
    skipping: bool = False
    """Whether that step was trained on before a resume, so that it need not be loaded."""
    replayed: Sequence[tuple[int, ...]] = ()
    """If each rank reads its own stream, their batch sizes in those steps."""
    idle: tuple[frozenset[int], int] = (frozenset(), 0)
    """The ranks that get no share, and the position from which they do."""

    @property
    def floor(self) -> int:
        return self.splitter.floor if self.splitter else 1

    def portions(self, loader: int, position: int, size: int) -> list[list[Portion]]:
        """Every rank's at a step that may lie ahead, if the other loaders' batches are full."""
        assert self.splitter is not None
        sizes = [size if number == loader else total for number, total in enumerate(self.splitter.totals)]
        return self.splitter.deal(position, sizes, self.idle_at(position))

    def idle_at(self, position: int) -> frozenset[int]:
        return self.idle[0] if position < self.idle[1] else frozenset()

    def wanted(self, portions: Sequence[Portion]) -> list[Rows]:
        """The batches that a rank needs for its ``portions``. There is always one, which paces the loader."""
        wanted = [rows for portion in portions for rows in micro_batches(portion.rows, self.cap, self.floor)]
        shown = portions if self.evaluates else portions[:1]
        wanted += [portion.rows for portion in shown if self.shows_whole and portion.rows not in wanted]
        return wanted or [self.borrowed()]

    def borrowed(self) -> Rows:
        """A rank with no portion borrows the fewest samples that the model can run."""
        splitter = self.splitter
        assert splitter is not None
        sizes = [total // splitter.loader_batches if splitter.borrows_whole else 0 for total in splitter.totals]
        return tuple(range(max(splitter.minimum, min(size, self.cap or size))) for size in sizes)
