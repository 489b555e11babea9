"""The coordinator's decision that a job has failed, for ranks that each run the script.

Such a job cannot go on without a rank. But between two calls of the Trainer, a rank may exit or be suspended.
"""

from collections.abc import Callable
from dataclasses import dataclass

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
    """Tells all ranks the first cause of failure. Each ``on_`` method handles one kind of frame."""

    def __init__(self, send: Callable[[Frame], None]) -> None:
        self.cause: str | None = None
        self._send = send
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

    def on_fail(self, frame: Frame) -> None:
        """Publish ``cause`` unless another came first, and answer with the first."""
        self._fail(frame.fields["cause"])
        self._send(frame.reply(self.cause))

    def exited(self, client: int, code: int | None) -> None:
        """Note that a process has ended, with its exit code if its agent started it."""
        if (state := self._ranks.get(client)) is None or state.exit_message:
            return
        what = SILENT if code is None else describe_exit(code) if code else _EXITED
        state.exit_message = GONE if code is None and state.rank == 0 else f"rank {state.rank} {what}"
        if code or any(each.parent == client and not each.exit_message for each in self._ranks.values()):
            self._fail(state.exit_message)
        self._fail_if_a_rank_is_missing()

    def unresponsive(self, client: int) -> None:
        """Note that a process has been frozen or cut off for too long."""
        if (state := self._ranks.get(client)) and state.finished < self.current_run:
            self._fail(state.exit_message or f"rank {state.rank} {SILENT}")

    def _fail_if_a_rank_is_missing(self) -> None:
        run = self.current_run
        for state in self._ranks.values():
            if state.exit_message and state.finished < run:
                self._fail(state.exit_message)

    def _fail(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            self._send(Frame("failed", {"cause": cause}, to=list(self._ranks)))
