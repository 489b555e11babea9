"""One step of a loop: its global batch, and this rank's share of it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import Plan
from lightning_hetero.data.fetched import Cursor, FetchedBatch
from lightning_hetero.data.samples import IndexedSamples
from lightning_hetero.data.splitter import Portion, Rows, SplitMethod, micro_batches


@dataclass
class MicroBatch:
    """The samples on which the user's step is called once."""

    rows: Rows
    portion: Portion
    """The portion that this micro-batch is all or part of."""
    samples: int
    """The number of real samples, in the first loader that has any. 0 marks a borrowed batch, which has no effect."""
    batches: list[Any] | None
    """One batch from each loader, or ``None`` once they have been used, since hooks and steps may change them."""

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))


@dataclass
class Step:
    """One global batch. Call `assign` to assign this rank its portions, and then `load` to get its micro-batches."""

    fetched_batches: list[FetchedBatch | None]
    """What each loader fetched, or only the current loader if the loaders run in sequence."""
    cursor: Cursor
    position: int
    batch_idx: int
    loader_idx: int
    last: bool = False
    # `assign` and `load` set the remaining fields.
    portions: list[Portion] = field(default_factory=list)
    """This rank's portions of the global batch."""
    micro_batches: list[MicroBatch] = field(default_factory=list)
    shown: MicroBatch | None = None
    """The batch that Lightning and its hooks get."""
    sizes: tuple[int, ...] = ()
    """The number of samples that each rank has."""
    method: SplitMethod = SplitMethod.EQUAL
    loader_batches: int = 1
    """The number of loader batches by which a loss that sums over one batch's samples is divided."""
    is_even: bool = True
    """Whether every rank has one portion or none."""
    runs_borrowed: bool = True
    """Whether a rank with no portion still calls the step, on borrowed samples."""
    shares_statistics: bool = False
    """Whether some slice is too small for BatchNorm, which therefore takes its statistics from all ranks."""
    balancer: Balancer | None = None
    plan: Plan | None = None
    window: int = 1
    ends_window: bool = True

    @property
    def first(self) -> FetchedBatch:
        return next(fetched for fetched in self.fetched_batches if fetched is not None)

    @property
    def count(self) -> int:
        """The number of real samples on this rank."""
        return sum(each.samples for each in self.micro_batches)

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def size(self) -> int:
        """The number of samples in the global batch, without padding."""
        return self.first.size if self.first.sizes is None else sum(self.first.sizes)

    @property
    def full(self) -> bool:
        return all(fetched is not None and fetched.full for fetched in self.fetched_batches)

    @property
    def digest(self) -> int:
        return self.first.digest

    @property
    def shards(self) -> tuple[int, ...] | None:
        """Every rank's batch size if each reads its own shard of a stream, and otherwise ``None``."""
        return self.first.sizes if self.cursor.splitter else None

    @property
    def indices(self) -> list[Any] | None:
        """The dataset's indices of this rank's first portion."""
        samples = self.first.samples
        if not (isinstance(samples, IndexedSamples) and self.portions):
            return None
        request = samples.request(self.rows_of(self.portions[0].rows))
        return request if isinstance(request, list) else [request]

    @property
    def is_unbatched(self) -> bool:
        return isinstance(samples := self.first.samples, IndexedSamples) and samples.is_unbatched

    @property
    def loss_spans_slices(self) -> bool:
        """Whether a slice's loss is only a part of one that is to be computed on the global batch."""
        return self.method is SplitMethod.SLICED and (self.loader_batches > 1 or max(self.sizes) < self.total)

    @property
    def can_collate(self) -> bool:
        return all(fetched is None or fetched.samples is not None for fetched in self.fetched_batches)

    def rows_of(self, rows: Rows) -> range:
        """Return the range of ``rows`` that belongs to the first loader with a batch, by which samples are counted."""
        return next(own for own, fetched in zip(rows, self.fetched_batches, strict=True) if fetched is not None)

    def offset_of(self, micro_batch: MicroBatch) -> int:
        """Return the number of rows before ``micro_batch``, when all ranks' rows are concatenated in rank order."""
        earlier = takewhile(lambda each: each is not micro_batch, self.micro_batches)
        return sum(self.sizes[: self.cursor.channel.rank]) + sum(each.samples for each in earlier)

    def key_of(self, micro_batch: MicroBatch) -> tuple[int, int, int]:
        """Return a key that is unique to ``micro_batch`` in this step. A whole loader batch has one key on any rank."""
        rank = self.cursor.channel.rank + 1 if self.first.sizes is not None or not micro_batch.samples else 0
        return rank, micro_batch.portion.number, self.rows_of(micro_batch.rows).start

    def assign(self) -> None:
        """Assign this rank its portions, under the current split method and plan."""
        splitter, rank, position = self.cursor.splitter, self.cursor.channel.rank, self.position
        sizes = [fetched.size if fetched else 0 for fetched in self.fetched_batches]
        if splitter:
            self.balancer, self.plan, self.window = splitter.balancer, splitter.plan(), splitter.window
            self.method = SplitMethod.EQUAL if splitter.is_equal(position) else splitter.method
            self.ends_window = splitter.ends_window(position)
            self.loader_batches = splitter.loader_batches if self.method is SplitMethod.SLICED else 1
        if self.first.sizes is not None:
            self._check_proportions()
            self.sizes, number = self.first.sizes, 0 if self.method is SplitMethod.SLICED else rank
            self.portions = [Portion(tuple(map(range, sizes)), number)] if self.sizes[rank] else []
        else:
            assert splitter is not None
            everyone = splitter.assign(position, sizes, self.cursor.idle_at(position))
            self.sizes = tuple(sum(len(self.rows_of(each.rows)) for each in own) for own in everyone)
            self.portions = everyone[rank]
            self.is_even = all(len(own) <= 1 for own in everyone)
        is_short = splitter is not None and any(0 < size < min(splitter.floor, self.total) for size in self.sizes)
        self.shares_statistics = is_short and self.method is SplitMethod.SLICED
        self.runs_borrowed = (
            self.shares_statistics or not (splitter and splitter.idles) or self.position < splitter.equal_steps
        )

    def load(self) -> None:
        """Make the micro-batches of this rank's portions. They were prefetched, unless the expected rows differed."""
        cap = self.cursor.cap if self.can_collate else None
        loaded = [
            self.micro_batch(rows, each)
            for each in self.portions
            for rows in micro_batches(each.rows, cap, self.cursor.floor)
        ]
        self.micro_batches = [each for each in loaded if each.samples] or [self._borrow_micro_batch(bool(loaded))]
        self.shown = first = self.micro_batches[0]
        if self.cursor.hooks_need_whole_batch and first.samples and first.rows != first.portion.rows:
            self.shown = self.micro_batch(first.portion.rows, first.portion)

    def take(self, micro_batch: MicroBatch) -> list[Any]:
        """Return the batches of ``micro_batch``, loading them again if they have been taken before."""
        batches, micro_batch.batches = micro_batch.batches, None
        return batches or self.micro_batch(micro_batch.rows, micro_batch.portion).batches or []

    def take_shown(self) -> list[Any]:
        assert self.shown is not None
        return self.take(self.shown)

    def steps_by_portion(self) -> Iterator["Step"]:
        """Yield a step for each portion of this rank. With none, yield a borrowed step only if all ranks must run."""
        for portions in [[each] for each in self.portions] or ([[]] if self.runs_borrowed else []):
            step = copy.copy(self)
            step.portions = portions
            yield step

    def micro_batch(self, rows: Rows, portion: Portion) -> MicroBatch:
        loaded = [fetched and fetched.take(own) for fetched, own in zip(self.fetched_batches, rows, strict=True)]
        kept = next(each.kept for each in loaded if each)
        return MicroBatch(rows, portion, kept, [each.batch if each else None for each in loaded])

    def _borrow_micro_batch(self, all_were_dropped: bool) -> MicroBatch:
        whole = tuple(range(fetched.size if fetched else 0) for fetched in self.fetched_batches)
        choices: Sequence[Rows] = (
            [whole] if self.first.sizes is not None or all_were_dropped else [self.cursor.borrowed(), whole]
        )
        if (
            self.cursor.hooks_need_whole_batch
            and len(choices) > 1
            and set(self.sizes) == {0, len(self.rows_of(choices[0]))}
        ):
            # A size that differs from the real batches' reveals which of a hook's numbers count samples.
            choices = (
                [tuple(range(len(each) + 1) for each in choices[0]), *choices] if self._can_borrow_more else choices
            )
        for rows in choices:
            if (borrowed := self.micro_batch(rows, Portion(rows))).samples:
                break
        borrowed.samples = 0
        return borrowed

    @property
    def _can_borrow_more(self) -> bool:
        splitter = self.cursor.splitter
        return (
            self.method is SplitMethod.SLICED
            and splitter is not None
            and splitter.minimum > 1
            and self.cursor.cap is None
        )

    def _check_proportions(self) -> None:
        splits = [
            fetched.sizes for fetched in self.fetched_batches if fetched is not None and fetched.sizes is not None
        ]
        if any(
            size * sum(splits[0]) != first * sum(sizes)
            for sizes in splits[1:]
            for size, first in zip(sizes, splits[0], strict=True)
        ):
            raise ValueError(
                f"The ranks' batches from the combined loaders have the sizes {', '.join(map(str, splits))}. One "
                "loss weight for each rank cannot be right for all of them. Give each rank the same fraction of every "
                "loader's batch, for example with drop_last=True and shards of equal length."
            )
