"""These functions intercept ``self.log``, and read and write the values that it has stored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

from lightning_hetero.lightning.patches.state import Trainer, module
from lightning_hetero.lightning.patches.wrapping import wrapped

LogHandler = Callable[[str, str, Any, int | None, dict[str, Any]], None]


@contextmanager
def intercept_logging(
    trainer: Trainer, handle: LogHandler, read_back: Callable[[Callable[[], Any]], Any]
) -> Iterator[None]:
    """Send ``self.log`` calls to ``handle``, and pass reads of ``callback_metrics`` through ``read_back``.

    The arguments of ``handle`` are the hook, the name, the value, the batch size and the options.
    """
    results_module = module(trainer, "trainer.connectors.logger_connector.result")

    def log(original: Callable[..., None], results: Any, hook: str, name: str, value: Any, **kwargs: Any) -> None:
        if (
            results is not current_results(trainer)
            or kwargs.get("sync_dist_group") is not None
            or "sync_dist_fn" not in kwargs
        ):
            return original(results, hook, name, value, **kwargs)
        options = {key: kwargs[key] for key in _LOG_OPTIONS}
        # `_Metadata` validates the arguments and normalises `reduce_fx`.
        meta = results_module._Metadata(
            hook,
            name,
            on_step=options["on_step"],
            on_epoch=options["on_epoch"],
            reduce_fx=kwargs["reduce_fx"],
        )
        options["rank_zero_only"] = kwargs["rank_zero_only"]
        options.update(reduce_fx=meta.reduce_fx.__name__, double=getattr(value, "dtype", None) == torch.float64)
        if not isinstance(value, Metric):
            options["metric_attribute"] = None
        return handle(hook, name, value, kwargs["batch_size"], options)

    def read(original: Callable[[Trainer], Any], owner: Trainer) -> Any:
        return read_back(partial(original, owner)) if owner is trainer else original(owner)

    def move(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
        device = vars(metric)["value"].device if metric.is_tensor else None
        return metric if args == (device,) and not kwargs else original(metric, *args, **kwargs)

    with (
        # Lightning copies a logged value's whole state at every call, which costs 10% of a short step.
        wrapped(results_module._ResultMetric, "to", move),
        # No hook sees logged values, and Lightning would weight the ranks' unequal slices equally.
        wrapped(results_module._ResultCollection, "log", torch.compiler.disable(log)),
        # Logged values are held until the ranks exchange them, so a read would miss the latest ones.
        wrapped(module(trainer, "trainer").Trainer, "callback_metrics", read),
    ):
        yield


_LOG_OPTIONS = (
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "add_dataloader_idx",
    "metric_attribute",
    "sync_dist",
)


def current_results(trainer: Trainer) -> Any:
    """Return the collection in which Lightning keeps the running loop's logged values."""
    # `trainer._results` is slower, because it compares several strings.
    return (
        trainer.fit_loop.epoch_loop._results
        if getattr(trainer.state.stage, "name", "") == "TRAINING"
        else trainer._results
    )


def write_log(results: Any, hook: str, name: str, value: Any, batch_size: int, options: dict[str, Any]) -> None:
    """Store a logged value that needs no further reduction across ranks."""
    arguments = {key: options[key] for key in (*_LOG_OPTIONS, "reduce_fx")} | {"sync_dist": True}
    results.log(hook, name, value, batch_size=batch_size, **arguments)


def log_step(trainer: Trainer, results: Any, step: int) -> None:
    """Send the loggers the latest per-step values in ``results``, as those of an earlier ``step``."""
    loop = trainer.fit_loop.epoch_loop
    now, loop._batches_that_stepped = loop._batches_that_stepped, step
    try:
        trainer._logger_connector.log_metrics(results.metrics(True)["log"])
    finally:
        loop._batches_that_stepped = now


def show_step_values(trainer: Trainer, results: Any) -> None:
    """Put the latest per-step values in ``callback_metrics``, as Lightning does at the end of a batch."""
    trainer._logger_connector._callback_metrics.update(results.metrics(True)["callback"])


def forget_log(results: Any, hook: str, name: str) -> None:
    results.pop(f"{hook}.{name}", None)


def known_metrics(trainer: Trainer) -> dict[str, Any]:
    """Return ``callback_metrics`` as they were last read, without a collective."""
    return dict(trainer._logger_connector._callback_metrics)
