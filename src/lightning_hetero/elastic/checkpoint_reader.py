"""Resuming where only rank 0 has the checkpoint."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_hetero.comm.world import World

_PIECE = 64 << 20


class CheckpointReader:
    """Rank 0 finds and reads the checkpoint for all. Another node may lack the file, or hold an older one.

    Args:
        shared: Whether every rank sees the same files, and so reads for itself.
    """

    def __init__(self, world: World, shared: bool) -> None:
        self._world, self._shared = world, shared or world.size == 1
        self._together = False

    def find(self, find: Callable[[], Any]) -> Any:
        """Resolve ``ckpt_path``. Called on all ranks together."""
        return find() if self._shared else self._on_first("finding the checkpoint", find)

    @contextmanager
    def together(self) -> Iterator[None]:
        """In here all ranks read the same checkpoint. Elsewhere a rank may be alone in reading one."""
        self._together = True
        try:
            yield
        finally:
            self._together = False

    def read(self, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self._shared or not self._together:
            return read()
        file, loaded = io.BytesIO(), {}

        def encode() -> int:
            loaded.update(read())
            torch.save(loaded, file)
            return file.tell()

        file.seek(self._on_first("reading the checkpoint", encode))
        file.write(b"\0")
        self._world.copy_from(0, list(torch.frombuffer(file.getbuffer(), dtype=torch.uint8).split(_PIECE)))
        file.truncate(file.tell() - 1)
        file.seek(0)
        # Rank 0 has already applied the caller's `weights_only`.
        return torch.load(file, map_location="cpu", weights_only=False) if self._world.rank else loaded

    def _on_first(self, purpose: str, work: Callable[[], Any]) -> Any:
        """Every rank returns what ``work`` gave on rank 0, or raises what it raised."""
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
