"""Summing gradient matrices as low-rank products: PowerSGD (Vogels, Karimireddy and Jaggi, 2019).

What a step leaves out stays on its rank as a *remainder*, and joins the next gradient. Everything is linear in a
rank's matrix, so the result depends on the sum of the gradients and of the remainders, and not on the split.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_hetero.comm.world import World
from lightning_hetero.sync.buckets import unpack

_MOST_COLUMNS, _FEWEST_COLUMNS = 32, 4
_SHRINKING = 16  # The factors of a matrix are at least so many times smaller than it.


def columns_for(parameter: Tensor) -> int:
    """The width of a parameter's factors, or 0 if it is to be sent whole."""
    if parameter.ndim < 2 or parameter.is_complex() or not parameter.numel():
        return 0
    columns = min(parameter.numel() // (_SHRINKING * sum(_shape(parameter))), _MOST_COLUMNS)
    return columns if columns >= _FEWEST_COLUMNS else 0


def bytes_sent(parameter: Tensor) -> int:
    rows, width = _shape(parameter) if (columns := columns_for(parameter)) else (0, 0)
    return (2 * rows + width) * columns * _dtype([parameter]).itemsize or parameter.nbytes


class PowerSgd:
    """Its tensors are replaced and never written to, so that a savepoint copies none."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._bases: dict[str, Tensor] = {}
        self._remainders: dict[str, Tensor] = {}

    @torch.no_grad()
    def sum(self, names: Mapping[Tensor, str], loss_scale: float) -> None:
        """Replace each parameter's own gradient by an approximate sum. Called on all ranks, and blocks."""
        if not names:
            return
        dtype = _dtype(list(names))
        matrices = [self._matrix(parameter, name, dtype, loss_scale) for parameter, name in names.items()]
        bases = [self._basis(parameter, name, dtype) for parameter, name in names.items()]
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

    @torch.no_grad()
    def flush(self, names: Mapping[Tensor, str], loss_scale: float) -> None:
        """On a lone rank, which sends nothing: add the remainders to the gradients, whole."""
        ready = {each: name for each, name in names.items() if name in self._remainders and each.grad is not None}
        wholes = {each: self._matrix(each, name, _dtype([each]), loss_scale) for each, name in ready.items()}
        if all(whole.isfinite().all() for whole in wholes.values()):
            self._remainders = {name: each for name, each in self._remainders.items() if name not in ready.values()}
        for parameter, whole in wholes.items():
            parameter.grad = _laid_out_as(parameter, whole * loss_scale)

    def pool(self, atomically: Callable[[Callable[[], Any]], Any], stays: bool = True) -> dict[str, Any]:
        """Sum the remainders, and divide them equally among the ranks that stay. Called on all ranks, and blocks.

        Returns what `load_state_dict` takes.

        Args:
            atomically: Does some work again if a rank is lost meanwhile.
        """

        def add_up() -> tuple[dict[str, Tensor], int]:
            own = {name: (each.shape, each.dtype) for name, each in self._remainders.items()}
            everyone = self._world.channel.exchange("pooling what compression has left out", (own, stays))
            kinds = {name: kind for theirs, _ in everyone for name, kind in theirs.items()}
            sums = {}
            for name, (shape, dtype) in kinds.items():
                part = self._remainders[name] if name in own else torch.zeros(shape, dtype=dtype, device=device)
                sums[name] = self._sum([part])[0].cpu()
            return sums, sum(staying for _, staying in everyone)

        device = self._world.device
        sums, staying = atomically(add_up)
        if staying:
            self._remainders = {name: each.to(device) / staying for name, each in sums.items() if stays}
        return {"remainders": sums, "bases": {name: each.cpu() for name, each in self._bases.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device, size = self._world.device, self._world.size
        self._remainders = {name: each.to(device) / size for name, each in state["remainders"].items()}
        self._bases = {name: each.to(device) for name, each in state["bases"].items()}

    def admit(self, is_new: bool) -> None:
        """Called on all ranks when some have joined, and blocks. The others hold all of the remainders."""
        self._remainders = {} if is_new else self._remainders
        bases = self._world.channel.broadcast("regrouping", self._bases)
        self._bases = {name: each.to(self._world.device) for name, each in bases.items()}

    def savepoint(self) -> Callable[[], None]:
        bases, remainders = dict(self._bases), dict(self._remainders)

        def take_back() -> None:
            self._bases, self._remainders = dict(bases), dict(remainders)

        return take_back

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
            # MPS has no QR.
            flat = _joined([torch.linalg.qr(each).Q for each in _parted(flat.cpu(), lefts)]).to(flat.device)
        self._world.copy_from(0, [flat])
        return _parted(flat, lefts)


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
