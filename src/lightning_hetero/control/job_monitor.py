"""The coordinator's decision that a job has failed, for ranks that each run the script.

Between two calls of the Trainer, a rank may exit or be suspended. In a call, a lost rank ends the job, unless
`hetero launch` has started it on several nodes. The others are then told, and end the job if they cannot go on.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning_hetero.control.job_quorum import JobQuorum
from lightning_hetero.control.processes import describe_exit
from lightning_hetero.control.wire import Frame

GONE = "rank 0 has gone: it was killed, it ended before the others, or its machine has left the network."
SILENT = "stopped responding: it was frozen or killed, or its machine has left the network."
_LEFT = "ended without this call of the Trainer. Make it on every rank."
_RAISED = "raised an error before this call of the Trainer, and has printed it."
_EXITED = "exited with code 0 while the others were still in the Trainer. Make each call of the Trainer on every rank."


@dataclass
class _RankState:
    rank: int
    parent: int | None = None
    """The client that had it started, if that is a rank."""
    begun: int = 0
    finished: int = 0
    """Both count runs."""
    exit_message: str | None = None
    """What to say if a run needs this rank, once it has gone."""


class JobMonitor:
    """Tells all ranks the first cause of failure. Each ``on_`` method handles one kind of frame.

    Args:
        dismiss: Stops listening to a client that the others go on without.
    """

    def __init__(self, send: Callable[[Frame], None], dismiss: Callable[[int], None]) -> None:
        self.cause: str | None = None
        self._send, self._dismiss, self._survives = send, dismiss, False
        self._quorum = JobQuorum(self._tell, self._fail)
        self._waiting_for_nodes: list[Frame] = []
        self._ranks: dict[int, _RankState] = {}
        """By client."""

    @property
    def current_run(self) -> int:
        """The number of the run that is in progress, from 1, or 0 if none is."""
        running = (each.begun for each in self._ranks.values() if each.begun > each.finished and not each.exit_message)
        return 0 if self.cause else max(running, default=0)

    def add(self, client: int, rank: int, parent: int | None = None) -> None:
        self._ranks[client] = _RankState(rank, parent)

    def on_register(self, frame: Frame) -> None:
        """Answer whether ``rank`` was free. If not, two jobs have been given the same port."""
        self._survives |= frame.fields.get("survives", False)
        if is_free := all(each.rank != frame.fields["rank"] for each in self._ranks.values()):
            self.add(frame.sender, frame.fields["rank"])
        self._send(frame.reply(is_free))

    def on_begin(self, frame: Frame) -> None:
        self._ranks[frame.sender].begun += 1
        if self.cause:
            self._send(Frame("failed", {"cause": self.cause}, to=[frame.sender]))
        self._fail_if_a_rank_is_missing()

    def on_end(self, frame: Frame) -> None:
        state = self._ranks[frame.sender]
        state.finished = state.begun
        self._send(frame.reply())

    def on_leave(self, frame: Frame) -> None:
        """Note that the sender's script has ended, and whether it has ``raised``."""
        state, how = self._ranks[frame.sender], _RAISED if frame.fields["raised"] else _LEFT
        state.exit_message, state.finished = f"rank {state.rank} {how}", state.begun
        self._fail_if_a_rank_is_missing()

    def on_regroup(self, frame: Frame) -> None:
        self._quorum.add_request(self._ranks[frame.sender].rank, frame)

    def on_wait_for_nodes(self, frame: Frame) -> None:
        """From rank 0: once the script has ended on the other nodes that are left, answer whether it failed there."""
        self._waiting_for_nodes.append(frame)
        self._fail_if_a_rank_is_missing()

    def on_fail(self, frame: Frame) -> None:
        """Publish ``cause`` unless another came first, and answer with the first."""
        self._fail(frame.fields["cause"])
        self._send(frame.reply(self.cause))

    def exited(self, client: int, code: int | None) -> None:
        """Note that a process has ended, with its exit code if its agent started it."""
        if (state := self._ranks.get(client)) is None or state.exit_message:
            return
        what = SILENT if code is None else describe_exit(code) if code else _EXITED
        if (code is None or code < 0) and self._drop(client, what):
            return
        state.exit_message = GONE if code is None and state.rank == 0 else f"rank {state.rank} {what}"
        if code or any(each.parent == client and not each.exit_message for each in self._ranks.values()):
            self._fail(state.exit_message)
        self._fail_if_a_rank_is_missing()

    def unresponsive(self, client: int) -> None:
        """Note that a process has been frozen or cut off for too long."""
        if (state := self._ranks.get(client)) and state.finished < self.current_run and not self._drop(client, SILENT):
            self._fail(state.exit_message or f"rank {state.rank} {SILENT}")

    def _drop(self, client: int, what: str) -> bool:
        """Go on without a rank and those that it has had started, and return True, if this job can."""
        state = self._ranks[client]
        if not (self._survives and state.rank and state.finished < self.current_run) or state.exit_message:
            return False
        cause = f"rank {state.rank} {what}"
        lost = {number: each.rank for number, each in self._ranks.items() if client in (number, each.parent)}
        self._tell(lost.values(), Frame("failed", {"cause": f"{cause} The others go on without it.", "is_lost": True}))
        for number in lost:
            del self._ranks[number]
            self._dismiss(number)
        self._tell(None, Frame("lost", {"ranks": list(lost.values()), "cause": cause}))
        self._quorum.remove(lost.values())
        return True

    def _fail_if_a_rank_is_missing(self) -> None:
        run = self.current_run
        for state in self._ranks.values():
            if state.exit_message and state.finished < run:
                self._fail(state.exit_message)
        for frame in list(self._waiting_for_nodes):
            ends = [each.exit_message for n, each in self._ranks.items() if frame.sender not in (n, each.parent)]
            if all(ends):
                self._waiting_for_nodes.remove(frame)
                self._send(frame.reply(bool(self.cause) or any(_RAISED in str(each) for each in ends)))

    def _tell(self, ranks: Iterable[int] | None, frame: Frame) -> None:
        wanted = None if ranks is None else set(ranks)
        self._send(frame._replace(to=[n for n, each in self._ranks.items() if wanted is None or each.rank in wanted]))

    def _fail(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            self._tell(None, Frame("failed", {"cause": cause}))
