"""The coordinator's side of forming a new group after a rank is lost, in a job without a driver."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from lightning_hetero.control.quorum import CatchUp, FormGroup, QuorumTracker
from lightning_hetero.control.quorum_manager import request_in
from lightning_hetero.control.wire import Frame, join


class JobQuorum:
    """Carries out a `QuorumTracker`'s decisions. Ranks are identified by their ranks at the job's start.

    The ranks form groups by themselves when some sit out, so each request says which group it comes from.

    Args:
        tell: Sends a frame to these ranks, or with ``None`` to all.
        fail: Ends the job for this cause.
    """

    def __init__(self, tell: Callable[[Iterable[int] | None, Frame], None], fail: Callable[[str], None]) -> None:
        self.lost: set[int] = set()
        self._tell, self._fail = tell, fail
        self._tracker, self._group = QuorumTracker([], 1), [0, 0]
        self._requests: dict[int, Frame] = {}

    def add_request(self, rank: int, frame: Frame) -> None:
        """Take a `QuorumRequest` from one of the ``members`` of a ``group``, named by its call's and its own number."""
        if (group := frame.fields["group"]) != self._group:
            self._tracker, self._group = QuorumTracker(frame.fields["members"], 1), group
            for each in self.lost:
                self._tracker.remove(each)
        if frame.fields["has_ended"]:
            self._tracker.end(rank, request_in(frame))
        else:
            self._tracker.check_in(rank, request := request_in(frame))
            self._requests[rank] = frame
            if not request.is_planned:
                self._tell(self._tracker.members, Frame("abort_group", {"group": group}))
        self._decide()

    def remove(self, ranks: Collection[int]) -> None:
        self.lost.update(ranks)
        for rank in ranks:
            self._tracker.remove(rank)
            self._requests.pop(rank, None)
        self._decide()

    def _decide(self) -> None:
        for decision in self._tracker.decide() if self._requests else ():
            if isinstance(decision, CatchUp):
                self._answer(decision.workers, None, join(decision.messages))
            elif isinstance(decision, FormGroup):
                members, (run, generation) = self._tracker.members, self._group
                self._group, formed = [run, generation + 1], {"slots": members, "lost": sorted(self.lost)}
                self._tell(None, Frame("regrouped", formed))
                self._answer(members, formed)
            else:
                self._fail(getattr(decision, "why", "A rank was lost before training had begun."))
                return

    def _answer(self, ranks: Iterable[int], result: Any, body: bytes = b"") -> None:
        for rank in ranks:
            self._tell([rank], self._requests.pop(rank).reply(result, body))
