"""Finding the ranks to retire, because training would be faster without them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.dropping import DropEstimate, StepCosts
from lightning_hetero.comm.link_timing import time_links
from lightning_hetero.comm.world import World
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.monitor.step_timing import StepTiming, duration, stall
from lightning_hetero.monitor.table import RankLabel

T = TypeVar("T")

_MIN_WINDOWS = 4
_SHORTEST, _LONGEST = 1.0, 16.0  # The seconds between reviews, which grow while every rank is useful.
_REVIEWS = 3  # This many in a row must agree, so that a brief load on a node does not retire its ranks.
_NEGLIGIBLE_SECONDS = 1e-9


class RetirementNotice(NamedTuple):
    members: tuple[int, ...]
    message: str


class Retirement:
    """Decides which ranks to retire. All ranks give it the same timings, and call `review` together.

    Args:
        labels: Returns each rank's host and device.
        payload: Returns the bytes that one update sends.
        can_spare: Returns whether the other ranks have the memory to go on without these.
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        world: World,
        membership: Membership,
        labels: Callable[[], Sequence[RankLabel]],
        payload: Callable[[], int],
        can_spare: Callable[[Sequence[int]], bool],
        say: Callable[[str], None],
    ) -> None:
        self._can_spare = can_spare
        self._world, self._membership, self._labels, self._payload, self._say = world, membership, labels, payload, say
        self._warned = False
        self.reset()

    def reset(self) -> None:
        """Clear the timings, which a change of ranks makes invalid."""
        self._steps: list[tuple[float, float]] = []
        """For each step since the last review, its duration and the seconds of it in which all ranks waited."""
        self._idle_seconds: defaultdict[int, list[float]] = defaultdict(list)
        """Each rank's working time in those steps since the last review in which it had no share."""
        self._seconds, self._batches, self._period = 0.0, 0, _SHORTEST
        self._suspects: list[tuple[int, ...]] = []
        self._links: dict[int, float] | None = None

    def record(self, step_timings: Sequence[StepTiming]) -> None:
        if len(step_timings) > 1 and all(each.full for each in step_timings):
            seconds = duration(step_timings)
            self._steps.append((seconds, stall(step_timings)))
            for rank, each in enumerate(step_timings):
                if not each.samples:
                    self._idle_seconds[rank].append(each.timing.working)
            self._seconds, self._batches = self._seconds + seconds, self._batches + step_timings[0].steps

    def is_due(self, window: int) -> bool:
        """Return whether enough has been timed for a review, given the batches in an accumulation ``window``."""
        return self._seconds >= self._period and self._batches >= _MIN_WINDOWS * window

    def review(self, balancer: Balancer | None, may_change: bool) -> RetirementNotice | None:
        """Return the ranks to retire, or warn if they may not leave. All ranks call this, and wait for each other."""
        steps, self._steps, self._seconds, self._batches = self._steps, [], 0.0, 0
        overheads = {rank: median(seconds) for rank, seconds in self._idle_seconds.items()}
        self._idle_seconds.clear()
        # After a rank is lost this call is repeated, and the timings and the balancer describe the old ranks.
        if not steps or balancer is None or (costs := balancer.costs()) is None:
            return None
        world, ranks = self._world, range(self._world.size)
        exchanging = fmean(waited for _, waited in steps)
        islands = self._islands()
        step_costs = StepCosts(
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
        if self._links is None and len(set(islands)) > 2 and self._agreed(_is_worth_timing_links(step_costs)):
            leaders = sorted(set(islands), key=lambda rank: -balancer.sizes[rank])
            self._links = time_links(world, leaders, self._payload())
        if self._links:
            step_costs = replace(step_costs, links=[self._links[island] for island in islands])
        droppable = [rank for rank in ranks if may_change and self._membership.may_retire(rank)]
        verdict = self._agreed(
            step_costs.best_drop(droppable, self._membership.min_ranks) or step_costs.best_drop(ranks, 1)
        )
        verdict = verdict if verdict and self._can_spare(verdict.ranks) else None
        self._suspects = [*self._suspects[1 - _REVIEWS :], verdict.ranks] if verdict else []
        self._period = _SHORTEST if verdict and not self._warned else min(2 * self._period, _LONGEST)
        if not verdict or len(self._suspects) < _REVIEWS or not set(verdict.ranks) <= set().union(*self._suspects[:-1]):
            return None
        names, figures = self._describe(verdict, step_costs, balancer, fmean(seconds for seconds, _ in steps))
        if set(verdict.ranks) <= set(droppable) and world.size - len(verdict.ranks) >= self._membership.min_ranks:
            numbers = self._membership.quorum.numbers
            return RetirementNotice(tuple(numbers[rank] for rank in verdict.ranks), f"dropping {names}. {figures}")
        if not self._warned:
            self._warned = True
            remedy = "Leave that out" + ", or leave `shares` unset" * balancer.is_pinned
            self._say(f"training would be faster without {names}. {figures} {remedy}.")
        return None

    def extra_cpus(self) -> RetirementNotice | None:
        """Return a notice for the CPUs added beside GPUs, if they may retire. It is for a step that cannot use them."""
        membership = self._membership
        ranks = [rank for rank, place in enumerate(self._world.places) if place.device == "cpu"]
        if not (membership.extra_cpus and ranks and all(map(membership.may_retire, ranks)) and self._can_spare(ranks)):
            return None
        message = f"dropping {self._names(ranks)}. The step runs on whole loader batches, and the GPUs take them all."
        return RetirementNotice(tuple(membership.quorum.numbers[rank] for rank in ranks), message)

    def _names(self, ranks: Sequence[int]) -> str:
        labels = self._labels()
        return " and ".join(f"rank {rank} ({labels[rank].device} on {labels[rank].host})" for rank in ranks)

    def _agreed(self, value: T) -> T:
        """Block for rank 0's ``value`` and return it, since machines round differently."""
        return self._world.channel.broadcast("reviewing the ranks", value)

    def _islands(self) -> list[int]:
        """Return, for each rank, the first rank on its node with which it shares an NCCL group, or else itself."""
        world = self._world
        if world.backend == "nccl":
            nodes = [place.node for place in world.places]
            return [nodes.index(node) for node in nodes]
        return [next((team[0] for team in world.teams if rank in team), rank) for rank in range(world.size)]

    def _describe(self, verdict: DropEstimate, costs: StepCosts, balancer: Balancer, step: float) -> tuple[str, str]:
        names, sizes, unit = self._names(verdict.ranks), costs.sizes, balancer.unit
        figures = []
        for rank in verdict.ranks:
            seconds = costs.costs[rank].seconds(least := max(sizes[rank], costs.minimum))
            if rank in balancer.untimed or math.isinf(seconds):
                figures.append(f"Rank {rank} gets no batch, which its device is likely too slow or too small for.")
                continue
            work = _ms(seconds)
            link = f", and its link {_ms(costs.links[rank])} for the gradients" if self._links else ""
            figures.append(f"Rank {rank} needs {work} for {least * unit} of {sum(sizes) * unit} samples{link}.")
        figures.append(
            f"A step takes {_ms(step)}, with {_ms(costs.exchanging)} of communication, and should then take "
            f"{_ms(verdict.without)}."
        )
        return names, " ".join(figures)


def _is_worth_timing_links(step_costs: StepCosts) -> bool:
    """Return whether retiring a rank would help if only its link were slow. Timing the links stalls training."""
    weakest = min(range(len(step_costs.sizes)), key=lambda rank: step_costs.sizes[rank])
    links = [1.0 if island == step_costs.islands[weakest] else _NEGLIGIBLE_SECONDS for island in step_costs.islands]
    return replace(step_costs, links=links).best_drop(range(len(links)), 1) is not None


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
