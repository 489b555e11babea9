"""An all-reduce of the gradients that overlaps with the backward pass.

Between reductions, the true gradient of a parameter is the sum of every rank's ``grad``. A reduction gives each rank
that sum. If another backward follows with no ``zero_grad``, only rank 0 keeps the sum, so that it is counted once.

Buckets start in a fixed order, each as soon as its gradients and all earlier buckets are ready. Those that an unused
parameter holds back start when backward ends. Ranks then exchange a `GradientUsage`, to learn which parameters no rank
used, and which have *late* gradients that missed their bucket: sparse ones, and those that backward reached twice.
Late gradients are summed in a second round. So are those that a subclass has deferred, unless an optimizer step
follows, for which that subclass sums them.

Under optimizer sharding, each part of a bucket may be summed on its owner alone. If `frees_early` is set, the other
ranks free a bucket as soon as they have sent it. Sums through shared memory do not overlap: they run in `finish`.

A backward that fails half-way has left some parameters with its whole gradient, perhaps already sent. When its samples
run again, nothing is added to those parameters.
"""

import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial, reduce
from itertools import groupby
from operator import itemgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_hetero.comm.world import Transfer, Wait, World
from lightning_hetero.devices import device_for
from lightning_hetero.parallel import replicas
from lightning_hetero.parallel.buckets import assign_buckets, is_unshared, is_wider_than_bf16, pack, unpack
from lightning_hetero.parallel.protocol import Destinations, ReplicaSync

# The link idles until the first bucket is full, and the last cannot overlap backward, but each bucket is a collective.
_BUCKETS_ON_ONE_NODE, _BUCKETS_BETWEEN_NODES = 4, 16
# A Python hook costs as much as a tiny parameter's backward. So only a few of those get the hook that starts buckets.
# The others only record their arrival, and a bucket that ends in them starts a few parameters late.
_TINY_BYTES, _TINY_PER_CHECK = 4 << 10, 64
_MAX_UNSENT, _MAX_PAUSE_SECONDS, _POLL_SECONDS = 4, 2.0, 0.001


class GradientUsage(NamedTuple):
    """The gradients that one rank contributed, as masks with a bit for each parameter, and its layout's digest."""

    layout: int
    bucketed: int
    late_dense: int
    late_sparse: int


class _BucketSum(NamedTuple):
    """A bucket whose sum has been started."""

    flat: Tensor | None
    """This is ``None`` if the rank needs no part of the sum."""
    waits: list[Wait]


class _Layout:
    """The trainable parameters in order, with their mask bits and buckets. Those in ``unbucketed`` get no bucket.

    `bucket_ids` and `bucket_bits` let each step avoid ``Tensor.__hash__``, which is a slow Python method.
    """

    def __init__(self, parameters: list[Tensor], names: dict[Tensor, str], unbucketed: set[Tensor], parts: int) -> None:
        self.parameters = parameters
        self.names = [names[parameter] for parameter in parameters]
        self.digest = zlib.crc32("\n".join(self.names).encode())
        self.members = set(parameters)
        self.bits = [1 << index for index in range(len(parameters))]
        self.buckets = assign_buckets([parameter for parameter in parameters if parameter not in unbucketed], parts)
        self.bucket_ids = [[id(parameter) for parameter in reversed(bucket)] for bucket in self.buckets]
        bit_of = dict(zip(parameters, self.bits, strict=True))
        self.bucket_bits = [[bit_of[parameter] for parameter in bucket] for bucket in self.buckets]


class AllReduce(ReplicaSync):
    """Gives every rank the exact sum of the gradients. `ReplicaSync` says which methods block for other ranks."""

    can_sum_to_owners = True

    def __init__(self, world: World, atomically: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__(world, atomically)
        self._device = device_for(world.device)
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self.reset()

    @classmethod
    @override
    def bytes_per_step(cls, module: nn.Module) -> int:
        sparse = set(replicas.sparse_parameters(module))
        return sum(cls._bytes_sent(each) for each in module.parameters() if each.requires_grad and each not in sparse)

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        return {"powersgd": None, "local_steps": None}

    @override
    def reset(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._names: dict[Tensor, str] = {}
        self._sparse: set[Tensor] = set()
        self._deferred: set[Tensor] = set()
        self._unsummed: dict[Tensor, str] = {}
        """These are the deferred parameters whose gradients the latest `finish` did not sum."""
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._layout = _Layout([], {}, set(), 1)
        self._unreduced: set[Tensor] = set()
        self._arrived: list[Tensor] = []
        """The hooks add a parameter here whenever backward reaches it. The list is emptied in place."""
        self._checked = 0
        """The number of entries of `_arrived` that have been removed from `_awaited`."""
        self._in_backward = False
        self._patience = 0.0
        """This is how much longer the running backward may pause for its buckets to be sent, in seconds."""
        self._awaited: set[int] | None = None
        """While buckets may start, this holds the ``id`` of each parameter that backward has yet to reach."""
        self._started: list[_BucketSum] = []
        self._sending: deque[tuple[Transfer, int]] = deque()
        """These are the sums that this rank needs nothing of, each with the bytes that it holds until it has ended."""
        self._bucketed = 0
        self._calls_at_last_backward: int | None = None
        """This is the guard's `public_calls` after the latest backward, or ``None`` if that backward added to them."""
        self._reached: list[Tensor] = []
        self._already_reached: Counter[Tensor] = Counter()

    @override
    def track(self, names: dict[Tensor, str], sparse: Iterable[Tensor]) -> None:
        self._names, self._sparse = names, set(sparse)
        self._deferred = set(filter(self._is_deferred, names))
        self._layouts.clear()
        self._choose_layout()

    @property
    @override
    def reached(self) -> Counter[Tensor]:
        return Counter(self._reached)

    @property
    @override
    def is_reduced(self) -> bool:
        return not self._unreduced

    @override
    def backward(
        self, run: Callable[[], None], *, overlap: bool, discard: bool, already_reached: Counter[Tensor] | None = None
    ) -> None:
        self._reached, self._already_reached = [], already_reached or Counter()
        self._choose_layout()
        if self._world.size > 1:
            self.check_direct_backward()
        if self._has_peers:
            self._mark_unreduced(self._layout.members)
        kept = {parameter: parameter.grad for parameter in (self._names if discard else self._already_reached)}
        for parameter in kept:
            parameter.grad = None
        calls = self._world.guard.public_calls
        # NCCL needs one order of collectives across groups, and ranks do not all start a bucket at the same point.
        may_interleave = self._world.backend == "nccl" and calls != self._calls_at_last_backward
        if overlap and not kept and self._has_peers and not may_interleave:
            self._awaited = set(map(id, self._layout.parameters))
        self._device.before_backward()
        self._arrived.clear()
        self._in_backward, self._patience, self._checked = True, _MAX_PAUSE_SECONDS, 0
        try:
            run()
        finally:
            self._in_backward, self._awaited, self._reached = False, None, self._take_arrived()
            self._calls_at_last_backward = calls if calls == self._world.guard.public_calls else None
            for parameter, gradient in kept.items():
                parameter.grad = gradient
        reached = self.reached if self._already_reached else Counter()
        if twice := [each for each, times in self._already_reached.items() if reached[each] > times]:
            raise RuntimeError(
                f"Backward ran out of memory with only part of the gradient of {self._names[twice[0]]}, which it "
                "reaches more than once. Pass max_batch_size, or checkpoint with use_reentrant=False."
            )

    @override
    def start(self) -> GradientUsage:
        return self._start(self.destinations)

    def _start(self, destinations: Destinations | None) -> GradientUsage:
        while self._world.size > 1 and len(self._started) < len(self._layout.buckets):
            self._start_bucket(destinations)
        late = {True: 0, False: 0}
        for parameter, bit in (
            zip(self._layout.parameters, self._layout.bits, strict=True) if self._world.size > 1 else ()
        ):
            if parameter.grad is not None:
                late[parameter.grad.is_sparse] |= bit
        return GradientUsage(self._layout.digest, self._bucketed, late[False], late[True])

    @override
    def finish(self, everyone: Sequence[GradientUsage]) -> None:
        self._unsummed = self._finish(everyone, self._deferred)

    def _finish(self, usages: Sequence[GradientUsage], deferred: Container[Tensor]) -> dict[Tensor, str]:
        """Block for the sums, set each ``grad`` (``None`` if no rank had one), and return the unsummed ``deferred``."""
        if self._world.size == 1:
            return {}
        if any(usage.layout != self._layout.digest for usage in usages):
            self._check_same_layout(self._layout)
        bucketed, dense, sparse = (reduce(or_, masks) for masks in list(zip(*usages, strict=True))[1:])
        layout, is_late = self._layout, dense | sparse
        bits = {each: bit for each, bit in zip(layout.parameters, layout.bits, strict=True) if bit & is_late}
        unsummed = {each: self._names[each] for each, bit in bits.items() if bit & dense and each in deferred}
        late = {
            parameter: self._sum_late(parameter, bool(bit & dense))
            for parameter, bit in bits.items()
            if parameter not in unsummed
        }
        self.summed_elsewhere = set()
        while self._sending:
            self._world.finish(self._sending.popleft()[0].wait)
        for bucket, own_bits, (flat, waits) in zip(layout.buckets, layout.bucket_bits, self._started, strict=True):
            for wait in waits:
                self._world.finish(wait)
            gradients = [None] * len(bucket) if flat is None else unpack(bucket, flat)
            for parameter, bit, gradient in zip(bucket, own_bits, gradients, strict=True):
                parameter.grad = gradient if bit & bucketed else None
            if flat is None:
                self.summed_elsewhere.update(each for each, bit in zip(bucket, own_bits, strict=True) if bit & bucketed)
        for parameter, gradient in late.items():
            parameter.grad = (
                parameter.grad.add_(gradient) if bits[parameter] & bucketed and parameter.grad is not None else gradient
            )
        self._started, self._bucketed = [], 0
        self._unreduced.clear()
        return unsummed

    @override
    def reduce_now(self) -> None:
        if self._unreduced:
            self._finish(self._world.channel.exchange("summing gradients", self._start(None)), ())

    @override
    def scale(self, factor: float) -> None:
        if factor != 1 and (gradients := [each.grad for each in self._names if each.grad is not None]):
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor)

    @override
    def clear(self) -> None:
        self.summed_elsewhere = set()
        for parameter in self._names:
            parameter.grad = None

    @override
    def check_direct_backward(self) -> None:
        for parameter in () if self._in_backward else self._take_arrived():
            if parameter.grad is not None and (parameter.grad.is_sparse or parameter.grad.any()):
                raise RuntimeError(
                    f"{self._names[parameter]} has a gradient from a direct call of `backward()`, which is not "
                    "shared between ranks. Call `self.manual_backward(loss)` or `fabric.backward(loss)` instead, or "
                    "use `torch.autograd.grad` for a gradient that the optimizer should not see."
                )

    @property
    def _has_peers(self) -> bool:
        """Whether the gradients are summed with other ranks'."""
        return self._world.size > 1

    @staticmethod
    def _bytes_sent(parameter: Tensor) -> int:
        return parameter.nbytes

    def _is_deferred(self, parameter: Tensor) -> bool:
        """Return whether a subclass sums this parameter's gradient itself, in `before_update`."""
        return False

    def _choose_layout(self) -> None:
        """Select the layout for the trainable parameters. If it is new, block until all ranks have compared it."""
        unreduced = self._unreduced
        parameters = [each for each in self._names if each.requires_grad or (unreduced and each in unreduced)]
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            parts = _BUCKETS_ON_ONE_NODE if self._world.is_one_node else _BUCKETS_BETWEEN_NODES
            self._layouts[key] = layout = _Layout(parameters, self._names, self._sparse | self._deferred, parts)
            self._check_same_layout(layout)
            for index, parameter in enumerate(parameters):
                if parameter.requires_grad and parameter not in self._hooks:
                    is_tiny = parameter.numel() * parameter.element_size() < _TINY_BYTES
                    hook = self._arrived.append if is_tiny and index % _TINY_PER_CHECK else self._on_gradient
                    self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)
        self._layout = self._layouts[key]

    def _check_same_layout(self, layout: _Layout) -> None:
        everyone = self._world.channel.exchange("freezing or unfreezing parameters", layout.names)
        for rank, names in enumerate(everyone):
            if differing := sorted(set(names) ^ set(everyone[0])):
                raise ValueError(
                    f"Ranks 0 and {rank} disagree on whether {differing[0]} requires a gradient. Freeze and "
                    "unfreeze the same parameters on every rank, at the same step."
                )

    def _mark_unreduced(self, parameters: set[Tensor]) -> None:
        """Mark ``parameters`` as unreduced. Only rank 0 keeps an already summed gradient, so that it counts once."""
        if self._world.rank:
            for parameter in parameters - self._unreduced:
                parameter.grad = None
        self._unreduced.update(parameters)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._arrived.append(parameter)
        if self._in_backward and parameter in self._already_reached:
            parameter.grad = None
        elif self._awaited is not None:
            self._awaited.difference_update(map(id, self._arrived[self._checked :]))
            self._checked, ids = len(self._arrived), self._layout.bucket_ids
            while len(self._started) < len(ids) and self._awaited.isdisjoint(ids[len(self._started)]):
                self._start_bucket(self.destinations)

    def _take_arrived(self) -> list[Tensor]:
        arrived, self._arrived[:] = self._arrived[:], []
        return arrived

    def _start_bucket(self, destinations: Destinations | None) -> None:
        bucket, bits = self._layout.buckets[len(self._started)], self._layout.bucket_bits[len(self._started)]
        gradients = [None if (gradient := each.grad) is None or gradient.is_sparse else gradient for each in bucket]
        flat = self._pack(bucket, gradients)
        for parameter, bit, gradient in zip(bucket, bits, gradients, strict=True):
            if gradient is not None:
                parameter.grad = None
                self._bucketed |= bit
        world = self._world
        if destinations is None:
            self._started.append(_BucketSum(flat, [world.start_sum(flat)]))
            return
        self._free_sent_buckets()
        runs: list[tuple[int, int | None]] = []
        for each in bucket:
            runs += destinations(each) or [(each.numel(), None)]
        merged = [(sum(size for size, _ in same), rank) for rank, same in groupby(runs, itemgetter(1))]
        is_needed, waits = any(rank in (None, world.rank) for _, rank in merged), list[Wait]()
        for part, (_, rank) in zip(flat.split([size for size, _ in merged]), merged, strict=True):
            if rank is None:
                waits.append(world.start_sum(part))
            elif not self.frees_early:
                waits.append(world.start_reduce(part, rank))
            elif is_needed:
                waits.append(world.reduce_in_background(part, rank).wait)
            else:
                self._sending.append((world.reduce_in_background(part, rank), part.nbytes))
        self._started.append(_BucketSum(flat if is_needed else None, waits))

    def _free_sent_buckets(self) -> None:
        """Free the buckets that have reached their owners, and pause backward while too many have not.

        The pause is bounded, since an owner may be waiting for this rank in another collective.
        """
        while self._sending:
            if self._sending[0][0].is_done():
                size = self._sending[0][1]
                self._sending.popleft()[0].wait()
                self._device.after_freeing(size)
            elif len(self._sending) > _MAX_UNSENT and self._patience > 0 and self._in_backward:
                self._world.finish(partial(time.sleep, _POLL_SECONDS))
                self._patience -= _POLL_SECONDS
            else:
                return

    def _pack(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tensor:
        single = gradients[0] if len(gradients) == 1 else None
        if single is not None and single.device == self._world.device and is_unshared(single):
            return single.view(-1)
        return pack(parameters, gradients, self._world.device)

    @torch.no_grad()
    def _sum_late(self, parameter: Tensor, dense: bool) -> Tensor:
        """Return the sum of a gradient that missed its bucket. All ranks call it, and it blocks until all have."""
        gradient = parameter.grad
        if dense:
            flat = self._pack([parameter], [None if gradient is None else gradient.to_dense()])
            self._world.finish(self._world.start_sum(flat))
            return unpack([parameter], flat)[0]
        own = None if gradient is None else ((gradient := gradient.coalesce()).indices(), gradient.values())
        parts = [part for part in self._world.channel.exchange("summing sparse gradients", own) if part]
        indices, values = torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts])
        summed = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        return summed.coalesce().to(parameter.device)


class Bf16AllReduce(AllReduce):
    """Sends the gradients in bfloat16."""

    @staticmethod
    @override
    def _bytes_sent(parameter: Tensor) -> int:
        return 2 * parameter.numel() if is_wider_than_bf16(parameter) else parameter.nbytes

    @override
    def _pack(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tensor:
        flat = super()._pack(parameters, gradients)
        if not is_wider_than_bf16(flat):
            return flat
        return (flat if self._device.has(torch.bfloat16) else flat.cpu()).to(torch.bfloat16)
