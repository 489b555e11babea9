"""Reaching ``self.log``, and what it has stored."""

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
    """Send ``self.log`` calls to ``handle(hook, name, value, batch_size, options)``, and pass reads of
    ``callback_metrics`` through ``read_back``.
    """
    results_module = module(trainer, "trainer.connectors.logger_connector.result")

    def log(stock: Callable[..., None], results: Any, hook: str, name: str, value: Any, **kwargs: Any) -> None:
        if (
            results is not current_results(trainer)
            or kwargs.get("sync_dist_group") is not None
            or "sync_dist_fn" not in kwargs
        ):
            return stock(results, hook, name, value, **kwargs)
        options = {key: kwargs[key] for key in _LOG_OPTIONS}
        # Lightning's own check of the arguments, which also gives the reduction one spelling.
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

    def read(stock: Callable[[Trainer], Any], owner: Trainer) -> Any:
        return read_back(partial(stock, owner)) if owner is trainer else stock(owner)

    def move(stock: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning copies a logged value's whole record at every call, which is a tenth of a short step."""
        device = vars(metric)["value"].device if metric.is_tensor else None
        return metric if args == (device,) and not kwargs else stock(metric, *args, **kwargs)

    with (
        wrapped(results_module._ResultMetric, "to", move),
        wrapped(results_module._ResultCollection, "log", torch.compiler.disable(log)),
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
    """Where Lightning keeps what the running loop has logged."""
    # Lightning's own way compares several strings.
    return (
        trainer.fit_loop.epoch_loop._results
        if getattr(trainer.state.stage, "name", "") == "TRAINING"
        else trainer._results
    )


def write_log(results: Any, hook: str, name: str, value: Any, batch_size: int, options: dict[str, Any]) -> None:
    """Log a value that needs no further syncing."""
    arguments = {key: options[key] for key in (*_LOG_OPTIONS, "reduce_fx")} | {"sync_dist": True}
    results.log(hook, name, value, batch_size=batch_size, **arguments)


def forget_log(results: Any, hook: str, name: str) -> None:
    results.pop(f"{hook}.{name}", None)


def known_metrics(trainer: Trainer) -> dict[str, Any]:
    """``callback_metrics`` as last read, which involves no other rank."""
    return dict(trainer._logger_connector._callback_metrics)
