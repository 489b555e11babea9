"""The driver's record of what workers keep between calls: the data that ``setup`` made for a model or data module.

In one process that data would still be there for the next call, and a ``setup`` may count on it. So each worker
puts its own back, unless the caller has changed that attribute since.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from lightning_hetero.base.serialization import content_digest

Kept = dict[str, bool]
"""The attributes of one owner that a worker keeps, and whether each is data that the driver lacks."""


class KeptDataClaim(NamedTuple):
    """What a worker is told before a run."""

    owners: list[tuple[int, list[str]] | None]
    """For the model and the data module, its number and the attributes to put back."""
    alive: list[int]


class _Entry(NamedTuple):
    number: int
    marks: dict[str, Any]
    data: list[str]
    session: int | None


class WorkerDataLedger:
    """It outlives the workers, so that it can say what ended with them."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._numbers = itertools.count()

    def claim(self, owners: Sequence[Any], session: int | None) -> tuple[KeptDataClaim, list[str]]:
        """The claim, and the data that earlier workers took with them."""
        claims: list[tuple[int, list[str]] | None] = []
        lost = []
        for owner in owners:
            if owner is None:
                claims.append(None)
                continue
            if id(owner) not in self._entries:
                self._entries[id(owner)] = _Entry(next(self._numbers), {}, [], None)
                weakref.finalize(owner, self._entries.pop, id(owner), None)
            entry = self._entries[id(owner)]
            same = [name for name, then in entry.marks.items() if _mark_of(owner, name) == then]
            claims.append((entry.number, same if entry.session == session else []))
            if entry.session != session:
                lost += [f"{type(owner).__name__}.{name}" for name in entry.data if name in same]
        return KeptDataClaim(claims, [entry.number for entry in list(self._entries.values())]), lost

    def record(self, owners: Sequence[Any], reports: Iterable[Sequence[Kept]], session: int) -> None:
        """Once the run's changes have been applied."""
        for owner, *by_rank in zip(owners, *reports, strict=True):
            if owner is not None and by_rank:
                marks = {name: _mark_of(owner, name) for name in set().union(*by_rank)}
                data = sorted({name for kept in by_rank for name, is_data in kept.items() if is_data})
                self._entries[id(owner)] = self._entries[id(owner)]._replace(marks=marks, data=data, session=session)


def _mark_of(owner: Any, name: str) -> Any:
    def key(value: Any) -> Any:
        return id(value) if value is owner or isinstance(value, nn.Module) else None

    return content_digest(vars(owner)[name], key) if name in vars(owner) else None
