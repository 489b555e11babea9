"""The decisions on who the ranks of an elastic run are. It does no input or output.

Nothing is decided until every member has either said where it stands, ended or been lost. So no survivor is still
moving, and all get the same answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

_RETRIES = 3  # Groups in a row that may fail with nobody lost.
_PROGRESS = 100  # Exchanges after which a group counts as having worked.


class QuorumRequest(NamedTuple):
    """What a rank says when it needs a new group."""

    completed: int = 0
    last: Sequence[bytes] = ()
    """Both are its channel's."""
    is_training: bool = False
    """Whether it holds the state of a fit that can go on with other ranks."""
    is_planned: bool = False
    """Whether it has stopped between two steps, as all ranks agreed, and not for a fault."""
    retiring: tuple[int, ...] = ()
    departing: tuple[int, ...] = ()
    """Both hold members' numbers. Those that depart, such as for a reboot, are replaced if they can be."""
    admits: bool = False
    """Whether it has made ready to hand its state to new ranks."""
    is_stuck: bool = False
    """Whether the fault has ended its call of the Trainer."""
    fault: str = ""
    suspect: int | None = None
    """The member that this rank could not reach, which may be itself."""


class CatchUp(NamedTuple):
    """These members have missed the end of an exchange that another saw."""

    workers: list[int]
    messages: Sequence[bytes]


class FormGroup(NamedTuple):
    newcomers: list[int]


class Restart(NamedTuple):
    """Nothing has been trained, so the members are sent the call again."""


class Drop(NamedTuple):
    worker: int
    why: str
    """Empty for one that leaves as agreed."""
    is_retired: bool = False


class GiveUp(NamedTuple):
    why: str


Decision = CatchUp | FormGroup | Restart | Drop | GiveUp


class QuorumTracker:
    def __init__(self, members: Sequence[int], fewest: int) -> None:
        self.members = list(members)
        self.waiting: list[int] = []
        """Workers that have started up, and wait for the end of a step."""
        self.has_trained = False
        self.quorum_requests: dict[int, QuorumRequest] = {}
        self._fewest = fewest
        self._ended: dict[int, QuorumRequest] = {}
        self._newcomers: set[int] = set()
        self._is_short = False
        """Whether a member has gone since the last group formed."""
        self._fruitless = 0

    @property
    def silent(self) -> list[int]:
        return [each for each in self.members if each not in self.quorum_requests and each not in self._ended]

    def check_in(self, worker: int, quorum_request: QuorumRequest) -> None:
        if worker not in self.members:
            self.waiting.append(worker)
            return
        self.quorum_requests[worker] = quorum_request
        self.has_trained |= quorum_request.is_training

    def end(self, worker: int, quorum_request: QuorumRequest) -> None:
        self.quorum_requests.pop(worker, None)
        self._ended[worker] = quorum_request
        self.has_trained |= quorum_request.is_training

    def remove(self, worker: int) -> None:
        self._is_short |= worker in self.members
        self.members = [each for each in self.members if each != worker]
        self.waiting = [each for each in self.waiting if each != worker]
        self.quorum_requests.pop(worker, None)
        self._newcomers.discard(worker)

    def decide(self) -> list[Decision]:
        """What follows from all that is known. The roster is left as if it had been done."""
        if not self.members:
            return [GiveUp("No worker is left.")]
        if self.silent or not self.quorum_requests:
            return []
        top = max([*self.quorum_requests.values(), *self._ended.values()], key=lambda each: each.completed)
        if behind := [
            n for n, each in self.quorum_requests.items() if each.completed < top.completed and not each.is_stuck
        ]:
            for worker in behind:
                del self.quorum_requests[worker]
            return [CatchUp(behind, top.last)]
        quorum_requests, self.quorum_requests = self.quorum_requests, {}
        faults = [each.fault for each in quorum_requests.values() if each.fault]
        if self._ended:
            return self._drop(dict.fromkeys(quorum_requests, "The others ended the call without it."))
        if any(each.is_stuck and each.is_training for each in quorum_requests.values()):
            return [GiveUp("The others were inside a hook's own call of torch.distributed, and cannot go on.")]
        strangers = [each for each in self._newcomers if not quorum_requests[each].is_training]
        decisions = self._drop(dict.fromkeys(strangers, f"It could not join: {next(iter(faults), 'a rank was lost')}"))
        self._newcomers = set()
        veterans = [quorum_requests[each] for each in self.members]
        if not veterans:
            return [*decisions, GiveUp("No worker is left.")]
        if all(each.is_planned for each in quorum_requests.values()):
            return decisions + self._as_planned(veterans[0])
        if not self._is_short:
            suspects = [each.suspect for each in veterans if each.suspect in self.members]
            self._fruitless = 1 + self._fruitless * (top.completed < _PROGRESS)
            if self._fruitless > _RETRIES or (suspects and not veterans[0].is_training):
                cause = next((each.fault for each in veterans if each.suspect is not None), faults[0])
                return [*decisions, GiveUp(f"The workers cannot stay connected to each other. {cause}")]
            if suspects:
                suspect = max(suspects, key=suspects.count)
                why = next(each.fault for each in veterans if each.suspect == suspect)
                assert suspect is not None
                decisions += self._drop({suspect: why})
        self._is_short = False
        return [*decisions, FormGroup([]) if veterans[0].is_training else self._too_few() or Restart()]

    def _as_planned(self, agreed: QuorumRequest) -> list[Decision]:
        if not agreed.is_training:
            self._is_short = False
            return [self._too_few() or FormGroup([])]
        leaving = [each for each in self.members if each in agreed.retiring + agreed.departing]
        decisions: list[Decision] = []
        if len(self.members) - len(leaving) >= self._fewest:
            for worker in leaving:
                self.remove(worker)
                decisions.append(Drop(worker, "", worker in agreed.retiring))
        newcomers, self.waiting = (self.waiting, []) if agreed.admits else ([], self.waiting)
        self.members, self._newcomers, self._is_short = self.members + newcomers, set(newcomers), False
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
