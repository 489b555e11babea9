"""Invented records, written by the real writer."""

from lightning_hetero.monitor.record import RecordWriter


def spell(step, names=("0 tower cuda:0", "1 laptop cpu"), metrics=None):
    """A second of 10 steps. The first rank takes 30 samples in each, and every other 10."""
    ranks = {name: [10, 100 if rank else 300, 0.1, 0.6, 0.2, 0.1, 500.0 + rank] for rank, name in enumerate(names)}
    counts = {"step": step, "steps": 10, "seconds": 1.0, "bytes": 4_000_000}
    return {"kind": "spell", **counts, "loss": 100 / step, "equal": 1.5, "metrics": metrics or {}, "ranks": ranks}


def started(folder, spells=3, **options):
    record = RecordWriter(lambda: folder)
    record.add({"kind": "ranks", "backend": "bridge", "precisions": {}})
    for number in range(1, spells + 1):
        record.add(spell(10 * number, **options))
    return record
