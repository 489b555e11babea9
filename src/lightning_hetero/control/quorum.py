"""Decides which workers are the ranks of an elastic run. This module does no input or output.

Nothing is decided until every member has sent a `QuorumRequest`, ended its call or been lost. So no survivor is still
making progress, and all get the same answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

_RETRIES = 3  # Groups in a row that may fail without the loss of a member.
_PROGRESS = 100  # Exchanges after which a group counts as having worked.


class QuorumRequest(NamedTuple):
    """The state that a rank reports to the coordinator when it needs a new process group."""

    completed: int = 0
    last: Sequence[bytes] = ()
    """The number of exchanges that the rank's channel has completed, and the messages of the last one."""
    is_training: bool = False
    """Whether the rank holds the state of a fit that can go on with other ranks."""
    is_planned: bool = False
    """Whether the rank has stopped between two steps, as all ranks agreed, and not because of a fault."""
    retiring: tuple[int, ...] = ()
    departing: tuple[int, ...] = ()
    """The workers that leave. A departing one, such as for a reboot, is replaced if possible; a retiring one is not."""
    admits: bool = False
    """Whether the rank is ready to send its state to new ranks."""
    is_stuck: bool = False
    """Whether the fault has ended the rank's call of the Trainer."""
    repeats_step: bool = False
    """Whether the rank has given up its step, to run it in another way. No connection is then at fault."""
    fault: str = ""
    suspect: int | None = None
    """The member that this rank could not reach, which may be itself."""


class CatchUp(NamedTuple):
    """The decision to replay the messages of an exchange to the members that missed its end."""

    workers: list[int]
    messages: Sequence[bytes]


class FormGroup(NamedTuple):
    """The decision to form a new process group of all members, which include the ``newcomers``."""

    newcomers: list[int]


class Restart(NamedTuple):
    """The decision to send the members the call again, because nothing has been trained yet."""


class Drop(NamedTuple):
    """The decision to go on without a worker."""

    worker: int
    why: str
    """The reason, which is empty for a worker that leaves as agreed."""
    is_retired: bool = False


class GiveUp(NamedTuple):
    """The decision to stop the call."""

    why: str


Decision = CatchUp | FormGroup | Restart | Drop | GiveUp


class QuorumTracker:
    """Collects the members' requests in one call, and decides how to go on with at least ``fewest`` members."""

    def __init__(self, members: Sequence[int], fewest: int) -> None:
        self.members = list(members)
        self.waiting: list[int] = []
        """The new workers that have started up, and wait to join at the end of a step."""
        self.has_trained = False
        self.quorum_requests: dict[int, QuorumRequest] = {}
        self._fewest = fewest
        self._ended: dict[int, QuorumRequest] = {}
        self._newcomers: set[int] = set()
        self._has_lost_member = False
        """Whether a member has gone since the last group formed."""
        self._failed_groups = 0

    @property
    def silent(self) -> list[int]:
        """Return the members that have neither asked for a group nor ended their call."""
        return [each for each in self.members if each not in self.quorum_requests and each not in self._ended]

    def check_in(self, worker: int, quorum_request: QuorumRequest) -> None:
        """Record a member's request, or put a new worker on the waiting list."""
        if worker not in self.members:
            self.waiting.append(worker)
            return
        self.quorum_requests[worker] = quorum_request
        self.has_trained |= quorum_request.is_training

    def end(self, worker: int, quorum_request: QuorumRequest) -> None:
        """Record that a member's call has ended."""
        self.quorum_requests.pop(worker, None)
        self._ended[worker] = quorum_request
        self.has_trained |= quorum_request.is_training

    def remove(self, worker: int) -> None:
        self._has_lost_member |= worker in self.members
        self.members = [each for each in self.members if each != worker]
        self.waiting = [each for each in self.waiting if each != worker]
        self.quorum_requests.pop(worker, None)
        self._newcomers.discard(worker)

    def decide(self) -> list[Decision]:
        """Return the next decisions, if any, and update the members as if those had been carried out."""
        if not self.members:
            return [GiveUp("No worker is left.")]
        if self.silent or not self.quorum_requests:
            return []
        furthest = max([*self.quorum_requests.values(), *self._ended.values()], key=lambda each: each.completed)
        if behind := [
            n for n, each in self.quorum_requests.items() if each.completed < furthest.completed and not each.is_stuck
        ]:
            for worker in behind:
                del self.quorum_requests[worker]
            return [CatchUp(behind, furthest.last)]
        quorum_requests, self.quorum_requests = self.quorum_requests, {}
        faults = [each.fault for each in quorum_requests.values() if each.fault]
        if self._ended:
            return self._drop(dict.fromkeys(quorum_requests, "The others ended the call without it."))
        if any(each.is_stuck and each.is_training for each in quorum_requests.values()):
            return [GiveUp("The others were inside a hook's own call of torch.distributed, and cannot go on.")]
        not_joined = [each for each in self._newcomers if not quorum_requests[each].is_training]
        decisions = self._drop(dict.fromkeys(not_joined, f"It could not join: {next(iter(faults), 'a rank was lost')}"))
        self._newcomers = set()
        remaining = [quorum_requests[each] for each in self.members]
        if not remaining:
            return [*decisions, GiveUp("No worker is left.")]
        if all(each.is_planned for each in quorum_requests.values()):
            return decisions + self._decide_planned(remaining[0])
        if not (self._has_lost_member or any(each.repeats_step for each in quorum_requests.values())):
            suspects = [each.suspect for each in remaining if each.suspect in self.members]
            self._failed_groups = 1 + self._failed_groups * (furthest.completed < _PROGRESS)
            if self._failed_groups > _RETRIES or (suspects and not remaining[0].is_training):
                cause = next((each.fault for each in remaining if each.suspect is not None), faults[0])
                return [*decisions, GiveUp(f"The workers cannot stay connected to each other. {cause}")]
            if suspects:
                suspect = max(suspects, key=suspects.count)
                why = next(each.fault for each in remaining if each.suspect == suspect)
                assert suspect is not None
                decisions += self._drop({suspect: why})
        self._has_lost_member = False
        return [*decisions, FormGroup([]) if remaining[0].is_training else self._too_few() or Restart()]

    def _decide_planned(self, agreed: QuorumRequest) -> list[Decision]:
        """Drop the members that agreed to leave, unless too few would remain, and admit the waiting workers."""
        if not agreed.is_training:
            self._has_lost_member = False
            return [self._too_few() or FormGroup([])]
        leaving = [each for each in self.members if each in agreed.retiring + agreed.departing]
        decisions: list[Decision] = []
        if len(self.members) - len(leaving) >= self._fewest:
            for worker in leaving:
                self.remove(worker)
                decisions.append(Drop(worker, "", worker in agreed.retiring))
        newcomers, self.waiting = (self.waiting, []) if agreed.admits else ([], self.waiting)
        self.members, self._newcomers, self._has_lost_member = self.members + newcomers, set(newcomers), False
        return [*decisions, FormGroup(newcomers)]

    def _drop(self, reasons: dict[int, str]) -> list[Decision]:
        for worker in reasons:
            self.remove(worker)
        return [Drop(worker, why) for worker, why in reasons.items()]

    def _too_few(self) -> GiveUp | None:
        few = len(self.members) < self._fewest
        return (
            GiveUp(f"Only {len(self.members)} worker(s) are left, and min_workers is {self._fewest}.") if few else None
        )
