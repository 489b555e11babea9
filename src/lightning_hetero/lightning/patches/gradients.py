"""These patches clip and unscale gradients that are divided between the ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.lightning.patches.wrapping import wrapped
from lightning_hetero.parallel.sharding.gradients import OwnedGradients


@contextmanager
def intercept_gradients(plugin: Any, gradients: OwnedGradients) -> Iterator[None]:
    """Clip and unscale sharded ``gradients``. The Trainer makes the plugin, so it cannot be subclassed."""

    def by_value(original: Callable[..., None], plugin: Any, optimizer: Optimizer, clip_val: float) -> None:
        gradients.clip_by_value(lambda local: original(plugin, local, clip_val), optimizer)

    def by_norm(original: Callable[..., None], plugin: Any, optimizer: Optimizer, clip_val: float) -> None:
        gradients.clip_by_norm(lambda whole: original(plugin, whole, clip_val), optimizer, clip_val)

    def unscale(
        original: Callable[..., Any], scaler: Any, optimizer: Optimizer, factor: Tensor, found_inf: Tensor, fp16: bool
    ) -> Any:
        return gradients.unscale(lambda local: original(scaler, local, factor, found_inf, fp16), optimizer, found_inf)

    with ExitStack() as stack:
        stack.enter_context(wrapped(type(plugin), "clip_grad_by_value", by_value))
        stack.enter_context(wrapped(type(plugin), "clip_grad_by_norm", by_norm))
        if (scaler := getattr(plugin, "scaler", None)) is not None:
            # Every rank must skip a step in which any rank's gradients overflow.
            stack.enter_context(wrapped(type(scaler), "_unscale_grads_", unscale))
        yield
