"""The bridge's reduce operations, on elements that are held as bytes."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_hetero.comm.bridge.mesh import Bytes

Reducer = Callable[[Sequence[Bytes], Bytes], None]
"""A function that reduces the parts, in order, into the output. The output may be the first part, but no other."""

_OPERATIONS: dict[str, np.ufunc] = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


@cache
def reducer_for(operation: str, dtype: torch.dtype) -> Reducer:
    inexact = dtype.is_floating_point or dtype.is_complex
    unordered = dtype.is_complex and operation in ("MIN", "MAX")
    if operation not in _OPERATIONS or unordered or (inexact and operation.startswith("B")):
        raise ValueError(f"The bridge cannot reduce {dtype} with {operation}.")
    # NumPy lacks the narrow floats or is slow in them, so they are widened, and rounded once.
    wide = {torch.complex32: torch.complex64}.get(dtype, torch.float32 if inexact and dtype.itemsize < 4 else dtype)
    element = torch.empty(0, dtype=wide, device="cpu").numpy().dtype

    def reduce(parts: Sequence[NDArray[Any]], output: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            if len(parts) == 1:
                output[:] = parts[0]
            for index, part in enumerate(parts[1:]):
                _OPERATIONS[operation](output if index else parts[0], part, out=output)
            if operation == "AVG" and inexact:
                output /= len(parts)
            elif operation == "AVG":
                # Integers are rounded towards zero, as in NCCL.
                output[:] = (output - np.fmod(output, len(parts))) // len(parts)

    def reduce_bytes(parts: Sequence[Bytes], output: Bytes) -> None:
        if wide is dtype:
            reduce([part.view(element) for part in parts], output.view(element))
        elif len(output):
            widened = [torch.from_numpy(part.copy()).view(dtype).to(wide).numpy() for part in parts]
            reduce(widened, widened[0])
            torch.from_numpy(output).view(dtype).copy_(torch.from_numpy(widened[0]))

    return reduce_bytes
