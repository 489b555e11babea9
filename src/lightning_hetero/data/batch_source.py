"""Global batches from a user's object that has a ``get_batch`` method, and so cannot be asked for single samples."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_hetero.base import serialization
from lightning_hetero.data.samples import LoadedBatch, copy_samples
from lightning_hetero.devices import rng

_SAMPLED = 1000  # About this many items stand for an array or a container in a fingerprint.

Columns = list[Any]
"""The parts of a batch, such as inputs and targets. Each is a tensor or a list, with an entry for each sample."""


class BatchLoader(Protocol):
    def get_batch(self, batch_size: int, device: torch.device) -> tuple[Any, Any]: ...

    def get_dataset_size(self) -> int: ...


class LoaderFingerprint(NamedTuple):
    digest: bytes
    counted_by_id: list[Any]
    """This keeps alive the objects whose ``id`` is in the digest, so that no other gets it."""


class BatchSource:
    """Draws the global batch of each iteration. It is a part of the state that a joining rank and the driver get."""

    def __init__(self, loader: BatchLoader, seed: int, iteration: int = 0) -> None:
        self.loader, self.seed, self.iteration = loader, seed, iteration
        self.pending: dict[tuple[int, int, int], Columns] = {}
        """The batches that are loaded but not yet trained on, by `key`. A repeated step takes its batch from here."""

    def key(self, iteration: int, size: int) -> tuple[int, int, int]:
        return self.seed, iteration, size

    def advance(self) -> None:
        """Note that the update of the present iteration has been made."""
        self.iteration += 1
        self.pending = {key: each for key, each in self.pending.items() if key[1] >= self.iteration}

    def batch(self, iteration: int, size: int) -> Columns:
        """Return an iteration's batch. It is drawn only once, so that a repeated step does not move the position."""
        if (key := self.key(iteration, size)) not in self.pending:
            self.pending[key] = self.draw(iteration, size)
        return self.pending[key]

    def draw(self, iteration: int, size: int) -> Columns:
        rng.seed_host(rng.derive_seed(self.seed, iteration))
        inputs, targets = self.loader.get_batch(size, torch.device("cpu"))
        if not len(inputs) == len(targets) == size:
            raise ValueError(
                f"get_batch was asked for {size} samples, and gave {len(inputs)} inputs and {len(targets)} targets. "
                "Return each as one tensor or list with an entry for each sample. At the end of the data, start again."
            )
        return [each if isinstance(each, Tensor) else list(each) for each in (inputs, targets)]

    def fingerprint(self) -> LoaderFingerprint | None:
        """Summarise the loader's state without reading all of its data. Return ``None`` if it cannot be pickled."""
        large: list[Any] = []

        def summary(value: Any) -> Any:
            if isinstance(value, Tensor):
                details: Any = 0 if value.is_inference() else value._version
            elif isinstance(value, np.ndarray) and value.size > _SAMPLED:
                details = hashlib.sha256(value.flat[:: value.size // _SAMPLED].tobytes()).digest()
            elif isinstance(value, list | tuple | dict | set) and len(value) > _SAMPLED:
                sampled = value[:: len(value) // _SAMPLED] if isinstance(value, list) else ()
                details = len(value), hash(tuple(map(id, sampled)))
            else:
                return None
            large.append(value)
            return repr((id(value), details))

        try:
            return LoaderFingerprint(serialization.pack(self.loader, summary).digest(), large)
        except Exception:
            return None


def select_rows(columns: Columns, rows: Sequence[int]) -> Columns:
    """Return copies of these rows."""
    return [
        each.index_select(0, torch.tensor(rows, device=each.device))
        if isinstance(each, Tensor)
        else [copy_samples(each[row]) for row in rows]
        for each in columns
    ]


class HeldRows:
    """Implements `Samples` for the ``rows`` of a global batch that a rank holds in ``columns``."""

    def __init__(self, columns: Columns, rows: Sequence[int]) -> None:
        self._columns, self._positions = columns, {row: position for position, row in enumerate(rows)}

    def load(self, rows: Sequence[int]) -> LoadedBatch:
        columns = select_rows(self._columns, [self._positions[row] for row in rows])
        return LoadedBatch([each if isinstance(each, Tensor) else default_collate(each) for each in columns], len(rows))

    def held(self, rows: Sequence[int]) -> "HeldRows":
        return self
