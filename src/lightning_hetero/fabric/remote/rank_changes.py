"""Lets a driver's workers join, leave, sit out or stop, between two steps of a hand-written loop."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.trials import Ranks
from lightning_hetero.comm.errors import Regrouped
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.selection import SubsetSelector, why_rank_zero_stays
from lightning_hetero.fabric.reporting import Reporter
from lightning_hetero.lightning.execution import TERMINATED


class RankSignals(NamedTuple):
    """Says whether a rank or its driver has received SIGTERM, and whether workers are waiting to join."""

    has_sigterm: bool
    driver_has_sigterm: bool
    has_arrivals: bool


class RankChanges:
    """Adds and removes ranks between steps, and implements `Constraints` for the `SubsetSelector`.

    All ranks call `on_new_group` and `apply` together, and those block.
    """

    idles_first = False

    def __init__(self, commits: CommitProtocol, reporter: Reporter) -> None:
        self.commits, self._membership, self._say = commits, commits.membership, reporter.say
        self.selector = SubsetSelector(
            commits.world,
            commits.membership,
            self,
            lambda: reporter.labels,
            lambda: round(reporter.bytes_per_batch()),
            reporter.say,
        )
        self.has_sigterm = self.is_interrupted = False
        self.signals: Sequence[RankSignals] = ()
        """Every rank's `own_signals` in the latest step."""
        self.fixed_reason: str | None = None
        """Why the ranks cannot change, if they cannot."""
        self._retired, self._remaining = frozenset[int](), 0

    @property
    def own_signals(self) -> RankSignals:
        return RankSignals(self.has_sigterm, self._membership.must_stop, self._membership.has_arrivals)

    def on_new_group(self) -> None:
        self.selector.on_ranks_changed(self._membership.is_joining)
        self.signals, self._retired = (), self.selector.planned_absent.difference(self._membership.quorum.slots)

    def apply(self, balancer: Balancer | None, remaining: int) -> None:
        """Make the changes that are due with this many steps ``remaining``. Raise `Regrouped` if the ranks are new."""
        commits, selector, self._remaining = self.commits, self.selector, remaining
        if self.is_interrupted:
            raise KeyboardInterrupt
        is_settled = selector.planned_absent.isdisjoint(self._membership.quorum.slots)
        if self.signals and is_settled and not commits.ranks_have_changed and selector.is_due(1):
            commits.atomically(lambda: selector.select(balancer, 1))
        if self.signals and not commits.ranks_have_changed:
            self._change_if_due()
        if commits.ranks_have_changed:
            raise Regrouped

    def obstacles(self) -> Sequence[str | None]:
        quorum = self._membership.quorum
        return [self.fixed_reason or why_rank_zero_stays(quorum), *[self.fixed_reason] * len(quorum.members[1:])]

    def can_spare(self, ranks: Sequence[int]) -> bool:
        return self.commits.world.size - len(ranks) >= self._membership.min_ranks and not self.fixed_reason

    def remaining_batches(self, absent: Ranks, batch_seconds: float) -> float:
        return self._remaining

    def replays_stream(self) -> bool:
        return False

    def _change_if_due(self) -> None:
        commits, membership, absent = self.commits, self._membership, self.selector.planned_absent
        quorum, channel = membership.quorum, commits.world.channel
        signalled = [rank for rank, each in enumerate(self.signals) if each.has_sigterm]
        if any(each.driver_has_sigterm for each in self.signals) or (signalled and not self.can_spare(signalled)):
            self._say("SIGTERM has been received; all ranks are stopping.")
            channel.close()
            raise SystemExit(TERMINATED)
        if (wanted := self._retired - absent) and quorum.rank == 0:
            membership.bring_back(wanted)
        self._retired &= absent
        retiring = tuple(each.number for each in quorum.members if each.slot in absent)
        departing = tuple(quorum.numbers[rank] for rank in signalled)
        arriving = any(each.has_arrivals for each in self.signals)
        if self.fixed_reason and arriving:
            self._say(f"a new worker cannot join, because {self.fixed_reason}.")
        elif retiring or departing or arriving or (membership.is_misordered and not self.fixed_reason):
            channel.close()
            if not commits.ranks_have_changed:
                if retiring:
                    self.selector.start_change()
                commits.change_ranks(retiring, departing, admits=arriving)
