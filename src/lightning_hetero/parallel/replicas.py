"""Functions that make every rank's model the same, and reject models that differ in structure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_hetero.base import attributes
from lightning_hetero.base.fingerprint import is_readable
from lightning_hetero.comm.world import OnValue, World

_WORD_DTYPES = {1: torch.uint8, 2: torch.int16}
_MAX_STACKED_BYTES = 8 << 10
_SEEN_MODULES: WeakSet[nn.Module] = WeakSet()
"""These modules have been in a run. The set is global because a script may have several Trainers."""


def named_parameters(module: nn.Module, optimizers: Iterable[Optimizer]) -> dict[Tensor, str]:
    """Return the name of each of the module's parameters, and then of any other that an optimizer updates."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    names[parameter] = f"optimizer parameter {len(names)}"
    return names


def parameters(module: nn.Module) -> list[Tensor]:
    """Return the module's parameters, perhaps with repeats. Unlike torch's, this awaits no weights in flight."""
    return [each for layer in _layers(module) for each in layer._parameters.values() if each is not None]


def parameter_ids(module: nn.Module, optimizers: Iterable[Optimizer]) -> list[int]:
    """Return a list that changes whenever `named_parameters` would, in a fraction of the time."""
    ids = list(map(id, parameters(module)))
    return ids + [id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def _layers(module: nn.Module) -> list[nn.Module]:
    """Return all submodules, faster than ``module.modules()``, which builds every name on its way."""
    layers, seen = [module], {id(module), id(None)}
    for layer in layers:
        for child in layer._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                layers.append(child)  # type: ignore[arg-type]
    return layers


def named_buffers(module: nn.Module) -> dict[Tensor, str]:
    return {buffer: name for _, name, buffer in persistent_buffers(module)}


def persistent_buffers(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield the owner, name and tensor of each persistent buffer. Others are caches, which may differ between ranks."""
    if not any(layer._buffers for layer in _layers(module)):
        return
    ignored = _ignored(module)
    for prefix, owner in module.named_modules():
        for name, buffer in owner._buffers.items():
            path = f"{prefix}.{name}" if prefix else name
            if buffer is not None and name not in owner._non_persistent_buffers_set and path not in ignored:
                yield owner, path, buffer


def refuse_ignored_parameters(module: nn.Module) -> None:
    if names := sorted(_ignored(module) & dict(module.named_parameters()).keys()):
        raise ValueError(
            f"_ddp_params_and_buffers_to_ignore names the parameter {names[0]}, but strategy='hetero' keeps whole "
            "replicas. It honours that list for buffers only."
        )


def _ignored(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def sparse_parameters(module: nn.Module) -> list[Tensor]:
    embeddings = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return [embedding.weight for embedding in embeddings if embedding.sparse]


def copy_from_rank_zero(world: World, names: dict[Tensor, str], on_value: OnValue | None = None) -> None:
    """Block for all ranks, and give them rank 0's values of these tensors. All raise if their models differ."""
    own = [
        f"{name}, not yet initialised" if is_lazy(tensor) else f"{name}, {tensor.dtype} of shape {tuple(tensor.shape)}"
        for tensor, name in names.items()
    ]
    everyone = world.channel.exchange("comparing models", own)
    for rank, theirs in enumerate(everyone):
        for first, other in zip_longest(everyone[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise ValueError(
                    f"The ranks' models differ: where rank 0 has {first}, rank {rank} has {other}. "
                    "Build the same model on every rank."
                )
    if lazy := [name for tensor, name in names.items() if is_lazy(tensor)]:
        raise ValueError(f"{lazy[0]} is not initialised yet. Run one batch through the model before the Trainer does.")
    world.copy_from(0, list(names), on_value)


def copy_non_persistent_buffers(world: World, module: nn.Module) -> None:
    """Block for all ranks, and give them rank 0's non-persistent buffers, except caches whose shapes differ."""
    skipped = _ignored(module) | set(named_buffers(module).values())
    own = {name: buffer for name, buffer in module.named_buffers() if name not in skipped and not buffer.is_sparse}
    specs = {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in own.items()}
    everyone = world.channel.exchange("comparing models", specs)
    world.copy_from(0, [own[name] for name, spec in everyone[0].items() if all(e.get(name) == spec for e in everyone)])


def copy_plain_arrays(world: World, module: nn.Module) -> None:
    """Copy rank 0's tensors and arrays that are neither parameters nor buffers to every rank.

    All ranks call it, and it blocks until all have. It copies only before a module's first run, since what `setup` or
    a step has stored may be a rank's own.
    """
    registered = set(map(id, chain(module.parameters(), module.buffers())))
    own: dict[Any, Any] = {}
    for path, value, _ in () if module in _SEEN_MODULES or world.size == 1 else attributes.walk([module]):
        is_array = type(value) is np.ndarray and value.dtype.kind in "biufc" and value.flags.c_contiguous
        if is_array and value.flags.writeable:
            value = torch.from_numpy(value)
        if is_readable(value) and id(value) not in registered:
            own[path] = value
    _SEEN_MODULES.add(module)
    specs = {path: (tuple(each.shape), each.dtype, *checksums([each])) for path, each in own.items()}
    first, *others = world.channel.exchange("comparing models", specs)
    matching = [path for path in first if all(each.get(path, ())[:2] == first[path][:2] for each in others)]
    with torch.inference_mode():
        world.copy_from(0, [own[path] for path in matching if any(each[path] != first[path] for each in others)])


def checksums(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    """Return the `bit_sums` of each tensor as Python integers. Small tensors of one shape are summed together."""
    given, alike = list(tensors), defaultdict(list)
    for index, each in enumerate(given):
        is_small = is_readable(each) and each.is_floating_point() and each.nbytes <= _MAX_STACKED_BYTES
        alike[(each.shape, each.dtype, each.device) if is_small else index].append(index)
    with torch.no_grad():
        sums = [
            _row_bit_sums(torch.stack([given[i] for i in group]), len(group))
            if group[1:]
            else _row_bit_sums(given[group[0]], 1)
            for group in alike.values()
        ]
    found = dict(zip(chain(*alike.values()), (tuple(row) for each in sums for row in each.tolist()), strict=True))
    return [found[index] for index in range(len(given))]


def bit_sums(tensor: Tensor) -> Tensor:
    """Return two sums of the tensor's bits, read as integers, which come out the same on any device."""
    return _row_bit_sums(tensor, 1)[0]


def _row_bit_sums(tensor: Tensor, rows: int) -> Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()
    flat = dense.resolve_conj().contiguous().as_strided((dense.numel(),), (1,))
    words = flat.view(_WORD_DTYPES.get(tensor.dtype.itemsize, torch.int32))
    words = words.view(rows, len(words) // rows)
    # Changes of opposite sign could cancel in one sum.
    return torch.stack([words.sum(1, dtype=torch.int32), words[:, ::3].sum(1, dtype=torch.int32)], 1)
