"""Runs a step's forward pass in several calls, as micro-batches or as whole loader batches, with one backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_hetero.base.reachable import ReachableState, savepoint
from lightning_hetero.base.state import Rollback, chain_rollbacks
from lightning_hetero.base.tensor_savepoints import save_small_tensors, save_tensors
from lightning_hetero.devices import Device, rng

T = TypeVar("T")


def save_state(reachable: ReachableState, with_large: bool) -> Rollback:
    """Return a rollback for all that a forward pass may change, which excludes the parameters."""
    large = [each for each in reachable.large if with_large and not isinstance(each, nn.Parameter)]
    return chain_rollbacks(
        savepoint(reachable.holders),
        save_small_tensors(reachable.small),
        save_tensors(large, on_host=True),
        reachable.generators_savepoint(),
    )


def call_each(
    function: Callable[[Any], T], pieces: Sequence[Any], rollback: Rollback, device: Device, recomputes: bool
) -> list[T]:
    """Call ``function`` on each piece from the same state, so that the model changes as it does in one call.

    Args:
        recomputes: Whether to keep no activations, and to compute each piece's again during the backward pass.
    """
    generators, seed = rng.capture(), rng.derive_seed(torch.initial_seed())

    def call(number: int, piece: Any) -> T:
        rollback()
        rng.restore(generators)
        torch.default_generator.manual_seed(own := rng.derive_seed(seed, number))
        device.seed(own)
        # The function may change its piece in place, and gets it again for the backward pass.
        return function(tree_map(lambda each: each.clone() if isinstance(each, Tensor) else each, piece))

    run = partial(checkpoint, call, use_reentrant=False, preserve_rng_state=False) if recomputes else call
    with set_checkpoint_early_stop(False):
        return [run(number, piece) for number, piece in enumerate(pieces)]


def interleaved(inputs: Any, count: int) -> list[Any]:
    """Divide a batch into micro-batches of every ``count``-th row.

    Halves would hide from the `ReplayProbe` that a model's samples depend on each other.
    """
    return [tree_map(lambda each, start=start: each[start::count], inputs) for start in range(count)]


def joined(outputs: Sequence[Any], size: int) -> Any:
    """Return the output for a batch of ``size`` rows, given the outputs for its `interleaved` micro-batches."""
    rows = [torch.arange(start, size, len(outputs), device="cpu") for start in range(len(outputs))]

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        if [each.shape[:1] for each in parts] != [each.shape for each in rows]:
            raise MemoryError(
                "A rank is out of memory, and cannot run micro-batches, because an output of the model does not have "
                "a row for each sample. Lower batch_size."
            )
        return torch.cat(parts).index_select(0, torch.cat(rows).argsort().to(parts[0].device))

    return tree_map(join, *outputs)
