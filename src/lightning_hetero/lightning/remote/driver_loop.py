"""The driver during a run: it answers the workers' calls, carries out the roster's decisions, and learns the end."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.control import quorum
from lightning_hetero.control.network import START_UP
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.lightning.remote.services import DriverServices
from lightning_hetero.monitor import record
from lightning_hetero.remote import messages
from lightning_hetero.remote.driver.joining import JoiningWorkers
from lightning_hetero.remote.driver.session import Session, say
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import CallResult, Endpoint, RemoteError
from lightning_hetero.remote.shared_objects import SharedObjects

_LAST_WORDS = 25.0  # Seconds that workers may stay silent once the run has failed.
_AFTER_FIRST = 8.0  # The same once an outcome has come, when only the cause can still be missing.
_UNPACKING = 30.0  # Seconds that a worker always has to open an order.


class DriverLoop:
    """One call of the Trainer.

    Args:
        send_order: Sends the call to these members.
        on_versions: Given each first member's versions of the user's packages.
    """

    def __init__(
        self,
        session: Session,
        services: DriverServices,
        shared_objects: SharedObjects,
        arrivals: JoiningWorkers,
        send_order: Callable[[list[int]], None],
        on_versions: Callable[[dict[int, dict[str, str]]], None],
    ) -> None:
        self.kept: list[list[Kept]] = []
        """What each worker that has ended keeps of the model and of the data module."""
        self.missing: list[Exception] = []
        """Why parts of the outcome could not be opened."""
        self.roster = quorum.QuorumTracker(session.members, session.fewest)
        self._session, self._worker_group, self._services, self._shared_objects = (
            session,
            session.worker_group,
            services,
            shared_objects,
        )
        self._arrivals, self._send_order, self._on_versions = arrivals, send_order, on_versions
        self._signals: list[int] = []
        self._versions: dict[int, dict[str, str]] = {}
        self._endings: dict[int, RemoteError | None] = {}
        self._early_failures: dict[int, RemoteError] = {}
        self._last_loss = ""
        self._given_up: RankFailure | None = None
        self._is_stopping = self._is_dissolved = False
        self._reporter: int | None = None
        self._outcome: CallResult | None = None
        self._last_news = time.monotonic()

    def until_done(self, timeout: float) -> tuple[CallResult | None, BaseException | None]:
        """A member's outcome if one came, and what to raise if the run failed.

        Args:
            timeout: Seconds for which a worker may keep the others waiting.
        """
        worker_group, passed_on = self._worker_group, 0
        with self._catching_signals(), self._arrivals:
            self._send_order(self.roster.members)
            while not self._is_over() and self._signals.count(signal.SIGINT) < 2:
                for number in self._signals[passed_on:]:
                    self._pass_on(number)
                    passed_on += 1
                if time.monotonic() - max(self._last_news, worker_group.last_data) > self._patience(timeout):
                    if self._is_impatient or not self.roster.silent:
                        if self._reporter is not None or not self._ask_for_outcome():
                            break
                    else:
                        self._lose_silent(timeout)
                self._arrivals.start_hired()
                for worker in self._arrivals.overdue(max(timeout, START_UP.seconds)):
                    self._lose(worker, "has not finished starting up.")
                if event := worker_group.hear(0.25):
                    self._handle(*event)
                for decision in [] if self._is_stopping else self.roster.decide():
                    self._carry_out(decision)
        self._session.members = self.roster.members
        worker_group.notify(self.roster.members, messages.ReleaseCall())
        return self._outcome, self._error()

    def _is_over(self) -> bool:
        if any(worker not in self._endings for worker in self.roster.members):
            return False
        return self._reporter not in self.roster.members and not self._ask_for_outcome()

    def _ask_for_outcome(self) -> bool:
        """If rank 0 has sent none, from the first of the others that have ended."""
        able = [each for each in self.roster.members if each in self._endings and each in self._versions]
        if self._outcome or not able:
            return False
        self._reporter, self._last_news = able[0], time.monotonic()
        del self._versions[able[0]]
        self._worker_group.listen_again(able[0])
        self._worker_group.notify([able[0]], messages.SendResult())
        return True

    @property
    def _is_impatient(self) -> bool:
        """One SIGTERM waits for the step, however long. Whoever sent it has SIGKILL for a deadline."""
        return self._is_stopping or self._signals not in ([], [signal.SIGTERM])

    def _patience(self, timeout: float) -> float:
        if self._is_impatient:
            return _AFTER_FIRST if self._outcome else _LAST_WORDS
        return max(timeout, _UNPACKING) if self._endings or self.roster.quorum_requests else math.inf

    def _pass_on(self, number: int) -> None:
        self._last_news = time.monotonic()
        if number == signal.SIGTERM:
            self._worker_group.notify(self.roster.members, messages.Terminate())
        else:
            self._worker_group.signal(number)

    def _handle(self, worker: int, content: serialization.Payload | RankFailure) -> None:
        if isinstance(content, RankFailure):
            self._lose(worker, str(content))
            return
        missing: list[Exception] = []
        kind, *message = serialization.unpacker(content, self._find, missing)()
        if kind == "call":
            self._answer(worker, missing, *message)
            return
        self.missing += missing
        if worker in self.roster.members:
            self._last_news = time.monotonic()
        handlers: dict[str, Callable[..., None]] = {
            "ready": self._arrivals.brief,
            "opened": self._on_opened,
            "standing": self._on_quorum_request,
            "proven": self._arrivals.forget,
            "again": lambda worker: self._send_order([worker]),
            "door": self._on_door,
            "failed": self._on_failed,
            "done": self._on_done,
            "outcome": self._on_outcome,
        }
        handlers[kind](worker, *message)

    def _answer(self, worker: int, missing: list[Exception], number: int, method: str, args: Any, kwargs: Any) -> None:
        self._services.caller = worker
        try:
            if missing:
                raise missing[0]
            result = getattr(self._services, method)(*args, **kwargs)
            if number:
                self._worker_group.send([worker], serialization.pack((number, result, None), self._shared_objects.key))
        except Exception as error:
            self._worker_group.send([worker], serialization.pack((number, None, RemoteError.of(error).error())))

    def _on_opened(self, worker: int, versions: dict[str, str]) -> None:
        self._versions[worker] = versions
        if worker in self.roster.members and self._versions.keys() >= set(self.roster.members):
            self._on_versions({each: self._versions[each] for each in self.roster.members})

    def _on_quorum_request(self, worker: int, quorum_request: QuorumRequest) -> None:
        self.roster.check_in(worker, quorum_request)
        if worker in self.roster.waiting:
            self._arrivals.has_started(worker)
            self._worker_group.notify(self.roster.members, messages.WorkerWaiting())
        elif not quorum_request.is_planned:
            self._dissolve()

    def _on_door(self, worker: int, door: Endpoint) -> None:
        self._worker_group.notify([each for each in self.roster.members if each != worker], door)

    def _on_failed(self, worker: int, failure: RemoteError, is_joining: bool) -> None:
        if is_joining or worker not in self.roster.members:
            self._lose(worker, f"could not join.\n{failure.traceback.rstrip()}")
        else:
            self._early_failures[worker] = failure
            self._stop(f"{self._session.name(worker)} failed: {failure.summary}")

    def _on_done(
        self, worker: int, failure: RemoteError | None, quorum_request: QuorumRequest, kept: list[Kept] | None
    ) -> None:
        if worker not in self.roster.members:
            why = failure.traceback.rstrip() if failure else "Its fit ended before the first step."
            self._lose(worker, f"could not join.\n{why}")
            return
        self._endings[worker] = failure
        self.roster.end(worker, quorum_request)
        self.kept += [kept] if kept else []
        if kept is None:
            self._versions.pop(worker, None)
        if failure:
            self._stop(f"{self._session.name(worker)} failed: {failure.summary}")

    def _on_outcome(self, worker: int, outcome: CallResult | None, failure: RemoteError | None) -> None:
        self._outcome, self._reporter = outcome or self._outcome, None
        if failure:
            self._early_failures.setdefault(worker, failure)
            self._versions.clear()

    def _lose(self, worker: int, what: str) -> None:
        is_member = worker in self.roster.members
        self._last_loss = f"{self._session.name(worker)} {what}"
        self.roster.remove(worker)
        self._dismiss(worker, failed_to_join=self._arrivals.is_unproven(worker))
        if not self._is_stopping and worker not in self._endings:
            self._say(self._last_loss)
        if is_member:
            self._last_news = time.monotonic()
            self._dissolve()

    def _lose_silent(self, timeout: float) -> None:
        for worker in self.roster.silent:
            advice = "If it is only slow, pass a longer HeteroStrategy(timeout=...)."
            self._lose(worker, f"has kept the others waiting for more than {timeout:.0f} s. {advice}")

    def _dismiss(self, worker: int, failed_to_join: bool = False, is_retired: bool = False) -> None:
        self._services.discard_files(worker)
        self._arrivals.forget(worker)
        self._session.dismiss(worker, failed_to_join, is_retired)

    def _say(self, message: str) -> None:
        say(message)
        self._services.add_to_record(record.event("ranks", message))

    def _dissolve(self) -> None:
        if not self._is_dissolved:
            self._is_dissolved = True
            self._worker_group.notify(self.roster.members, messages.AbortGroup(self._session.generation))

    def _stop(self, cause: str) -> None:
        if not self._is_stopping:
            self._is_stopping, self._last_news = True, time.monotonic()
            self._worker_group.notify(self.roster.members, messages.Stop(cause))

    def _carry_out(self, decision: quorum.Decision) -> None:
        worker_group, members = self._worker_group, self.roster.members
        if isinstance(decision, quorum.CatchUp):
            worker_group.notify(decision.workers, messages.Replay(decision.messages))
        elif isinstance(decision, quorum.Drop):
            if not decision.is_retired:
                what = f"is left out. {decision.why}" if decision.why else "has received SIGTERM, and leaves."
                self._say(f"{self._session.name(decision.worker)} {what}")
            self._dismiss(decision.worker, bool(decision.why), decision.is_retired)
        elif isinstance(decision, quorum.GiveUp):
            self._given_up = RankFailure(f"{self._last_loss} {decision.why}".strip())
            self._stop(str(self._given_up))
        elif isinstance(decision, quorum.Restart):
            self._say(f"starting this call again, on {len(members)} worker(s).")
            self._services.start_again()
            worker_group.notify(members, messages.RestartCall())
        else:
            self.roster.members = self._session.form(members, decision.newcomers)
            self._is_dissolved = False
            for worker in decision.newcomers:
                self._say(f"{self._session.name(worker)} is joining.")
            if self.roster.waiting:
                worker_group.notify(members, messages.WorkerWaiting())

    def _error(self) -> BaseException | None:
        if signal.SIGINT in self._signals:
            return KeyboardInterrupt()
        failures = self._early_failures | {worker: each for worker, each in self._endings.items() if each}
        own = [worker for worker, each in failures.items() if not each.is_echo]
        if own:
            first = min(own, key=self._session.rank_of)
            return self._session.error_of(first, failures[first])
        error = self._given_up or next((self._session.error_of(*each) for each in failures.items()), None)
        if (error is None or not self.roster.has_trained) and signal.SIGTERM in self._signals:
            return SystemExit(128 + signal.SIGTERM)
        if silent := [each for each in self.roster.members if each not in self._endings]:
            error = error or RankFailure("The run did not end on every rank.")
            error.add_note(f"hetero: nothing was heard from {', '.join(map(self._session.name, silent))}.")
        return error or (None if self._outcome else RankFailure(f"{self._last_loss} No worker is left.".strip()))

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Raised at once, KeyboardInterrupt would lose what the workers have trained so far."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {each: signal.signal(each, lambda number, _: self._signals.append(number)) for each in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _find(self, key: Any) -> Any:
        return (self._shared_objects.objects if key[0] == "anchor" else self._services.lent)[key[1]]
