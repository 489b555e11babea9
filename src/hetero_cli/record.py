"""This module reads and summarises a run's record. `docs/dashboard.md` gives the format."""

import json
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

FORMAT = 1
PARTS = ("loading", "compute", "communication", "waiting")
PATTERN = "hetero-*.jsonl"
SILENCE = 15.0
"""A run has died if its record has been silent for this many seconds, unless its process is still on this machine."""

_RECENT_SECONDS = 2.0
_TAIL_BYTES = 1 << 14


class UnreadableRecord(Exception):
    """This error means that there is no record, or none that this release understands."""


class RankWork(NamedTuple):
    """This tuple holds one rank's totals over an interval. The fields named in `PARTS` are in seconds."""

    steps: int
    samples: int
    loading: float
    compute: float
    communication: float
    waiting: float
    megabytes: float


class Interval(NamedTuple):
    """An interval sums a second or more of training."""

    time: float
    step: int
    steps: int
    seconds: float
    loss: float | None
    not_finite: dict[str, int]
    equal: float | None
    alone: float | None
    """An equal split would have taken ``equal`` times as long, and the fastest rank ``alone`` this many times."""
    round: int
    bytes: int
    metrics: dict[str, float | None]
    ranks: dict[str, RankWork]

    @property
    def samples(self) -> int:
        return sum(work.samples for work in self.ranks.values())


class Period(NamedTuple):
    """A period is a sequence of intervals, over which its methods average."""

    intervals: Sequence[Interval]

    @property
    def samples(self) -> int:
        return sum(each.samples for each in self.intervals)

    @property
    def losses_not_finite(self) -> int:
        return sum(count for each in self.intervals for count in each.not_finite.values())

    @property
    def speed(self) -> float | None:
        return ratio(self.samples, sum(each.seconds for each in self.intervals))

    def gain_over(self, alternative: str) -> float | None:
        """Return how many times as long the ``alternative``, "equal" or "alone", is estimated to take."""
        known = [(each.seconds, factor) for each in self.intervals if (factor := getattr(each, alternative))]
        return ratio(sum(seconds * factor for seconds, factor in known), sum(seconds for seconds, _ in known))

    def work_of(self, name: str) -> RankWork | None:
        own = [each.ranks[name] for each in self.intervals if name in each.ranks]
        if not own:
            return None
        *counts, megabytes = zip(*own, strict=True)
        return RankWork._make([*map(sum, counts), max(megabytes)])


@dataclass
class RunRecord:
    path: Path
    started: float
    host: str | None
    pid: int | None
    """The process that writes the record."""
    updated: float
    """The Unix time of the last line."""
    intervals: list[Interval] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    backend: str | None = None
    precisions: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    optimizer_bytes: dict[str, float] = field(default_factory=dict)
    """These three describe the latest set of ranks, and give the reason for each rank that sits out."""
    has_ended: bool = False
    error: str | None = None
    skipped: int = 0
    """This many lines were truncated or damaged."""

    @property
    def names(self) -> list[str]:
        """Return the name of every rank that has trained, or that sits out."""
        return list(dict.fromkeys([*(name for each in self.intervals for name in each.ranks), *self.absent]))

    @property
    def state(self) -> str:
        """Return "running", "finished", "failed" or "died"."""
        if self.has_ended:
            return "failed" if self.error else "finished"
        return "running" if time.time() - self.updated < SILENCE or self._is_process_alive() else "died"

    @property
    def recent(self) -> Period:
        """Return the last seconds of training with the latest set of ranks."""
        found: list[Interval] = []
        for each in reversed(self.intervals):
            if (
                sum(one.seconds for one in found) >= _RECENT_SECONDS
                or each.ranks.keys() != self.intervals[-1].ranks.keys()
            ):
                break
            found.insert(0, each)
        return Period(found)

    def summary(self) -> dict[str, Any]:
        intervals, whole = self.intervals, Period(self.intervals)
        return {
            "record": str(self.path),
            "started": self.started,
            "state": self.state,
            "error": self.error,
            "backend": self.backend,
            "step": intervals[-1].step if intervals else 0,
            "loss": intervals[-1].loss if intervals else None,
            "losses_not_finite": whole.losses_not_finite,
            "metrics": intervals[-1].metrics if intervals else {},
            "samples": whole.samples,
            "samples_per_second": whole.speed,
            "latest_samples_per_second": self.recent.speed,
            "estimated_gain_over_equal_split": whole.gain_over("equal"),
            "estimated_gain_over_fastest_device": whole.gain_over("alone"),
            "steps_per_round": intervals[-1].round if intervals else 1,
            "ranks": [
                self._rank_summary(name, work, whole.samples) for name in self.names if (work := whole.work_of(name))
            ],
            "sitting_out": self.absent,
            "events": self.events,
            "skipped_lines": self.skipped,
        }

    def _rank_summary(self, name: str, work: RankWork, total_samples: int) -> dict[str, Any]:
        return {
            "name": name,
            "share": ratio(work.samples, total_samples),
            "ms_per_step": {part: ratio(1e3 * getattr(work, part), work.steps) for part in PARTS},
            "peak_megabytes": work.megabytes,
            "optimizer_bytes": self.optimizer_bytes.get(name),
        }

    def _is_process_alive(self) -> bool:
        """Look for the writer on this machine. It writes no heartbeat while it is suspended or holds the GIL."""
        with suppress(psutil.Error):
            if self.pid and self.host == socket.gethostname():
                process = psutil.Process(self.pid)
                # A later process may have the same number.
                return process.create_time() <= self.started + 1 and process.status() != psutil.STATUS_ZOMBIE
        return False


def read(path: Path, only_state: bool = False) -> RunRecord:
    """Read a record, or with ``only_state`` just enough of it for its `state` and its times."""
    try:
        with path.open("rb") as file:
            first = file.readline()
            if only_state:
                file.seek(max(file.tell(), path.stat().st_size - _TAIL_BYTES))
            lines = file.read().splitlines()
    except OSError as error:
        raise UnreadableRecord(f"{path} cannot be read: {error.strerror}.") from None
    try:
        header = json.loads(first)
        is_newer, started = header["format"] > FORMAT, float(header["started"])
        record = RunRecord(path, started, header.get("host"), int(header.get("pid", 0)), started)
    except (ValueError, KeyError, TypeError):
        raise UnreadableRecord(
            f"{path} does not start as a run's record does. Name a log folder, or a {PATTERN}."
        ) from None
    if is_newer:
        raise UnreadableRecord(
            f"{path} has format {header['format']}, and this release reads {FORMAT}. Upgrade the package."
        )
    for line in filter(bytes.strip, lines):
        record.skipped += 1
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            _add_line(record, json.loads(line, parse_constant=lambda _: None))
            record.skipped -= 1
    return record


def _add_line(record: RunRecord, line: dict[str, Any]) -> None:
    record.updated = record.started + line["time"]
    if line["kind"] == "spell":
        line = {"not_finite": {}, "alone": None, "round": 1} | line
        ranks = {name: RankWork(*map(_checked, work)) for name, work in line["ranks"].items()}
        counts = {name: _checked(line[name]) for name in ("time", "step", "steps", "seconds", "bytes", "round")}
        means = {name: line[name] and _checked(line[name]) for name in ("loss", "equal", "alone")}
        not_finite = _numbers(line["not_finite"])
        interval = Interval(**counts, **means, not_finite=not_finite, metrics=dict(line["metrics"]), ranks=ranks)
        record.intervals += [interval] if interval.seconds and interval.steps else []
    elif line["kind"] == "result" and record.intervals:
        record.intervals[-1].metrics.update(line["metrics"])
    elif line["kind"] == "event":
        record.events.append({key: line[key] for key in ("time", "step", "topic", "text")})
    elif line["kind"] == "ranks":
        record.backend, record.precisions = line["backend"], dict(line["precisions"])
        record.absent, record.optimizer_bytes = dict(line.get("absent", {})), _numbers(line.get("optimizer_bytes", {}))
    elif line["kind"] == "end":
        record.has_ended, record.error = True, line["error"]


def _checked(number: Any) -> Any:
    if not isinstance(number, int | float):
        raise TypeError(number)
    return number


def _numbers(by_name: Any) -> dict[str, Any]:
    return {name: _checked(each) for name, each in by_name.items()}


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
