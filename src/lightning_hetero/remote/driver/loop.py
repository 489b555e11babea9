"""The driver during a call: it answers the workers' requests, follows the changes of ranks, and learns the result."""

import math
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control.versions import install_command
from lightning_hetero.control.wire import Frame
from lightning_hetero.launchers.hangup import hangup_as_sigterm
from lightning_hetero.monitor import record
from lightning_hetero.remote.driver.joining import JoiningWorkers
from lightning_hetero.remote.driver.services import DriverServices
from lightning_hetero.remote.driver.session import Session
from lightning_hetero.remote.driver.worker_group import WorkerMessage
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import CallResult, RemoteError
from lightning_hetero.remote.shared_objects import SharedObjects

_MISSING_MODULE = re.compile(r"^ModuleNotFoundError: No module named '(\w+)", re.MULTILINE)
_NO_STEPS = "Its fit ended before the first step, as it does if its dataset is empty."
_OTHER_DATA = re.compile(f"FileNotFoundError|loaders (differ in|hold different)|{_NO_STEPS}")
_COPY_DATA = (
    "data files are not sent. Copy them to that machine, and run `hetero join` where their relative paths start."
)


class DriverLoop:
    """Serves one call.

    Args:
        send_call: Sends the call to these members.
        on_versions: Given a worker and its versions of the user's packages.
    """

    def __init__(
        self,
        session: Session,
        services: DriverServices,
        shared_objects: SharedObjects,
        joining: JoiningWorkers,
        send_call: Callable[[list[int]], None],
        on_versions: Callable[[int, dict[str, str]], None],
    ) -> None:
        self.kept: list[list[Kept]] = []
        """What each worker that has ended keeps of the model and of the data module."""
        self.missing: list[Exception] = []
        """Why parts of the result could not be unpickled."""
        self.has_trained = False
        self._session, self._group, self._services = session, session.worker_group, services
        self._shared_objects, self._joining = shared_objects, joining
        self._send_call, self._on_versions = send_call, on_versions
        self._signals: list[int] = []
        self._versions: dict[int, dict[str, str]] = {}
        """Of each worker that has unpickled the call, and so can send a result."""
        self._endings: dict[int, RemoteError | None] = {}
        self._early_failures: dict[int, RemoteError] = {}
        self._last_loss = ""
        self._given_up: RankFailure | None = None
        self._is_stopping = False
        self._reporter: int | None = None
        """The worker that has been asked for its result."""
        self._result: CallResult | None = None
        self._last_news = time.monotonic()

    def run(self, timeout: float) -> tuple[CallResult | None, BaseException | None]:
        """Block until the call has ended. Returns a member's result if one came, and what to raise if it failed.

        Args:
            timeout: Seconds for which a worker may keep the others waiting.
        """
        group, passed_on, limits = self._group, 0, timeouts()
        timeout = max(timeout, limits.unpacking)
        with self._catching_signals(), self._joining:
            self._session.begin_call(timeout)
            self._send_call(self._session.members)
            while not self._is_over() and self._signals.count(signal.SIGINT) < 2:
                for number in self._signals[passed_on:]:
                    self._pass_on(number)
                    passed_on += 1
                is_overdue = time.monotonic() - max(self._last_news, group.last_data) > self._wait_limit(timeout)
                if is_overdue and (self._reporter is not None or not self._ask_for_result()):
                    break
                self._joining.start_new_workers()
                for worker in self._joining.overdue(max(timeout, limits.start_up)):
                    self._lose(worker, "has not finished starting up.")
                if isinstance(event := group.receive(0.25), WorkerMessage):
                    self._on_message(*event)
                elif event:
                    self._on_frame(event)
        group.tell("end_call")
        return self._result, self._error()

    def _is_over(self) -> bool:
        return self._have_all_ended() and self._reporter not in self._session.members and not self._ask_for_result()

    def _have_all_ended(self) -> bool:
        return all(worker in self._endings for worker in self._session.members)

    def _ask_for_result(self) -> bool:
        """If rank 0 has sent no result, ask the first of the others that have ended. Returns whether one was asked."""
        able = [each for each in self._session.members if each in self._endings and each in self._versions]
        if self._result or not able:
            return False
        self._reporter, self._last_news = able[0], time.monotonic()
        del self._versions[able[0]]
        self._group.tell("send_result", [able[0]])
        return True

    def _wait_limit(self, timeout: float) -> float:
        """Return how long to wait for news. While the call goes on, the coordinator keeps the time."""
        # One SIGTERM waits for the step, however long. Whoever sent it has SIGKILL for a deadline.
        if self._is_stopping or self._signals not in ([], [signal.SIGTERM]):
            return timeouts().stopping / (3 if self._result else 1)
        return timeout if self._have_all_ended() else math.inf

    def _pass_on(self, number: int) -> None:
        self._last_news = time.monotonic()
        if number == signal.SIGTERM:
            self._group.tell("terminate", self._session.members)
        else:
            self._group.tell("signal", number=number)

    def _on_frame(self, frame: Frame) -> None:
        """Follow a decision of the `QuorumManager`."""
        fields, session, self._last_news = frame.fields, self._session, time.monotonic()
        if frame.op == "lost":
            self._lose(fields["worker"], fields["what"], fields["has_exited"])
        elif frame.op == "dropped":
            name = session.name(worker := fields["worker"])
            if fields["is_retired"]:
                session.notify(worker, f"{name} sits out for now, since training may be faster without it.")
            elif fields["why"]:
                self._say(f"{name} is left out. {fields['why']}", worker)
            else:
                self._say(f"{name} {'leaves' if session.is_optional(worker) else 'has received SIGTERM, and leaves'}.")
            self._dismiss(worker, bool(fields["why"]), fields["is_retired"])
        elif frame.op == "quorum":
            session.set_members(fields["members"])
            for worker in filter(session.members.__contains__, fields["newcomers"]):
                self._say(f"{session.name(worker)} is joining.", worker)
        elif frame.op == "restart":
            self._say(f"starting this call again, on {len(session.members)} worker(s).")
            self._services.note_restart()
        elif frame.op == "stop":
            self._is_stopping = True
            if fields["is_given_up"]:
                self._given_up = RankFailure(f"{self._last_loss} {fields['cause']}".strip())
        elif frame.op == "worker_waiting":
            self._joining.has_started(fields["worker"])
        elif frame.op == "trained":
            self.has_trained = True

    def _on_message(self, worker: int, payload: serialization.Payload) -> None:
        missing: list[Exception] = []
        kind, *message = serialization.unpacker(payload, self._find, missing)()
        if kind == "call":
            self._answer(worker, missing, *message)
            return
        self.missing += missing
        if worker in self._session.members:
            self._last_news = time.monotonic()
        handlers: dict[str, Callable[..., None]] = {
            "ready": self._joining.on_ready,
            "opened": self._on_opened,
            "proven": self._joining.forget,
            "call back": lambda _, slots: self._session.vacancies.reopen_retired(slots),
            "again": lambda worker: self._send_call([worker]),
            "failed": self._early_failures.__setitem__,
            "done": self._on_done,
            "outcome": self._on_result,
        }
        handlers[kind](worker, *message)

    def _answer(self, worker: int, missing: list[Exception], number: int, method: str, args: Any, kwargs: Any) -> None:
        """Call a method of the services. A ``number`` of 0 says that the worker does not wait for the result."""
        self._services.caller = worker
        try:
            if missing:
                raise missing[0]
            result = getattr(self._services, method)(*args, **kwargs)
            if number:
                self._group.send([worker], serialization.pack((number, result, None), self._shared_objects.key))
        except Exception as error:
            self._group.send([worker], serialization.pack((number, None, RemoteError.of(error).error())))

    def _on_opened(self, worker: int, versions: dict[str, str]) -> None:
        self._versions[worker] = versions
        self._on_versions(worker, versions)

    def _on_done(self, worker: int, failure: RemoteError | None, kept: list[Kept] | None) -> None:
        if worker not in self._session.members:
            self._lose(worker, f"could not join. {_NO_STEPS}")
            return
        self._endings[worker] = failure
        self.kept += [kept] if kept else []
        if kept is None:
            self._versions.pop(worker, None)

    def _on_result(self, worker: int, result: CallResult | None, failure: RemoteError | None) -> None:
        self._result, self._reporter = result or self._result, None
        if failure:
            self._early_failures.setdefault(worker, failure)
            self._versions.clear()

    def _lose(self, worker: int, what: str, has_exited: bool = False) -> None:
        session = self._session
        if (missing := _MISSING_MODULE.search(what)) and (command := install_command(missing[1])):
            what += f"\nhetero: run `{command}` on that machine. The run retries it automatically."
        elif session.is_optional(worker) and _OTHER_DATA.search(first := what.partition("\n")[0]):
            what = f"{first.partition(' Give every rank')[0]}\nhetero: {_COPY_DATA}"
        self._last_loss = f"{session.name(worker)} {what}"
        if not self._is_stopping and worker not in self._endings:
            self._say(self._last_loss, worker)
        # An optional worker's own error, such as a missing file, is likely to come again.
        self._dismiss(worker, self._joining.is_recently_added(worker) or (has_exited and session.is_optional(worker)))

    def _dismiss(self, worker: int, failed_to_join: bool = False, is_retired: bool = False) -> None:
        self._services.discard_files(worker)
        self._joining.forget(worker)
        self._session.dismiss(worker, failed_to_join, is_retired)

    def _say(self, message: str, about: int | None = None) -> None:
        """Show ``message``, also on the machine of the worker that it is ``about``. A traceback is shown only once."""
        first, _, details = message.partition("\n")
        if details in self._session.warnings_shown:
            message = first
        elif details:
            self._session.warnings_shown.add(details)
        logger.warning(message)
        if about is not None:
            self._session.notify(about, message)
        self._services.add_to_record(record.event("ranks", message))

    def _error(self) -> BaseException | None:
        if signal.SIGINT in self._signals:
            return KeyboardInterrupt()
        failures = self._early_failures | {worker: each for worker, each in self._endings.items() if each}
        own = [worker for worker, each in failures.items() if not each.is_secondary]
        if own:
            first = min(own, key=self._session.rank_of)
            return self._session.error_of(first, failures[first])
        error = self._given_up or next((self._session.error_of(*each) for each in failures.items()), None)
        if (error is None or not self.has_trained) and signal.SIGTERM in self._signals:
            return SystemExit(128 + signal.SIGTERM)
        if silent := [each for each in self._session.members if each not in self._endings]:
            error = error or RankFailure("The run did not end on every rank.")
            error.add_note(f"hetero: nothing was heard from {', '.join(map(self._session.name, silent))}.")
        return error or (None if self._result else RankFailure(f"{self._last_loss} No worker is left.".strip()))

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Queue signals, since a KeyboardInterrupt raised at once would lose what the workers have trained."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {each: signal.signal(each, lambda number, _: self._signals.append(number)) for each in numbers}
        try:
            with hangup_as_sigterm():
                yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _find(self, key: Any) -> Any:
        return (self._shared_objects.objects if key[0] == "shared" else self._services.lent)[key[1]]
