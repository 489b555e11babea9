"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019), which sums gradient matrices as low-rank products.

What a step leaves out stays on its rank as a *residual*, and is added to the next gradient. Everything is linear in a
rank's matrix, so the result depends on the sum of the gradients and of the residuals, and not on the split.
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

_MAX_COLUMNS, _MIN_COLUMNS = 32, 4
_MIN_COMPRESSION = 16  # The factors of a matrix are at least this many times smaller than it.


def columns_for(parameter: Tensor) -> int:
    """Return the number of columns in a parameter's factors, or 0 if its gradient is sent uncompressed."""
    if parameter.ndim < 2 or parameter.is_complex() or not parameter.numel():
        return 0
    columns = min(parameter.numel() // (_MIN_COMPRESSION * sum(_shape(parameter))), _MAX_COLUMNS)
    return columns if columns >= _MIN_COLUMNS else 0


class PowerSgd(AllReduce):
    """Sums matrices approximately, and other gradients exactly.

    The bases and residuals are replaced and never written to, so that a savepoint need not copy them.
    """

    can_sum_to_owners = False

    def __init__(self, world: World, atomically: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__(world, atomically)
        self._bases: dict[str, Tensor] = {}
        self._residuals: dict[str, Tensor] = {}
        self._residual_sums: dict[str, Tensor] | None = None
        self._omits_state = False

    @classmethod
    @override
    def obstacle(cls, optimizers: Sequence[Optimizer], is_manual: bool, repeats_closure: bool = False) -> str | None:
        if is_manual:
            why = "under manual optimization a gradient may be thrown away, and its residual would reach a later step"
        elif any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            why = "LBFGS needs the same gradient whenever it asks at the same weights"
        elif repeats_closure:
            why = "the optimizer asks for several gradients a step, whose residuals would mix"
        else:
            return None
        return f"compression='powersgd' cannot be used, because {why}. Pass 'bf16' instead."

    @override
    def before_update(self, optimizers: Sequence[Optimizer], loss_scale: Callable[[], float | None]) -> None:
        stepped = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
        if self._world.size == 1:
            self._apply_residuals(self._names, stepped, loss_scale())
        else:
            self._sum_matrices(self._unsummed, stepped, loss_scale())

    @override
    def quick_checkpoint(self) -> AbstractContextManager[None] | None:
        # A full checkpoint sends the residuals uncompressed, over a link that is slow.
        return self._omitting_state() if self._world.size > 1 else None

    @override
    def savepoint(self, scope: Scope) -> Rollback | None:
        if scope is not Scope.UNCOMMITTED:
            return None
        bases, residuals = dict(self._bases), dict(self._residuals)

        def rollback() -> None:
            self._bases, self._residuals, self._residual_sums = dict(bases), dict(residuals), None

        return rollback

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        own = self._rebalance_residuals(stays=True) if together and not self._omits_state else None
        return super().checkpoint_state(together) | {"powersgd": own}

    @override
    def finish_resume(self, state: dict[str, Any]) -> None:
        if own := state["powersgd"]:
            device, size = self._world.device, self._world.size
            self._residuals = {name: each.to(device) / size for name, each in own["remainders"].items()}
            self._bases = {name: each.to(device) for name, each in own["bases"].items()}
            self._residual_sums = None

    @override
    def transfer_state(self) -> dict[str, Tensor]:
        return self._bases

    @override
    def finish_transfer(self, state: dict[str, Tensor]) -> None:
        """Load the bases on a rank that joins. The other ranks hold all of the residuals."""
        self._bases = {name: each.to(self._world.device) for name, each in state.items()}
        self._residuals, self._residual_sums = {}, None

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        self._rebalance_residuals(stays=not is_leaving)

    @staticmethod
    @override
    def _bytes_sent(parameter: Tensor) -> int:
        rows, width = _shape(parameter) if (columns := columns_for(parameter)) else (0, 0)
        return (2 * rows + width) * columns * _dtype([parameter]).itemsize or parameter.nbytes

    @override
    def _is_deferred(self, parameter: Tensor) -> bool:
        return bool(columns_for(parameter))

    def _sum_matrices(self, names: Mapping[Tensor, str], stepped: set[Tensor], loss_scale: float | None) -> None:
        """Replace each gradient with an approximate sum. All ranks call it, and it blocks until all have.

        Args:
            stepped: The optimizers' parameters. Nothing clears the others' gradients, so an overflow there
                persists. They are summed separately, and keep no residual.
            loss_scale: The scale of the loss scaler, which skips a step that overflows, or ``None`` without one.
        """
        self._residual_sums = None
        unstepped = {each: name for each, name in names.items() if each not in stepped}
        is_skipped = loss_scale is not None and _overflows(stepped - names.keys())
        self._approximate({each: names[each] for each in names if each in stepped}, loss_scale or 1.0, is_skipped)
        self._approximate(unstepped, loss_scale or 1.0, is_skipped=False)
        self._drop_residuals(unstepped.values())

    @torch.no_grad()
    def _apply_residuals(self, names: Mapping[Tensor, str], stepped: set[Tensor], loss_scale: float | None) -> None:
        """Add the whole residuals to the gradients. This is for a run with one rank, which sends nothing."""
        ready = {each: name for each, name in names.items() if name in self._residuals and each.grad is not None}
        if not ready or (loss_scale is not None and _overflows(stepped)):
            return
        for parameter, name in ready.items():
            whole = self._matrix(parameter, name, _dtype([parameter]), loss_scale or 1.0)
            parameter.grad = _as_gradient(parameter, whole * (loss_scale or 1.0))
        self._residual_sums = None
        self._drop_residuals(ready.values())

    def _rebalance_residuals(self, stays: bool) -> dict[str, Any]:
        """Sum the residuals, divide them equally among the ranks that stay, and return the entry for a checkpoint.

        All ranks call it, and it blocks until all have. Until the next step, a further call sends no tensors.
        """

        def sum_residuals() -> tuple[dict[str, Tensor], int]:
            own = {name: (each.shape, each.dtype) for name, each in self._residuals.items()}
            status = (own, stays, self._residual_sums is not None)
            everyone = self._world.channel.exchange("summing PowerSGD residuals", status)
            staying = sum(each for _, each, _ in everyone)
            if self._residual_sums is not None and all(has_sums for _, _, has_sums in everyone):
                return self._residual_sums, staying
            sums = {}
            for name, (shape, dtype) in {
                name: spec for theirs, *_ in everyone for name, spec in theirs.items()
            }.items():
                part = self._residuals[name] if name in own else torch.zeros(shape, dtype=dtype, device=device)
                sums[name] = self._sum([part])[0].cpu()
            return sums, staying

        device = self._world.device
        sums, staying = self._atomically(sum_residuals)
        self._residual_sums = sums
        if staying:
            self._residuals = {name: each.to(device) / staying for name, each in sums.items() if stays}
        return {"remainders": dict(sums), "bases": {name: each.cpu() for name, each in self._bases.items()}}

    @contextmanager
    def _omitting_state(self) -> Iterator[None]:
        self._omits_state = True
        try:
            yield
        finally:
            self._omits_state = False

    @torch.no_grad()
    def _approximate(self, names: Mapping[Tensor, str], loss_scale: float, is_skipped: bool) -> None:
        """Run one power iteration, and update the gradients, residuals and bases. This blocks for all ranks."""
        if not names:
            return
        dtype = _dtype(list(names))
        matrices = [self._matrix(parameter, name, dtype, loss_scale) for parameter, name in names.items()]
        bases = [self._basis(parameter, name, dtype) for parameter, name in names.items()]
        if is_skipped:
            # The sum spreads the NaN, so that all ranks take the same path.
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
            self._residuals[name] = matrices[index].addmm_(left, own[index].T, alpha=-1)
            lengths = right.norm(dim=0)
            self._bases[name] = torch.where(lengths > 0, right / lengths, bases[index])
            parameter.grad = _as_gradient(parameter, left @ (right.T * loss_scale))

    def _drop_residuals(self, names: Iterable[str]) -> None:
        for name in names:
            self._residuals.pop(name, None)

    def _matrix(self, parameter: Tensor, name: str, dtype: torch.dtype, loss_scale: float) -> Tensor:
        """Return the unscaled gradient plus its residual as a matrix, and clear ``grad``, whose memory it may reuse."""
        gradient, parameter.grad, shape = parameter.grad, None, _shape(parameter)
        if gradient is None:
            matrix = torch.zeros(shape, dtype=dtype, device=self._world.device)
        else:
            matrix = gradient.detach().to_dense().to(self._world.device, dtype).reshape(shape)
        if loss_scale != 1:
            matrix.div_(loss_scale)
        # A layer may have been replaced under the same name.
        residual = self._residuals.get(name)
        return matrix.add_(residual) if residual is not None and residual.shape == shape else matrix

    def _basis(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        """Return the stored right factor of a parameter, or a random one that is the same on every rank."""
        basis, shape = self._bases.get(name), (_shape(parameter)[1], columns_for(parameter))
        if basis is None or basis.shape != shape:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            basis = torch.randn(shape, generator=generator, device="cpu") / math.sqrt(shape[0])
        return basis.to(self._world.device, dtype)

    def _sum(self, tensors: list[Tensor]) -> list[Tensor]:
        flat = _flatten(tensors)
        if self._world.size > 1:
            self._world.finish(self._world.start_sum(flat))
        return _unflatten(flat, tensors)

    def _orthonormal(self, lefts: list[Tensor]) -> list[Tensor] | None:
        """Block for rank 0's orthonormal bases of ``lefts``, or return ``None`` if those are not finite.

        Only rank 0 computes them, since different devices can find quite different ones where columns nearly coincide.
        """
        flat = _flatten(lefts)
        if not flat.isfinite().all():
            return None
        if self._world.rank == 0:
            # All ranks wait for this, so it must not count against rank 0's share. MPS has no QR.
            with self._world.waiting():
                flat = _flatten([torch.linalg.qr(each).Q for each in _unflatten(flat.cpu(), lefts)]).to(flat.device)
        self._world.copy_from(0, [flat])
        return _unflatten(flat, lefts)


def _overflows(parameters: Iterable[Tensor]) -> bool:
    gradients = [each.grad for each in parameters if each.grad is not None]
    finite = [(each.coalesce().values() if each.is_sparse else each).isfinite().all() for each in gradients]
    return bool(finite) and not torch.stack([each.to(finite[0].device) for each in finite]).all()


def _shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), parameter.numel() // len(parameter)


def _dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if any(each.dtype == torch.float64 for each in parameters) else torch.float32


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1) for each in tensors])


def _unflatten(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]


def _as_gradient(parameter: Tensor, matrix: Tensor) -> Tensor:
    return unpack([parameter], matrix.reshape(-1))[0]
