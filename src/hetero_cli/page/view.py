"""This module turns a run's record into all that the page shows."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from hetero_cli.page.figures import metric_figures, rank_colour, training_figures
from hetero_cli.record import PARTS, SILENCE, Period, RunRecord, ratio

_MAX_RANKS, _MAX_EVENTS, _MAX_PLANS = 32, 200, 3
_STATES = {"running": "Running", "finished": "Finished", "failed": "Stopped", "died": "Died"}

View = dict[str, Any]


def view_of(record: RunRecord, is_live: bool) -> View:
    names = _drawn_ranks(record)
    notes = [f"Started {_moment(record.started)}", f"over {record.backend}" if len(names) > 1 else "", str(record.path)]
    notes.append(f"{record.skipped} damaged line(s) left out" if record.skipped else "")
    notes.append(f"{len(names)} of {len(record.names)} ranks shown" if len(names) < len(record.names) else "")
    # Plan events would crowd out the others, and the figure of the shares shows every plan.
    older_plans = {id(each) for each in [e for e in record.events if e["topic"] == "plan"][:-_MAX_PLANS]}
    events = [each for each in reversed(record.events) if id(each) not in older_plans]
    return {
        "run": str(record.path),
        "state": [state := record.state, _STATES[state], _state_details(record, state, is_live)],
        "about": " · ".join(filter(None, notes)),
        "tiles": _tiles(record) if record.intervals else [],
        "ranks": _rank_table(record, names),
        "figures": training_figures(record.intervals, names) if record.intervals else [],
        "logged": metric_figures(record.intervals),
        "events": [
            [_duration(each["time"]), _number(each["step"], "{:,}"), each["topic"], each["text"]]
            for each in events[:_MAX_EVENTS]
        ],
    }


def waiting_view(reason: str) -> View:
    empty: View = {name: [] for name in ("tiles", "figures", "logged", "events")}
    return empty | {"run": "", "state": ["waiting", "Waiting for a run", reason], "about": "", "ranks": None}


def describe(run: RunRecord) -> str:
    """Return a line by which to tell a run from others."""
    return f"{_STATES[run.state]} · {_moment(run.started)} · {run.path.parent}"


def _state_details(record: RunRecord, state: str, is_live: bool) -> str:
    if state == "died":
        return (
            f"It has written nothing since {_moment(record.updated)}, and reported no error. Its process was killed, "
            "or its machine is off or out of reach. If this is a copy of the record, the run may have gone on."
        )
    if state != "running":
        return record.error or ""
    if not is_live:
        return f"That was at {_moment(record.updated)}, when this report was written."
    if (silence := time.time() - record.updated) >= SILENCE:
        return f"Its process exists, but has not responded for {_duration(silence)}. It may be suspended."
    if not record.intervals:
        return "It has not finished a training step yet."
    idle = record.updated - record.started - record.intervals[-1].time
    return f"No training step has ended for {_duration(idle)}, as in a validation." if idle >= SILENCE / 2 else ""


def _tiles(record: RunRecord) -> list[tuple[str, str, str]]:
    """Return each tile's title, value and footnote. All speeds and gains are those of the same last few seconds."""
    last, recent, whole = record.intervals[-1], record.recent, Period(record.intervals)
    not_finite = whole.losses_not_finite
    loss = ", ".join(last.not_finite).replace("nan", "NaN") if last.loss is None else f"{last.loss:.4g}"
    tiles = [
        ("Step", f"{last.step:,}", f"local steps, in rounds of {last.round}" * (last.round > 1)),
        ("Loss", loss or "-", f"{not_finite:,} so far were not finite" * bool(not_finite)),
        ("Samples a second, latest", f"{recent.speed:,.1f}", f"{whole.speed:,.1f} over the whole run"),
    ]
    for alternative, title in (("equal", "Over an equal split"), ("alone", "Over the fastest alone")):
        gain, speed = recent.gain_over(alternative), recent.speed or 0
        footnote = f"which would reach about {speed / gain:,.1f}" if gain else "not known yet"
        tiles.append((f"{title} (estimate)", _number(gain, "{:.2f} times"), footnote))
    return tiles


def _drawn_ranks(record: RunRecord) -> list[str]:
    """Return the ranks to show, by number. If there are too many, those that have left are the first to be omitted."""
    present = {*record.absent, *(record.intervals[-1].ranks if record.intervals else ())}
    chosen = sorted(record.names, key=lambda name: name not in present)[:_MAX_RANKS]
    return sorted(chosen, key=lambda name: name.partition(" ")[0].zfill(9))


def _rank_table(record: RunRecord, names: Sequence[str]) -> View | None:
    """Return the table of the ranks in the last few seconds. A row's ``bar`` has the parts of its step, in ms."""
    recent, owned, rows = record.recent, record.optimizer_bytes, []
    for number, name in enumerate(names):
        rank, _, place = name.partition(" ")
        host, _, device = place.rpartition(" ")
        row: View = {"colour": rank_colour(number), "cells": [rank, host, device]}
        if name in record.absent or not (work := recent.work_of(name)):
            rows.append(row | {"note": f"Sits out. {record.absent[name]}" if name in record.absent else "Has left."})
            continue
        busy, waiting = work.loading + work.compute, work.communication + work.waiting
        row["cells"] += [
            record.precisions.get(name, "-"),
            _number(ratio(work.samples, recent.samples), "{:.0%}"),
            _number(ratio(work.samples, busy + waiting), "{:,.1f}"),
            _number(ratio(work.samples, busy), "{:,.1f}"),
            _number(ratio(waiting, busy + waiting), "{:.0%}"),
        ]
        if owned:
            row["cells"].append(f"{(own := owned.get(name, 0)) / 1e6:,.1f} MB ({own / (sum(owned.values()) or 1):.0%})")
        rows.append(row | {"bar": {part: 1e3 * getattr(work, part) / max(work.steps, 1) for part in PARTS}})
    columns = ["rank", "host", "device", "precision", "share", "samples/s", "when busy", "waiting"]
    return {"columns": columns + ["optimizer state"] * bool(owned), "rows": rows} if rows else None


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
