"""Finding the ranks that cost more time than they save."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from lightning_hetero import compat
from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.worth import Accounts, Verdict
from lightning_hetero.comm.probe import time_links
from lightning_hetero.comm.world import World
from lightning_hetero.launch.membership import Membership
from lightning_hetero.run.display import Display
from lightning_hetero.run.loop import Lap, duration, stall
from lightning_hetero.sync.gradients import payload

T = TypeVar("T")

_STEPS = 4
_SHORTEST, _LONGEST = 1.0, 16.0  # Seconds between reviews, which grow while all ranks pay.
_REVIEWS = 3  # In a row, so that a passing load on a machine does not retire it.
_FREE = 1e-9


class Notice(NamedTuple):
    members: tuple[int, ...]
    message: str


class Retirement:
    """All ranks give it the same laps, and call `review` together."""

    def __init__(self, trainer: compat.Trainer, world: World, membership: Membership, display: Display) -> None:
        self._trainer, self._world, self._membership, self._display = trainer, world, membership, display
        self._warned = False
        self.regroup()

    def regroup(self) -> None:
        self._steps: list[tuple[float, float]] = []
        """The seconds of each since the last review, and those of them in which all ranks waited."""
        self._idling: defaultdict[int, list[float]] = defaultdict(list)
        """The working time of each rank in those of them in which it had no share."""
        self._seconds, self._batches, self._period = 0.0, 0, _SHORTEST
        self._suspects: list[tuple[int, ...]] = []
        self._links: dict[int, float] | None = None

    def record(self, laps: Sequence[Lap]) -> None:
        if len(laps) > 1 and all(lap.full for lap in laps):
            seconds = duration(laps)
            self._steps.append((seconds, stall(laps)))
            for rank, lap in enumerate(laps):
                if not lap.samples:
                    self._idling[rank].append(lap.timing.working)
            self._seconds, self._batches = self._seconds + seconds, self._batches + laps[0].steps

    @property
    def is_due(self) -> bool:
        return self._seconds >= self._period and self._batches >= _STEPS * self._trainer.accumulate_grad_batches

    def review(self, balancer: Balancer | None, may_change: bool) -> Notice | None:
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
        accounts = Accounts(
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
            with self._membership.connecting():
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
            numbers = self._membership.lineup.numbers
            return Notice(tuple(numbers[rank] for rank in verdict.ranks), f"retiring {names}. {figures}")
        if not self._warned:
            self._warned = True
            remedy = "Leave that out" + ", or leave `shares` unset" * balancer.is_pinned
            self._display.say(f"training would be faster without {names}. {figures} {remedy}.")
        return None

    def extra_cpus(self) -> Notice | None:
        """Name the CPUs that we added beside GPUs, if they may retire, for a step that gives them nothing to do."""
        membership = self._membership
        ranks = [rank for rank, place in enumerate(self._world.places) if place.device == "cpu"]
        if not (membership.extra_cpus and ranks and all(map(membership.may_retire, ranks))):
            return None
        message = f"retiring {self._names(ranks)}. The step runs on whole loader batches, and the GPUs take them all."
        return Notice(tuple(membership.lineup.numbers[rank] for rank in ranks), message)

    def _names(self, ranks: Sequence[int]) -> str:
        seats = self._display.seats
        return " and ".join(f"rank {rank} ({seats[rank].device} on {seats[rank].host})" for rank in ranks)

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

    def _payload(self) -> int:
        return payload(self._trainer.lightning_module, self._trainer.strategy.settings.compression)

    def _describe(self, verdict: Verdict, accounts: Accounts, balancer: Balancer, step: float) -> tuple[str, str]:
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


def _blames_a_link(accounts: Accounts) -> bool:
    """Whether dropping a rank would pay if its link were the only slow one. Timing the links holds training up."""
    weakest = min(range(len(accounts.sizes)), key=lambda rank: accounts.sizes[rank])
    links = [1.0 if island == accounts.islands[weakest] else _FREE for island in accounts.islands]
    return replace(accounts, links=links).verdict(range(len(links)), 1) is not None


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
