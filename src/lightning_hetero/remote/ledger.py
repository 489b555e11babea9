"""The driver's record of what workers keep between calls: the data that ``setup`` made for a model or data module.

In one process that data would still be there for the next call, and a ``setup`` may count on it. So each worker
restores its own copy, unless the caller has changed that attribute since.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from lightning_hetero.base.serialization import content_digest

Kept = dict[str, bool]
"""The attributes of a model or data module that a worker keeps, and whether each is data that the driver lacks."""


class KeptDataClaim(NamedTuple):
    """Tells a worker, before a call, which of its kept attributes to restore."""

    owners: list[tuple[int, list[str]] | None]
    """The number and the attributes to restore, for the model and for the data module."""
    alive: list[int]
    """The numbers of the owners that still exist on the driver. A worker drops the data of all others."""


class _Entry(NamedTuple):
    number: int
    digests: dict[str, Any]
    data: list[str]
    session: int | None


class WorkerDataLedger:
    """Tracks the attributes that workers keep. It outlives the workers, so it can name the data lost with them."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._numbers = itertools.count()

    def claim(self, owners: Sequence[Any], session: int | None) -> tuple[KeptDataClaim, list[str]]:
        """Return the claim for a call in ``session``, and the names of the data that was lost with earlier workers."""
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
            same = [name for name, then in entry.digests.items() if _digest_of(owner, name) == then]
            claims.append((entry.number, same if entry.session == session else []))
            if entry.session != session:
                lost += [f"{type(owner).__name__}.{name}" for name in entry.data if name in same]
        return KeptDataClaim(claims, [entry.number for entry in list(self._entries.values())]), lost

    def record(self, owners: Sequence[Any], reports: Iterable[Sequence[Kept]], session: int) -> None:
        """Record what each worker reports that it keeps. Call it after the call's changes have been applied."""
        for owner, *by_rank in zip(owners, *reports, strict=True):
            if owner is not None and by_rank:
                digests = {name: _digest_of(owner, name) for name in set().union(*by_rank)}
                data = sorted({name for kept in by_rank for name, is_data in kept.items() if is_data})
                self._entries[id(owner)] = self._entries[id(owner)]._replace(
                    digests=digests, data=data, session=session
                )


def _digest_of(owner: Any, name: str) -> Any:
    """Return a digest of an attribute, or ``None`` if it is absent. The owner and modules count by identity."""

    def key(value: Any) -> Any:
        return id(value) if value is owner or isinstance(value, nn.Module) else None

    return content_digest(vars(owner)[name], key) if name in vars(owner) else None
