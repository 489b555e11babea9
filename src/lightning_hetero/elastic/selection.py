"""Selects the ranks of a fit that should sit out, because training is faster without them."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import NamedTuple, Protocol, TypeVar

from typing_extensions import override

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.subsets import StepCosts, SubsetEstimate
from lightning_hetero.balance.trials import Proposal, Ranks, TrialResult, TrialSchedule
from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.link_timing import time_links
from lightning_hetero.comm.world import World
from lightning_hetero.elastic.membership import Membership, Quorum
from lightning_hetero.monitor.step_timing import StepTiming, duration, stall
from lightning_hetero.monitor.table import RankLabel

T = TypeVar("T")

_MIN_WINDOWS, _LONG_WINDOW = 4, 2.0  # Half as many windows are enough if each takes this many seconds.
_SHORTEST, _LONGEST = 1.0, 16.0  # The seconds between reviews, which grow while there is nothing to try.
_WARM_UP = 2  # The timings after a change of ranks that do not count.
_REVIEWS_BEFORE_WARNING = 3
_RANK_ZERO_MARGIN = 1.15  # Rank 0 holds the loggers, so it stays unless that makes steps this much slower.
_REGROUP_SECONDS = 0.25  # A guess at the time to form a group and open the loaders, until that has been timed.
_STATE_PER_EXCHANGE = 2  # Weights and AdamW's state take about this many times as long to send as a step's gradients.
_NEGLIGIBLE_SECONDS = 1e-9


class Constraints(Protocol):
    """Says what the training framework and the user's code allow. All ranks get the same answers."""

    @property
    def idles_first(self) -> bool:
        """Whether a rank gets no share of one optimizer step before it leaves, to reveal per-rank state."""

    def obstacles(self) -> Sequence[str | None]:
        """Return for each rank why it cannot sit out, or ``None``. All ranks call this, and it may block."""

    def can_spare(self, ranks: Sequence[int]) -> bool:
        """Return whether the other ranks have the memory to go on without these."""

    def remaining_batches(self, absent: Ranks, batch_seconds: float) -> float:
        """Return the batches until the ranks in these slots must come back. If there are none, until the fit ends."""

    def replays_stream(self) -> bool:
        """Return whether a change of ranks reads the epoch's data again."""


@dataclass
class _Decisions:
    """All that a review decides or remembers. Rank 0 sends it to the others, since machines round differently."""

    schedule: TrialSchedule = field(default_factory=TrialSchedule)
    excluded: Ranks = frozenset()
    """The slots that sit out of the whole fit."""
    lost: Ranks = frozenset()
    """The lost slots that these decisions already allow for."""
    period: float = _SHORTEST
    labels: dict[int, RankLabel] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    """These two hold the label of each slot that has sat out, and why it did."""
    leaving_seconds: float = _REGROUP_SECONDS
    returning_seconds: float | None = None
    exchanging: float = 0.0
    """The seconds of a step's communication, as last measured with all ranks."""
    longest_absence: float = 0.0
    blocked_reviews: int = 0
    has_warned: bool = False


class _Timed(NamedTuple):
    seconds: float
    stalled: float
    batches: int
    loading: float
    """The part of ``seconds`` that the cost model does not cover, and that fewer ranks would not save."""


class SubsetSelector(Stateful):
    """Decides which ranks sit out. All ranks give it the same timings, and call `select` together.

    Ranks are named by their slots, which stay the same when the group changes.

    Args:
        labels: Returns each rank's number, host and device.
        payload: Returns the bytes that one update sends.
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        world: World,
        membership: Membership,
        constraints: Constraints,
        labels: Callable[[], Sequence[RankLabel]],
        payload: Callable[[], int],
        say: Callable[[str], None],
    ) -> None:
        self._world, self._membership, self._constraints = world, membership, constraints
        self._labels, self._payload, self._say = labels, payload, say
        self._decided = _Decisions()
        self._timed: list[_Timed] = []
        self._idle_seconds: defaultdict[int, list[float]] = defaultdict(list)
        """Each rank's working time in those steps since the last review in which it had no share."""
        self._timed_slots: list[int] = []
        self._seconds = self._epoch_seconds = 0.0
        self._batches, self._warm_up = 0, _WARM_UP
        self._links: dict[int, float] | None = None
        self._change: float | None = None
        """When the change of ranks that is being timed began."""

    @property
    def planned_absent(self) -> Ranks:
        """The slots whose ranks should sit out."""
        return self._decided.schedule.absent | self.excluded

    @property
    def excluded(self) -> Ranks:
        return self._decided.excluded

    @property
    def absent_labels(self) -> list[RankLabel]:
        present = self._membership.quorum.slots
        return [self._decided.labels[slot] for slot in sorted(self.planned_absent) if slot not in present]

    @property
    def absences(self) -> dict[RankLabel, str]:
        """The reason why each absent rank sits out. The labels are numbered by slot."""
        decided, slots = self._decided, self.planned_absent.difference(self._membership.quorum.slots)
        return {decided.labels[slot]._replace(rank=slot): decided.reasons[slot] for slot in sorted(slots)}

    def record(self, step_timings: Sequence[StepTiming], loads_shares: bool = True) -> None:
        """Add a step's timings. ``loads_shares`` says whether a rank's loading time depends on its share."""
        seconds, self._warm_up = duration(step_timings), self._warm_up - 1
        self._epoch_seconds += seconds
        if self._change:
            self._decided.leaving_seconds, self._change = time.monotonic() - self._change - seconds, None
        if self._warm_up >= 0 or not all(each.full for each in step_timings):
            return
        if (slots := self._membership.quorum.slots) != self._timed_slots:
            self._timed_slots, self._links, self._decided.period = slots, None, _SHORTEST
            self._decided.schedule.clear_intervals()
            self._start_interval()
        loading = [0.0 if loads_shares else each.timing.loading for each in step_timings]
        self._timed.append(_Timed(seconds, stall(step_timings), step_timings[0].steps, max(loading)))
        self._seconds, self._batches = self._seconds + seconds, self._batches + step_timings[0].steps
        for rank, each in enumerate(step_timings):
            if not each.samples:
                self._idle_seconds[rank].append(each.timing.working - loading[rank])

    def start_epoch(self) -> None:
        self._epoch_seconds = 0.0

    def restart_timing(self) -> None:
        """Discard the timings so far, since the ranks have changed how they communicate."""
        self._timed_slots, self._warm_up = [], _WARM_UP

    def start_change(self) -> None:
        """On a rank that stays, start timing a change of ranks. If ranks leave, that ends with the next step."""
        self._change = time.monotonic()

    def end_return(self) -> None:
        """End the timing of a change in which ranks have come back. Blocks for all ranks."""
        own, self._change = time.monotonic() - self._change if self._change else 0.0, None
        self._decided.returning_seconds = max(self._world.channel.exchange("reviewing the ranks", own))

    def is_worth_leaving(self, window: int) -> bool:
        """Return whether the `planned_absent` ranks would be away for long enough to repay the change."""
        schedule = self._decided.schedule
        batches = self._absence(schedule.absent, schedule.seconds_with_all - schedule.saving, window)
        return schedule.saving > 0 and batches * schedule.saving >= self._change_seconds()

    def is_due(self, window: int) -> bool:
        """Return whether enough has been timed for a review, given the batches in an accumulation ``window``."""
        least = _MIN_WINDOWS // 2 if self._seconds >= _LONG_WINDOW * _MIN_WINDOWS / 2 else _MIN_WINDOWS
        is_timed = self._seconds >= self._decided.period and self._batches >= least * window
        return is_timed and self._timed_slots == self._membership.quorum.slots

    def select(self, balancer: Balancer | None, window: int) -> None:
        """Start or end a trial, or warn of a rank that cannot sit out. Blocks for all ranks."""
        timed, elapsed, batches = self._timed, self._seconds, self._batches
        overheads = {rank: median(seconds) for rank, seconds in self._idle_seconds.items()}
        self._start_interval()
        # After a rank is lost this call is repeated, and the timings and the balancer describe the old ranks.
        if not timed or balancer is None:
            return
        decided, exchanging = self._decided, fmean(each.stalled for each in timed)
        if decided.schedule.absent & set(self._timed_slots):
            self.cancel_departures()
        decided.schedule.add_interval(elapsed / batches)
        decided.exchanging = decided.exchanging if decided.schedule.absent else exchanging
        costs = self._step_costs(balancer, exchanging, overheads)
        costs = costs and replace(costs, measured=median(each.seconds - each.loading for each in timed))
        has_candidate = self._agreed(bool(costs and costs.best_subset(range(self._world.size), 1)))
        obstacles = self._constraints.obstacles() if has_candidate else []
        message = None
        if self._world.rank == 0:
            message = self._decide(costs if has_candidate else None, obstacles, balancer, elapsed, window)
        self._decided, message = self._agreed((decided, message))
        if message:
            self._say(message)

    def cancel_departures(self) -> None:
        """Call off the departure of the ranks that have not left yet. All ranks call this."""
        schedule = self._decided.schedule
        schedule.reset(schedule.absent.difference(self._membership.quorum.slots))

    def leave_out(self, ranks: Sequence[int], because: str) -> None:
        """Have ``ranks`` sit out of the whole fit, and tell the user why. All ranks call this."""
        slots = self._decided.excluded = self._remember(ranks, f"{because[0].upper()}{because[1:]}.")
        self._say(f"{self._names(slots)} will sit out, because {because}.")

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        own = (self._decided, self._links, self._timed_slots, self._timed, self._seconds, self._batches)
        self._decided, self._links, self._timed_slots, self._timed, self._seconds, self._batches = self._agreed(own)
        self._warm_up, decided = _WARM_UP, self._decided
        self._idle_seconds.clear()
        if decided.lost != (lost := self._membership.lost_slots):
            decided.lost, decided.excluded = lost, decided.excluded - lost
            decided.schedule.reset(decided.schedule.absent.difference(lost, self._membership.quorum.slots))

    def _decide(
        self,
        costs: StepCosts | None,
        obstacles: Sequence[str | None],
        balancer: Balancer,
        elapsed: float,
        window: int,
    ) -> str | None:
        """Update the decisions on rank 0, and return what to tell the user."""
        decided, schedule, slots = self._decided, self._decided.schedule, self._membership.quorum.slots
        # A driver's workers take a while to come back.
        if schedule.is_trying and (schedule.absent or schedule.absent_before & set(slots)):
            return self._describe_result(result, window) if (result := schedule.conclude()) else None
        estimate = costs and self._best_allowed(costs, obstacles, window)
        proposal, absence = None, 0.0
        if estimate:
            absent = schedule.absent | {slots[rank] for rank in estimate.ranks}
            proposal = Proposal(absent, estimate.without / estimate.with_them, estimate.best_case / estimate.with_them)
            absence = self._absence(absent, schedule.seconds, window)
            decided.longest_absence = max(decided.longest_absence, absence)
        remaining = (absence, self._constraints.remaining_batches(frozenset(), schedule.seconds))
        started = schedule.consider(proposal, elapsed, self._change_seconds(), window, remaining)
        is_busy = started or (proposal and not schedule.has_failed(proposal.absent))
        decided.period = _SHORTEST if is_busy else min(2 * decided.period, _LONGEST)
        if started and costs and estimate and started.absent:
            figures = self._figures(estimate, costs, balancer)
            names = self._names(self._remember(estimate.ranks, f"It slowed training down. {figures}"))
            return f"trying a few steps without {names}. {figures}"
        return self._warning(costs, obstacles, balancer, remaining[1]) if costs else None

    def _best_allowed(self, costs: StepCosts, obstacles: Sequence[str | None], window: int) -> SubsetEstimate | None:
        """Return the best ranks to try without, among those with no obstacle."""
        optional = [rank for rank, obstacle in enumerate(obstacles) if not obstacle]
        fewest = self._membership.min_ranks
        best, others = (costs.best_subset(each, fewest) for each in (optional, [rank for rank in optional if rank]))

        def seconds_with_returns(estimate: SubsetEstimate) -> float:
            schedule, slots = self._decided.schedule, self._membership.quorum.slots
            absence = self._absence(
                schedule.absent | {slots[rank] for rank in estimate.ranks}, schedule.seconds, window
            )
            return estimate.best_case + self._change_seconds() * window / max(absence, 1)

        if best and others and seconds_with_returns(others) < seconds_with_returns(best) * _RANK_ZERO_MARGIN:
            best = others
        return best if best and self._constraints.can_spare(best.ranks) else None

    def _warning(
        self, costs: StepCosts, obstacles: Sequence[str | None], balancer: Balancer, remaining: float
    ) -> str | None:
        """Return a warning, once, if several reviews in a row predict a gain from ranks that cannot sit out."""
        decided, best = self._decided, costs.best_subset(range(self._world.size), 1)
        if decided.has_warned or not (best and best.is_gain and self._constraints.can_spare(best.ranks)):
            decided.blocked_reviews = 0
            return None
        obstacle = next(filter(None, (obstacles[rank] for rank in best.ranks)), None)
        saving = decided.schedule.seconds * (1 - best.best_case / best.with_them)
        if self._world.size - len(best.ranks) < self._membership.min_ranks:
            obstacle = f"min_workers is {self._membership.min_ranks}"
        elif not obstacle and decided.longest_absence * saving < self._change_seconds() < remaining * saving:
            obstacle = "epoch ends, validations and checkpoints need all ranks, and are too frequent"
        decided.blocked_reviews = decided.blocked_reviews + 1 if obstacle else 0
        decided.has_warned = decided.blocked_reviews == _REVIEWS_BEFORE_WARNING
        decided.period = _SHORTEST if obstacle else decided.period
        if not decided.has_warned:
            return None
        names = _joined([self._labels()[rank] for rank in best.ranks])
        return (
            f"training would be faster without {names}. {self._figures(best, costs, balancer)} Sitting out is not "
            f"possible, because {obstacle}. Change that, or leave the device out."
        )

    def _step_costs(self, balancer: Balancer, exchanging: float, overheads: dict[int, float]) -> StepCosts | None:
        """Return the model of the present ranks, if there are several and they are timed. May block for all ranks."""
        if self._world.size == 1 or (costs := balancer.costs()) is None:
            return None
        islands, links = self._islands(), [1.0] * self._world.size
        pinned, idles = balancer.is_pinned, balancer.idles
        found = StepCosts(costs, balancer.sizes, balancer.minimum, pinned, exchanging, islands, links, idles, overheads)
        if self._links is None and len(set(islands)) > 2 and self._agreed(_is_worth_timing_links(found)):
            leaders = sorted(set(islands), key=lambda rank: -balancer.sizes[rank])
            self._links = time_links(self._world, leaders, self._payload())
        return replace(found, links=[self._links[island] for island in islands]) if self._links else found

    def _absence(self, absent: Ranks, batch_seconds: float, window: int) -> float:
        """Return the batches for which these slots can sit out, or 0 if those are too few to be timed."""
        batches = self._constraints.remaining_batches(absent, batch_seconds)
        return batches if batches > _WARM_UP * window else 0.0

    def _change_seconds(self) -> float:
        """Estimate the time for ranks to leave and to come back. Reading a stream again is taken to cost a tenth."""
        decided = self._decided
        returning = decided.returning_seconds or _REGROUP_SECONDS + _STATE_PER_EXCHANGE * decided.exchanging
        idling = self._constraints.idles_first * decided.schedule.seconds_with_all
        return (
            idling + decided.leaving_seconds + returning + self._constraints.replays_stream() * self._epoch_seconds / 10
        )

    def _start_interval(self) -> None:
        self._timed, self._seconds, self._batches = [], 0.0, 0
        self._idle_seconds.clear()

    def _remember(self, ranks: Sequence[int], reason: str) -> Ranks:
        """Keep the labels of ``ranks``, which are about to leave, and return their slots."""
        slots, labels = self._membership.quorum.slots, self._labels()
        self._decided.labels |= {slots[rank]: labels[rank] for rank in ranks}
        self._decided.reasons |= {slots[rank]: reason for rank in ranks}
        return frozenset(slots[rank] for rank in ranks)

    def _names(self, slots: Collection[int]) -> str:
        return _joined([self._decided.labels[slot] for slot in sorted(slots)])

    def _agreed(self, value: T) -> T:
        """Block for rank 0's ``value`` and return it."""
        return self._world.channel.broadcast("reviewing the ranks", value)

    def _islands(self) -> list[int]:
        """Return, for each rank, the first rank on its node with which it shares an NCCL group, or else itself."""
        world = self._world
        if world.backend == "nccl":
            nodes = [place.node for place in world.places]
            return [nodes.index(node) for node in nodes]
        return [next((team[0] for team in world.teams if rank in team), rank) for rank in range(world.size)]

    def _describe_result(self, result: TrialResult, window: int) -> str | None:
        tried, before = _ms(result.seconds * window), _ms(result.seconds_before * window)
        if result.tried:
            names = self._names(result.tried - result.before)
            outcome = f"going on without {names}" if result.is_kept else f"going on with {names}"
            return f"{outcome}. A step took {before} before the trial, and {tried} in it."
        names = self._names(result.before)
        return f"going on with {names} again. A step took {before}, and now takes {tried}." if result.is_kept else None

    def _figures(self, estimate: SubsetEstimate, costs: StepCosts, balancer: Balancer) -> str:
        sizes, unit, figures = costs.sizes, balancer.unit, []
        for rank in estimate.ranks:
            seconds, number = (
                costs.costs[rank].seconds(least := max(sizes[rank], costs.minimum)),
                self._labels()[rank].rank,
            )
            if rank in balancer.untimed or seconds == float("inf"):
                figures.append(f"Rank {number} gets no batch, which its device is likely too slow or too small for.")
                continue
            link = f", and its link {_ms(costs.links[rank])} for the gradients" if self._links else ""
            figures.append(
                f"Rank {number} needs {_ms(seconds)} for {least * unit} of {sum(sizes) * unit} samples{link}."
            )
        figures.append(f"A step takes {_ms(estimate.with_them)}, with {_ms(costs.exchanging)} of communication.")
        return " ".join(figures)


def why_rank_zero_stays(quorum: Quorum) -> str | None:
    """Return why rank 0 cannot sit out whatever the user's code does, as under ``hetero launch --share``."""
    is_shared = any(each.is_optional for each in quorum.members)
    return "rank 0 stays on the machine that launched the run" if is_shared else None


def _is_worth_timing_links(step_costs: StepCosts) -> bool:
    """Return whether leaving a rank out would help if only its link were slow. Timing the links stalls training."""
    weakest = min(range(len(step_costs.sizes)), key=lambda rank: step_costs.sizes[rank])
    links = [1.0 if island == step_costs.islands[weakest] else _NEGLIGIBLE_SECONDS for island in step_costs.islands]
    best = replace(step_costs, links=links).best_subset(range(len(links)), 1)
    return best is not None and best.is_gain


def _joined(labels: Sequence[RankLabel]) -> str:
    return " and ".join(f"rank {each.rank} ({each.device} on {each.host})" for each in labels)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
