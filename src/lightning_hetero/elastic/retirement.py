"""Finding the ranks that cost more time than they save."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.dropping import DropEstimate, StepCosts
from lightning_hetero.comm.probe import time_links
from lightning_hetero.comm.world import World
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.monitor.step_timing import StepTiming, duration, stall
from lightning_hetero.monitor.table import RankLabel

T = TypeVar("T")

_STEPS = 4
_SHORTEST, _LONGEST = 1.0, 16.0  # Seconds between reviews, which grow while all ranks pay.
_REVIEWS = 3  # In a row, so that a passing load on a machine does not retire it.
_FREE = 1e-9


class RetirementNotice(NamedTuple):
    members: tuple[int, ...]
    message: str


class Retirement:
    """Decides which ranks to drop. All ranks give it the same timings, and call `review` together.

    Args:
        labels: Gives each rank's host and device.
        payload: Gives the bytes that one update sends.
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        world: World,
        membership: Membership,
        labels: Callable[[], Sequence[RankLabel]],
        payload: Callable[[], int],
        say: Callable[[str], None],
    ) -> None:
        self._world, self._membership, self._labels, self._payload, self._say = world, membership, labels, payload, say
        self._warned = False
        self.reset()

    def reset(self) -> None:
        """Forget the timings, which were those of other ranks."""
        self._steps: list[tuple[float, float]] = []
        """The seconds of each since the last review, and those of them in which all ranks waited."""
        self._idling: defaultdict[int, list[float]] = defaultdict(list)
        """The working time of each rank in those of them in which it had no share."""
        self._seconds, self._batches, self._period = 0.0, 0, _SHORTEST
        self._suspects: list[tuple[int, ...]] = []
        self._links: dict[int, float] | None = None

    def record(self, step_timings: Sequence[StepTiming]) -> None:
        if len(step_timings) > 1 and all(lap.full for lap in step_timings):
            seconds = duration(step_timings)
            self._steps.append((seconds, stall(step_timings)))
            for rank, lap in enumerate(step_timings):
                if not lap.samples:
                    self._idling[rank].append(lap.timing.working)
            self._seconds, self._batches = self._seconds + seconds, self._batches + step_timings[0].steps

    def is_due(self, window: int) -> bool:
        """Whether enough has been timed for a review, given the batches in an accumulation ``window``."""
        return self._seconds >= self._period and self._batches >= _STEPS * window

    def review(self, balancer: Balancer | None, may_change: bool) -> RetirementNotice | None:
        """Who is to retire. Ranks that should, but may not, get a warning. Blocks."""
        steps, self._steps, self._seconds, self._batches = self._steps, [], 0.0, 0
        overheads = {rank: median(seconds) for rank, seconds in self._idling.items()}
        self._idling.clear()
        # After a loss it is called again, with timings and a balancer that are the old ranks'.
        if not steps or balancer is None or (costs := balancer.costs()) is None:
            return None
        world, ranks = self._world, range(self._world.size)
        exchanging = fmean(waited for _, waited in steps)
        islands = self._islands()
        accounts = StepCosts(
            costs,
            balancer.sizes,
            balancer.minimum,
            balancer.is_pinned,
            exchanging,
            islands,
            [1.0] * world.size,
            balancer.idles,
            overheads,
        )
        if self._links is None and len(set(islands)) > 2 and self._agreed(_blames_a_link(accounts)):
            leaders = sorted(set(islands), key=lambda rank: -balancer.sizes[rank])
            self._links = time_links(world, leaders, self._payload())
        if self._links:
            accounts = replace(accounts, links=[self._links[island] for island in islands])
        droppable = [rank for rank in ranks if may_change and self._membership.may_retire(rank)]
        verdict = self._agreed(accounts.verdict(droppable, self._membership.fewest) or accounts.verdict(ranks, 1))
        self._suspects = [*self._suspects[1 - _REVIEWS :], verdict.ranks] if verdict else []
        self._period = _SHORTEST if verdict and not self._warned else min(2 * self._period, _LONGEST)
        if not verdict or len(self._suspects) < _REVIEWS or not set(verdict.ranks) <= set().union(*self._suspects[:-1]):
            return None
        names, figures = self._describe(verdict, accounts, balancer, fmean(seconds for seconds, _ in steps))
        if set(verdict.ranks) <= set(droppable) and world.size - len(verdict.ranks) >= self._membership.fewest:
            numbers = self._membership.quorum.numbers
            return RetirementNotice(tuple(numbers[rank] for rank in verdict.ranks), f"retiring {names}. {figures}")
        if not self._warned:
            self._warned = True
            remedy = "Leave that out" + ", or leave `shares` unset" * balancer.is_pinned
            self._say(f"training would be faster without {names}. {figures} {remedy}.")
        return None

    def extra_cpus(self) -> RetirementNotice | None:
        """Name the CPUs that we added beside GPUs, if they may retire, for a step that gives them nothing to do."""
        membership = self._membership
        ranks = [rank for rank, place in enumerate(self._world.places) if place.device == "cpu"]
        if not (membership.extra_cpus and ranks and all(map(membership.may_retire, ranks))):
            return None
        message = f"retiring {self._names(ranks)}. The step runs on whole loader batches, and the GPUs take them all."
        return RetirementNotice(tuple(membership.quorum.numbers[rank] for rank in ranks), message)

    def _names(self, ranks: Sequence[int]) -> str:
        labels = self._labels()
        return " and ".join(f"rank {rank} ({labels[rank].device} on {labels[rank].host})" for rank in ranks)

    def _agreed(self, value: T) -> T:
        """Rank 0's, since machines round differently."""
        return self._world.channel.broadcast("reviewing the ranks", value)

    def _islands(self) -> list[int]:
        """For each rank, the first of those that it shares NCCL with on its node."""
        world = self._world
        if world.backend == "nccl":
            nodes = [place.node for place in world.places]
            return [nodes.index(node) for node in nodes]
        return [next((team[0] for team in world.teams if rank in team), rank) for rank in range(world.size)]

    def _describe(self, verdict: DropEstimate, accounts: StepCosts, balancer: Balancer, step: float) -> tuple[str, str]:
        names, sizes, unit = self._names(verdict.ranks), accounts.sizes, balancer.unit
        figures = []
        for rank in verdict.ranks:
            seconds = accounts.costs[rank].seconds(least := max(sizes[rank], accounts.minimum))
            if rank in balancer.untimed or math.isinf(seconds):
                figures.append(f"Rank {rank} gets no batch, which its device is likely too slow or too small for.")
                continue
            work = _ms(seconds)
            link = f", and its link {_ms(accounts.links[rank])} for the gradients" if self._links else ""
            figures.append(f"Rank {rank} needs {work} for {least * unit} of {sum(sizes) * unit} samples{link}.")
        figures.append(
            f"A step takes {_ms(step)}, with {_ms(accounts.exchanging)} of communication, and should then take "
            f"{_ms(verdict.without)}."
        )
        return names, " ".join(figures)


def _blames_a_link(accounts: StepCosts) -> bool:
    """Whether dropping a rank would pay if its link were the only slow one. Timing the links holds training up."""
    weakest = min(range(len(accounts.sizes)), key=lambda rank: accounts.sizes[rank])
    links = [1.0 if island == accounts.islands[weakest] else _FREE for island in accounts.islands]
    return replace(accounts, links=links).verdict(range(len(links)), 1) is not None


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
