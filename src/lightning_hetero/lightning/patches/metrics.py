"""These patches pass the calls of torchmetrics to `MetricSync` for the length of a run.

Classes are patched because a metric may be kept anywhere, such as in a global or a closure, or be made during the
run, and torchmetrics has no global hook. A metric that was missed would give a wrong number with no error.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_hetero.lightning.patches.wrapping import replaced, wrapped
from lightning_hetero.metrics.sync import MetricSync


@contextmanager
def intercept_metrics(sync: MetricSync) -> Iterator[None]:
    with (
        # Logging the global batch's value needs the state of this call's batch, which `forward` does not keep.
        wrapped(Metric, "forward", torch.compiler.disable(sync.on_forward)),
        # Inside `forward`, this is where the state holds that batch alone.
        wrapped(Metric, "sync", sync.on_sync),
        # The state must be saved before any change, for a rollback or to keep borrowed samples out.
        wrapped(Metric, "__setattr__", torch.compiler.disable(sync.on_setattr)),
        # A reset clears list states in place, so they must be saved first. It also ends the metric's epoch.
        wrapped(Metric, "reset", sync.on_reset),
        # Unequal slices would count equally. Each instance sets its own `update`, so only a property can override it.
        replaced(MeanMetric, "update", _weighted_update(torch.compiler.disable(sync.weight_of_mean))),
        # torchmetrics gathers tensor by tensor, which hangs on unequal lists.
        wrapped(Metric, "_sync_dist", sync.on_sync_dist),
        # A collection merges metrics whose states match after one batch, as unrelated ones often do on a tiny slice.
        wrapped(MetricCollection, "_merge_compute_groups", lambda *_: None),
    ):
        try:
            yield
        finally:
            sync.end_step()


def _weighted_update(weigh: Callable[[MeanMetric, Any], float | None]) -> property:
    """Return an ``update`` property that weights a scalar, such as the loss, by the size of its slice."""
    original = MeanMetric.update

    def get(metric: MeanMetric) -> Callable[..., None]:
        if (update := vars(metric).get("update")) is None:
            return partial(original, metric)

        def weighted(value: Any, weight: Any = None) -> None:
            if weight is None and not getattr(value, "ndim", 0):
                weight = weigh(metric, value)
            # Older releases of torchmetrics do not accept None as a weight.
            update(value, *([] if weight is None else [weight]))

        return weighted

    return property(get, lambda metric, update: vars(metric).update(update=update))
