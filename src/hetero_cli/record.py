"""This module reads and summarises a run's record. `docs/dashboard.md` gives the format."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
PARTS = ("loading", "compute", "communication", "waiting")

_PATTERN = "hetero-*.jsonl"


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
    """An interval sums a second or more of training. An equal split would have taken ``equal`` times as long."""

    time: float
    step: int
    steps: int
    seconds: float
    loss: float | None
    equal: float | None
    bytes: int
    metrics: dict[str, float | None]
    ranks: dict[str, RankWork]

    @property
    def samples(self) -> int:
        return sum(work.samples for work in self.ranks.values())


@dataclass
class RunRecord:
    path: Path
    started: float
    age: float
    """The file was last written this many seconds ago."""
    intervals: list[Interval] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    backend: str | None = None
    has_ended: bool = False
    error: str | None = None
    skipped: int = 0
    """This many lines were truncated or damaged."""

    @property
    def names(self) -> list[str]:
        """Return the name of every rank that has trained."""
        return list(dict.fromkeys(name for interval in self.intervals for name in interval.ranks))

    def summary(self) -> dict[str, Any]:
        intervals = self.intervals
        seconds, samples = sum(each.seconds for each in intervals), sum(each.samples for each in intervals)
        known = [each for each in intervals if each.equal]
        gain = _ratio(sum(each.seconds * (each.equal or 0) for each in known), sum(each.seconds for each in known))
        return {
            "record": str(self.path),
            "started": self.started,
            "state": "unfinished" if not self.has_ended else "failed" if self.error else "finished",
            "error": self.error,
            "backend": self.backend,
            "step": intervals[-1].step if intervals else 0,
            "loss": intervals[-1].loss if intervals else None,
            "metrics": intervals[-1].metrics if intervals else {},
            "samples": samples,
            "samples_per_second": _ratio(samples, seconds),
            "estimated_gain_over_equal_split": gain,
            "ranks": [self._rank_summary(name, samples) for name in self.names],
            "events": self.events,
            "skipped_lines": self.skipped,
        }

    def _rank_summary(self, name: str, total_samples: int) -> dict[str, Any]:
        own = [interval.ranks[name] for interval in self.intervals if name in interval.ranks]
        steps = sum(work.steps for work in own)
        return {
            "name": name,
            "share": _ratio(sum(work.samples for work in own), total_samples),
            "ms_per_step": {part: _ratio(1e3 * sum(getattr(work, part) for work in own), steps) for part in PARTS},
            "peak_megabytes": max(work.megabytes for work in own),
        }


def latest(path: Path) -> Path:
    """Return ``path`` if it is a file, or else the most recently started record in or below that folder."""
    if path.is_file():
        return path
    if found := max(path.rglob(_PATTERN), key=lambda each: each.name, default=None):
        return found
    raise UnreadableRecord(f"There is no record ({_PATTERN}) in {path}. Name the log folder of a fit under 'hetero'.")


def read(path: Path) -> RunRecord:
    try:
        first, *lines = path.read_bytes().splitlines() or [b""]
        age = time.time() - path.stat().st_mtime
    except OSError as error:
        raise UnreadableRecord(f"{path} cannot be read: {error.strerror}.") from None
    try:
        header = json.loads(first)
        is_newer, record = header["format"] > FORMAT, RunRecord(path, float(header["started"]), age)
    except (ValueError, KeyError, TypeError):
        raise UnreadableRecord(
            f"{path} does not start as a run's record does. Name a log folder, or a {_PATTERN}."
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
    if line["kind"] == "spell":
        ranks = {name: RankWork(*map(_checked, work)) for name, work in line["ranks"].items()}
        counts = {name: _checked(line[name]) for name in ("time", "step", "steps", "seconds", "bytes")}
        means = {name: line[name] and _checked(line[name]) for name in ("loss", "equal")}
        interval = Interval(**counts, **means, metrics=dict(line["metrics"]), ranks=ranks)
        record.intervals += [interval] if interval.seconds and interval.steps else []
    elif line["kind"] == "result" and record.intervals:
        record.intervals[-1].metrics.update(line["metrics"])
    elif line["kind"] == "event":
        record.events.append({key: line[key] for key in ("time", "step", "topic", "text")})
    elif line["kind"] == "ranks":
        record.backend = line["backend"]
    elif line["kind"] == "end":
        record.has_ended, record.error = True, line["error"]


def _checked(number: Any) -> Any:
    if not isinstance(number, int | float):
        raise TypeError(number)
    return number


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
