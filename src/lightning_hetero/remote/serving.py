"""The driver during a run: it answers the workers' calls, passes signals on, and learns how the run ended."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_hetero.launch.watch import RankFailure
from lightning_hetero.remote import parcel
from lightning_hetero.remote.anchors import Anchors
from lightning_hetero.remote.desk import Desk
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import Failure, Outcome
from lightning_hetero.remote.session import Session

_LAST_WORDS = 25.0  # Seconds that workers may stay silent once the run has failed.
_AFTER_FIRST = 8.0  # The same once rank 0 has ended, when only the cause can still be missing.


class Serving:
    def __init__(self, session: Session, desk: Desk, anchors: Anchors) -> None:
        self.kept: list[list[Kept]] = []
        """What each worker that has ended keeps of the model and of the data module."""
        self.missing: list[Exception] = []
        """Why parts of the outcome could not be opened."""
        self._session, self._crew, self._desk, self._anchors = session, session.crew, desk, anchors
        self._signals: list[int] = []
        self._endings: dict[int, Failure | RankFailure | None] = {}
        self._outcome: Outcome | None = None

    def until_done(self, timeout: float) -> tuple[Outcome | None, BaseException | None]:
        """Rank 0's outcome if it came, and what to raise if the run failed.

        Args:
            timeout: Seconds for which a worker may stay silent after another has finished.
        """
        crew, passed_on, last_news = self._crew, 0, time.monotonic()
        with self._catching_signals():
            crew.send(crew.ranks, parcel.pack("go"))
            while len(self._endings) < len(crew.ranks) and self._signals.count(signal.SIGINT) < 2:
                for number in self._signals[passed_on:]:
                    crew.signal(number)
                    passed_on, last_news = passed_on + 1, time.monotonic()
                if time.monotonic() - max(last_news, crew.last_data) > self._patience(timeout):
                    break
                if event := crew.hear(0.25):
                    ended = len(self._endings)
                    self._handle(*event)
                    last_news = time.monotonic() if len(self._endings) > ended else last_news
        return self._outcome, self._error()

    def _patience(self, timeout: float) -> float:
        if any(self._endings.values()) or self._signals:
            return _AFTER_FIRST if 0 in self._endings else _LAST_WORDS
        return max(timeout, _LAST_WORDS) if self._endings else math.inf

    def _handle(self, rank: int, content: parcel.Parcel | RankFailure) -> None:
        if isinstance(content, RankFailure):
            self._endings.setdefault(rank, content)
            return
        missing: list[Exception] = []
        kind, *message = parcel.unpacker(content, self._find, missing)()
        if kind == "done":
            self._endings[rank], outcome, kept = message
            self._outcome = outcome or self._outcome
            self.kept += [kept] if kept else []
            self.missing += missing
            return
        number, method, args, kwargs = message
        try:
            if missing:
                raise missing[0]
            result = getattr(self._desk, method)(*args, **kwargs)
            if number:
                self._crew.send([rank], parcel.pack((number, result, None), self._anchors.key))
        except Exception as error:
            self._crew.send([rank], parcel.pack((number, None, Failure.of(error).error())))

    def _error(self) -> BaseException | None:
        if signal.SIGINT in self._signals:
            return KeyboardInterrupt()
        failures = {rank: each for rank, each in sorted(self._endings.items()) if isinstance(each, Failure)}
        own = [rank for rank, each in failures.items() if not each.is_echo]
        losses = [each for each in self._endings.values() if isinstance(each, RankFailure)]
        if own:
            return self._session.error_of(own[0], failures[own[0]])
        # A rank that stops because another failed exits by itself, and the others know why.
        first = next(filter(None, self._endings.values()), None)
        if losses and (first is losses[0] or not failures):
            return losses[0]
        error = next((self._session.error_of(rank, each) for rank, each in failures.items()), None)
        if error is None and signal.SIGTERM in self._signals:
            return SystemExit(128 + signal.SIGTERM)
        if silent := [
            rank for rank in self._crew.ranks if isinstance(self._endings.get(rank, RankFailure()), RankFailure)
        ]:
            error = error or RankFailure("The run did not end on every rank.")
            error.add_note(f"hetero: nothing was heard from {self._session.names(silent)}.")
        return error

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
        return (self._anchors.objects if key[0] == "anchor" else self._desk.lent)[key[1]]
