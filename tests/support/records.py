"""Invented records, written by the real writer."""

from unittest import mock

from hetero_cli import record, runs
from lightning_hetero.monitor.record import RecordWriter


def latest(folder):
    return runs.find(folder)[0].path


def read(folder):
    return record.read(latest(folder))


def spell(step, names=("0 tower cuda:0", "1 laptop cpu"), **changes):
    """A second of 10 steps. The first rank takes 30 samples in each, and every other 10."""
    ranks = {name: [10, 100 if rank else 300, 0.1, 0.6, 0.2, 0.1, 500.0 + rank] for rank, name in enumerate(names)}
    counts = {"step": step, "steps": 10, "seconds": 1.0, "bytes": 4_000_000, "round": 1}
    values = {"loss": 100 / step, "not_finite": {}, "equal": 1.5, "alone": 1.25, "metrics": {}}
    return {"kind": "spell", **counts, **values, "ranks": ranks, **changes}


def started(folder, spells=3, ranks=(), **options):
    """The record has no heartbeats, so it changes only when the test adds a line."""
    writer = RecordWriter(lambda: folder)
    with mock.patch.object(writer, "_beat"):
        writer.add({"kind": "ranks", "backend": "bridge", "precisions": {}, **dict(ranks)})
    for number in range(1, spells + 1):
        writer.add(spell(10 * number, **options))
    return writer
