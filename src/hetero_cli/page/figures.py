"""This module draws a run's history as Plotly figures."""

import colorsys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from typing import Any

from hetero_cli.record import Interval, RankWork

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5195", "#8c8c8c")
_GREY, _DARK, _RED = "#6b7280", "#1f2430", "#c62828"
_GOLDEN_RATIO = 0.618  # Hues at this distance stay apart, however many there are.
_LEGEND_COLUMNS = 4

Figure = dict[str, Any]


def rank_colour(number: int) -> str:
    if number < len(_COLOURS):
        return _COLOURS[number]
    channels = colorsys.hls_to_rgb(number * _GOLDEN_RATIO % 1, (0.28, 0.68)[number % 2], 0.65)
    return "#" + "".join(f"{round(255 * each):02x}" for each in channels)


def training_figures(intervals: Sequence[Interval], names: Sequence[str]) -> list[Figure]:
    line = partial(_line, intervals)

    def by_rank(read: Callable[[Interval, RankWork], float], absent: float | None = None) -> list[dict[str, Any]]:
        return [
            line(
                f"rank {name.partition(' ')[0]}",
                (read(each, each.ranks[name]) if name in each.ranks else absent for each in intervals),
                rank_colour(number),
            )
            for number, name in enumerate(names)
        ]

    def estimate(alternative: str) -> Iterable[float | None]:
        return ((gain := getattr(each, alternative)) and each.samples / each.seconds / gain for each in intervals)

    speeds = [
        line("measured", (each.samples / each.seconds for each in intervals)),
        line("equal split (estimate)", estimate("equal"), _GREY, dash="dot"),
        line("fastest alone (estimate)", estimate("alone"), _DARK, dash="dash"),
    ]
    shares = by_rank(lambda interval, work: 100 * work.samples / max(interval.samples, 1), absent=0)
    stalls = (max(100 * work.communication / each.seconds for work in each.ranks.values()) for each in intervals)
    traffic = line("gradients", (each.bytes / each.seconds / 1e6 for each in intervals), _GREY) | {"yaxis": "y2"}
    right = {"overlaying": "y", "side": "right", "rangemode": "tozero", "tickmode": "auto", "showgrid": False}
    link = {
        "yaxis": {"title": {"text": "% of a step"}, "range": [0, 100]},
        "yaxis2": right | {"title": {"text": "MB/s"}},
    }
    figures = [
        _loss_figure(intervals),
        _figure("Throughput", speeds, "samples/s"),
        _figure("Each rank's share", [each | {"stackgroup": "shares"} for each in shares], "% of the global batch"),
        _figure("Memory", by_rank(lambda _, work: work.megabytes), "MB"),
        _figure("Link health", [line("all ranks wait", stalls), traffic], "", True, **link),
    ]
    if any(each.round > 1 for each in intervals):
        figures.append(_figure("Local steps", [line("steps", (each.round for each in intervals))], "steps in a round"))
    return figures


def metric_figures(intervals: Sequence[Interval]) -> list[Figure]:
    names = dict.fromkeys(name for each in intervals for name in each.metrics)
    lines = {name: _line(intervals, name, (each.metrics.get(name) for each in intervals)) for name in names}
    return [_figure(f"Logged: {name}", [line], "", from_zero=False) for name, line in lines.items()]


def _loss_figure(intervals: Sequence[Interval]) -> Figure:
    """Draw the mean of the finite losses, and along the top a mark for each interval that had others."""
    data = [_line(intervals, "loss", (each.loss for each in intervals))]
    if not (marked := [each for each in intervals if each.not_finite]):
        return _figure("Loss", data, "", from_zero=False)
    counts = [", ".join(f"{count} {escape(kind)}" for kind, count in each.not_finite.items()) for each in marked]
    marks = {"x": [each.step for each in marked], "y": [1] * len(marked), "text": counts, "hoverinfo": "text"}
    data.append(
        {"name": "not finite", "mode": "markers", "marker": {"color": _RED, "symbol": "x"}, "yaxis": "y2", **marks}
    )
    top = {"overlaying": "y", "range": [0, 1.04], "visible": False, "fixedrange": True}
    return _figure("Loss", data, "", from_zero=False, yaxis2=top)


def _line(
    intervals: Sequence[Interval], name: str, values: Iterable[float | None], colour: str = _COLOURS[0], **style: Any
) -> dict[str, Any]:
    ys = list(values)
    # A point with no neighbour is part of no line, and so needs a marker.
    sizes = [7 * (before is after is None) for before, after in zip([None, *ys[:-1]], [*ys[1:], None], strict=True)]
    return {
        "name": escape(name, quote=False),  # Plotly reads it as HTML.
        "mode": "lines+markers" if any(size and y is not None for size, y in zip(sizes, ys, strict=True)) else "lines",
        "line": {"color": colour, **style},
        "marker": {"size": sizes, "opacity": 1, "line": {"width": 0}},
        "x": [each.step for each in intervals],
        "y": ys,
    }


def _figure(title: str, data: list[dict[str, Any]], unit: str, from_zero: bool = True, **layout: Any) -> Figure:
    usual = {
        "xaxis": {"title": {"text": "step"}, "zeroline": False},
        "yaxis": {"title": {"text": unit}, "rangemode": "tozero" if from_zero else "normal", "zeroline": False},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "margin": {"l": 55, "r": 50 if "yaxis2" in layout else 15, "t": 30, "b": 40},
        "hovermode": "x unified",
        "height": 260 + 22 * ((len(data) - 1) // _LEGEND_COLUMNS),
    }
    return {"title": title, "data": data, "layout": usual | layout}
