"""Making every rank's model the same, and refusing models that cannot be."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_hetero.comm.world import World


def named_parameters(module: nn.Module, optimizers: Iterable[Optimizer]) -> dict[Tensor, str]:
    """The module's parameters, each once, and then any others that an optimizer updates."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    names[parameter] = f"optimizer parameter {len(names)}"
    return names


def named_buffers(module: nn.Module) -> dict[Tensor, str]:
    return {buffer: name for _, name, buffer in persistent_buffers(module)}


def persistent_buffers(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each saved buffer with its owner and name. The others are caches, which may differ between ranks."""
    for prefix, owner in module.named_modules():
        for name, buffer in owner._buffers.items():
            if buffer is not None and name not in owner._non_persistent_buffers_set:
                yield owner, f"{prefix}.{name}" if prefix else name, buffer


def sparse_parameters(module: nn.Module) -> list[Tensor]:
    embeddings = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return [embedding.weight for embedding in embeddings if embedding.sparse]


def copy_from_first(world: World, names: dict[Tensor, str]) -> None:
    """Give every rank rank 0's values of these tensors. Called on all ranks, which all refuse a mismatch."""
    if world.size == 1:
        return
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
    world.copy_from(0, list(names))
