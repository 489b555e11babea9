"""Committing work on all ranks, and forming a new group when a rank is lost. See `docs/recovery.md`.

Work is *uncommitted* from its savepoint until all ranks have said that they have finished it. If a rank is lost in
that time, every survivor rolls back to the savepoint. At any other time the exchange that failed is made again among
the survivors, inside the hook that called it, so that no hook runs twice.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.state import Rollback, StateRegistry
from lightning_hetero.comm.errors import Regrouped
from lightning_hetero.comm.world import World
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.elastic.membership import Membership

T = TypeVar("T")


class CommitProtocol:
    """Commits or rolls back work. All ranks call each method together, and those that commit or regroup wait for all.

    Args:
        disconnect: Adopts this process's new rank and world size, once the old groups have been destroyed.
        connect: Opens the groups of the new ranks.
    """

    def __init__(
        self,
        world: World,
        membership: Membership,
        state: StateRegistry,
        disconnect: Callable[[], None],
        connect: Callable[[], None],
    ) -> None:
        self.world, self.membership, self.state = world, membership, state
        self._channel, self._disconnect, self._connect = world.channel, disconnect, connect
        self.is_training = False
        """Whether this rank holds the state of a fit that can go on with other ranks."""
        self.ranks_have_changed = False
        """Whether a new group has formed since `note_adapting`."""
        self.rollback: Rollback | None = None
        """The function that restores the savepoint of the uncommitted work."""
        self.on_commit: Callable[[], None] = lambda: None
        self.complete_weights: Callable[[], None] = lambda: None
        """Blocks for the weights that are still on their way. All ranks call it before any atomic work."""
        self._metric_holders: set[int] = set()
        """The numbers of the members that hold a part of the epoch's metrics."""
        self._has_lost_metrics = False
        if membership.survives:
            self._channel.on_failure = self._recover_exchange

    @property
    def has_uncommitted_work(self) -> bool:
        """Whether there is uncommitted work."""
        return self._channel.uncommitted

    def quorum_request(self, **more: Any) -> QuorumRequest:
        """Return a request that tells the coordinator how far this rank has come. No other rank takes part."""
        return QuorumRequest(self._channel.completed, self._channel.last_messages, self.is_training, **more)

    def start_training(self) -> None:
        """Note that the present ranks all hold the fit's state."""
        self.is_training, self._metric_holders = self.membership.survives, set(self.membership.numbers)
        self.membership.start_training()

    def note_adapting(self) -> None:
        """Note that the run is being adapted to the present ranks."""
        self.ranks_have_changed = self._has_lost_metrics = False

    def begin(self, rollback: Rollback | None = None) -> None:
        """Start uncommitted work. Without a ``rollback``, the latest one stays in force."""
        self.rollback, self._channel.uncommitted = rollback or self.rollback, True

    def commit(self) -> None:
        """Block until all ranks have finished the uncommitted work. If it returns on one, it does on every survivor."""
        if self.has_uncommitted_work:
            self.world.wait_for_nccl()
            self._channel.exchange("agreeing that the work counts", None)
            self.discard()
            self.state.release_savepoint()
            self.on_commit()

    def discard(self) -> None:
        """Stop tracking the uncommitted work, without a commit or a rollback. No other rank takes part."""
        self._channel.uncommitted, self.rollback = False, None

    def roll_back(self) -> None:
        """Restore the savepoint. No other rank takes part."""
        rollback = self.rollback
        self.discard()
        if rollback is None:
            raise RankFailure("A rank was lost between two calls of the optimizer's closure, in the first step.")
        rollback()
        self.state.release_savepoint()
        if self._has_lost_metrics:
            self.state.on_rank_lost()

    def atomically(self, work: Callable[[], T]) -> T:
        """Run ``work``, which needs all ranks and must be safe to repeat, until it has ended with no rank lost."""
        if not self.is_training or self.has_uncommitted_work:
            self.complete_weights()
            return work()
        results = []

        def attempt() -> None:
            self.begin()
            self.complete_weights()
            results.append(work())
            self.commit()

        try:
            while not self.attempt(attempt):
                pass
        finally:
            self._channel.uncommitted = False
        return results[-1]

    def attempt(self, work: Callable[[], None], blame_newcomers: bool = False) -> bool:
        """Run ``work``. If a rank is lost while it is uncommitted, form a new group and return False.

        Args:
            blame_newcomers: Whether to treat any error as the joining ranks' fault, and go on without them.
        """
        try:
            work()
        except Regrouped:
            return False
        except Exception as error:
            if not (self.has_uncommitted_work and self._is_recoverable(error, blame_newcomers)):
                raise
            fault = self.membership.describe_fault(error)
        else:
            return True
        # Outside `except`, the exception has been freed, and with it the frames that held the old groups' work.
        self._regroup(**fault)
        return False

    def change_ranks(
        self, retiring: tuple[int, ...] = (), departing: tuple[int, ...] = (), admits: bool = False
    ) -> None:
        """Form a new group between two steps, as all ranks have agreed. The arguments are a `QuorumRequest`'s."""
        self._metric_holders -= {*retiring, *departing}
        self._regroup(is_planned=True, retiring=retiring, departing=departing, admits=admits)

    def abort(self, cause: str) -> None:
        """End every rank's uncommitted work, so that all can roll it back. Blocks until a new group has formed."""
        self._regroup(repeats_step=True, fault=cause)

    def reconnect(self) -> None:
        """Open the groups of a quorum that the membership has adopted by itself."""
        self._disconnect()
        self.ranks_have_changed = True
        self._connect()

    def _is_recoverable(self, error: Exception, blame_newcomers: bool = False) -> bool:
        membership = self.membership
        if blame_newcomers and membership.has_driver and membership.quorum.newcomers and not membership.is_joining:
            return not isinstance(error, RankFailure)
        return membership.is_recoverable(error)

    def _recover_exchange(self, error: Exception) -> None:
        """Recover from a failed exchange, or raise ``error``. The channel calls this as `Channel.on_failure`."""
        if not self._is_recoverable(error):
            raise error
        if self._regroup(until_settled=True, **self.membership.describe_fault(error)) and self.has_uncommitted_work:
            raise Regrouped from None

    def _regroup(self, until_settled: bool = False, **request: Any) -> bool:
        """Block until a new group forms. With ``until_settled``, return False if the open exchange completes first."""
        membership = self.membership
        while True:
            if (messages := membership.regroup(self.quorum_request(**request))) is not None:
                self._channel.complete(list(messages))
                if until_settled:
                    return False
                continue
            self._disconnect()
            self.ranks_have_changed = True
            if self._metric_holders - set(membership.numbers):
                self._metric_holders &= set(membership.numbers)
                self._has_lost_metrics = True
                if self.rollback is None:
                    self.state.on_rank_lost()
            try:
                self._connect()
            except Exception as error:
                if not self._is_recoverable(error, blame_newcomers=True):
                    raise
                request = membership.describe_fault(error)
            else:
                return True
