"""Each rank's share and speed, as a printed table and as metrics for loggers."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lightning_hetero.base.sizes import format_bytes
from lightning_hetero.monitor.clock import Timing

_SETTLED_AFTER = 12  # Steps under one plan.
_LARGE_MOVE = 0.1  # The fraction of the global batch that has moved between ranks since the last table.
_MIN_SECONDS_BETWEEN_TABLES = 30.0  # Where batches cost next to nothing, noise moves the split far.
_AVERAGED_STEPS = 10
_MAX_ROWS = 16
REFERENCES = {
    "global batch": "the loss is that of one process on each global batch",
    "loader batch": 'the loss is averaged over the loader\'s batches, as under "ddp"',
    "window": "the loss is weighted by loss_weight over all samples of an update",
    "none": "with local steps, the result differs from that of one process",
}


class RankLabel(NamedTuple):
    """The number by which a rank is shown, and its host, device and precision."""

    rank: int
    host: str
    device: str
    precision: str


class _Speed(NamedTuple):
    samples_per_second: float
    waiting: float


def reference_note(reference: str) -> str:
    return f"reference: {reference} ({REFERENCES[reference]})"


def sharding_columns(available: Sequence[int], owned: Sequence[int]) -> dict[str, list[str]]:
    """Return the table's columns for each rank's available memory, and for its part of the optimizer's state."""
    state = [f"{format_bytes(each)} ({each / (sum(owned) or 1):.0%})" for each in owned]
    return {"memory": list(map(format_bytes, available)), "optimizer state": state}


class RankTable:
    """Keeps the timings of the last few steps, and formats a table when the plan has settled or moved.

    Args:
        columns: Returns further columns by their titles, each with a cell for each rank.
    """

    def __init__(self, labels: Sequence[RankLabel], columns: Callable[[], Mapping[str, Sequence[str]]] = dict) -> None:
        self._labels, self._columns, self._note = labels, columns, ""
        self.absent: Sequence[RankLabel] = ()
        """The ranks that sit out."""
        self._sizes: tuple[int, ...] = ()
        self._shown: tuple[int, ...] | None = None
        self._steps_under_plan = 0
        self._since_table = 0.0
        self._steps: deque[tuple[Sequence[int], Sequence[Timing]]] = deque(maxlen=_AVERAGED_STEPS)

    def start(
        self, sizes: tuple[int, ...], connection: str, again: bool = False, window: int = 1, note: str = ""
    ) -> str:
        """Return the table for the start of a run, or for its continuation if ``again``.

        ``sizes`` is the split of ``window`` global batches, and ``note`` goes under every table.
        """
        self._sizes, self._note = sizes, note
        batches = f"a global batch of {sum(sizes) // window}" + f", in windows of {window}" * (window > 1)
        return self._table(f"{'going on' if again else 'starting'} with {batches}{connection}")

    def record(self, sizes: tuple[int, ...], counts: Sequence[int], timings: Sequence[Timing]) -> str | None:
        """Add a step that ran under the plan ``sizes``, and return a table if one is due."""
        if sizes != self._sizes:
            self._sizes, self._steps_under_plan = sizes, 0
        self._steps_under_plan += 1
        # A plan's first step is warm-up, so it is kept only until there is a second.
        if self._steps_under_plan <= 2:
            self._steps.clear()
        self._steps.append((counts, timings))
        self._since_table += timings[0].working + timings[0].waiting
        if self._steps_under_plan < _SETTLED_AFTER or sizes == self._shown:
            return None
        if self._shown is not None:
            moved = sum(abs(new - old) for new, old in zip(sizes, self._shown, strict=True)) / 2
            if moved < _LARGE_MOVE * sum(sizes) or self._since_table < _MIN_SECONDS_BETWEEN_TABLES:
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
        metrics |= {f"hetero/rank{each.rank}/batch_size": 0 for each in self.absent}
        for (rank, *_), size, speed in zip(self._labels, self._sizes, speeds, strict=False):
            metrics[f"hetero/rank{rank}/batch_size"] = size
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
        speeds, columns = self._speeds(), self._columns()
        rows = [["rank", "host", "device", "precision", "batch", "samples/s", "waiting", *columns]]
        for rank, label in enumerate(self._labels[:_MAX_ROWS]):
            measured = ["-", "-"]
            if speeds:
                measured = [f"{speeds[rank].samples_per_second:,.1f}", f"{speeds[rank].waiting:.0%}"]
            rows.append([*map(str, label), str(self._sizes[rank]), *measured, *(e[rank] for e in columns.values())])
        rows += [[*map(str, each), "sits out", "-", "-", *"-" * len(columns)] for each in self.absent[:_MAX_ROWS]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"hetero: {title}"]
        for row in rows:
            cells = (
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "><<<".ljust(len(row), ">"), widths, strict=True)
            )
            lines.append("  " + "  ".join(cells))
        if len(self._labels) > _MAX_ROWS:
            lines.append(f"  and {len(self._labels) - _MAX_ROWS} more ranks")
        return "\n".join([*lines, f"  {self._note}"] if self._note else lines)
