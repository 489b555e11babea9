"""The device protocol."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

SAFE_FILL = 0.9
"""The fraction of a device's memory to plan for. Fragmentation takes the rest."""


class Device(ABC):
    """One device. The defaults suit one that has finished its work when a call returns."""

    backends: ClassVar[tuple[str, ...]] = ("bridge",)
    """The backends that carry its tensors."""
    team_backend: ClassVar[str | None] = None
    """A faster backend between devices of this kind on one node."""
    out_of_memory_phrases: ClassVar[tuple[str, ...]] = ("DefaultCPUAllocator",)
    pace: ClassVar[float] = 1.0
    """A guess at its speed beside a CUDA GPU's. It serves only until the device has been timed."""
    pins_memory: ClassVar[bool] = False
    has_scaler_kernels: ClassVar[bool] = True
    """Whether torch's own loss scaler runs on it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.kind = device, device.type

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many are present. It opens none of them."""

    @classmethod
    def why_unusable(cls, index: int) -> str | None:
        """Why torch cannot compute on the device at ``index``, if it cannot."""
        return None

    @abstractmethod
    def prepare(self) -> None:
        """Make this the process's device, and tune the process for it."""

    @abstractmethod
    def release(self) -> None:
        """Give cached memory back. It may be called again, and the device may be used afterwards."""

    @abstractmethod
    def stats(self) -> dict[str, Any]: ...

    @abstractmethod
    def memory(self) -> int:
        """The bytes that this process holds on it."""

    @abstractmethod
    def has(self, dtype: torch.dtype) -> bool: ...

    @abstractmethod
    def is_fast_in(self, dtype: torch.dtype) -> bool:
        """Whether it has hardware for this 16-bit float."""

    def before_backward(self) -> None:  # noqa: B027
        """Called when the optimizer has just freed the gradients, or they are about to be added to."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether this device, or the host that feeds it, ran out."""
        # As text, because some kinds have no class and `torch.compile` wraps the others.
        named = isinstance(error, RuntimeError) and any(each in str(error) for each in self.out_of_memory_phrases)
        return named or isinstance(error, torch.OutOfMemoryError | MemoryError)

    def headroom(self) -> float | None:
        """By what factor the most memory used so far could safely grow, if the device can tell."""
        return None

    def activation_memory(self) -> int:
        """The most bytes that a step has needed beyond what stays between steps, or 0 if the device cannot tell."""
        return 0

    def free_memory(self) -> int | None:
        """The bytes that are left, on a device where running out gets the process killed. Others raise an error."""
        return None

    def mark(self) -> Any:
        """The moment at which the work queued so far has run."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """Blocks until the later mark has passed."""
        return float(end - start)

    def copy_to_host(self, source: Tensor, target: Tensor) -> Callable[[], None]:
        """Start a copy. Any thread may call the result, which blocks until the copy has arrived."""
        target.copy_(source)
        return lambda: None

    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        """A reader for ``scalar`` as it is now, which need not wait for work that is queued after this call."""
        return scalar.detach().clone().item

    def aside(self) -> AbstractContextManager[Any]:
        """A context whose work follows what is queued so far, but does not hold up what is queued later."""
        return nullcontext()

    def seed(self, seed: int) -> None:  # noqa: B027
        """Seed the device's own generator, if it has one besides the CPU's."""

    def rng_state(self) -> Tensor | None:
        """The state of the device's own generator, if it has one besides the CPU's."""
        return None

    def set_rng_state(self, state: Tensor) -> None:
        raise TypeError(f"{self.kind} has no generator of its own.")
