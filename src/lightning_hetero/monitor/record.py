"""The record, a JSON Lines file that holds the history of a fit. `docs/dashboard.md` gives the format.

A line of the kind "spell" describes an interval of training.
"""

import json
import os
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path
from typing import Any

from lightning_hetero.base.log import logger

FORMAT = 1
LARGEST = 2_000_000  # Bytes.
HEARTBEAT = 4.0  # The most seconds between two lines.

Line = dict[str, Any]

_MAX_TEXT_LENGTH = 400
_KEPT_EVENTS = 100  # For each topic. A fifth of these are the oldest events, and the others the latest.
_MIN_INTERVALS = 2
_TRACEBACK = re.compile(r"\nTraceback \(most recent call last\):\n(?:.*\n)?  File [^\n]*(?:\n  [^\n]*)*\n", re.DOTALL)


class RecordWriter:
    """Appends lines to the record, and merges old intervals whenever the file has grown to `LARGEST`.

    Until `end`, a thread adds a heartbeat to a record that is otherwise silent, so that readers can tell a long
    validation from a process that has died. A failure to write is reported once, and does not stop training.

    Args:
        find_folder: Returns the record's folder, or ``None`` to keep no record. It is called when the file is created.
    """

    def __init__(self, find_folder: Callable[[], Path | None]) -> None:
        self._find_folder: Callable[[], Path | None] | None = find_folder
        self._path: Path | None = None
        self._started, self._time, self._bytes, self._limit = time.time(), 0.0, 0, LARGEST
        process = {"host": socket.gethostname(), "pid": os.getpid()}
        self._unwritten: list[Line] = [{"kind": "run", "format": FORMAT, "started": round(self._started, 3), **process}]
        self._lock, self._has_ended = threading.RLock(), threading.Event()

    def add(self, line: Line) -> None:
        """Add a line. Events and the end do not create the file, so a call that trains nothing leaves none."""
        with self._lock:
            if self._path is None and self._find_folder is None:
                return None
            # The monotonic clock would stop while the machine sleeps.
            self._time = max(self._time, round(time.time() - self._started, 3))
            line = line | {"time": self._time}
            try:
                if self._path:
                    return self._append(self._path, line)
                self._unwritten.append(line)
                if line["kind"] not in ("event", "end"):
                    self._open()
            except (OSError, json.JSONDecodeError) as error:
                self._path = None
                logger.warning(f"the run's record cannot be written, so it ends here: {error}")

    def end(self, error: BaseException | None, is_fit: bool = True) -> None:
        """Write the last line. A fit that has failed gets a record even if it never started training."""
        with self._lock:
            cause = None if error is None else _describe(error)
            if cause and is_fit:
                self.add(heartbeat())
                self.add(event("error", cause))
            self.add({"kind": "end", "error": cause})
            self._path = self._find_folder = None
            self._has_ended.set()

    def _open(self) -> None:
        assert self._find_folder is not None
        find, self._find_folder = self._find_folder, None
        if folder := find():
            folder.mkdir(parents=True, exist_ok=True)
            self._path = folder / f"hetero-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.jsonl"
            self._rewrite(self._path, self._unwritten)
            threading.Thread(target=self._beat, name="hetero-record", daemon=True).start()

    def _beat(self) -> None:
        while not self._has_ended.wait(HEARTBEAT / 2):
            if time.time() - self._started - self._time >= HEARTBEAT / 2:
                self.add(heartbeat())

    def _append(self, path: Path, line: Line) -> None:
        text = _encode(line)
        if self._bytes + len(text) > self._limit:
            # The lines are read back, since as objects they would take seven times the memory for the whole run.
            self._rewrite(path, _compacted([*map(json.loads, path.read_text().splitlines()), line]))
        else:
            with path.open("a") as file:
                self._bytes += file.write(text)

    def _rewrite(self, path: Path, lines: list[Line]) -> None:
        self._bytes = (unfinished := path.with_suffix(".part")).write_text("".join(map(_encode, lines)))
        os.replace(unfinished, path)
        # With thousands of ranks, even a compacted record is large.
        self._limit = max(LARGEST, 3 * self._bytes // 2)


def event(topic: str, text: str, step: int | None = None) -> Line:
    return {"kind": "event", "topic": topic, "text": text[:_MAX_TEXT_LENGTH], "step": step}


def heartbeat() -> Line:
    return {"kind": "heartbeat"}


def _describe(error: BaseException) -> str:
    """Return the error's type and message. Of another rank's traceback in that message, only the error is kept."""
    text, tracebacks = _TRACEBACK.subn(" ", str(error))
    return (text if tracebacks else f"{type(error).__name__}: {text}".removesuffix(": "))[:_MAX_TEXT_LENGTH]


def merged(earlier: Line, later: Line) -> Line:
    """Return one line that covers two consecutive intervals."""
    ranks = dict(earlier["ranks"])
    for name, (*sums, memory) in later["ranks"].items():
        *before, most = ranks.get(name, [0] * (len(sums) + 1))
        ranks[name] = [*(round(a + b, 5) for a, b in zip(before, sums, strict=True)), max(most, memory)]
    both = (earlier, later)
    totals = {key: round(earlier[key] + later[key], 5) for key in ("steps", "seconds", "bytes")}
    means = {key: _mean(both, key, "steps" if key == "loss" else "seconds") for key in ("loss", "equal", "alone")}
    not_finite: Counter[str] = Counter(earlier["not_finite"]) + Counter(later["not_finite"])
    metrics = later["metrics"] or earlier["metrics"]
    return later | totals | means | {"ranks": ranks, "metrics": metrics, "not_finite": not_finite}


def _mean(intervals: tuple[Line, Line], key: str, weight: str) -> float | None:
    known = [each for each in intervals if each[key] is not None and each[weight]]
    if not known:
        return None
    return float(f"{sum(each[key] * each[weight] for each in known) / sum(each[weight] for each in known):.6g}")


def _compacted(lines: list[Line]) -> list[Line]:
    """Return ``lines`` with the intervals merged to about a third of `LARGEST`, and with surplus events dropped."""
    intervals = [line for line in lines if line["kind"] == "spell"]
    size = max(sum(len(_encode(each)) for each in intervals), 1)
    count = max(int(len(intervals) * LARGEST / 3 / size), _MIN_INTERVALS)
    groups: dict[int, list[Line]] = {}
    total, elapsed = sum(each["seconds"] for each in intervals) or 1.0, 0.0
    for interval in intervals:
        groups.setdefault(int(elapsed / total * count), []).append(interval)
        elapsed += interval["seconds"]
    kept = [reduce(merged, group) for group in groups.values()]
    events = [line for line in lines if line["kind"] == "event"]
    for topic in {each["topic"] for each in events}:
        alike, oldest = [each for each in events if each["topic"] == topic], _KEPT_EVENTS // 5
        kept += alike[:oldest] + alike[oldest:][oldest - _KEPT_EVENTS :]
    # A line of any other kind is superseded by the next of its kind.
    kept += {line["kind"]: line for line in lines[1:] if line["kind"] not in ("spell", "event")}.values()
    return [lines[0], *sorted(kept, key=lambda line: line["time"])]


def _encode(line: Line) -> str:
    return json.dumps(line, separators=(",", ":")) + "\n"
