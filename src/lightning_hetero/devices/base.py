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
    """A rank's device. The defaults suit a synchronous device, which has finished its work when a call returns."""

    backends: ClassVar[tuple[str, ...]] = ("bridge",)
    """The communication backends that can carry this device's tensors."""
    team_backend: ClassVar[str | None] = None
    """A faster backend for use between devices of this kind on one node."""
    out_of_memory_phrases: ClassVar[tuple[str, ...]] = ("DefaultCPUAllocator",)
    relative_speed: ClassVar[float] = 1.0
    """A guess at the device's speed relative to a CUDA GPU. It is used only until the device has been timed."""
    pins_memory: ClassVar[bool] = False
    has_scaler_kernels: ClassVar[bool] = True
    """Whether torch's ``GradScaler`` runs on this device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.kind = device, device.type

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """Return the number of devices of this kind, without initialising any of them."""

    @classmethod
    def why_unusable(cls, index: int) -> str | None:
        """Return the reason why torch cannot compute on the device at ``index``, or ``None`` if it can."""
        return None

    @abstractmethod
    def prepare(self) -> None:
        """Make this the process's device, and tune the process for it."""

    @abstractmethod
    def release(self) -> None:
        """Free cached memory. This may be called repeatedly, and the device stays usable."""

    @abstractmethod
    def stats(self) -> dict[str, Any]: ...

    @abstractmethod
    def memory(self) -> int:
        """Return the bytes that this process holds on the device."""

    @abstractmethod
    def allocated_memory(self) -> int:
        """Return the bytes that this process uses on the device, without those that its allocator could reuse."""

    @abstractmethod
    def available_memory(self, sharers: int = 1) -> int:
        """Return the bytes that this process could still allocate, if ``sharers`` processes divide what is free."""

    def memory_limit(self, limit: int) -> AbstractContextManager[None]:
        """Return a context in which allocations beyond ``limit`` bytes fail, on a device that can enforce that."""
        return nullcontext()

    @abstractmethod
    def has(self, dtype: torch.dtype) -> bool:
        """Return whether the device can compute in ``dtype``."""

    @abstractmethod
    def is_fast_in(self, dtype: torch.dtype) -> bool:
        """Return whether the device has hardware support for the 16-bit float ``dtype``."""

    def before_backward(self) -> None:  # noqa: B027
        """Prepare for a backward pass. The last step's gradients have just been freed, or are about to be added to."""

    def after_freeing(self, size: int) -> None:  # noqa: B027
        """Note that ``size`` bytes of gradients have been freed inside backward, to keep the peak of memory low."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Return whether ``error`` says that this device or its host ran out of memory."""
        # The message is matched because some kinds have no exception class, and `torch.compile` wraps the others'.
        named = isinstance(error, RuntimeError) and any(each in str(error) for each in self.out_of_memory_phrases)
        return named or isinstance(error, torch.OutOfMemoryError | MemoryError)

    def headroom(self) -> float | None:
        """Return the factor by which peak memory use could safely grow, or ``None`` if the device cannot tell."""
        return None

    def activation_memory(self) -> int:
        """Return the most bytes that a step has needed beyond what stays between steps, or 0 if that is unknown."""
        return 0

    def free_memory(self) -> int | None:
        """Return the free bytes if running out kills the process, or ``None`` on a device that raises an error."""
        return None

    def mark(self) -> Any:
        """Return a marker, for `seconds_between`, of the moment at which the work queued so far has run."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """Return the seconds between two results of `mark`. Block until the device has reached the later one."""
        return float(end - start)

    def copy_to_host(self, source: Tensor, target: Tensor) -> Callable[[], None]:
        """Start a copy, and return a function that blocks until it has finished. Any thread may call that function."""
        target.copy_(source)
        return lambda: None

    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        """Return a function that reads the current value of ``scalar``, and need not wait for work queued later."""
        return scalar.detach().clone().item

    def side_stream(self) -> AbstractContextManager[Any]:
        """Return a side stream's context, whose work follows what is queued so far but does not delay later work."""
        return nullcontext()

    def seed(self, seed: int) -> None:  # noqa: B027
        """Seed the device's own generator, if it has one besides the CPU's."""

    def rng_state(self) -> Tensor | None:
        """Return the state of the device's own generator, or ``None`` if it has none besides the CPU's."""
        return None

    def set_rng_state(self, state: Tensor) -> None:
        raise TypeError(f"{self.kind} has no generator of its own.")
