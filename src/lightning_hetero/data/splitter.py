"""Assigning the rows of each global batch to ranks, and splitting a rank's rows into micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.caps import num_micro_batches
from lightning_hetero.balance.plan import Plan, apportion, bounds

Rows = tuple[range, ...]
"""One range for each loader of a step, which holds positions in that loader's global batch."""


class SplitMethod(Enum):
    SLICED = "each rank gets a slice of every global batch"
    WHOLE_BATCHES = "whole loader batches are assigned by speed, over a window of steps"
    EQUAL = "every rank gets as many whole loader batches as the others"


class Portion(NamedTuple):
    """The rows that a rank has of one batch: a slice of the global batch, or a whole loader batch."""

    rows: Rows
    number: int = 0
    """The index of the loader batch within the global batch."""


@dataclass
class BatchSplitter:
    """Splits one loop's global batches by one `SplitMethod`. Every rank has a splitter, and all give the same result.

    Loaders ask for the splits of later steps from other threads. The balancer never changes a split that it has given.
    """

    method: SplitMethod
    balancer: Balancer = field(compare=False)
    """The balancer counts samples under `SplitMethod.SLICED`, and otherwise the loader batches of a window."""
    totals: Sequence[int]
    """The size of each loader's full global batch."""
    loader_batches: int
    """The number of loader batches in a global batch."""
    minimum: int = 1
    """The fewest samples that the model can run."""
    floor: int = 1
    """The fewest samples from which BatchNorm may take statistics. With a smaller slice, all ranks pool theirs."""
    idles: bool = False
    """Whether a rank with no portion may skip the step, and need not run borrowed samples."""
    borrows_whole: bool = False
    """Whether a rank with no portion borrows a whole loader batch, since the step may take nothing smaller."""
    allows_micro_batches: bool = True
    """False if the step cannot run as micro-batches, and either some rank has a cap or the devices differ in kind."""
    pads: bool = False
    """Whether a short batch is padded until its loader batches are equal, as under "ddp"."""
    window: int = 1
    """The number of steps from one exchange between the ranks to the next."""
    equal_steps: int = 0
    """The number of steps before the first window. They are split equally."""
    in_order: bool = False
    """Whether a loader batch holds consecutive samples. Otherwise it holds every nth sample, as under "ddp"."""
    needs_extra_cpus: bool = True
    """False if the CPUs that were added beside GPUs are useless, because the GPUs take one loader batch each."""
    takes_local_steps: bool = False
    """Whether the ranks take local steps, and so make no exchange in most windows."""
    first_window: int = field(default=0, compare=False)
    """The balancer's step number for the epoch's first window."""

    @property
    def defers_checks(self) -> bool:
        """Whether the ranks compare what they have read from a stream in their reports, and not at each step."""
        return self.window > 1 or self.takes_local_steps

    def plan(self) -> Plan:
        """Return the samples that each rank gets of a window, or in evaluation of an average global batch."""
        if self.equal_steps:
            return Plan(apportion(sum(self.totals), self.balancer.sizes))
        return Plan(tuple(size * self.balancer.unit for size in self.balancer.sizes))

    def resume_at(self, position: int) -> None:
        """Restart the balancer, so that its current step is the window that holds the epoch's step at ``position``."""
        self.balancer.restart()
        self.first_window = self.balancer.step - self._window_of(position)

    def set_caps(self, caps: Sequence[int | None], can_split: Sequence[bool]) -> None:
        """Set the most samples that each rank can hold at once, and whether it can run micro-batches."""
        ranks = list(zip(caps, can_split, strict=True))
        if self.method is SplitMethod.SLICED:
            # Only from this cap on does every larger share divide into micro-batches that BatchNorm can use.
            least = 2 * self.floor - 1
            self.balancer.set_caps(caps, all(splits and (cap or least) >= least for cap, splits in ranks))
        else:
            fits = [cap is None or cap >= (self.floor if splits else self.balancer.unit) for cap, splits in ranks]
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

    def assign(self, position: int, sizes: Sequence[int], idle: frozenset[int] = frozenset()) -> list[list[Portion]]:
        """Return every rank's portions of the step at ``position``, whose global batches have these ``sizes``.

        Args:
            idle: The ranks that get no portion, whatever the plan.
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
            order = _interleaved_ranks(self.balancer.split(window, self.balancer.total, idle=idle))
            owners = sorted(order[start : start + self.loader_batches])
        portions: list[list[Portion]] = [[] for _ in ranks]
        for number, batch in enumerate(self._loader_batch_rows(sizes)):
            portions[owners[number]].append(Portion(batch, number))
        return portions

    def _window_of(self, position: int) -> int:
        return (
            position if position < self.equal_steps else self.equal_steps + (position - self.equal_steps) // self.window
        )

    def _shares(self, window: int, sizes: Sequence[int], idle: frozenset[int]) -> tuple[int, ...]:
        """Return each rank's share. It is one fraction of all loaders' batches, since `loss_weight` covers them all."""
        present = [size for size in sizes if size]
        units = math.gcd(*present)
        return self.balancer.split(window, units, math.ceil(self.minimum * units / min(present)), idle)

    def _loader_batch_rows(self, sizes: Sequence[int]) -> list[Rows]:
        """Return the rows of each loader batch. A short batch makes fewer, if some would be too small to run."""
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
def _interleaved_ranks(sizes: tuple[int, ...]) -> list[int]:
    """Return the rank of each loader batch in a window, interleaved evenly so that a short window is balanced too."""
    order = sorted(((index + 0.5) / size, rank) for rank, size in enumerate(sizes) for index in range(size))
    return [rank for _, rank in order]


def micro_batches(rows: Rows, cap: int | None, floor: int) -> list[Rows]:
    """Split ``rows`` into the fewest near-equal micro-batches of at most ``cap`` samples.

    Each has the same fraction of every loader's rows and at least ``floor`` of them, even if it then exceeds ``cap``.
    """
    if cap is None or sum(map(len, rows)) <= cap:
        return [rows]
    units = math.gcd(*map(len, rows))
    unit = sum(map(len, rows)) // units
    most = max(1, min(len(each) for each in rows if each) // floor)
    sizes = apportion(units, [1] * min(num_micro_batches(units, max(1, cap // unit)), most))
    edges = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
    return [
        tuple(each[len(each) * start // units : len(each) * stop // units] for each in rows)
        for start, stop in pairwise(edges)
    ]
