"""The stand-in's tensors, each of which holds a CPU tensor, and the operations that are queued on them.

New memory, on the device or pinned, has every bit set until work writes to it, so a float that is read early is NaN.
"""

from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

KIND = "standin"
aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        torch.standin.check_dtype(held.dtype)
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, device=torch.device(KIND, 0), **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{KIND} {self._waited_for()}"

    def __reduce_ex__(self, protocol):
        return self._waited_for().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self._waited_for().tolist()

    def _waited_for(self):
        torch.standin.current_stream().synchronize()
        return self.held

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class Factories(TorchDispatchMode):
    """Takes the operations that make a tensor on the device, or in pinned memory, from no tensor that is there."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if OnDevice in types or getattr(kwargs.get("device"), "type", None) == KIND:
            return _dispatch(func, args, kwargs)
        if kwargs.get("pin_memory"):
            tensor = func(*args, **kwargs | {"pin_memory": False})
            return pin(_poisoned(tensor) if func.overloadpacket in _EMPTY else tensor)
        return func(*args, **kwargs)


def pin(tensor):
    tensor.untyped_storage().is_pinned_for_standin = True
    return tensor


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "is_pinned_for_standin")


def _dispatch(func, args, kwargs):
    torch.standin.check_operation(func)
    if key := _decomposition(func):
        with Factories():
            return func._op_dk(key, *args, **kwargs)
    if func is aten._to_copy.default and (kwargs.get("device") or args[0].device).type != args[0].device.type:
        return _move(*args, **kwargs)
    if func is aten.copy_.default and args[0].device != args[1].device:
        return _copy(*args, **kwargs)
    if func not in _INDEXING and any(each.is_cpu and each.ndim for each in _tensors([*args, *kwargs.values()])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {KIND}:0 and cpu!")
    if torch.Tag.inplace_view in func.tags:
        with _on_the_host():
            # Queued work keeps the old shape.
            args[0].held = func(args[0].held.detach(), *_map(_held, args[1:]), **kwargs)
        return return_and_correct_aliasing(func, args, kwargs, args[0])
    if func.is_view or func.overloadpacket in _UNDECLARED_VIEWS:
        return _view(func, args, kwargs)
    return _compute(func, args, kwargs)


@cache
def _decomposition(func):
    """The dispatch key of a kernel that only calls other operations, if this one is to be run that way."""
    keys = [DispatchKey.CompositeImplicitAutograd]  # Under inference mode, these arrive whole.
    # Queued work may run on any thread, so a draw must end in an operation that can be given its own generator.
    if func is aten.native_dropout.default:
        return DispatchKey.CPU
    if torch.Tag.nondeterministic_seeded in func.tags and not _takes_generator(func):
        keys.append(DispatchKey.CompositeExplicitAutograd)
    return next((key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)), None)


@cache
def _takes_generator(func):
    return any(each.name == "generator" and each.kwarg_only for each in func._schema.arguments)


def _move(source, *, dtype=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(getattr(source, "held", source), dtype=dtype, memory_format=memory_format)
    if source.is_cpu:
        return _copy(_allocate(_poisoned(target)), source, non_blocking)
    return _copy(pin(_poisoned(target)) if non_blocking else target, source, non_blocking)


def _copy(target, source, non_blocking=False):
    """Copy between the host and the device. As under CUDA, only pinned memory is touched after the call returns."""
    with _on_the_host():
        pinned = is_pinned(source if source.is_cpu else target)
        into = target.data if target.is_cpu else target.held
        out_of = (source.data if source.is_cpu and pinned else _held(source)).expand_as(into)
    _launch(lambda: into.copy_(out_of))
    if not non_blocking or (target.is_cpu and not pinned):
        torch.standin.current_stream().synchronize()
    return target


def _view(func, args, kwargs):
    def share_storage(held):
        torch._functionalize_unsafe_set(view := OnDevice(held), args[0])
        return view

    with _on_the_host():
        output = func(*_map(_held, args), **kwargs)
    # A view of a normal tensor stays normal under inference mode.
    with torch.inference_mode(args[0].is_inference()), torch.no_grad():
        return _map(share_storage, output)


def _compute(func, args, kwargs):
    """Queue an operation. A trial on zeros tells the shapes of its results, which are needed at once."""
    given = {}

    def call(convert, **options):
        return func(*_map(convert, inner_args), **{name: _map(convert, each) for name, each in inner.items()} | options)

    def unwrap(tensor):
        given[id(held := _held(tensor))] = tensor
        return held

    def zeros(held):
        blank = torch.empty_strided(held.shape, held.stride(), dtype=held.dtype).zero_()
        blanks[id(blank)] = blank, given[id(held)]
        return blank

    blanks, seeded = {}, _takes_generator(func)
    with _on_the_host():
        inner_args, inner = _map(unwrap, args), {name: _map(unwrap, each) for name, each in kwargs.items()}
        inner |= {"device": torch.device("cpu")} if "device" in inner else {}
        inner |= {"generator": torch.standin.fork_generator()} if seeded else {}
        try:
            is_queued = not _depends_on_values(func, args)
            output = is_queued and call(zeros, **{"generator": torch.Generator()} if seeded else {})
        except (RuntimeError, IndexError):
            is_queued = False
        if not is_queued:
            torch.standin.current_stream().synchronize()
            output = func(*inner_args, **inner)
    known = {key: tensor for key, (_, tensor) in blanks.items()} | given
    results = _tensors([output])
    new = {index: each for index, each in enumerate(results) if id(each) not in known}
    wrapped = _map(lambda each: known[id(each)] if id(each) in known else _allocate(each), output)

    def work():
        computed = _tensors([func(*inner_args, **inner)])
        for index, each in new.items():
            assert each.shape == computed[index].shape, f"The shape of {func} depends on values."
            each.copy_(computed[index])

    if is_queued:
        _map(_poisoned, list(new.values()))
        if func.overloadpacket not in _EMPTY:
            _launch(work)
    return wrapped


def _depends_on_values(func, args):
    if func is aten.index.Tensor:
        return any(each.dtype in (torch.bool, torch.uint8) for each in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags


def _launch(work):
    torch.standin.current_stream().launch(_on_the_host()(work))


def _allocate(held):
    tensor = OnDevice(held)
    with _on_the_host():
        torch.standin.allocate(tensor.untyped_storage(), held.untyped_storage().nbytes())
    return tensor


def _poisoned(tensor):
    with _on_the_host():
        tensor.untyped_storage().fill_(0xFF)
    return tensor


def _held(tensor):
    """What work reads in place of ``tensor``. The host's values are taken at the launch."""
    return tensor.held if isinstance(tensor, OnDevice) else tensor.clone()


@contextmanager
def _on_the_host():
    """Hide the held tensors from the modes, the autocast and the autograd of whichever code is running."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._InferenceMode(True),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
    ):
        yield


def _map(convert, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(convert, each) for each in value])
    return convert(value) if isinstance(value, Tensor) else value


def _tensors(values):
    found = []
    _map(found.append, values)
    return found
