"""A loop's loaders, as one sequence of steps that every rank walks together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import default_collate

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import Plan, apportion
from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.feed import Feed
from lightning_hetero.data.indexed import IndexedFeed
from lightning_hetero.data.loaders import Kind, Source, StandIn, length_of, source_of
from lightning_hetero.data.piece import Cursor, Piece
from lightning_hetero.data.streams import StreamFeed
from lightning_hetero.data.unsliced import UnslicedFeed
from lightning_hetero.devices import rng


class Planner(Protocol):
    def smallest_batch(self, sources: Sequence[Source]) -> int: ...

    def make_balancer(self, sources: Sequence[Source], minimum: int) -> Balancer: ...


@dataclass
class Step:
    batches: list[Any]
    """This rank's batch from each loader; from the current one alone when they run in sequence."""
    batch_idx: int
    loader_idx: int
    count: int
    """This rank's real samples. At 0 its batches are borrowed."""
    counts: tuple[int, ...]
    """The same for every loader, where ``count`` is for the first."""
    stock_collate: bool
    total: int
    """The samples of all ranks."""
    full: bool
    digest: int
    indices: list[Any] | None
    balancer: Balancer | None
    plan: Plan | None = None
    last: bool = False

    def without_data(self) -> "Step":
        return replace(self, batches=[])


class Steps:
    """The steps of one loop, epoch after epoch.

    Args:
        loaders: Prepared loaders.
        mode: How Lightning's ``CombinedLoader`` combines them.
    """

    def __init__(
        self,
        loaders: Sequence[Any],
        mode: str,
        channel: Channel,
        planner: Planner,
    ) -> None:
        self._mode: Any = mode
        self._feeds: list[Feed] = []
        self._cursors: list[Cursor] = []
        for group in [[loader] for loader in loaders] if mode == "sequential" else [list(loaders)]:
            sources = [source_of(loader) for loader in group]
            minimum = planner.smallest_batch(sources)
            cursor = Cursor(
                channel, planner.make_balancer(sources, minimum) if _can_balance(sources) else None, minimum
            )
            self._cursors.append(cursor)
            for loader in group:
                self._feeds.append(_feed(loader, cursor, len(self._feeds), alone=len(group) == 1))

    @property
    def balancer(self) -> Balancer | None:
        return self._cursors[0].balancer

    @property
    def sources(self) -> list[Source]:
        return [feed.source for feed in self._feeds]

    def plan(self, loader_idx: int = 0) -> Plan | None:
        balancer = self._cursors[loader_idx].balancer
        return Plan(tuple(size * balancer.unit for size in balancer.sizes)) if balancer else None

    def samplers(self) -> list[Any]:
        """All that may have a hand in the order: each loader's batch sampler, the sampler inside each, and streams."""
        outer = [getattr(feed.loader, "batch_sampler", None) for feed in self._feeds]
        outer = [each.original if isinstance(each, StandIn) else each for each in outer]
        streams = [feed.loader.dataset for feed in self._feeds if feed.source.kind is Kind.SHARED]
        return [*outer, *(getattr(sampler, "sampler", None) for sampler in outer), *streams]

    def generators(self) -> list[torch.Generator]:
        """The generators that the samplers carry from one epoch to the next."""
        generators = [getattr(sampler, "generator", None) for sampler in self.samplers()[: 2 * len(self._feeds)]]
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def walk(
        self, limits: list[int | float] | None, seed: int, skip: int, on_skip: Callable[[int, int], None]
    ) -> Iterator[Step]:
        """One epoch.

        Args:
            limits: The most steps to take from each loader.
            skip: How many steps to pass over, having trained on them before a resume.
            on_skip: Given the size and the digest of each of those.
        """
        for feed in self._feeds:
            feed.passes = 0
        for cursor in self._cursors:
            if cursor.balancer:
                cursor.balancer.restart()
            cursor.seed, cursor.step = seed, cursor.balancer.step if cursor.balancer else 0
        combined = CombinedLoader(self._feeds, self._mode)
        combined.limits = limits
        iter(combined)
        length = length_of(combined)
        for number, cursor in enumerate(self._cursors):
            limit = limits[number] if limits and self._mode == "sequential" else length
            cursor.limit = None if limit in (None, math.inf) else int(limit or 0)
        items = islice(_pull(combined), length)
        self._skip(items, skip, on_skip)

        for step in _with_last((self._step(*item) for item in items), None if length is None else length - skip):
            step.plan = self.plan(step.loader_idx)
            yield step

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _skip(self, items: Iterator[Any], skip: int, on_skip: Callable[[int, int], None]) -> None:
        if not skip:
            return
        state = rng.capture()
        self._cursors[0].skipping = True
        for pieces, _, _ in islice(items, skip):
            first = next(piece for piece in pieces if piece is not None)
            on_skip(sum(first.sizes), first.digest)
        self._cursors[0].skipping = False
        rng.restore(state)

    def _step(self, item: Piece | list[Piece | None], batch_idx: int, loader_idx: int) -> Step:
        cursor = self._cursors[loader_idx]
        cursor.step += 1
        pieces = _in_proportion([item] if isinstance(item, Piece) else item, cursor)
        present = [piece for piece in pieces if piece is not None]
        first, feeds = present[0], [feed for feed in self._feeds if feed.cursor is cursor]
        return Step(
            [piece and piece.batch for piece in pieces],
            batch_idx,
            loader_idx,
            first.count,
            tuple(piece.count for piece in present),
            all(getattr(feed.loader, "collate_fn", None) is default_collate for feed in feeds),
            sum(first.sizes),
            len(present) == len(pieces) and all(piece.full for piece in present),
            first.digest,
            first.indices,
            cursor.balancer,
            last=first.final and len(self._feeds) == 1,
        )


def _with_last(steps: Iterator[Step], length: int | None) -> Iterator[Step]:
    """Mark the last step, which Lightning must know as it starts. An unknown length means reading one ahead."""
    if length is not None:
        for number, step in enumerate(steps, 1):
            step.last |= number == length
            yield step
        return
    held = next(steps, None)
    while held is not None:
        following = next(steps, None)
        held.last = following is None
        yield held
        held = following


def _pull(combined: CombinedLoader) -> Iterator[Any]:
    # A `for` loop would start the loaders again.
    while (item := next(combined, None)) is not None:
        yield item


def _feed(loader: Any, cursor: Cursor, number: int, alone: bool) -> Feed:
    kind = source_of(loader).kind
    if kind in (Kind.SHARED, Kind.SHARDED):
        return StreamFeed(loader, cursor, number, alone=alone)
    return (UnslicedFeed if kind is Kind.UNSLICED else IndexedFeed)(loader, cursor, number)


def _can_balance(sources: list[Source]) -> bool:
    """Whether loaders that advance together are ours to divide."""
    kinds = {source.kind for source in sources}
    if len(kinds) > 1 and (odd := kinds & {Kind.UNSLICED, Kind.SHARDED}):
        raise ValueError(
            f"One step cannot combine {odd.pop().value} with other kinds of loader, because a rank would not "
            "get the same fraction of each. Make them all map-style DataLoaders or shared streams, or pass "
            "Trainer(use_distributed_sampler=False) and give each rank its own data."
        )
    return kinds != {Kind.UNSLICED}


def _in_proportion(pieces: Sequence[Piece | None], cursor: Cursor) -> Sequence[Piece | None]:
    """Split a step again if a short batch has left this rank with unlike fractions of the loaders."""
    splits = [piece.sizes for piece in pieces if piece is not None]
    totals = [sum(sizes) for sizes in splits]
    if all(
        size * totals[0] == first * total
        for sizes, total in zip(splits[1:], totals[1:], strict=True)
        for size, first in zip(sizes, splits[0], strict=True)
    ):
        return pieces
    if cursor.balancer is None or not all(piece is None or piece.recut for piece in pieces):
        raise ValueError(
            f"The ranks' batches from the combined loaders have the sizes {', '.join(map(str, splits))}. One "
            "weight a rank cannot be right for all of them. Give each rank the same fraction of every "
            "loader's batch, for example with drop_last=True and shards of equal length."
        )
    units = math.gcd(*totals)
    shares = apportion(units, cursor.balancer.sizes, math.ceil(cursor.minimum * units / min(totals)))
    return [
        piece.recut(tuple(share * sum(piece.sizes) // units for share in shares)) if piece and piece.recut else None
        for piece in pieces
    ]
