"""An asynchronous device that is not the CPU. It refuses mixed devices, NumPy and Gloo.

`install` makes it present in this process, for good. The package's own MPS class drives it, or its CUDA class: see
`drive_as`. As MPS it also refuses float64, the loss scaler's kernels and the bridge's thread.
"""

import platform
import threading
import time
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from lightning_hetero.devices import KINDS
from lightning_hetero.devices.cuda import Cuda
from lightning_hetero.devices.mps import Mps
from support.standin_streams import Streams
from support.standin_tensors import KIND, Factories, is_pinned, pin

_kept = []


class AsMps(Mps):
    @classmethod
    def count(cls):
        return 1


class AsCuda(Cuda):
    backends, team_backend = ("bridge",), None

    @classmethod
    def count(cls):
        return 1

    @classmethod
    def why_unusable(cls, index):
        return None

    def is_fast_in(self, dtype):
        return True


class Api(Streams, _DummyBackendModule):
    """The parts of `torch.mps` and `torch.cuda` that the package uses. It is `torch.standin`."""

    def __init__(self):
        super().__init__()
        self._generator = torch.Generator()
        self._allocated = self._reserved = self._peak = self.capacity = 0
        self.memory_fraction = self.backward_error = None

    def __reduce__(self):
        # cloudpickle takes it for a submodule of torch, and sends it with any function that names both.
        return Api, ()

    @property
    def is_mps(self):
        return KINDS[KIND] is AsMps

    def check_operation(self, func):
        if func.namespace == "c10d":
            raise RuntimeError(f"No backend type associated with device type {KIND}")
        if self.is_mps:
            assert threading.current_thread().name != "hetero-bridge", "MPS cannot be driven from a second thread."
            if func.__name__.startswith("_amp"):
                raise NotImplementedError(f"{func} is not implemented for this device.")

    def check_dtype(self, dtype):
        if self.is_mps and dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a tensor to float64, which this device does not support.")

    def set_device(self, device):
        pass

    def device(self, device):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def allocate(self, storage, size):
        """Count ``size`` bytes for as long as ``storage`` lives. Queued work does not keep it alive."""
        if self._allocated + size > self.capacity:
            kind, name = (RuntimeError, "MPS backend") if self.is_mps else (torch.OutOfMemoryError, "CUDA")
            message = f"{name} out of memory. Tried to allocate {size} bytes."
            if torch._C._current_graph_task_id() == -1:
                raise kind(message)
            self.backward_error = kind(message)
        self._count(size)
        weakref.finalize(storage, self._count, -size)

    def _count(self, size):
        self._allocated += size
        self._reserved, self._peak = max(self._reserved, self._allocated), max(self._peak, self._allocated)

    def empty_cache(self):
        self._reserved = self._allocated

    def reset_peak_memory_stats(self, device=None):
        self._peak = self._allocated

    def memory_allocated(self, device=None):
        return self._allocated

    def max_memory_allocated(self, device=None):
        return self._peak

    def memory_reserved(self, device=None):
        return self._reserved

    def mem_get_info(self, device=None):
        return max(self.capacity - self._reserved, 0), self.capacity

    def memory_stats(self, device=None):
        return {"allocated_bytes.all.current": self._allocated, "allocated_bytes.all.peak": self._peak}

    current_allocated_memory, driver_allocated_memory = memory_allocated, memory_reserved

    def recommended_max_memory(self):
        return self.capacity

    def set_per_process_memory_fraction(self, fraction, device=None):
        self.memory_fraction = fraction

    def get_per_process_memory_fraction(self, device=None):
        return self.memory_fraction or 1.0

    def manual_seed_all(self, seed):
        self._generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, state, device=None):
        self._generator.set_state(state)

    def fork_generator(self):
        """Make a generator for one operation. As on a GPU, the state moves on at the launch."""
        return torch.Generator().manual_seed(int(torch.randint(1 << 62, (), generator=self._generator)))


def install(as_a_mac, flavour="mps"):
    _setup_privateuseone_for_python_backend(KIND, Api())
    torch.backends.standin = SimpleNamespace(is_macos_or_newer=lambda *_: True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    operators.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    operators.impl("is_pinned", is_pinned, "CPU")
    operators.impl("_pin_memory", lambda tensor, device=None: pin(tensor.clone()), "CPU")
    _kept.extend([everything, operators, Factories().__enter__()])
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    torch.autograd._engine_run_backward = _raising_afterwards(torch.autograd._engine_run_backward)
    drive_as(flavour)
    KINDS["cpu"] = KINDS.pop("cpu")
    if as_a_mac:
        platform.system = lambda: "Darwin"


def drive_as(flavour):
    """Have the class for "mps" or for "cuda" drive the device, and give it its usual 1 GiB. Call it between fits."""
    KINDS[KIND] = {"mps": AsMps, "cuda": AsCuda}[flavour]
    torch.standin.synchronize()
    torch.standin.empty_cache()
    torch.standin.reset_peak_memory_stats()
    torch.standin.capacity, torch.standin.memory_fraction = 1 << 30, None


def spend(device, seconds):
    """Keep ``device`` busy. The stand-in queues that time and returns at once, and a CPU sleeps."""
    if device.type == KIND:
        torch.standin.current_stream().launch(seconds=seconds)
    else:
        time.sleep(seconds)


def _autocast_linear(*tensors):
    dtype = torch.get_autocast_dtype(KIND)
    with torch.autocast(KIND, enabled=False):
        return torch.nn.functional.linear(*(each if each is None else each.to(dtype) for each in tensors))


def _from_data(factory):
    """These two skip Python's dispatch."""

    def make(data, dtype=None, device=None, **options):
        if device is None or torch.device(device).type != KIND:
            return factory(data, dtype=dtype, device=device, **options)
        requires_grad = options.pop("requires_grad", False)
        tensor = factory(data, dtype=dtype, **options).to(device)
        return tensor.requires_grad_() if requires_grad else tensor

    return make


def _raising_afterwards(backward):
    """torch aborts if a backward on a device written in Python raises, so running out of memory waits for its end."""

    def run(*args, **kwargs):
        gradients = backward(*args, **kwargs)
        if torch.standin.backward_error and torch._C._current_graph_task_id() == -1:
            try:
                raise torch.standin.backward_error
            finally:
                torch.standin.backward_error = None
        return gradients

    return run
