"""The driver's decisions on who the ranks are. It does no input or output.

Nothing is decided until every member has either said where it stands, ended or been lost. So no survivor is still
moving, and all get the same answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.launch.membership import Standing

_RETRIES = 3  # Groups in a row that may fail with nobody lost.
_PROGRESS = 100  # Exchanges after which a group counts as having worked.


class CatchUp(NamedTuple):
    """These members have missed the end of an exchange that another saw."""

    workers: list[int]
    messages: Sequence[bytes]


class Form(NamedTuple):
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


Decision = CatchUp | Form | Restart | Drop | GiveUp


class Roster:
    def __init__(self, members: Sequence[int], fewest: int) -> None:
        self.members = list(members)
        self.waiting: list[int] = []
        """Workers that have started up, and wait for the end of a step."""
        self.has_trained = False
        self.standings: dict[int, Standing] = {}
        self._fewest = fewest
        self._ended: dict[int, Standing] = {}
        self._newcomers: set[int] = set()
        self._is_short = False
        """Whether a member has gone since the last group formed."""
        self._fruitless = 0

    @property
    def silent(self) -> list[int]:
        return [each for each in self.members if each not in self.standings and each not in self._ended]

    def check_in(self, worker: int, standing: Standing) -> None:
        if worker not in self.members:
            self.waiting.append(worker)
            return
        self.standings[worker] = standing
        self.has_trained |= standing.is_training

    def end(self, worker: int, standing: Standing) -> None:
        self.standings.pop(worker, None)
        self._ended[worker] = standing
        self.has_trained |= standing.is_training

    def remove(self, worker: int) -> None:
        self._is_short |= worker in self.members
        self.members = [each for each in self.members if each != worker]
        self.waiting = [each for each in self.waiting if each != worker]
        self.standings.pop(worker, None)
        self._newcomers.discard(worker)

    def decide(self) -> list[Decision]:
        """What follows from all that is known. The roster is left as if it had been done."""
        if not self.members:
            return [GiveUp("No worker is left.")]
        if self.silent or not self.standings:
            return []
        top = max([*self.standings.values(), *self._ended.values()], key=lambda each: each.completed)
        if behind := [n for n, each in self.standings.items() if each.completed < top.completed and not each.is_stuck]:
            for worker in behind:
                del self.standings[worker]
            return [CatchUp(behind, top.last)]
        standings, self.standings = self.standings, {}
        faults = [each.fault for each in standings.values() if each.fault]
        if self._ended:
            return self._drop(dict.fromkeys(standings, "The others ended the call without it."))
        if any(each.is_stuck and each.is_training for each in standings.values()):
            return [GiveUp("The others were inside a hook's own call of torch.distributed, and cannot go on.")]
        strangers = [each for each in self._newcomers if not standings[each].is_training]
        decisions = self._drop(dict.fromkeys(strangers, f"It could not join: {next(iter(faults), 'a rank was lost')}"))
        self._newcomers = set()
        veterans = [standings[each] for each in self.members]
        if not veterans:
            return [*decisions, GiveUp("No worker is left.")]
        if all(each.is_planned for each in standings.values()):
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
        return [*decisions, Form([]) if veterans[0].is_training else self._too_few() or Restart()]

    def _as_planned(self, agreed: Standing) -> list[Decision]:
        if not agreed.is_training:
            self._is_short = False
            return [self._too_few() or Form([])]
        leaving = [each for each in self.members if each in agreed.retiring + agreed.departing]
        decisions: list[Decision] = []
        if len(self.members) - len(leaving) >= self._fewest:
            for worker in leaving:
                self.remove(worker)
                decisions.append(Drop(worker, "", worker in agreed.retiring))
        newcomers, self.waiting = (self.waiting, []) if agreed.admits else ([], self.waiting)
        self.members, self._newcomers, self._is_short = self.members + newcomers, set(newcomers), False
        return [*decisions, Form(newcomers)]

    def _drop(self, reasons: dict[int, str]) -> list[Decision]:
        for worker in reasons:
            self.remove(worker)
        return [Drop(worker, why) for worker, why in reasons.items()]

    def _too_few(self) -> GiveUp | None:
        few = len(self.members) < self._fewest
        return (
            GiveUp(f"Only {len(self.members)} worker(s) are left, and min_workers is {self._fewest}.") if few else None
        )
