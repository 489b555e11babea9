"""This module removes from a process the noise that may differ between ranks and one process. None of it is undone."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from lightning_hetero.devices import rng
from lightning_hetero.engine.sandbox import Sandbox


class NoiseRemover:
    """Patches BatchNorm and data loading so that no result depends on the split. `start` turns off torch's draws.

    Args:
        uniform: The constant that replaces a draw between 0 and 1.
    """

    def __init__(self, uniform: float) -> None:
        self._uniform = uniform
        self.on_fetch: Callable[[], None] = lambda: None
        self._sandbox: Sandbox | None = None
        # TF32 keeps only 10 bits of a float32's fraction.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.compiler.set_stance("force_eager")
        for kind in (nn.modules.batchnorm._BatchNorm, nn.SyncBatchNorm):
            setattr(kind, "forward", _normalise_each_sample)  # noqa: B010
        setattr(_MapDatasetFetcher, "fetch", self._seeding(_MapDatasetFetcher.fetch))  # noqa: B010
        setattr(DataLoader, "__init__", _without_workers(DataLoader.__init__))  # noqa: B010

    def start(self) -> None:
        """Turn dropout off, and make torch's other draws constant. Call this once the weights have been drawn."""
        if self._sandbox is None:
            self._sandbox = Sandbox((), self._uniform)
            self._sandbox.__enter__()  # type: ignore[no-untyped-call]

    def end_update(self) -> None:
        if self._sandbox:
            self._sandbox.draws = 0

    def _seeding(self, fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Return a ``fetch`` that gives a sample the same augmentation on any rank."""

        def seeded(read: Callable[[Any], Any], index: Any) -> Any:
            with _disable_current_modes(), rng.PrivateRandomness(rng.derive_seed(index)).in_use():
                return read(index)

        def fetch_seeded(fetcher: Any, indices: Any) -> Any:
            self.on_fetch()
            dataset = fetcher.dataset
            if not fetcher.auto_collation:
                return fetcher.collate_fn(seeded(dataset.__getitem__, indices))
            several = getattr(dataset, "__getitems__", None)
            found = [seeded(lambda index: several([index]) if several else [dataset[index]], each) for each in indices]
            # A dataset may make whole batches itself.
            is_single = all(isinstance(each, list) and len(each) == 1 for each in found)
            return fetcher.collate_fn([each[0] for each in found]) if is_single else fetch(fetcher, indices)

        return fetch_seeded


def _normalise_each_sample(layer: Any, inputs: Tensor) -> Tensor:
    """Stand in for BatchNorm. Its running statistics would not do, since at first they normalise nothing."""
    return nn.functional.group_norm(inputs, 1, layer.weight, layer.bias)


def _without_workers(init: Callable[..., None]) -> Callable[..., None]:
    """A spawned worker would have none of these changes."""

    @wraps(init)
    def init_without_workers(loader: Any, *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        vars(loader).update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)

    return init_without_workers
