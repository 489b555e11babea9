"""The membership of ranks that `hetero launch` has started on several nodes, which go on when some are lost.

A loss is survived only in a fit that has begun to train, and not while ranks leave to sit out or come back. The loss
of rank 0 is never survived, since its agent runs the coordinator. The coordinator's side is `JobQuorum`.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from typing_extensions import override

from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.control.quorum_manager import request_frame
from lightning_hetero.control.wire import Frame, split
from lightning_hetero.elastic.membership import Quorum
from lightning_hetero.launchers.job import Job
from lightning_hetero.launchers.job_membership import JobMembership, Message


class SurvivingMembership(JobMembership):
    """A `JobMembership` that forms a new group when a rank is lost.

    Args:
        quorum: All of the job's starting ranks. Those lost in earlier calls are left out.
        timeout: How long a live rank may keep the others waiting for a new group.
    """

    survives = True

    def __init__(self, quorum: Quorum, job: Job, timeout: timedelta) -> None:
        super().__init__(quorum, job)
        self._detector, self._timeout = job.detector, timeout.total_seconds()
        self._is_training = self._is_changing = False
        self._aborted_group: list[int] = []
        self._new_groups: deque[Mapping[str, Any]] = deque()
        """The groups that the others have formed after a loss, while this rank sits out."""
        self.lost_slots = self._detector.lost
        self._reported = self.lost_slots
        self.present = self.numbers
        self._adopt(self.present)

    @property
    @override
    def can_recover(self) -> bool:
        return self._is_training and not (self._is_changing or self.has_failed)

    @property
    @override
    def needs_new_group(self) -> bool:
        return self._detector.lost != self.lost_slots or self._aborted_group == self._group

    @override
    def start_training(self) -> None:
        self._is_training, self._detector.on_change = True, self._on_change

    @override
    @contextmanager
    def changing(self) -> Iterator[None]:
        self._is_changing = True
        if self.needs_new_group:
            raise PeerLost("A rank was lost just as ranks were to leave or to come back.")
        yield
        self._is_changing = False

    @override
    def regroup(self, request: QuorumRequest) -> Sequence[bytes] | None:
        try:
            answer = self._job.client.request(self._frame(request, False), self._timeout, self._detector.failure)
        except (CancelledError, ConnectionError):
            raise RankFailure(self._detector.cause or "The coordinator has gone.") from None
        except TimeoutError:
            self._is_training = False
            raise PeerTimeout(f"waited more than {self._timeout:.0f} s for the other ranks to form a group") from None
        if (formed := answer.fields["result"]) is None:
            return split(answer.body)
        self.aborter.abort()
        self.lost_slots = frozenset(formed["lost"])
        self.form(formed["slots"])
        self._reset_aborter()
        self._abort_if_needed()
        self.on_regroup()
        return None

    @override
    def receive(self) -> Message:
        while True:
            # Read the old group's remaining messages first. They were all stored before the new group formed.
            if self._new_groups and not self.has_failed:
                self._reset_aborter()
                if not self._job.client.request(Frame("check", {"keys": [self._next_key()]})).fields["result"][0]:
                    self.lost_slots = frozenset((formed := self._new_groups.popleft())["lost"])
                    return {"slots": formed["slots"], "newcomers": []}
            try:
                return super().receive()
            except PeerLost:
                if self.has_failed or not self._new_groups:
                    raise

    @override
    def take_losses(self) -> list[str]:
        new, self._reported = sorted(self.lost_slots - self._reported), self.lost_slots
        hosts = {self._detector.losses[slot]: self._job.sites[slot].host for slot in new}
        return [f"on {host}, {cause} The others go on." for cause, host in hosts.items()]

    def stop_recovering(self) -> None:
        """Have any later loss end the job. Call this when the run is over."""
        self._is_training, self._detector.on_change = False, lambda _: False
        self._detector.has_adapted = not self.needs_new_group

    def report_end(self, request: QuorumRequest) -> None:
        """Tell the coordinator how far this rank's finished run has come, since another rank may have to catch up."""
        if request.is_training:
            self._job.client.send(self._frame(request, True))

    @property
    def _group(self) -> list[int]:
        return [self._job.runs, self._generation]

    def _frame(self, request: QuorumRequest, has_ended: bool) -> Frame:
        return request_frame("regroup", request, group=self._group, members=self.present, has_ended=has_ended)

    def _reset_aborter(self) -> None:
        self.aborter.destroy()
        if self.has_failed:
            self.aborter.abort()

    def _on_change(self, frame: Frame) -> bool:
        """Act on a frame from the coordinator, on the client's thread, and return whether this rank can go on."""
        if frame.op == "regrouped":
            if self.slot not in frame.fields["slots"]:
                self._new_groups.append(frame.fields)
                self.aborter.abort()  # This ends the wait in `receive`.
            return True
        if self.slot not in self.present:
            return not self._detector.lost.issuperset(self.present)
        if frame.op == "abort_group":
            self._aborted_group = frame.fields["group"]
        self._abort_if_needed()
        return self.can_recover

    def _abort_if_needed(self) -> None:
        # A rank that trains alone waits for no one, and forms its new group between two steps.
        self.aborter.abort_while(lambda: self._is_training and self.needs_new_group and len(self.present) > 1)
