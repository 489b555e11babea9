"""Turning one rank's failure into a prompt stop of all, with the cause.

Ranks meet in the store, which works when collectives no longer do. A rank that fails says so there and
waits a moment. If every rank fails in the same way (a refused setting, an exception that the script
means to catch), each raises its own error and the ranks can go on to another run. Anything else is
fatal: the first cause is published, and a thread on each rank ends its process if the main thread
does not get there first, unless that is saving a checkpoint. A rank that can say nothing is found by its pulse.
"""

import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout, RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.errors import PeerLost, lost_contact
from lightning_hetero.control.children import Children, describe_exit, kill_descendants
from lightning_hetero.launchers.heartbeat import Heartbeat

_POLL = 0.2
_AGREEMENT = 5.0  # Seconds for the other ranks to fail in the same way.
_GRACE = 2.0  # Seconds between a fatal failure and the end of ranks 1 and up.
_LAST_WORDS = 15.0  # Seconds for rank 0 to run its exception hooks, which may save a checkpoint.
_LATE_WORDS = 7.0  # The same after a silence, which has taken most of the 30 s in which all ranks stop.
_TERMINATION = 20.0  # Seconds for the ranks to reach the end of a step after SIGTERM.
_SAVING = 900.0  # Seconds for a checkpoint after a failure.
_FATAL, _CLOSING = "fatal", "closing"
_GONE = "rank 0 has gone: it was killed, it ended before the others, or its machine has left the network."
_IF_SLOW = " If it is only slow, pass a longer HeteroStrategy(timeout=...)."
_SILENT = "stopped responding: it was frozen or killed, or its machine has left the network."


class FailureDetector:
    """Watches the ranks of a job, from the first run until the process exits.

    Args:
        launch_env: Whether some ranks were not started by rank 0, so that it may end before them.
        address: Where this rank reached the store.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, children: Children | None, launch_env: bool, address: str
    ) -> None:
        self._launch_env = launch_env
        # On a connection of its own, which the script's long waits in the store do not hold up. torch 2.7 has none.
        clone = getattr(store, "clone", None)
        self._store = dist.PrefixStore("hetero/watch", clone() if clone else store)
        self._rank, self._size, self._children = rank, size, children
        self._runs = 0
        self._running = False
        self._cause: str | None = None
        self._reported = False
        self._terminate_by: float | None = None
        self._stop = threading.Event()
        self.aborter = GroupAborter()
        """The run's connections, which are cut once the job has failed, so that no rank is left waiting."""
        self.step_seconds: Callable[[], float] = lambda: 0.0
        """How long a rank may compute before it notices that."""
        self._saving_until = 0.0
        # An exit or a silence must not be read under one numbering of the ranks and judged under the next.
        self._numbering = threading.RLock()
        self._pulse = Heartbeat(self._store, rank, size, address, self._on_stuck)
        self._thread = threading.Thread(target=self._watch, name="hetero-watch", daemon=True)
        self._thread.start()

    @property
    def cause(self) -> str | None:
        """Why the job has failed, once it has."""
        if self._cause is None:
            try:
                if loss := self._loss():
                    self._declare(loss)
                elif self._store.check([_FATAL]):
                    self._cause = self._store.get(_FATAL).decode()
                elif self._launch_env and not self._running and self._store.check([_CLOSING]):
                    self._let_store_go()
            except RuntimeError:
                self._cause = _GONE
        return self._cause

    @property
    def failure(self) -> str | None:
        """The cause, unless it is only that rank 0 ended first, as it may when it did not start the others."""
        cause = self.cause  # Read once, since rank 0 may end between two readings.
        return None if cause == _GONE and self._launch_env and not self._running else cause

    @property
    def failed(self) -> bool:
        """Whether this rank already knows that the job has failed."""
        return self._cause is not None

    @property
    def reported(self) -> bool:
        """Whether the failure has reached the user's code as an exception."""
        return self._reported

    def begin(self) -> None:
        self._runs += 1
        self._running = True
        self._pulse.begin()

    def swap(self, topic: str, note: str, timeout: float) -> list[str]:
        """Block for every rank's ``note`` on ``topic``, which comes up once a run."""
        deadline, keys = time.monotonic() + timeout, [self._key(topic, rank) for rank in range(self._size)]
        if self.cause is None:
            self._store.set(keys[self._rank], note)
        while self.cause is None and not self._store.check(keys):
            if self._store.check(["exiting"]):
                rank = self._store.get("exiting").decode()
                raise RankFailure(f"rank {rank} ended without this call of the Trainer. Make it on every rank.")
            if time.monotonic() > deadline:
                raise PeerTimeout(f"{_ranks(self._absent(topic))} did not reach the Trainer within {timeout:.0f} s")
            time.sleep(0.01)
        if self.cause is not None:
            raise RankFailure(self.cause)
        self._pulse.note_meeting()
        return [each.decode() for each in self._store.multi_get(keys)]

    def regroup(self, staying: Sequence[int]) -> None:
        """Go on with only the ranks in ``staying``, each numbered by its position there.

        All ranks call it in a run, after a collective, and none waits for another. On a rank that does not stay
        the watch ends, and the caller must then leave with ``os._exit(0)``. Rank 0 must have started the others.
        """
        if self._launch_env:
            raise RuntimeError("Ranks can leave a job only if rank 0 started them all.")
        if 0 not in staying or list(staying) != [rank for rank in range(self._size) if rank in staying]:
            raise ValueError(f"Pass rank 0 and any others below {self._size}, in order, and not {list(staying)}.")
        if self._rank not in staying:
            # Unlike `set`, this waits for the store, so rank 0 cannot see the exit first.
            self._store.compare_set(self._key("done", self._rank), "", "left")
            self.close()
            return
        with self._numbering:
            self._runs += 1  # The keys so far are under the old numbers.
            self._rank, self._size = staying.index(self._rank), len(staying)
            if self._children:
                self._children.regroup(staying)
            self._pulse.regroup(staying)

    def end(self) -> None:
        """Note that this rank has finished the run, and may exit."""
        self._running, self._terminate_by = False, None
        self._store.set(self._key("done", self._rank), "")
        self._pulse.end()  # Only now, since a frozen rank 0 holds up that call.

    def fail(self, error: BaseException) -> BaseException:
        """Tell the others of ``error``, and return what this rank should raise. Blocks for seconds."""
        self._terminate_by = None
        try:
            if isinstance(error, KeyboardInterrupt):
                own = self._declare(f"rank {self._rank} was interrupted.")
                if self._children:
                    self._children.kill()
                return error
            if self.cause is None and self._shared(error):
                self.end()
                return error
            silent = self._absent("failed") if self.cause is None and lost_contact(error) else []
            own = self.cause is None and self._declare(self._describe(error, silent)) and not silent
        except RuntimeError:
            own = False
        finally:
            self._running = False
            self._pulse.end()
        if own and not isinstance(error, SystemExit | PeerTimeout):
            error.add_note(f"hetero: this was rank {self._rank}; all ranks are stopping.")
            return error
        return error if isinstance(error, RankFailure) else RankFailure(self.cause)

    @contextmanager
    def saving(self, error: BaseException) -> Iterator[None]:
        """Keep this process alive while it saves a checkpoint. It makes no call of the store, which may block."""
        self._saving_until, self._terminate_by = time.monotonic() + _SAVING, None
        threading.Thread(target=self._note_failure, args=[error], daemon=True).start()
        self.aborter.cut()
        try:
            yield
        finally:
            self._saving_until = 0.0

    def acknowledge(self) -> None:
        """Note that the Trainer has torn down after a failure, which leaves rank 0's fate to its script."""
        self._reported = self._cause is not None

    def expect_termination(self) -> None:
        """Stop the job by force unless the step ends soon."""
        self._terminate_by = self._terminate_by or time.monotonic() + _TERMINATION

    def note_step_ended(self) -> None:
        """Leave the checkpoint after SIGTERM the time that it needs, unless another signal comes."""
        self._terminate_by = None

    def announce_exit(self) -> None:
        if self._cause != _GONE:
            self._store.compare_set("exiting", "", str(self._rank))

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_GRACE)
        self._pulse.close()
        if self._launch_env and self._rank and self._cause != _GONE:
            with suppress(RuntimeError):
                self._let_store_go()
        elif self._launch_env and self._rank == 0:
            # The store may end with this process, and the others still have to write or read there.
            deadline = time.monotonic() + (_GRACE if self._cause or not self._runs else _AGREEMENT)
            with suppress(RuntimeError):
                self._store.set(_CLOSING, "")
                keys = [f"{_CLOSING}/{rank}" for rank in range(1, self._size)]
                while not self._store.check(keys) and time.monotonic() < deadline:
                    time.sleep(0.02)

    def _let_store_go(self) -> None:
        """Tell rank 0 that it may exit. torch would print a stack trace at the next call of a store that has gone."""
        self._cause = self._cause or _GONE
        self._store.set(f"{_CLOSING}/{self._rank}", "")

    def _key(self, what: str, rank: int) -> str:
        return f"{self._runs}/{what}/{rank}"

    def _absent(self, what: str) -> list[int]:
        return [rank for rank in range(self._size) if not self._store.check([self._key(what, rank)])]

    def _loss(self) -> str | None:
        """The cause, if a rank has ended or fallen silent before its time."""
        with self._numbering:
            if exits := self._bad_exits():
                return describe_exit(*exits[0])
            lost = [rank for rank in self._pulse.silent() if not self._store.check([self._key("done", rank)])]
        return f"rank {lost[0]} {_SILENT}" if lost else None

    def _bad_exits(self) -> list[tuple[int, int]]:
        codes = self._children.exit_codes() if self._children else {}
        exits = [
            (rank, code)
            for rank, code in codes.items()
            if code or (self._running and not self._store.check([self._key("done", rank)]))
        ]
        return sorted(exits, key=lambda rank_and_code: rank_and_code[1])

    def _note_failure(self, error: BaseException) -> None:
        with suppress(RuntimeError):
            self._store.set(self._key("failed", self._rank), _kind(error))

    def _shared(self, error: BaseException) -> bool:
        self._store.set(self._key("failed", self._rank), kind := _kind(error))
        deadline = time.monotonic() + _AGREEMENT
        while self._absent("failed"):
            if self.cause is not None or time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        kinds = {self._store.get(self._key("failed", rank)).decode() for rank in range(self._size)}
        if kinds != {kind} and kind == "lost contact":
            time.sleep(_GRACE)  # A rank with an error of its own names the cause.
        return kinds == {kind} and kind != "lost contact"

    def _describe(self, error: BaseException, silent: list[int]) -> str:
        if silent:
            hint = "" if isinstance(error, PeerLost) else _IF_SLOW
            return f"{_ranks(silent)} stopped responding (rank {self._rank}: {error}).{hint}"
        return f"rank {self._rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"

    def _declare(self, cause: str) -> bool:
        """Publish ``cause`` unless another came first, and say whether it was the first."""
        self._cause = self._store.compare_set(_FATAL, "", cause).decode()
        return self._cause == cause

    def _watch(self) -> None:
        is_overdue = False
        while self.cause is None:
            with suppress(RuntimeError):  # `cause` reports a store that has gone.
                self._pulse.beat()
            if self._stop.wait(_POLL):
                return
            if is_overdue := self._terminate_by is not None and time.monotonic() > self._terminate_by:
                self._declare(f"rank {self._rank} received SIGTERM, and the step did not end in time.")
        if self.failure is None or self._release():
            return
        if self._rank or is_overdue:
            self._exit()
        if self._children:
            self._children.kill()
        if not self._wait(_LATE_WORDS if self.cause.endswith(_SILENT) else _LAST_WORDS) and not self._reported:
            self._exit()

    def _on_stuck(self, silent: list[int]) -> None:
        """A call of the store cannot be interrupted, and the run needs the store, so the process has to end."""
        if self._cause is None:
            self._cause = f"rank {silent[0]} {_SILENT}"
            self._release()
            self._exit()

    def _release(self) -> bool:
        """End the main thread's waits, and leave it the time to save. Returns whether the watch has been closed."""
        if self._running:
            self.aborter.cut()
        return self._wait(_GRACE + 2 * self.step_seconds() * self._running)

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            if self._stop.wait(_POLL / 4):
                return True
            deadline = max(deadline, now + _GRACE) if now < self._saving_until else deadline
        return False

    def _exit(self) -> NoReturn:
        logger.warning(f"rank {self._rank} is stopping: {self._cause}")
        kill_descendants(os.getpid())
        os._exit(1)


def _kind(error: BaseException) -> str:
    return "lost contact" if lost_contact(error) else type(error).__name__


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
