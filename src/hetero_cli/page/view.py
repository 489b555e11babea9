"""This module turns a run's record into the texts and Plotly figures that the page shows."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from html import escape
from typing import Any

from hetero_cli.record import PARTS, Interval, RankWork, RunRecord

_RANK_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5195", "#8c8c8c")
_PART_COLOURS = ("#e69f00", "#0072b2", "#cc79a7", "#c8ccd2")
_GREY = "#6b7280"
_MAX_RANKS, _MAX_METRICS, _MAX_EVENTS, _MAX_PLANS = 32, 8, 200, 3
_STALE_SECONDS = 30.0  # A run counts as running for this many seconds after its last write.

Figure = dict[str, Any]


def view_of(record: RunRecord) -> dict[str, Any]:
    summary = record.summary()
    started = f"{datetime.fromtimestamp(record.started, UTC):%Y-%m-%d %H:%M} UTC"
    notes = [f"Started {started}", f"over {record.backend}" if len(record.names) > 1 else "", str(record.path)]
    notes.append(f"{record.skipped} damaged line(s) left out" if record.skipped else "")
    notes.append(f"{_MAX_RANKS} of {len(record.names)} ranks drawn" if len(record.names) > _MAX_RANKS else "")
    # Plan events would crowd out the others, and the figure of the shares shows every plan.
    older_plans = {id(each) for each in [e for e in record.events if e["topic"] == "plan"][:-_MAX_PLANS]}
    events = [each for each in reversed(record.events) if id(each) not in older_plans]
    return {
        "state": _state(record),
        "about": " · ".join(filter(None, notes)),
        "tiles": [
            ["Step", f"{summary['step']:,}"],
            ["Loss", _number(summary["loss"], "{:.4g}")],
            ["Samples a second", _number(summary["samples_per_second"], "{:,.1f}")],
            ["Over an equal split (estimate)", _number(summary["estimated_gain_over_equal_split"], "{:.2f} times")],
        ],
        "figures": _figures(record, summary["ranks"][:_MAX_RANKS]) if record.intervals else [],
        "logged": _metric_figures(record.intervals),
        "events": [
            [str(timedelta(seconds=round(each["time"]))), _number(each["step"], "{:,}"), each["topic"], each["text"]]
            for each in events[:_MAX_EVENTS]
        ],
    }


def _state(record: RunRecord) -> str:
    if record.has_ended:
        return f"Stopped by {record.error}" if record.error else "Finished"
    return "Running" if record.age < _STALE_SECONDS else f"No news for {timedelta(seconds=round(record.age))}"


def _figures(record: RunRecord, ranks: list[dict[str, Any]]) -> list[Figure]:
    intervals, names = record.intervals, [each["name"] for each in ranks]

    line = partial(_line, intervals)

    def by_rank(read: Callable[[Interval, RankWork], float], absent: float | None = None) -> list[dict[str, Any]]:
        return [
            line(
                name,
                (read(e, e.ranks[name]) if name in e.ranks else absent for e in intervals),
                _RANK_COLOURS[n % len(_RANK_COLOURS)],
            )
            for n, name in enumerate(names)
        ]

    speeds = [each.samples / each.seconds for each in intervals]
    equal = (each.equal and speed / each.equal for each, speed in zip(intervals, speeds, strict=True))
    shares = by_rank(lambda interval, work: 100 * work.samples / max(interval.samples, 1), absent=0)
    stalls = (max(100 * work.communication / each.seconds for work in each.ranks.values()) for each in intervals)
    traffic = line("gradients", (each.bytes / each.seconds / 1e6 for each in intervals), _GREY) | {"yaxis": "y2"}
    right = {"overlaying": "y", "side": "right", "rangemode": "tozero", "tickmode": "auto", "showgrid": False}
    left = {"title": {"text": "% of a step"}, "range": [0, 100]}
    link = {"yaxis": left, "yaxis2": right | {"title": {"text": "MB/s"}}}
    return [
        _figure("Loss", [line("loss", (each.loss for each in intervals))], "", from_zero=False),
        _figure(
            "Throughput",
            [line("measured", speeds), line("equal split (estimate)", equal, _GREY, dash="dot")],
            "samples/s",
        ),
        _figure("Each rank's share", [each | {"stackgroup": "shares"} for each in shares], "% of the global batch"),
        _step_time_figure(ranks),
        _figure("Memory", by_rank(lambda _, work: work.megabytes), "MB"),
        _figure("Link health", [line("all ranks wait", stalls), traffic], "", True, **link),
    ]


def _metric_figures(intervals: Sequence[Interval]) -> list[Figure]:
    names = list(dict.fromkeys(name for each in intervals for name in each.metrics))[:_MAX_METRICS]
    lines = (_line(intervals, name, (each.metrics.get(name) for each in intervals)) for name in names)
    return [_figure(f"Logged: {name}", [line], "", from_zero=False) for name, line in zip(names, lines, strict=True)]


def _line(
    intervals: Sequence[Interval],
    name: str,
    values: Iterable[float | None],
    colour: str = _RANK_COLOURS[0],
    **style: Any,
) -> dict[str, Any]:
    mode = "lines" if len(intervals) > 1 else "markers"
    points = {"x": [each.step for each in intervals], "y": list(values)}
    return {"name": _escaped(name), "mode": mode, "line": {"color": colour, **style}, **points}


def _step_time_figure(ranks: Sequence[dict[str, Any]]) -> Figure:
    names = [_escaped(each["name"]) for each in ranks]
    bars = [
        {"type": "bar", "orientation": "h", "name": part, "marker": {"color": colour}, "y": names}
        | {"x": [each["ms_per_step"][part] for each in ranks]}
        for part, colour in zip(PARTS, _PART_COLOURS, strict=True)
    ]
    xaxis, yaxis = {"title": {"text": "ms"}}, {"type": "category", "autorange": "reversed", "automargin": True}
    return _figure(
        "Each rank's average step", bars, "", barmode="stack", hovermode="y unified", xaxis=xaxis, yaxis=yaxis
    )


def _figure(title: str, data: list[dict[str, Any]], unit: str, from_zero: bool = True, **layout: Any) -> Figure:
    usual = {
        "xaxis": {"title": {"text": "step"}, "zeroline": False},
        "yaxis": {"title": {"text": unit}, "rangemode": "tozero" if from_zero else "normal", "zeroline": False},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "margin": {"l": 55, "r": 50 if "yaxis2" in layout else 15, "t": 30, "b": 40},
        "hovermode": "x unified",
        "height": 260,
        # A constant value keeps the user's zoom when new data arrives.
        "uirevision": "kept",
    }
    return {"title": title, "data": data, "layout": usual | layout}


def _escaped(name: str) -> str:
    """Escape a name, which Plotly would read as HTML."""
    return escape(name, quote=False)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
