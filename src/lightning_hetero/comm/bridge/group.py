"""The bridge's process group, which stages tensors in host memory and runs each collective on their bytes."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from lightning_hetero.comm.bridge import algorithms
from lightning_hetero.comm.bridge.arithmetic import reducer_for
from lightning_hetero.comm.bridge.mesh import Mesh
from lightning_hetero.comm.bridge.staging import BufferPool, StagedTensors
from lightning_hetero.comm.bridge.work import BridgeWork, CollectiveQueue


class BridgeProcessGroup(dist.ProcessGroup):
    """Implements torch's collectives over a `Mesh`. All ranks of the group call each one, in the same order.

    torch calls these methods by name, and the names differ between its releases.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh.rank, mesh.size)
        self._mesh, self._queue, self._pool = mesh, CollectiveQueue(mesh), BufferPool()
        self._all_ranks = range(mesh.size)
        self._name = ""
        # The finalizer also runs at exit, so that this rank's last messages are delivered.
        self._close = weakref.finalize(self, self._queue.close)

    def share(self, data: bytes, background: bool = False) -> "Future[list[bytes]]":
        """Return a future of every rank's ``data``, which may differ in length. Without ``background`` it may block."""
        return self._queue.submit(partial(algorithms.share, self._mesh, "an exchange", data), background)

    def allreduce(self, tensors: Any, opts: Any = None) -> BridgeWork:
        (tensor,), stage = [tensors] if isinstance(tensors, Tensor) else tensors, StagedTensors(self._pool)
        reducer = reducer_for(operation := _operation(opts), tensor.dtype)
        call = f"all_reduce({_describe(tensor)}, {operation})"
        task = partial(algorithms.all_reduce, self._mesh, call, stage.bytes_of(tensor, write=True), reducer)
        return self._start(task, stage, [tensor], opts)

    def reduce(self, tensors: Any, opts: Any = None) -> BridgeWork:
        (tensor,), stage, root = tensors, StagedTensors(self._pool), opts.rootRank
        reducer = reducer_for(operation := _operation(opts), tensor.dtype)
        data = stage.bytes_of(tensor, write=root == self._mesh.rank)
        call = f"reduce({_describe(tensor)}, {operation}, to rank {root})"
        output = data if root == self._mesh.rank else None
        task = partial(algorithms.reduce_scatter, self._mesh, call, {root: data}, output, reducer)
        return self._start(task, stage, tensors, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> BridgeWork:
        (output,), stage = outputs, StagedTensors(self._pool)
        reducer = reducer_for(operation := _operation(opts), output.dtype)
        _check_dtypes([output, *inputs[0]])
        outgoing = {rank: stage.bytes_of(tensor) for rank, tensor in self._by_rank(inputs[0]).items()}
        call, target = f"reduce_scatter({output.dtype}, {operation})", stage.bytes_of(output, read=False, write=True)
        task = partial(algorithms.reduce_scatter, self._mesh, call, outgoing, target, reducer)
        return self._start(task, stage, outputs, opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> BridgeWork:
        (tensor,), root = tensors, opts.rootRank
        call = f"broadcast({_describe(tensor)}, from rank {root})"
        if root == self._mesh.rank:
            return self._route(call, dict.fromkeys(self._mesh.peers, tensor), {}, opts)
        return self._route(call, {}, {root: tensor}, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> BridgeWork:
        call = f"all_gather({inputs[0].dtype})"
        return self._route(call, dict.fromkeys(self._all_ranks, inputs[0]), self._by_rank(outputs[0]), opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> BridgeWork:
        root = opts.rootRank
        incoming = self._by_rank(outputs[0]) if root == self._mesh.rank else {}
        return self._route(f"gather({inputs[0].dtype}, to rank {root})", {root: inputs[0]}, incoming, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> BridgeWork:
        root = opts.rootRank
        outgoing = self._by_rank(inputs[0]) if root == self._mesh.rank else {}
        return self._route(f"scatter({outputs[0].dtype}, from rank {root})", outgoing, {root: outputs[0]}, opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> BridgeWork:
        return self._route(f"all_to_all({inputs[0].dtype})", self._by_rank(inputs), self._by_rank(outputs), opts)

    def barrier(self, opts: Any = None) -> BridgeWork:
        return self._route("barrier()", {}, {}, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> BridgeWork:
        return self.allgather([self._split(output)], [input], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> BridgeWork:
        return self.reduce_scatter([output], [self._split(input)], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> BridgeWork:
        return self.alltoall(self._split(output, output_sizes), self._split(input, input_sizes), opts)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, *_: Any) -> NoReturn:
        raise NotImplementedError("The bridge has no point-to-point calls. Broadcast in a group of the two ranks.")

    recv = recv_anysource = send

    def shutdown(self) -> None:
        self._close()

    abort = shutdown

    def getBackendName(self) -> str:
        return "bridge"

    @property
    def group_name(self) -> Any:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _get_sequence_number_for_group(self) -> int:
        return self._queue.calls

    def _route(self, call: str, outgoing: dict[int, Tensor], incoming: dict[int, Tensor], opts: Any) -> BridgeWork:
        """Start a collective that sends ``outgoing[rank]`` to each rank, and fills ``incoming[rank]`` from each."""
        _check_dtypes([*outgoing.values(), *incoming.values()])
        stage = StagedTensors(self._pool)
        distinct = {id(tensor): tensor for tensor in outgoing.values()}
        staged = {key: stage.bytes_of(tensor) for key, tensor in distinct.items()}
        sources = {rank: staged[id(tensor)] for rank, tensor in outgoing.items()}
        targets = {rank: stage.bytes_of(tensor, read=False, write=True) for rank, tensor in incoming.items()}
        outputs = list(incoming.values()) or list(distinct.values())
        return self._start(partial(algorithms.all_to_all, self._mesh, call, sources, targets), stage, outputs, opts)

    def _start(self, task: Callable[[], None], stage: StagedTensors, outputs: list[Tensor], opts: Any) -> BridgeWork:
        def run() -> None:
            stage.wait_for_inputs()
            task()

        return BridgeWork(self._queue.submit(run, getattr(opts, "asyncOp", True)), stage, outputs)

    def _by_rank(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        if len(tensors) != self._mesh.size:
            raise ValueError(f"Give one tensor a rank: there are {len(tensors)} for {self._mesh.size} ranks.")
        return dict(enumerate(tensors))

    def _split(self, tensor: Tensor, sizes: list[int] | None = None) -> Sequence[Tensor]:
        if not sizes and len(tensor) % self._mesh.size:
            raise ValueError(f"A first dimension of {len(tensor)} cannot be divided between {self._mesh.size} ranks.")
        parts: Sequence[Tensor] = tensor.detach().split(sizes or [len(tensor) // self._mesh.size] * self._mesh.size)
        return parts


def _operation(opts: Any) -> str:
    operation = getattr(opts, "reduceOp", opts)
    return "SUM" if operation is None else str(getattr(operation, "op", operation).name)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} of {tensor.dtype}"


def _check_dtypes(tensors: Iterable[Tensor]) -> None:
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise ValueError(f"The tensors of one collective need one dtype, but they have {', '.join(sorted(dtypes))}.")
