"""The membership of ranks that each run the script. Some of them may sit out of a fit, and wait to come back.

A rank that sits out is in no process group, but still belongs to the job. It hears from the others through the
coordinator's store, in JSON, so that sending never makes them wait.
"""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.control.wire import Frame, split
from lightning_hetero.elastic.membership import Membership, Quorum, update_rank_variables
from lightning_hetero.launchers.job import Job

Message = dict[str, Any]


class JobMembership(Membership):
    """Forms groups of some of a job's ranks. The first rank of a group is its *leader*.

    The ranks' slots are their ranks in the job.
    """

    may_change = True

    def __init__(self, quorum: Quorum, job: Job) -> None:
        super().__init__(quorum, len(quorum.members), job.detector.aborter)
        self.slot = quorum.rank
        self.present = quorum.slots
        """The slots of the ranks that train. While this rank sits out, `quorum` is the last one that it was in."""
        self.on_signal: Callable[[str], None] = lambda _: None
        """Another thread calls this on the leader, with the name of a signal that an absent rank has received."""
        self.on_regroup: Callable[[], None] = lambda: None
        """Called when the ranks that train have a new `quorum` after a loss."""
        self._job, self._everyone, self._generation = job, quorum.members, 0
        self._counts = [0] * self.starting_size
        """The number of messages sent to each slot since the group last changed."""
        self._signal: str | None = None
        self._listening: Future[None] = Future()

    @property
    def absent(self) -> frozenset[int]:
        return frozenset(self.numbers).difference(self.present)

    @property
    @override
    def numbers(self) -> list[int]:
        return [slot for slot in range(self.starting_size) if slot not in self.lost_slots]

    @property
    def has_failed(self) -> bool:
        return self._job.detector.cause is not None

    @property
    def needs_new_group(self) -> bool:
        """Whether a rank has been lost, or a link has failed, since the group was formed."""
        return False

    def changing(self) -> AbstractContextManager[None]:
        """Return the context for a planned change of ranks, during which a lost rank ends the job."""
        return nullcontext()

    @property
    def has_foreign_default_group(self) -> bool:
        return not self._job.owns_default_group

    def send(self, slot: int, message: Message) -> None:
        """On the leader, send ``message`` to a rank that sits out. This does not block."""
        key, self._counts[slot] = self._key(f"{slot}/{self._counts[slot]}"), self._counts[slot] + 1
        self._job.client.send(Frame("set", {"key": key}, json.dumps(message, default=float).encode()))

    def receive(self) -> Message:
        """On a rank that sits out, block for the leader's next message. Raise `PeerLost` if the job fails."""
        key = self._next_key()
        try:
            message: Message = self._get(key, self.aborter.aborted)
        except (CancelledError, ConnectionError):
            raise PeerLost("A rank was lost while this one sat out.") from None
        self._counts[self.slot] += 1
        self._job.client.send(Frame("delete", {"key": key, "id": -1}))
        return message

    def pass_on_signal(self, name: str) -> None:
        """On a rank that sits out, tell the leader of a signal. This is safe in a signal handler."""
        self._signal = name
        self._job.client.send(Frame("set", {"key": self._key("signal")}, json.dumps(name).encode()))

    def announce(self, slots: Sequence[int], newcomers: Sequence[int], **more: Any) -> None:
        """Tell the absent ranks of the next group, as a message with ``slots``. The present ranks call this."""
        for slot in self.absent if self.slot == self.present[0] else ():
            self.send(slot, {"slots": list(slots), "newcomers": list(newcomers), **more})

    def form(self, slots: Sequence[int], newcomers: Sequence[int] = ()) -> None:
        """Close this rank's groups, and adopt the group of ``slots``, in that order. Every rank of the job calls this.

        Args:
            newcomers: The slots of the ranks that come back.
        """
        self._listening.cancel()
        if dist.is_initialized():
            dist.destroy_process_group()
        self.present, self._generation, self._counts = list(slots), self._generation + 1, [0] * self.starting_size
        self.lacks_rank_zero = slots[0] != 0
        if self.slot not in slots:
            if self._signal:
                self.pass_on_signal(self._signal)
            return
        self._adopt(slots, newcomers)
        if self.slot == slots[0]:
            earlier = f"run{self._job.runs}/generation{self._generation - 2}"
            self._job.client.send(Frame("forget", {"prefixes": [f"{earlier}/group", f"{earlier}/signal"]}))
        if self.absent and self.slot == slots[0]:
            self._listening = Future()
            arguments = (self._key("signal"), self._listening)
            threading.Thread(target=self._listen, args=arguments, name="hetero-standby", daemon=True).start()

    @override
    def connect(self, backend: str, timeout: timedelta) -> None:
        self._job.open_group(self._key("group"), self.quorum.role, backend, timeout)

    def all_raise(self, error: BaseException) -> bool:
        """Return whether all present ranks raise an error of this kind. It waits some seconds for them."""
        rank, size, *_ = self.quorum.role
        with suppress(CancelledError, ConnectionError, TimeoutError):
            kinds = self._job.client.all_gather(
                self._key("raised"), rank, range(size), type(error).__name__, timeouts().agreement, self.aborter.aborted
            )
            return len(set(kinds)) == 1
        return False

    def note_stopping(self) -> None:
        """Note that the step has ended after SIGTERM, so that a transfer of state has the time that it needs."""
        self._job.detector.note_step_ended()

    def close(self) -> None:
        self._listening.cancel()

    def _adopt(self, slots: Sequence[int], newcomers: Sequence[int] = ()) -> None:
        members = [self._everyone[slot] for slot in slots]
        nodes = list(dict.fromkeys(each.place.node for each in members))
        members = [each._replace(place=each.place._replace(node=nodes.index(each.place.node))) for each in members]
        self.quorum = Quorum(tuple(members), slots.index(self.slot), tuple(map(slots.index, newcomers)))
        self.is_joining, self._signal = self.slot in newcomers, None
        update_rank_variables(self.quorum.role)

    def _next_key(self) -> str:
        return self._key(f"{self.slot}/{self._counts[self.slot]}")

    def _listen(self, key: str, stopped: Future[None]) -> None:
        with suppress(CancelledError, ConnectionError):
            while True:
                name = self._get(key, stopped)
                self._job.client.send(Frame("delete", {"key": key, "id": -1}))
                self.on_signal(name)

    def _get(self, key: str, cancel: Future[None]) -> Any:
        return json.loads(split(self._job.client.request(Frame("get", {"keys": [key]}), None, cancel).body)[0])

    def _key(self, name: str) -> str:
        return f"run{self._job.runs}/generation{self._generation}/{name}"
