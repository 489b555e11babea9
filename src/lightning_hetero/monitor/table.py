"""What each rank contributes, as a table for people and as metrics for loggers."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.monitor.clock import Timing

_SETTLED_AFTER = 12  # Steps under one plan.
_LARGE_MOVE = 0.1  # The fraction of the global batch that has changed hands since the last table.
_QUIET = 30.0  # Seconds of steps between tables. Where batches cost next to nothing, noise moves the split far.
_AVERAGED_STEPS = 10
_MOST_ROWS = 16


class RankLabel(NamedTuple):
    """Where a rank runs."""

    host: str
    device: str
    precision: str


class _Speed(NamedTuple):
    samples_per_second: float
    waiting: float


class RankTable:
    """Keeps the last few steps, and says when they are worth a table."""

    def __init__(self, labels: Sequence[RankLabel]) -> None:
        self._labels, self._note = labels, ""
        self._sizes: tuple[int, ...] = ()
        self._shown: tuple[int, ...] | None = None
        self._steady = 0
        self._since_table = 0.0
        self._steps: deque[tuple[Sequence[int], Sequence[Timing]]] = deque(maxlen=_AVERAGED_STEPS)

    def start(
        self, sizes: tuple[int, ...], connection: str, again: bool = False, window: int = 1, note: str = ""
    ) -> str:
        """``sizes`` are those of a ``window`` of so many global batches, and ``note`` goes under every table."""
        self._sizes, self._note = sizes, note
        batches = f"a global batch of {sum(sizes) // window}" + f", in windows of {window}" * (window > 1)
        return self._table(f"{'going on' if again else 'starting'} with {batches}{connection}")

    def record(self, sizes: tuple[int, ...], counts: Sequence[int], timings: Sequence[Timing]) -> str | None:
        """Add a step that ran under the plan ``sizes``. Returns a table when one is due."""
        if sizes != self._sizes:
            self._sizes, self._steady = sizes, 0
        self._steady += 1
        # A plan's first step is warm-up, and stands in only until there is another.
        if self._steady <= 2:
            self._steps.clear()
        self._steps.append((counts, timings))
        self._since_table += timings[0].working + timings[0].waiting
        if self._steady < _SETTLED_AFTER or sizes == self._shown:
            return None
        if self._shown is not None:
            moved = sum(abs(new - old) for new, old in zip(sizes, self._shown, strict=True)) / 2
            if moved < _LARGE_MOVE * sum(sizes) or self._since_table < _QUIET:
                return None
        title = "the split has settled" if self._shown is None else "the split has moved"
        self._shown, self._since_table = sizes, 0.0
        return self._table(title)

    @property
    def has_timings(self) -> bool:
        return bool(self._steps)

    def metrics(self) -> dict[str, float]:
        speeds = self._speeds()
        metrics = {"hetero/samples_per_second": sum(speed.samples_per_second for speed in speeds)}
        for rank, speed in enumerate(speeds):
            metrics[f"hetero/rank{rank}/batch_size"] = self._sizes[rank]
            metrics[f"hetero/rank{rank}/samples_per_second"] = speed.samples_per_second
            metrics[f"hetero/rank{rank}/waiting_fraction"] = speed.waiting
        return metrics

    def _speeds(self) -> list[_Speed]:
        speeds = []
        for rank in range(len(self._labels) if self._steps else 0):
            waiting = sum(timings[rank].waiting for _, timings in self._steps)
            elapsed = waiting + sum(timings[rank].working for _, timings in self._steps)
            speeds.append(_Speed(sum(counts[rank] for counts, _ in self._steps) / elapsed, waiting / elapsed))
        return speeds

    def _table(self, title: str) -> str:
        speeds = self._speeds()
        rows = [["rank", "host", "device", "precision", "batch", "samples/s", "waiting"]]
        for rank, label in enumerate(self._labels[:_MOST_ROWS]):
            measured = ["-", "-"]
            if speeds:
                measured = [f"{speeds[rank].samples_per_second:,.1f}", f"{speeds[rank].waiting:.0%}"]
            rows.append([str(rank), *label, str(self._sizes[rank]), *measured])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"hetero: {title}"]
        for row in rows:
            cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, "><<<>>>", widths, strict=True))
            lines.append("  " + "  ".join(cells))
        if len(self._labels) > _MOST_ROWS:
            lines.append(f"  and {len(self._labels) - _MOST_ROWS} more ranks")
        return "\n".join([*lines, f"  {self._note}"] if self._note else lines)
