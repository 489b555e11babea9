"""Combining a loop's loaders into one sequence of steps, which all ranks iterate together."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import Plan
from lightning_hetero.base.attributes import package_of
from lightning_hetero.comm.channel import Channel
from lightning_hetero.data import sampler_state
from lightning_hetero.data.batch_source_feed import BatchSourceFeed
from lightning_hetero.data.feed import Feed
from lightning_hetero.data.fetched import Cursor, FetchedBatch
from lightning_hetero.data.indexed import IndexedFeed
from lightning_hetero.data.loaders import FixedLength, LoaderKind, LoaderSpec, length_of, spec_of
from lightning_hetero.data.splitter import BatchSplitter
from lightning_hetero.data.step import Step
from lightning_hetero.data.streams import StreamFeed
from lightning_hetero.data.unsliced import UnslicedFeed
from lightning_hetero.devices import rng

OnSkip = Callable[[int, int, tuple[int, ...] | None], None]

_COMPARED_BATCHES = 4
_FEEDS: dict[LoaderKind, type[Feed]] = {
    LoaderKind.INDEXED: IndexedFeed,
    LoaderKind.BATCH_SAMPLER: IndexedFeed,
    LoaderKind.SHARED: StreamFeed,
    LoaderKind.SHARDED: StreamFeed,
    LoaderKind.UNSLICED: UnslicedFeed,
    LoaderKind.SOURCE: BatchSourceFeed,
}


class StepSequence:
    """Produces the steps of one loop, for each of its epochs.

    Args:
        loaders: The loaders that `LoaderAdapter.prepare` returned.
        mode: How Lightning's ``CombinedLoader`` combines them.
        make_splitter: Takes loaders that advance together and their current splitter, and returns the one to use.
    """

    def __init__(
        self,
        loaders: Sequence[Any],
        mode: str,
        channel: Channel,
        make_splitter: Callable[[Sequence[LoaderSpec], BatchSplitter | None], BatchSplitter],
        evaluates: bool,
    ) -> None:
        self._mode: Any = mode
        self._make_splitter = make_splitter
        self._feeds: list[Feed] = []
        self.cursors: list[Cursor] = []
        for group in [[loader] for loader in loaders] if mode == "sequential" else [list(loaders)]:
            specs = [spec_of(loader) for loader in group]
            cursor = Cursor(channel, make_splitter(specs, None) if _can_balance(specs) else None, evaluates)
            self.cursors.append(cursor)
            for group_index, loader in enumerate(group):
                self._feeds.append(_FEEDS[specs[group_index].kind](loader, cursor, len(self._feeds), group_index))

    @property
    def balancer(self) -> Balancer | None:
        return splitter.balancer if (splitter := self.cursors[0].splitter) else None

    @property
    def sources(self) -> list[LoaderSpec]:
        return [feed.source for feed in self._feeds]

    def plan(self) -> Plan | None:
        return splitter.plan() if (splitter := self.cursors[0].splitter) else None

    def review_splitters(self, position: int) -> None:
        """Change the split method from the step at ``position`` on, if what is known about the model requires it."""
        for cursor in self.cursors:
            if (before := cursor.splitter) is not None:
                splitter = self._make_splitter([feed.source for feed in self._feeds if feed.cursor is cursor], before)
                if splitter is not before:
                    splitter.resume_at(position)
                    cursor.splitter = splitter

    def samplers(self) -> list[Any]:
        """Return all that may affect the order: the batch samplers, the samplers inside them, and shared streams."""
        outer = [getattr(feed.loader, "batch_sampler", None) for feed in self._feeds]
        outer = [each.original if isinstance(each, FixedLength) else each for each in outer]
        streams = [feed.loader.dataset for feed in self._feeds if feed.source.kind is LoaderKind.SHARED]
        inner = [getattr(sampler, "sampler", None) for sampler in outer]
        # With batch_size=None, the loader's sampler may be a batch sampler itself.
        inner = [each.sampler if type(each) is BatchSampler else each for each in inner]
        return [*outer, *inner, *streams]

    def generators(self) -> list[torch.Generator]:
        """Return the generators that the samplers carry from one epoch to the next."""
        generators = [getattr(sampler, "generator", None) for sampler in self.samplers()[: 2 * len(self._feeds)]]
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def why_not_repeatable(self, draws: bool) -> str | None:
        """Return why an epoch's batches could not be gone through again, which a change of ranks does, or ``None``.

        Args:
            draws: Whether to test the samplers that are not torch's own, by starting each of them twice.
        """
        samplers = self.samplers()
        for each in samplers:
            if any(isinstance(value, Iterator) for value in getattr(each, "__dict__", {}).values()):
                return f"{type(each).__name__} holds an iterator, and so cannot start an epoch again"
        if not draws or all(
            package_of(type(each)) in ("torch", "builtins") for each in samplers[: 2 * len(self._feeds)]
        ):
            return None
        state = sampler_state.capture(samplers)
        for feed in (each for each in self._feeds if isinstance(each, IndexedFeed)):
            orders = []
            for _ in range(2):
                with rng.PrivateRandomness(0).in_use():
                    orders.append(repr([list(batch) for batch in islice(feed.loader.batch_sampler, _COMPARED_BATCHES)]))
                sampler_state.restore(samplers, state)
            if orders[0] != orders[1]:
                return "the sampler gives a different order when the same epoch is started again"
        return None

    def walk(
        self, limits: list[int | float] | None, seed: int, augmentation_seed: int, skip: int, on_skip: OnSkip
    ) -> Iterator[Step]:
        """Return one epoch's steps, before `Step.assign`. All ranks call and iterate this together, and it may block.

        Args:
            limits: The most steps to take from each loader.
            seed: The seed for the order of the samples, and for loader workers.
            augmentation_seed: The seed for samples that are loaded in this process.
            skip: The number of steps to skip, because they were trained on before a resume.
            on_skip: Called with the `Step.size`, `Step.digest` and `Step.shards` of each skipped step.
        """
        for feed in self._feeds:
            feed.passes = 0
        self.review_splitters(skip)
        for cursor in self.cursors:
            if cursor.splitter:
                cursor.splitter.resume_at(skip)
            cursor.seed, cursor.position = seed, skip
        combined = CombinedLoader(self._feeds, self._mode)
        combined.limits = limits
        iter(combined)
        length = length_of(combined)
        for number, cursor in enumerate(self.cursors):
            limit = limits[number] if limits and self._mode == "sequential" else length
            cursor.limit = None if limit in (None, math.inf) else int(limit or 0)
        items = islice(_seeded_items(combined, augmentation_seed, self.cursors[0]), length)
        self._skip(items, skip, on_skip)

        steps = (self._step(*item) for item in items)
        return _mark_last(steps, None if length is None else length - skip)

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _skip(self, items: Iterator[Any], skip: int, on_skip: OnSkip) -> None:
        if not skip:
            return
        self.cursors[0].skipping = True
        for batches, _, _ in islice(items, skip):
            first = next(fetched for fetched in batches if fetched is not None)
            shards = first.sizes if self.cursors[0].splitter else None
            on_skip(first.size if first.sizes is None else sum(first.sizes), first.digest, shards)
        self.cursors[0].skipping = False

    def _step(self, item: FetchedBatch | list[FetchedBatch | None], batch_idx: int, loader_idx: int) -> Step:
        cursor = self.cursors[loader_idx]
        step = Step([item] if isinstance(item, FetchedBatch) else item, cursor, cursor.position, batch_idx, loader_idx)
        step.last = step.first.final and len(self._feeds) == 1
        cursor.position += 1
        return step


def _mark_last(steps: Iterator[Step], length: int | None) -> Iterator[Step]:
    """Mark the last step, which Lightning must know as it starts. An unknown length means reading one ahead."""
    if length is not None:
        for number, step in enumerate(steps, 1):
            step.last |= number == length
            yield step
        return
    current = next(steps, None)
    while current is not None:
        following = next(steps, None)
        current.last = following is None
        yield current
        current = following


def _seeded_items(combined: CombinedLoader, seed: int, cursor: Cursor) -> Iterator[Any]:
    """Yield the loaders' items, seeding each step's augmentations separately, as a loader worker does."""
    for cursor.fetched in count():
        rng.seed_host(rng.derive_seed(seed, "loading", cursor.channel.rank, cursor.fetched))
        # A `for` loop would start the loaders again.
        if (item := next(combined, None)) is None:
            return
        yield item


def _can_balance(specs: list[LoaderSpec]) -> bool:
    """Return whether loaders that advance together can be split by a plan. Raise if their kinds cannot be combined."""
    kinds = {spec.kind for spec in specs}
    if len(kinds) > 1 and (unmixable := kinds & {LoaderKind.UNSLICED, LoaderKind.SHARDED}):
        raise ValueError(
            f"One step cannot combine {unmixable.pop().value} with other kinds of loader, because a rank would not "
            "get the same fraction of each. Make them all map-style DataLoaders or shared streams, or pass "
            "Trainer(use_distributed_sampler=False) and give each rank its own data."
        )
    return kinds != {LoaderKind.UNSLICED}
