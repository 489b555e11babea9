"""Puts a sharded optimizer state together after a failure, through files, since the ranks' groups are gone."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.parallel.sharding.state import (
    Rows,
    ShardedState,
    all_rows,
    has_rows,
    rows_of,
    sharded_states,
    unshard,
)

_POLL = 0.05

_Shards = list[tuple[int | None, dict[Rows, dict[str, Any]]]]
"""For each sharded parameter, its number of updates and the shards that one rank holds."""


def collect(optimizers: Sequence[Optimizer], folder: str | None, world_size: int) -> None:
    """Rebuild the whole optimizer states from files that the live ranks write to ``folder``.

    Every live rank calls this, and waits some seconds for the others. If one of a parameter's shards is missing, or is
    from another step, that parameter's state is discarded.
    """
    states = [(each, *pair) for each in optimizers for pair in sharded_states(each).items() if pair[1].shards]
    if not states:
        return
    try:
        own = [(state.updates, state.held) for _, _, state in states]
        shared = Path(folder or tempfile.gettempdir()).absolute()
        everyone = [own, *_swap(own, shared, f".shards-{states[0][2].run_id:x}-", world_size)]
        for number, (optimizer, parameter, state) in enumerate(states):
            same = [each[number] for each in everyone if len(each) == len(own) and each[number][0] == state.updates]
            shards = {rows: values for _, held in same for rows, values in held.items()}
            if state.updates is not None and (whole := _join(parameter, state, shards)) is not None:
                unshard(optimizer, parameter, whole)
    finally:
        for _, _, state in states:
            state.shards, state.held = (), {}


def _swap(own: _Shards, folder: Path, prefix: str, world_size: int) -> list[_Shards]:
    """Write ``own`` to a file, and return what the other ranks have written, mapped from their files."""
    limits, found = timeouts(), dict[Path, _Shards]()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", prefix, folder)
    finished = Path(name).with_suffix(".pt")
    try:
        with os.fdopen(descriptor, "wb") as file:
            torch.save(own, file)
        os.rename(name, finished)
        start = time.monotonic()
        while True:
            is_writing = any(folder.glob(f"{prefix}*.partial"))
            for path in set(folder.glob(f"{prefix}*.pt")) - found.keys() - {finished}:
                found[path] = torch.load(path, "cpu", weights_only=True, mmap=True)
            # A rank that raised its own error first waits `limits.agreement` for the others to raise it too.
            limit = limits.saving if is_writing else limits.agreement + limits.grace
            if len(found) == world_size - 1 or time.monotonic() > start + limit:
                break
            time.sleep(_POLL)
        time.sleep(10 * _POLL)  # The others need that long to open this rank's file.
    finally:
        # Another rank may be killed before it removes its own file.
        for path in (Path(name), finished, *found):
            path.unlink(missing_ok=True)
    return list(found.values())


def _join(parameter: Tensor, state: ShardedState, shards: dict[Rows, dict[str, Any]]) -> dict[str, Any] | None:
    """Return a parameter's whole state, or ``None`` if one of its shards is not among ``shards``."""
    if any(each.rows not in shards for each in state.shards):
        return None
    parts = [shards[each.rows] for each in state.shards]
    if state.shards[0].rows == all_rows(parameter):
        return parts[0]
    weights = rows_of(parameter.detach(), state.shards[0].rows)
    return {
        key: torch.cat([each[key].cpu() for each in parts]) if has_rows(value, weights) else value
        for key, value in parts[0].items()
    }
