"""A device that is not the CPU, and refuses what MPS refuses: float64, mixed devices, NumPy and Gloo.

`install` makes it present in this process, for good. It is driven by the package's own MPS class.
"""

import platform
import threading
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from lightning_hetero.devices import KINDS
from lightning_hetero.devices.mps import Mps

KIND = "standin"
aten = torch.ops.aten
_CROSSING = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
_kept = []


class Api(_DummyBackendModule):
    """The part of `torch.mps` that the package uses."""

    def __init__(self):
        self.generator = torch.Generator()
        self.emptied = 0

    def synchronize(self):
        pass

    def set_per_process_memory_fraction(self, fraction):
        self.fraction = fraction

    def empty_cache(self):
        self.emptied += 1

    def current_allocated_memory(self):
        return 123

    driver_allocated_memory = current_allocated_memory

    def recommended_max_memory(self):
        return 1 << 30

    def manual_seed_all(self, seed):
        # As a real GPU's, it draws other numbers than the CPU does from one seed.
        self.generator.manual_seed(seed ^ 1)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a tensor to float64, which this device does not support.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=torch.device(KIND, 0), **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{KIND} {self.held}"

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if OnDevice in types or getattr(kwargs.get("device"), "type", None) == KIND:
            return _run(func, args, kwargs)
        return func(*args, **kwargs)


def _run(func, args, kwargs):
    assert threading.current_thread().name != "hetero-bridge", "MPS cannot be driven from a second thread."
    if func.namespace == "c10d":
        raise RuntimeError(f"No backend type associated with device type {KIND}")
    if str(func).startswith("aten._amp"):
        raise NotImplementedError(f"{func} is not implemented for this device.")
    # Under inference mode, composite operations arrive whole.
    if func in (aten.to.device, aten.to.dtype, aten.to.dtype_layout, aten.to.other):
        with _Factories():
            return func.decompose(*args, **kwargs)
    strangers = [each for each in tree_leaves((args, kwargs)) if type(each) is torch.Tensor and each.ndim]
    if strangers and func not in _CROSSING and func is not aten._to_copy.default:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {KIND}:0 and cpu!")
    leaving = getattr(kwargs.get("device"), "type", KIND) != KIND
    inner_args, inner = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    if "device" in inner:
        inner["device"] = torch.device("cpu")
    # A view of a normal tensor stays normal under inference mode.
    inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(inference), torch.no_grad():
        if torch.Tag.nondeterministic_seeded in func.tags:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(torch.standin.generator.get_state())
                output = func(*inner_args, **inner)
                torch.standin.generator.set_state(torch.get_rng_state())
        else:
            output = func(*inner_args, **inner)
        if leaving or (func is aten.copy_.default and not isinstance(args[0], OnDevice)):
            return output
        output = tree_map_only(torch.Tensor, OnDevice, output)
    if func is aten.set_.source_Storage or not any(isinstance(each, OnDevice) for each in tree_leaves(args)):
        return output
    return return_and_correct_aliasing(func, args, kwargs, output)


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


class StandIn(Mps):
    @classmethod
    def count(cls):
        return 1


def install(as_a_mac):
    _setup_privateuseone_for_python_backend(KIND, Api())
    torch.backends.standin = SimpleNamespace(is_macos_or_newer=lambda *_: True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    operators.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    _kept.extend([everything, operators, _Factories().__enter__()])
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    KINDS[KIND] = StandIn
    if as_a_mac:
        platform.system = lambda: "Darwin"
