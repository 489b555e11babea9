"""Which rows of each global batch a rank gets, and in which micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.caps import passes
from lightning_hetero.balance.plan import Plan, apportion, bounds

Rows = tuple[range, ...]
"""For each loader of a step, some positions in its global batch."""


class SplitMethod(Enum):
    SLICED = "each rank gets a slice of every global batch"
    DEALT = "whole loader batches are dealt out by speed, over a window of steps"
    EQUAL = "every rank gets as many whole loader batches as the others"


class Portion(NamedTuple):
    """The rows that a rank has of one batch: a slice of the global batch, or a whole loader batch."""

    rows: Rows
    number: int = 0
    """Of the loader batch within the global batch."""


@dataclass
class BatchSplitter:
    """Deals one loop's steps under one method. Every rank has one, and all deal alike.

    Loader workers ask ahead, from other threads, and the balancer keeps to what it has told them.
    """

    method: SplitMethod
    balancer: Balancer = field(compare=False)
    """It counts samples if the method is `SplitMethod.SLICED`, and otherwise the loader batches of a window."""
    totals: Sequence[int]
    """Each loader's full global batch."""
    loader_batches: int
    """In a global batch."""
    minimum: int = 1
    """The fewest samples that the model can run."""
    floor: int = 1
    """The fewest from which BatchNorm may take its statistics. A smaller slice shares those of the others."""
    idles: bool = False
    """Whether a rank with no portion may skip the step, and need not run borrowed samples."""
    borrows_whole: bool = False
    """Whether a rank with no portion borrows a whole loader batch, since the step may take nothing smaller."""
    may_cut: bool = True
    """False if the step cannot run as micro-batches, and either some rank has a cap or the devices differ in kind."""
    pads: bool = False
    """Whether a short batch is filled up until its loader batches are equal, as under "ddp"."""
    window: int = 1
    """The steps from one exchange between the ranks to the next."""
    equal_steps: int = 0
    """The steps that come before the first window. They are dealt equally."""
    in_order: bool = False
    """Whether a loader batch is a run of samples. Otherwise it has every nth, as under "ddp"."""
    needs_extra_cpus: bool = True
    """False if the CPUs that we added beside GPUs can be of no use, since the GPUs take a loader batch each."""
    first_window: int = field(default=0, compare=False)
    """The balancer's number for the epoch's first."""

    def plan(self) -> Plan:
        """In training, the split of a window. Evaluation has none that the user knows of, and gives the average."""
        if self.equal_steps:
            return Plan(apportion(sum(self.totals), self.balancer.sizes))
        return Plan(tuple(size * self.balancer.unit for size in self.balancer.sizes))

    def resume_at(self, position: int) -> None:
        """Have the balancer's current step be the window of the epoch's step at ``position``."""
        self.balancer.restart()
        self.first_window = self.balancer.step - self._window_of(position)

    def set_caps(self, caps: Sequence[int | None], may_cut: Sequence[bool]) -> None:
        """Take the most samples that each rank holds at once, and whether its step can run on parts of a batch."""
        ranks = list(zip(caps, may_cut, strict=True))
        if self.method is SplitMethod.SLICED:
            # Only from this cap on does every larger share divide into parts that BatchNorm can use.
            least = 2 * self.floor - 1
            self.balancer.set_caps(caps, all(cuts and (cap or least) >= least for cap, cuts in ranks))
        else:
            fits = [cap is None or cap >= (self.floor if cuts else self.balancer.unit) for cap, cuts in ranks]
            self.balancer.set_caps([None if each else 0 for each in fits], can_split=False)

    def limit_by_memory(
        self, activations: Sequence[int], free: Sequence[int | None], caps: Sequence[int | None]
    ) -> None:
        """Limit each CPU rank's share to what fits in its ``free`` bytes.

        A sample is taken to need the least that it does on any GPU, doubled since the GPU may use 16-bit floats.
        """
        balancer, is_sliced = self.balancer, self.method is SplitMethod.SLICED
        held = [
            min(balancer.unit * (size if is_sliced else bool(size)), cap or math.inf)
            for size, cap in zip(balancer.sizes, caps, strict=True)
        ]
        sample = 2 * min(
            (used / count for used, count in zip(activations, held, strict=True) if used and count), default=0
        )
        for rank, (room, cap) in enumerate(zip(free, caps, strict=True)):
            fits = room / sample if sample and room is not None else math.inf
            is_safe = fits >= min(cap or math.inf, balancer.unit * (balancer.total if is_sliced else 1))
            balancer.memory_limits[rank] = (
                None if is_safe else max(int(fits) // balancer.unit, balancer.minimum) * is_sliced
            )

    def ends_window(self, position: int) -> bool:
        return self._window_of(position + 1) != self._window_of(position)

    def is_equal(self, position: int) -> bool:
        return self.method is SplitMethod.EQUAL or position < self.equal_steps

    def deal(self, position: int, sizes: Sequence[int], idle: frozenset[int] = frozenset()) -> list[list[Portion]]:
        """Every rank's portions of the step at ``position``, whose global batches have these ``sizes``.

        Args:
            idle: The ranks that get none, whatever the plan.
        """
        ranks, window = range(len(self.balancer.sizes)), self.first_window + self._window_of(position)
        if self.method is SplitMethod.SLICED:
            return _slices(self._shares(window, sizes, idle), tuple(sizes))
        if self.is_equal(position):
            present = [rank for rank in ranks if rank not in idle]
            if self.loader_batches < len(present):
                present = sorted(sorted(present, key=self.balancer.slow.__contains__)[: self.loader_batches])
            owners = [present[number % len(present)] for number in range(self.loader_batches)]
        else:
            start = (position - self.equal_steps) % self.window * self.loader_batches
            turns = _turns(self.balancer.split(window, self.balancer.total, idle=idle))
            owners = sorted(turns[start : start + self.loader_batches])
        portions: list[list[Portion]] = [[] for _ in ranks]
        for number, batch in enumerate(self._whole_batches(sizes)):
            portions[owners[number]].append(Portion(batch, number))
        return portions

    def _window_of(self, position: int) -> int:
        return (
            position if position < self.equal_steps else self.equal_steps + (position - self.equal_steps) // self.window
        )

    def _shares(self, window: int, sizes: Sequence[int], idle: frozenset[int]) -> tuple[int, ...]:
        """A rank gets the same fraction of every loader's batch, since `loss_weight` is one weight for them all."""
        present = [size for size in sizes if size]
        units = math.gcd(*present)
        return self.balancer.split(window, units, math.ceil(self.minimum * units / min(present)), idle)

    def _whole_batches(self, sizes: Sequence[int]) -> list[Rows]:
        """A short batch makes fewer loader batches, if some would have fewer samples than the model can run."""
        count, length = self.loader_batches, -(-self.totals[0] // self.loader_batches)
        if self.pads:
            sizes = [-(-size // count) * count for size in sizes]
        elif self.in_order and count > 1:
            return [(range(start, min(start + length, sizes[0])),) for start in range(0, sizes[0], length)]
        else:
            least = min(size for size in sizes if size)
            wanted = max(least // self.minimum, -(-sizes[0] // length))
            count = max(1, min(count, wanted, least // self.floor))
        return [tuple(range(number, size, count) for size in sizes) for number in range(count)]


@lru_cache(maxsize=8)
def _slices(shares: tuple[int, ...], sizes: tuple[int, ...]) -> list[list[Portion]]:
    splits = [[share * size // sum(shares) for share in shares] for size in sizes]
    rows = [tuple(range(sum(split))[bounds(split, rank)] for split in splits) for rank in range(len(shares))]
    return [[Portion(own)] if any(own) else [] for own in rows]


@lru_cache(maxsize=8)
def _turns(sizes: tuple[int, ...]) -> list[int]:
    """The rank of each loader batch in a window. They are spread evenly, so that a short window is balanced too."""
    turns = sorted(((turn + 0.5) / size, rank) for rank, size in enumerate(sizes) for turn in range(size))
    return [rank for _, rank in turns]


def micro_batches(rows: Rows, cap: int | None, floor: int) -> list[Rows]:
    """Cut ``rows`` into the fewest near-equal parts of at most ``cap`` samples.

    Each has the same fraction of every loader's rows and at least ``floor`` of them, even if it is then too large.
    """
    if cap is None or sum(map(len, rows)) <= cap:
        return [rows]
    units = math.gcd(*map(len, rows))
    unit = sum(map(len, rows)) // units
    most = max(1, min(len(each) for each in rows if each) // floor)
    sizes = apportion(units, [1] * min(passes(units, max(1, cap // unit)), most))
    edges = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
    return [
        tuple(each[len(each) * start // units : len(each) * stop // units] for each in rows)
        for start, stop in pairwise(edges)
    ]
