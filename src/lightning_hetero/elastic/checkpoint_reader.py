"""Resuming from a checkpoint that only rank 0 may be able to read."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_hetero.comm.world import World
from lightning_hetero.elastic import checkpoints

_CHUNK_BYTES = 64 << 20


class CheckpointReader:
    """Finds and reads a checkpoint on rank 0 for all ranks, since another node may lack the file or hold an older one.

    Args:
        shared: Whether every rank sees the same files, and so reads for itself.
    """

    def __init__(self, world: World, shared: bool) -> None:
        self._world, self._shared = world, shared or world.size == 1
        self._together = False

    def find(self, find: Callable[[], Any]) -> Any:
        """Resolve ``ckpt_path`` with ``find``. All ranks call this together, and wait for rank 0 unless ``shared``."""
        return find() if self._shared else self._run_on_rank_zero("finding the checkpoint", find)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Mark a block in which all ranks read the same checkpoint. Outside it, a rank may read one alone."""
        self._together = True
        try:
            yield
        finally:
            self._together = False

    def read(self, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the checkpoint. Inside `together`, all ranks call this and wait for rank 0's, unless ``shared``."""
        if self._shared or not self._together:
            return read()
        loaded: dict[str, Any] = {}
        with tempfile.NamedTemporaryFile() as file:

            def encode() -> int:
                loaded.update(read())
                checkpoints.save(loaded, Path(file.name))
                return os.path.getsize(file.name)

            size = self._run_on_rank_zero("reading the checkpoint", encode)
            for start in range(0, size, _CHUNK_BYTES):
                chunk = bytearray(min(_CHUNK_BYTES, size - start))
                if self._world.rank == 0:
                    file.readinto(chunk)
                self._world.copy_from(0, [torch.frombuffer(chunk, dtype=torch.uint8)])
                if self._world.rank:
                    file.write(chunk)
            file.flush()
            # Rank 0 has already applied the caller's `weights_only`.
            return checkpoints.load(file.name, weights_only=False) if self._world.rank else loaded

    def _run_on_rank_zero(self, purpose: str, work: Callable[[], Any]) -> Any:
        """Run ``work`` on rank 0. Every rank waits for it, and returns its result or raises its exception."""
        outcome: tuple[Any, Exception | None] = (None, None)
        if self._world.rank == 0:
            try:
                outcome = (work(), None)
            except Exception as raised:
                outcome = (None, raised)
        result, error = self._world.channel.broadcast(purpose, outcome)
        if error is not None:
            raise error
        return result
