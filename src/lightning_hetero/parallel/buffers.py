"""Synchronisation of the buffers that training changes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_hetero.comm.world import Wait, World
from lightning_hetero.parallel.replicas import checksums, persistent_buffers

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_CHECKED_STEPS = 3  # This many steps in a row compare checksums, to find hidden writes.

BufferChanges = dict[str, tuple[int, ...]]
"""A map from the name of each buffer that a rank has written to, to its shape."""


class BufferSync:
    """Averages running statistics by sample count, and copies any other buffer from one rank, as under "ddp".

    Only buffers that change are sent. A write in the step shows in the buffer's version. A *hidden* write, through
    ``.data`` or in a later hook, is found by checksums, at the first steps of each epoch and in `broadcast_all`. That
    buffer is then copied before every step.

    Args:
        synchronised: Whether batch normalisation keeps its statistics equal by itself.
    """

    def __init__(self, world: World, module: nn.Module, synchronised: bool) -> None:
        self._world, self._module, self._synchronised = world, module, synchronised
        self._statistics: list[Tensor] = []
        self._before = torch.empty(0)
        self._before_is_current = False
        self._versions: dict[str, tuple[Tensor, int]] = {}
        self._checksums: dict[str, tuple[int, ...]] = {}
        self._hidden: set[str] = set()
        self._checks_left = _CHECKED_STEPS
        self._source = 0
        self._pending_sum: tuple[Tensor, Wait] | None = None

    def before_step(self) -> None:
        """Record the buffers before a step. All ranks call it, and it blocks for them to find or copy hidden writes."""
        self._scan_buffers()
        if self._checks_left:
            self._checks_left -= 1
            self._find_hidden_writes()
        self._copy(sorted(self._hidden & self._versions.keys()), self._source)
        if self._statistics:
            self._before, self._before_is_current = self._flat_statistics(), True

    def savepoint(self) -> Callable[[], None]:
        """Return a function that restores the running statistics to their present values."""
        if not self._statistics:
            return lambda: None
        saved, self._before_is_current = self._before if self._before_is_current else self._flat_statistics(), False
        return lambda: self._set_statistics(saved)

    def start(self, count: int) -> BufferChanges:
        """Start summing the statistics of ``count`` own samples, and return which other buffers have changed.

        All ranks call it, and then `finish`. It does not block.
        """
        if self._world.size == 1:
            return {}
        if self._statistics:
            # Summing changes, not values, leaves frozen statistics exactly as they were.
            change = (self._flat_statistics() - self._before) * count if count else torch.zeros_like(self._before)
            flat = torch.cat([change, change.new_full((1,), count)])
            self._pending_sum = (flat, self._world.start_sum(flat))
        changes = {}
        for name, (marked, version) in self._versions.items():
            buffer = self._module.get_buffer(name)
            if buffer is not marked or _version(buffer) != version:
                changes[name] = tuple(buffer.shape)
        return changes

    def finish(self, changes: Sequence[BufferChanges], counts: Sequence[int]) -> None:
        """Block for the averaged statistics and the changed buffers, given every rank's `start` result and count."""
        if self._pending_sum is not None:
            (flat, wait), self._pending_sum = self._pending_sum, None
            self._world.finish(wait)
            self._before = self._before + flat[:-1] / flat[-1].clamp(min=1)
            self._set_statistics(self._before)
        with_samples = [rank for rank, count in enumerate(counts) if count] or [0]
        self._source = with_samples[0]
        for name in sorted({name for changed in changes for name in changed}):
            source = next((rank for rank in with_samples if name in changes[rank]), with_samples[0])
            self._copy([name], source)
            self._checksums.pop(name, None)

    def broadcast_all(self) -> None:
        """Copy every buffer from a rank that ran its own samples. All ranks call it, and it blocks until all have."""
        if self._world.size > 1:
            self._scan_buffers()
            self._find_hidden_writes()
            self._checks_left = _CHECKED_STEPS
            self._copy([name for _, name, _ in persistent_buffers(self._module)], self._source)

    def reset(self) -> None:
        """Forget the source rank and any sum in progress, since the ranks may have changed."""
        self._source, self._pending_sum = 0, None

    def resync(self) -> None:
        """Take rank 0's list of hidden writes, and its buffers. All ranks call it, and it blocks until all have."""
        self._hidden = set(self._world.channel.broadcast("regrouping", self._hidden))
        self._checksums, self._checks_left = {}, _CHECKED_STEPS
        self.broadcast_all()

    def _scan_buffers(self) -> None:
        """Sort the module's buffers into running statistics and others, and record the versions of the others."""
        self._statistics, self._versions = [], {}
        for owner, name, buffer in persistent_buffers(self._module):
            if not is_running_statistic(owner, name):
                self._versions[name] = (buffer, _version(buffer))
            elif not (self._synchronised and isinstance(owner, nn.modules.batchnorm._BatchNorm)):
                self._statistics.append(buffer)

    def _find_hidden_writes(self) -> None:
        names = [name for name in self._versions if name not in self._hidden]
        if names and self._world.size > 1:
            now = dict(zip(names, checksums(self._versions[name][0] for name in names), strict=True))
            own = [name for name in names if self._checksums.get(name, now[name]) != now[name]]
            self._checksums = now
            self._hidden.update(*self._world.channel.exchange("comparing buffers", own))

    def _copy(self, names: list[str], source: int) -> None:
        if not names:
            return
        buffers = [self._module.get_buffer(name) for name in names]
        own = [(tuple(each.shape), each.dtype) for each in buffers]
        for buffer, (shape, dtype) in zip(
            buffers, self._world.channel.broadcast("copying buffers", own, source), strict=True
        ):
            if (buffer.shape, buffer.dtype) != (shape, dtype):
                buffer.data = buffer.new_empty(shape, dtype=dtype)
        self._world.copy_from(source, buffers)
        self._versions.update(
            {name: (each, _version(each)) for name, each in zip(names, buffers, strict=True) if name in self._versions}
        )

    def _flat_statistics(self) -> Tensor:
        """Return the statistics as one tensor. Like `_set_statistics`, this runs kernels per dtype, not per buffer."""
        groups = self._by_dtype()
        dtype = torch.float64 if any(group[0].dtype == torch.float64 for group in groups) else torch.float32
        flats = [torch.cat([each.reshape(-1) for each in group]) for group in groups]
        return torch.cat([each.to(self._world.device, dtype) for each in flats])

    def _set_statistics(self, flat: Tensor) -> None:
        groups = self._by_dtype()
        sizes = [[each.numel() for each in group] for group in groups]
        for group, own, part in zip(groups, sizes, flat.split(list(map(sum, sizes))), strict=True):
            # A count of batches goes up if any rank ran the layer.
            values = (part if group[0].is_floating_point() else (part - 1e-4).ceil()).to(
                group[0].device, group[0].dtype
            )
            torch._foreach_copy_(group, [each.view_as(to) for each, to in zip(values.split(own), group, strict=True)])

    def _by_dtype(self) -> list[list[Tensor]]:
        """Return the statistics grouped by dtype and device, as tensors whose writes autograd does not see."""
        groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for buffer in self._statistics:
            groups.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
        return list(groups.values())


def is_running_statistic(owner: nn.Module, name: str) -> bool:
    return isinstance(owner, _NormBase) and name.rpartition(".")[2] in _STATISTICS


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else buffer._version
