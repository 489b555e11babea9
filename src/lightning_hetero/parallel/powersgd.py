"""Summing gradient matrices as low-rank products: PowerSGD (Vogels, Karimireddy and Jaggi, 2019).

What a step leaves out stays on its rank as a *remainder*, and joins the next gradient. Everything is linear in a
rank's matrix, so the result depends on the sum of the gradients and of the remainders, and not on the split.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hetero.base.state import Rollback, Scope
from lightning_hetero.comm.world import World
from lightning_hetero.parallel.allreduce import AllReduce
from lightning_hetero.parallel.buckets import unpack

_MOST_COLUMNS, _FEWEST_COLUMNS = 32, 4
_SHRINKING = 16  # The factors of a matrix are at least so many times smaller than it.


def columns_for(parameter: Tensor) -> int:
    """The width of a parameter's factors, or 0 if it is to be sent whole."""
    if parameter.ndim < 2 or parameter.is_complex() or not parameter.numel():
        return 0
    columns = min(parameter.numel() // (_SHRINKING * sum(_shape(parameter))), _MOST_COLUMNS)
    return columns if columns >= _FEWEST_COLUMNS else 0


class PowerSgd(AllReduce):
    """Sums matrices approximately, and other gradients exactly.

    Its tensors are replaced and never written to, so that a savepoint copies none.
    """

    def __init__(self, world: World, atomically: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__(world, atomically)
        self._bases: dict[str, Tensor] = {}
        self._remainders: dict[str, Tensor] = {}
        self._pooled: dict[str, Tensor] | None = None
        self._is_withheld = False

    @classmethod
    @override
    def obstacle(cls, optimizers: Sequence[Optimizer], is_manual: bool, repeats_closure: bool = False) -> str | None:
        if is_manual:
            why = "under manual optimization a gradient may be thrown away, and its remainder would reach a later step"
        elif any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            why = "LBFGS needs the same gradient whenever it asks at the same weights"
        elif repeats_closure:
            why = "the optimizer asks for several gradients a step, whose remainders would mix"
        else:
            return None
        return f"compression='powersgd' cannot be used, because {why}. Pass 'bf16' instead."

    @override
    def before_update(self, optimizers: Sequence[Optimizer], loss_scale: Callable[[], float | None]) -> None:
        stepped = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
        if self._world.size == 1:
            self._flush(self._names, stepped, loss_scale())
        else:
            self._sum_matrices(self._left, stepped, loss_scale())

    @override
    def quick_checkpoint(self) -> AbstractContextManager[None] | None:
        # The remainders cross a slow link whole.
        return self._withheld() if self._world.size > 1 else None

    @override
    def savepoint(self, scope: Scope) -> Rollback | None:
        if scope is not Scope.UNCOMMITTED:
            return None
        bases, remainders = dict(self._bases), dict(self._remainders)

        def rollback() -> None:
            self._bases, self._remainders, self._pooled = dict(bases), dict(remainders), None

        return rollback

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        return {"powersgd": self._pool(stays=True) if together and not self._is_withheld else None}

    @override
    def finish_resume(self, state: dict[str, Any]) -> None:
        if own := state["powersgd"]:
            device, size = self._world.device, self._world.size
            self._remainders = {name: each.to(device) / size for name, each in own["remainders"].items()}
            self._bases = {name: each.to(device) for name, each in own["bases"].items()}
            self._pooled = None

    @override
    def transfer_state(self) -> dict[str, Tensor]:
        return self._bases

    @override
    def finish_transfer(self, state: dict[str, Tensor]) -> None:
        """Take the bases. The other ranks hold all of the remainders."""
        self._bases = {name: each.to(self._world.device) for name, each in state.items()}
        self._remainders, self._pooled = {}, None

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        self._pool(stays=not is_leaving)

    @staticmethod
    @override
    def _bytes_sent(parameter: Tensor) -> int:
        rows, width = _shape(parameter) if (columns := columns_for(parameter)) else (0, 0)
        return (2 * rows + width) * columns * _dtype([parameter]).itemsize or parameter.nbytes

    @override
    def _is_deferred(self, parameter: Tensor) -> bool:
        return bool(columns_for(parameter))

    def _sum_matrices(self, names: Mapping[Tensor, str], stepped: set[Tensor], loss_scale: float | None) -> None:
        """Replace each parameter's own gradient by an approximate sum. Called on all ranks, and blocks.

        Args:
            stepped: The optimizer's parameters. Nothing clears the others' gradients, so an overflow there
                lasts. They are summed apart, and keep no remainder.
            loss_scale: If there is a scaler, which skips a step that overflows.
        """
        self._pooled = None
        idle = {each: name for each, name in names.items() if each not in stepped}
        is_skipped = loss_scale is not None and _overflows(stepped - names.keys())
        self._approximate({each: names[each] for each in names if each in stepped}, loss_scale or 1.0, is_skipped)
        self._approximate(idle, loss_scale or 1.0, is_skipped=False)
        self._forget(idle.values())

    @torch.no_grad()
    def _flush(self, names: Mapping[Tensor, str], stepped: set[Tensor], loss_scale: float | None) -> None:
        """On a lone rank, which sends nothing: add the remainders to the gradients, whole."""
        ready = {each: name for each, name in names.items() if name in self._remainders and each.grad is not None}
        if not ready or (loss_scale is not None and _overflows(stepped)):
            return
        for parameter, name in ready.items():
            whole = self._matrix(parameter, name, _dtype([parameter]), loss_scale or 1.0)
            parameter.grad = _laid_out_as(parameter, whole * (loss_scale or 1.0))
        self._pooled = None
        self._forget(ready.values())

    def _pool(self, stays: bool) -> dict[str, Any]:
        """Sum the remainders, and divide them equally among the ranks that stay. Called on all ranks, and blocks.

        Returns the entry for a checkpoint. Until the next step, a further call sends nothing.
        """

        def add_up() -> tuple[dict[str, Tensor], int]:
            own = {name: (each.shape, each.dtype) for name, each in self._remainders.items()}
            stance = (own, stays, self._pooled is not None)
            everyone = self._world.channel.exchange("pooling what compression has left out", stance)
            staying = sum(each for _, each, _ in everyone)
            if self._pooled is not None and all(has_sums for _, _, has_sums in everyone):
                return self._pooled, staying
            sums = {}
            for name, (shape, dtype) in {
                name: kind for theirs, *_ in everyone for name, kind in theirs.items()
            }.items():
                part = self._remainders[name] if name in own else torch.zeros(shape, dtype=dtype, device=device)
                sums[name] = self._sum([part])[0].cpu()
            return sums, staying

        device = self._world.device
        sums, staying = self._atomically(add_up)
        self._pooled = sums
        if staying:
            self._remainders = {name: each.to(device) / staying for name, each in sums.items() if stays}
        return {"remainders": dict(sums), "bases": {name: each.cpu() for name, each in self._bases.items()}}

    @contextmanager
    def _withheld(self) -> Iterator[None]:
        self._is_withheld = True
        try:
            yield
        finally:
            self._is_withheld = False

    @torch.no_grad()
    def _approximate(self, names: Mapping[Tensor, str], loss_scale: float, is_skipped: bool) -> None:
        if not names:
            return
        dtype = _dtype(list(names))
        matrices = [self._matrix(parameter, name, dtype, loss_scale) for parameter, name in names.items()]
        bases = [self._basis(parameter, name, dtype) for parameter, name in names.items()]
        if is_skipped:
            # Through the sum, so that all ranks take one path.
            matrices[0].fill_(math.nan)
        lefts = self._sum([matrix @ basis for matrix, basis in zip(matrices, bases, strict=True)])
        if (orthonormal := self._orthonormal(lefts)) is None:
            # The scaler skips this step, so it must leave no trace here.
            for parameter in names:
                parameter.grad = torch.full_like(parameter, math.nan)
            return
        own = [matrix.T @ left for matrix, left in zip(matrices, orthonormal, strict=True)]
        rights = self._sum(own)
        for index, (parameter, name) in enumerate(names.items()):
            left, right = orthonormal[index], rights[index]
            self._remainders[name] = matrices[index].addmm_(left, own[index].T, alpha=-1)
            lengths = right.norm(dim=0)
            self._bases[name] = torch.where(lengths > 0, right / lengths, bases[index])
            parameter.grad = _laid_out_as(parameter, left @ (right.T * loss_scale))

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._remainders.pop(name, None)

    def _matrix(self, parameter: Tensor, name: str, dtype: torch.dtype, loss_scale: float) -> Tensor:
        """Takes the gradient's memory where it can."""
        gradient, parameter.grad, shape = parameter.grad, None, _shape(parameter)
        if gradient is None:
            matrix = torch.zeros(shape, dtype=dtype, device=self._world.device)
        else:
            matrix = gradient.detach().to_dense().to(self._world.device, dtype).reshape(shape)
        if loss_scale != 1:
            matrix.div_(loss_scale)
        # A layer may have been replaced under the same name.
        remainder = self._remainders.get(name)
        return matrix.add_(remainder) if remainder is not None and remainder.shape == shape else matrix

    def _basis(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        basis, shape = self._bases.get(name), (_shape(parameter)[1], columns_for(parameter))
        if basis is None or basis.shape != shape:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            basis = torch.randn(shape, generator=generator, device="cpu") / math.sqrt(shape[0])
        return basis.to(self._world.device, dtype)

    def _sum(self, tensors: list[Tensor]) -> list[Tensor]:
        flat = _joined(tensors)
        if self._world.size > 1:
            self._world.finish(self._world.start_sum(flat))
        return _parted(flat, tensors)

    def _orthonormal(self, lefts: list[Tensor]) -> list[Tensor] | None:
        """Rank 0's, since unlike devices can find quite different ones where columns nearly coincide."""
        flat = _joined(lefts)
        if not flat.isfinite().all():
            return None
        if self._world.rank == 0:
            # All ranks wait for this, so it must not count against rank 0's share. MPS has no QR.
            with self._world.waiting():
                flat = _joined([torch.linalg.qr(each).Q for each in _parted(flat.cpu(), lefts)]).to(flat.device)
        self._world.copy_from(0, [flat])
        return _parted(flat, lefts)


def _overflows(parameters: Iterable[Tensor]) -> bool:
    gradients = [each.grad for each in parameters if each.grad is not None]
    finite = [(each.coalesce().values() if each.is_sparse else each).isfinite().all() for each in gradients]
    return bool(finite) and not torch.stack([each.to(finite[0].device) for each in finite]).all()


def _shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), parameter.numel() // len(parameter)


def _dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if any(each.dtype == torch.float64 for each in parameters) else torch.float32


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1) for each in tensors])


def _parted(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]


def _laid_out_as(parameter: Tensor, matrix: Tensor) -> Tensor:
    return unpack([parameter], matrix.reshape(-1))[0]
