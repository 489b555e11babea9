"""Making every rank's model the same, and refusing models that cannot be."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_hetero.comm.world import OnValue, World

_WORDS = {1: torch.uint8, 2: torch.int16}


def named_parameters(module: nn.Module, optimizers: Iterable[Optimizer]) -> dict[Tensor, str]:
    """The module's parameters, each once, and then any others that an optimizer updates."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    names[parameter] = f"optimizer parameter {len(names)}"
    return names


def parameter_ids(module: nn.Module, optimizers: Iterable[Optimizer]) -> list[int]:
    """It changes whenever `named_parameters` would, and takes a fraction of the time."""
    ids = [id(each) for layer in _layers(module) for each in layer._parameters.values()]
    return ids + [id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def _layers(module: nn.Module) -> list[nn.Module]:
    """``module.modules()`` builds every name on its way."""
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
    """Each saved buffer with its owner and name. The others are caches, which may differ between ranks."""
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


def copy_from_first(world: World, names: dict[Tensor, str], on_value: OnValue | None = None) -> None:
    """Give every rank rank 0's values of these tensors. Called on all ranks, which all refuse a mismatch."""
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


def copy_unsaved_buffers(world: World, module: nn.Module) -> None:
    """Give every rank rank 0's non-persistent buffers, but for caches whose shapes differ. Called on all ranks."""
    skipped = _ignored(module) | set(named_buffers(module).values())
    own = {name: buffer for name, buffer in module.named_buffers() if name not in skipped and not buffer.is_sparse}
    kinds = {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in own.items()}
    everyone = world.channel.exchange("comparing models", kinds)
    world.copy_from(0, [own[name] for name, kind in everyone[0].items() if all(e.get(name) == kind for e in everyone)])


def checksums(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    """Sums of each tensor's bits as integers, which come out the same on any device."""
    sums = []
    for tensor in tensors:
        dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()
        flat = dense.resolve_conj().contiguous().as_strided((dense.numel(),), (1,))
        words = flat.view(_WORDS.get(tensor.dtype.itemsize, torch.int32))
        # Changes of opposite sign could cancel in one sum.
        sums.append(torch.stack([words.sum(dtype=torch.int32), words[::3].sum(dtype=torch.int32)]))
    return [tuple(each.tolist()) for each in sums]
