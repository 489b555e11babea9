"""Patches of torchmetrics, which hand its calls to `MetricSync` for the length of a run.

They are on the classes because a metric may be kept anywhere, such as in a global or a closure, or be made during the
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
        # A call's own batch is needed to log the global batch's value.
        wrapped(Metric, "forward", torch.compiler.disable(sync.on_forward)),
        wrapped(Metric, "sync", sync.on_sync),
        # Any change must first be saved, to be rolled back or to keep borrowed samples out.
        wrapped(Metric, "__setattr__", torch.compiler.disable(sync.on_setattr)),
        wrapped(Metric, "reset", sync.on_reset),
        # Each metric has its own `update`, which only a property can stand in front of.
        replaced(MeanMetric, "update", _weighted_update(torch.compiler.disable(sync.weight_of_mean))),
        # torchmetrics gathers tensor by tensor, which hangs on unequal lists.
        wrapped(Metric, "_sync_dist", sync.on_sync_dist),
        # Collections merge metrics whose states are equal after one batch. On a slice of a sample
        # or two, unlike metrics often are.
        wrapped(MetricCollection, "_merge_compute_groups", lambda *_: None),
    ):
        try:
            yield
        finally:
            sync.end_step()


def _weighted_update(weigh: Callable[[MeanMetric, Any], float | None]) -> property:
    """A `MeanMetric` that is given one number a step, such as the loss, weights each slice by its size."""
    stock = MeanMetric.update

    def get(metric: MeanMetric) -> Callable[..., None]:
        if (update := vars(metric).get("update")) is None:
            return partial(stock, metric)

        def weighted(value: Any, weight: Any = None) -> None:
            if weight is None and not getattr(value, "ndim", 0):
                weight = weigh(metric, value)
            # Older releases take no None.
            update(value, *([] if weight is None else [weight]))

        return weighted

    return property(get, lambda metric, update: vars(metric).update(update=update))
