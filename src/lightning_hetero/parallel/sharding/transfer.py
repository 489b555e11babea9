"""Moves sharded optimizer state between ranks: to new holders, or to one rank for a checkpoint.

All ranks call each function together, and it blocks for the others. If a rank is lost meanwhile, it can be repeated.
"""

import copy
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hetero.balance.ownership import Shard
from lightning_hetero.base.sizes import format_bytes
from lightning_hetero.parallel.sharding.state import MemberRanks, Rows, ShardedState, all_rows, has_rows, rows_of

_CHUNK_BYTES = 16 << 20  # At most this much of a tensor is in flight, unless one row is larger.
_BATCH_BYTES = 64 << 20  # Old holders free their shards each time that this many bytes of parameters have moved.
_ALIGNMENT = 64

Move = tuple[Tensor, ShardedState, Sequence[Shard]]
"""A parameter, its state and its new shards."""


class NoDiskSpace(OSError):
    """Raised on all ranks if the one that is to collect the state has nowhere to write it."""


class _ElementwiseTensor(NamedTuple):
    """Stands for a value that has one number for each element of the parameter, and is sent in chunks of rows."""

    dtype: torch.dtype


class _InFile(NamedTuple):
    dtype: torch.dtype
    offset: int


def move(ranks: MemberRanks, changes: Sequence[Move]) -> None:
    """Give each parameter's state its new shards."""
    batches: list[list[Move]] = [[]]
    size = 0
    for parameter, state, shards in changes:
        if tuple(shards) != state.shards:
            if size > _BATCH_BYTES:
                batches, size = [*batches, []], 0
            batches[-1].append((parameter, state, shards))
            size += parameter.nbytes
    for batch in filter(None, batches):
        metadata = _state_metadata(ranks, {parameter: state for parameter, state, _ in batch})
        received = [_exchange_shards(ranks, *change, metadata[change[0]]) for change in batch]
        # Only when this exchange has completed is it certain that the new holders have everything.
        ranks.world.channel.exchange("moving the optimizer's state", None)
        for (_, state, shards), held in zip(batch, received, strict=True):
            state.shards, state.held = tuple(shards), held


def gather(
    ranks: MemberRanks, states: Mapping[Tensor, ShardedState], target: int, folder: str | None
) -> dict[Tensor, dict[str, Any]] | None:
    """Return the whole state of each parameter on rank ``target``, and ``None`` on the others.

    The tensors are mapped from a temporary file, so the rank need not have the memory for them. It is in ``folder``,
    or in the system's temporary folder if that is ``None``, full or read-only.
    """
    metadata, is_target = _state_metadata(ranks, states), ranks.world.rank == target
    size = sum(
        parameter.numel() * each.dtype.itemsize + _ALIGNMENT
        for parameter, values in metadata.items()
        for each in values.values()
        if isinstance(each, _ElementwiseTensor)
    )
    folders = list(filter(None, [folder, tempfile.gettempdir()]))
    folder = next((each for each in folders if _has_room(each, size)), None) if is_target else None
    if full := max(ranks.world.channel.exchange("finding disk space", folders if is_target and not folder else [])):
        raise NoDiskSpace(
            f"Rank {target} cannot write the {format_bytes(size)} of the sharded optimizer's state in "
            f"{' or '.join(full)}. Make room there, or set TMPDIR."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        for parameter, state in states.items():
            for key, value in metadata[parameter].items():
                if isinstance(value, _ElementwiseTensor):
                    metadata[parameter][key] = _InFile(value.dtype, file.tell())
                    for _, chunk in _chunks(ranks, parameter, state, key, value, all_rows(parameter), target):
                        file.write(chunk.cpu().reshape(-1).view(torch.uint8).numpy().data)
                    file.write(bytes(-file.tell() % _ALIGNMENT))
        if not is_target:
            return None
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)

    def load(value: _InFile, parameter: Tensor) -> Tensor:
        flat = torch.frombuffer(mapped, dtype=value.dtype, count=parameter.numel(), offset=value.offset)
        if parameter.is_contiguous():
            return flat.view(parameter.shape)
        # A fused optimizer needs its state in the parameter's memory format.
        return torch.empty_like(parameter, dtype=value.dtype, device="cpu").copy_(flat.view(parameter.shape))

    return {
        parameter: {key: load(each, parameter) if isinstance(each, _InFile) else each for key, each in values.items()}
        for parameter, values in metadata.items()
    }


def _has_room(folder: str, size: int) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > size


def _state_metadata(ranks: MemberRanks, states: Mapping[Tensor, ShardedState]) -> dict[Tensor, dict[str, Any]]:
    """Return each state with `_ElementwiseTensor` for its large tensors. Its other values are equal in all shards."""
    own = {}
    for number, (parameter, state) in enumerate(states.items()):
        first, *_ = [ranks.sending_rank(each) for each in state.shards]
        if first == ranks.world.rank:
            weights = rows_of(parameter.detach(), rows := state.shards[0].rows)
            own[number] = {
                key: _ElementwiseTensor(each.dtype) if has_rows(each, weights) else each
                for key, each in state.held[rows].items()
            }
    everyone = ranks.world.channel.exchange("collecting the optimizer's state", own)
    metadata = {number: values for each in everyone for number, values in each.items()}
    return {parameter: copy.deepcopy(metadata[number]) for number, parameter in enumerate(states)}


def _exchange_shards(
    ranks: MemberRanks, parameter: Tensor, state: ShardedState, shards: Sequence[Shard], values: dict[str, Any]
) -> dict[Rows, dict[str, Any]]:
    """Pass the state of each of ``shards`` to its new holders, and return the part that this rank is to hold."""
    held, members = {}, ranks.members()
    for shard in shards:
        for target in map(members.index, shard.holders):
            is_own, weights = target == ranks.world.rank, rows_of(parameter.detach(), shard.rows)
            if is_own:
                held[shard.rows] = copy.deepcopy(values)
            for key, value in values.items():
                if isinstance(value, _ElementwiseTensor):
                    if is_own:
                        device = ranks.device(parameter, shard)
                        held[shard.rows][key] = torch.empty_like(weights, dtype=value.dtype, device=device)
                    for start, chunk in _chunks(ranks, parameter, state, key, value, shard.rows, target):
                        held[shard.rows][key][start : start + len(chunk)].copy_(chunk)
    return held


def _chunks(
    ranks: MemberRanks,
    parameter: Tensor,
    state: ShardedState,
    key: str,
    kind: _ElementwiseTensor,
    rows: Rows,
    target: int,
) -> Iterator[tuple[int, Tensor]]:
    """Send those ``rows`` of one value to rank ``target``, where this yields each chunk with its offset in them."""
    world, members = ranks.world, ranks.members()
    count = max(1, _CHUNK_BYTES * len(parameter) // parameter.nbytes)
    for shard in state.shards:
        source = target if members[target] in shard.holders else ranks.sending_rank(shard)
        value = state.held[shard.rows][key].to_dense() if world.rank == source else None
        first, last = max(rows[0], shard.rows[0]), min(rows[1], shard.rows[1])
        for start in range(first, last, count):
            shape = (min(count, last - start), *parameter.shape[1:])
            chunk = None if value is None else value[start - shard.rows[0] :][: shape[0]]
            if source != target:
                chunk = world.send(chunk, shape, kind.dtype, source, target)
            if world.rank == target:
                assert chunk is not None
                yield start - rows[0], chunk
