"""Turning one rank's failure into a prompt stop of all, with the cause, where each rank runs the script.

A rank that fails tells the coordinator and waits a moment. If every rank fails in the same way (a refused setting, an
exception that the script means to catch), each raises its own error and the ranks can go on to another run. Anything
else ends the job: the coordinator publishes the first cause, and a thread on each rank aborts its groups, leaves it
time to save a checkpoint, and ends its process if the main thread does not get there first.

The exception is a lost rank that a `SurvivingMembership` can do without.
"""

import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.errors import PeerLost, is_secondary, lost_contact
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.job_monitor import GONE, SILENT
from lightning_hetero.control.processes import kill_descendants
from lightning_hetero.control.wire import Frame
from lightning_hetero.launchers.local_ranks import LocalRanks

_POLL = 0.05
_IF_SLOW = " If it is only slow, pass a longer HeteroStrategy(timeout=...)."
_AGENT_LOST = "the agent process of this machine has been killed."


class FailureDetector:
    """A rank's side of the `JobMonitor`, from the first run until the process exits.

    Args:
        local_ranks: Those that this rank has had started.
        has_parent: Whether another rank has had this one started, which must then not outlive its agent.
    """

    def __init__(
        self, client: ControlClient, rank: int, size: int, local_ranks: LocalRanks | None, has_parent: bool
    ) -> None:
        self.aborter = GroupAborter()
        self.step_seconds: Callable[[], float] = lambda: 0.0
        """Gives how long this rank may compute before it notices that its groups are aborted."""
        self.reported = False
        """Whether the failure has reached the user's code as an exception."""
        self.was_terminated = False
        """Whether SIGTERM has stopped all ranks at the end of a step."""
        self.losses: dict[int, str] = {}
        """What has happened to each rank that the job has gone on without. Another thread replaces this."""
        self.is_lost = False
        """Whether the others have gone on without this rank."""
        self.has_adapted = True
        """Whether the last run has dealt with every loss."""
        self.on_change: Callable[[Frame], bool] = lambda _: False
        """Called by another thread with each frame about a loss. The job ends unless it returns True."""
        self._client, self._rank, self._size = client, rank, size
        self._local_ranks, self._has_parent = local_ranks, has_parent
        self._runs, self._running = 0, False
        self.failure: Future[str] = Future()
        """Done once `cause` is known."""
        self._terminate_by: float | None = None
        self._saving_until = 0.0
        self._stop = threading.Event()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Unlike an event, it is safe in a signal handler.
        self._thread = threading.Thread(target=self._watch, name="hetero-failure-detector", daemon=True)
        self._thread.start()
        client.on_frame = self._on_frame

    @property
    def cause(self) -> str | None:
        """Why the job has failed, once this rank knows."""
        return self.failure.result() if self.failure.done() else None

    @property
    def lost(self) -> frozenset[int]:
        return frozenset(self.losses)

    @property
    def live_ranks(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self.losses]

    def begin(self) -> None:
        """Note that this rank has started a run, which from now on needs every rank."""
        self._runs, self._running = self._runs + 1, True
        self._client.send(Frame("begin"))

    def all_gather(self, topic: str, value: Any, timeout: float) -> list[Any]:
        """Block for every live rank's JSON ``value`` on ``topic``, which comes up once a run."""
        try:
            values = self._gather(topic, value, timeout)
        except TimeoutError:
            raise PeerTimeout(
                f"{_ranks(self._absent(topic))} did not reach the Trainer within {timeout:.0f} s"
            ) from None
        if values is None or self.cause is not None:
            raise RankFailure(self.cause)
        return values

    def end(self) -> None:
        """Note that this rank has finished the run, and may exit."""
        self._running, self._terminate_by = False, None
        # The reply is awaited, since the script may end at once with `os._exit`.
        with suppress(CancelledError, ConnectionError, TimeoutError):
            self._client.request(Frame("end"), timeouts().probe, self.failure)

    def fail(self, error: BaseException, on_interrupt: Callable[[], None]) -> BaseException:
        """Tell the others of ``error``, and return what this rank should raise. Blocks for seconds.

        Args:
            on_interrupt: Called after Ctrl-C, before this rank kills those that it has had started.
        """
        self._terminate_by = None
        try:
            if isinstance(error, KeyboardInterrupt):
                self._declare(f"rank {self._rank} was interrupted.")
                try:
                    on_interrupt()
                finally:
                    if self._local_ranks:
                        self._local_ranks.kill()
                return error
            if self.cause is None and not self.has_adapted and is_secondary(error):
                self._declare(" ".join([*list(self.losses.values())[-1:], str(error)]))
            if self.cause is None and self._is_shared(error):
                self.end()
                return error
            silent = self._absent("failed") if self.cause is None and lost_contact(error) else []
            own = self.cause is None and self._declare(self._describe(error, silent)) and not silent
        finally:
            self._running = False
        if own and not isinstance(error, SystemExit | PeerTimeout):
            error.add_note(f"hetero: this was rank {self._rank}; all ranks are stopping.")
            return error
        return error if isinstance(error, RankFailure) else RankFailure(self.cause)

    @contextmanager
    def saving(self, error: BaseException) -> Iterator[None]:
        """Keep this process alive while it saves a checkpoint after ``error``."""
        self._saving_until, self._terminate_by = time.monotonic() + timeouts().saving, None
        self._client.contribute(self._topic("failed"), self._rank, _kind(error))
        self.aborter.abort()
        try:
            yield
        finally:
            self._saving_until = 0.0

    def acknowledge(self) -> None:
        """Note that the Trainer has torn down after a failure, which leaves rank 0's fate to its script."""
        self.reported = self.cause is not None

    def expect_termination(self) -> None:
        """Stop the job by force unless the step ends soon. Called from a signal handler."""
        self._terminate_by = self._terminate_by or time.monotonic() + timeouts().termination
        self._wake.put(None)

    def note_step_ended(self) -> None:
        """Leave the checkpoint after SIGTERM the time that it needs, unless another signal comes."""
        self._terminate_by, self.was_terminated = None, True

    def close(self) -> None:
        self._stop.set()
        self._wake.put(None)
        self._thread.join(timeouts().grace)

    def _on_frame(self, frame: Frame) -> None:
        if frame.op == "failed":
            self.is_lost = frame.fields.get("is_lost", False)
            self._set_cause(frame.fields["cause"])
        elif frame.op == "lost":
            self.losses = self.losses | dict.fromkeys(frame.fields["ranks"], cause := frame.fields["cause"])
            if not self.on_change(frame):
                self._client.send(Frame("fail", {"cause": cause, "id": -1}))
                self._set_cause(cause)
        elif frame.op in ("abort_group", "regrouped"):
            self.on_change(frame)
        elif frame.op == "agent_lost" and (self._running or self._has_parent):
            self._set_cause(_AGENT_LOST)
        elif frame.op == "closed" and self._running:
            self._set_cause(frame.fields["why"] or GONE)
        elif frame.op == "unreachable" and self._running:
            self._set_cause(f"rank 0 {SILENT}")

    def _set_cause(self, cause: str) -> None:
        with suppress(InvalidStateError):
            self.failure.set_result(cause)
        self._wake.put(None)

    def _topic(self, name: str) -> str:
        return f"run{self._runs}/{name}"

    def _gather(self, topic: str, value: Any, timeout: float) -> list[Any] | None:
        """Return every rank's value, or ``None`` if the job fails first."""
        try:
            return self._client.all_gather(
                self._topic(topic), self._rank, self.live_ranks, value, timeout, self.failure
            )
        except ConnectionError:
            self._set_cause(self._client.closed.result() or GONE)
        except CancelledError:
            pass
        return None

    def _absent(self, topic: str) -> list[int]:
        try:
            return self._client.absent(self._topic(topic), self.live_ranks, timeouts().probe)
        except (ConnectionError, TimeoutError):
            return [0]  # The coordinator is on that rank's machine.

    def _is_shared(self, error: BaseException) -> bool:
        """Whether every rank fails with an error of this kind, in time."""
        kind, kinds = _kind(error), None
        with suppress(TimeoutError):
            kinds = self._gather("failed", kind, timeouts().agreement)
        if kinds and set(kinds) != {kind} and kind == "lost contact":
            time.sleep(timeouts().grace)  # A rank with an error of its own names the cause.
        return kinds is not None and set(kinds) == {kind} and kind != "lost contact"

    def _describe(self, error: BaseException, silent: list[int]) -> str:
        if silent:
            hint = "" if isinstance(error, PeerLost) else _IF_SLOW
            return f"{_ranks(silent)} stopped responding (rank {self._rank}: {error}).{hint}"
        return f"rank {self._rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"

    def _declare(self, cause: str) -> bool:
        """Publish ``cause`` unless another came first, and return whether it was the first."""
        with suppress(CancelledError, ConnectionError, TimeoutError):
            self._client.request(Frame("fail", {"cause": cause}), timeouts().probe, self.failure)
        self._set_cause(cause)
        return self.cause == cause

    def _watch(self) -> None:
        is_overdue = False
        while self.cause is None:
            with suppress(queue.Empty):
                self._wake.get(timeout=self._terminate_by and _POLL)
            if self._stop.is_set():
                return
            if is_overdue := time.monotonic() > (self._terminate_by or float("inf")):
                self._declare(f"rank {self._rank} received SIGTERM, and the step did not end in time.")
        if self._running:
            self.aborter.abort()
        limits = timeouts()
        if self._wait(limits.grace + 2 * self.step_seconds() * self._running):
            return
        if self._rank or is_overdue:
            self._exit()
        if self._local_ranks:
            self._local_ranks.kill()
        if not self._wait(limits.exception_hooks / (1 + self.cause.endswith(SILENT))) and not self.reported:
            self._exit()

    def _wait(self, seconds: float) -> bool:
        """Sleep for ``seconds``, and beyond that while a checkpoint is saved. Returns whether `close` was called."""
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            if self._stop.wait(_POLL):
                return True
            deadline = max(deadline, now + timeouts().grace) if now < self._saving_until else deadline
        return False

    def _exit(self) -> NoReturn:
        logger.error(f"rank {self._rank} is stopping: {self.cause}")
        kill_descendants(os.getpid())
        os._exit(1)


def _kind(error: BaseException) -> str:
    return "lost contact" if lost_contact(error) else type(error).__name__


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
