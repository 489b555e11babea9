"""The coordinator's part in a driver's run: it carries out the `QuorumTracker`'s decisions."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_hetero.control.quorum import CatchUp, Decision, Drop, GiveUp, QuorumRequest, QuorumTracker, Restart
from lightning_hetero.control.wire import Frame, join, split

_IF_SLOW = "If it is only slow, pass a longer HeteroStrategy(timeout=...)."


def request_frame(op: str, request: QuorumRequest, **fields: Any) -> Frame:
    """Return the frame in which a worker sends ``request``."""
    return Frame(op, {"request": request._replace(last=())._asdict(), **fields}, join(request.last))


class QuorumManager:
    """Tells the workers and the driver of each change of ranks. Each ``on_`` method handles one kind of frame.

    Args:
        kill: Ends a worker, from which nothing is heard after that.
        on_quorum: Called before a new group is announced.
    """

    def __init__(
        self, send: Callable[[Frame], None], driver: int, kill: Callable[[int], None], on_quorum: Callable[[], None]
    ) -> None:
        self.is_active = False
        """Whether the driver is starting its workers, or running a call on them."""
        self.idle_seconds = 0.0
        """The time since the workers last made progress towards a quorum."""
        self._send, self._driver, self._kill, self._on_quorum = send, driver, kill, on_quorum
        self._tracker, self._timeout, self._generation = QuorumTracker([], 1), 0.0, 0
        self._descriptions: dict[int, dict[str, Any]] = {}
        self._is_stopping = self._is_aborted = self._has_trained = False

    def on_begin_call(self, frame: Frame) -> None:
        """From the driver: start with these ``members``, go on with the ``fewest``, and wait up to ``timeout``."""
        self._tracker = QuorumTracker(frame.fields["members"], frame.fields["fewest"])
        self._timeout, self.idle_seconds, self.is_active = frame.fields["timeout"], 0.0, True
        self._is_stopping = self._is_aborted = self._has_trained = False

    def on_end_call(self, frame: Frame) -> None:
        self.is_active = False
        self._tell(self._tracker.members, "release")

    def on_dismiss(self, frame: Frame) -> None:
        """From the driver: end this ``worker``."""
        self._remove(frame.fields["worker"])

    def on_quorum_request(self, frame: Frame) -> None:
        """From a worker that needs a new group. Its ``description`` names its node, and goes to the others."""
        request, self._descriptions[frame.sender] = request_in(frame), frame.fields["description"]
        self._tracker.check_in(frame.sender, request)
        if frame.sender in self._tracker.waiting:
            self._tell([*self._tracker.members, self._driver], "worker_waiting", worker=frame.sender)
        elif not request.is_planned:
            self._abort_group()
        self._decide()

    def on_call_ended(self, frame: Frame) -> None:
        if frame.sender in self._tracker.members:
            self._tracker.end(frame.sender, request_in(frame))
            self._decide()

    def on_call_failed(self, frame: Frame) -> None:
        """From a worker: stop the call for this ``cause``, unless the worker ``is_joining`` or ``is_optional``."""
        error = f"{frame.fields['summary']}\n{frame.fields['details']}"
        if frame.fields["is_joining"] or frame.sender not in self._tracker.members:
            self.lose(frame.sender, f"could not join. {error}")
        elif frame.fields["is_optional"] and len(self._tracker.members) > 1:
            self.lose(frame.sender, f"has failed, and the others go on without it. {error}", True)
        else:
            self._stop(frame.fields["cause"], is_given_up=False)

    def lose(self, worker: int, what: str, has_exited: bool = False) -> None:
        """Go on without a worker. ``what`` happened to it, and ``has_exited`` says that it ended by itself."""
        self._tell([self._driver], "lost", worker=worker, what=what, has_exited=has_exited)
        self._remove(worker)

    def tick(self, seconds: float) -> None:
        """Drop the members that have kept the others waiting for too long."""
        tracker, self.idle_seconds = self._tracker, self.idle_seconds + seconds
        is_awaited = self.is_active and not self._is_stopping and len(tracker.silent) < len(tracker.members)
        if is_awaited and self.idle_seconds > self._timeout:
            for worker in tracker.silent:
                self.lose(worker, f"has kept the others waiting for more than {self._timeout:.0f} s. {_IF_SLOW}")

    def _remove(self, worker: int) -> None:
        was_member = worker in self._tracker.members
        self._tracker.remove(worker)
        self._forget(worker)
        if was_member and self.is_active:
            self._abort_group()
            self._decide()

    def _forget(self, worker: int) -> None:
        self._descriptions.pop(worker, None)
        self._kill(worker)

    def _decide(self) -> None:
        self.idle_seconds = 0.0
        if self._tracker.has_trained and not self._has_trained:
            self._has_trained = True
            self._tell([self._driver], "trained")
        while not self._is_stopping and (decisions := self._tracker.decide()):
            for decision in decisions:
                self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> None:
        if isinstance(decision, CatchUp):
            self._send(Frame("replay", body=join(decision.messages), to=decision.workers))
        elif isinstance(decision, Drop):
            self._tell([self._driver], "dropped", **decision._asdict())
            self._forget(decision.worker)
        elif isinstance(decision, GiveUp):
            self._stop(decision.why, is_given_up=True)
        elif isinstance(decision, Restart):
            self._tell([self._driver, *self._tracker.members], "restart")
        else:
            self._form_group(decision.newcomers)

    def _form_group(self, newcomers: list[int]) -> None:
        """Number the members, with each node's together. A newcomer cannot be rank 0, which sends the state."""
        tracker, described = self._tracker, self._descriptions
        preferred = [each for each in tracker.members if described[each]["prefers_zero"] and each not in newcomers]
        nodes = list(dict.fromkeys(described[each]["node"] for each in [*preferred, *tracker.members]))
        members = tracker.members = sorted(tracker.members, key=lambda each: nodes.index(described[each]["node"]))
        self._generation, self._is_aborted = self._generation + 1, False
        self._on_quorum()
        fields = {"members": members, "newcomers": newcomers, "descriptions": [described[each] for each in members]}
        self._tell([self._driver, *members], "quorum", generation=self._generation, **fields)
        if tracker.waiting:
            self._tell(members, "worker_waiting")

    def _abort_group(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self._tell(self._tracker.members, "abort_group", generation=self._generation)

    def _stop(self, cause: str, is_given_up: bool) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._tell([self._driver, *self._tracker.members], "stop", cause=cause, is_given_up=is_given_up)

    def _tell(self, clients: Sequence[int], op: str, **fields: Any) -> None:
        self._send(Frame(op, fields, to=list(clients)))


def request_in(frame: Frame) -> QuorumRequest:
    return QuorumRequest(**frame.fields["request"])._replace(last=split(frame.body))
