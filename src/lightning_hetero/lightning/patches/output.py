"""These functions read a fit's logged rows, printed text and progress, and replay them on another rank."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_hetero.lightning.patches.state import Trainer, batches_done, module
from lightning_hetero.lightning.patches.wrapping import wrapped


@contextmanager
def intercept_output(
    trainer: Trainer, on_row: Callable[[int, dict[str, Any], int | None], None], on_text: Callable[[str], None]
) -> Iterator[None]:
    """Pass on the loggers' rows, each with its logger's index, and what ``self.print`` prints.

    Lightning drops both on a process that is not rank 0, before any hook sees them.
    """

    def log_metrics(original: Callable[..., None], logger: Any, metrics: Any, step: int | None = None) -> None:
        numbers = [number for number, each in enumerate(trainer.loggers) if each is logger]
        on_row(numbers[0], metrics, step) if numbers else original(logger, metrics, step)

    def show(_: Any, model: Any, *args: Any, sep: str = " ", end: str = "\n", **options: Any) -> None:
        print(*args, sep=sep, end=end, file=(text := io.StringIO()))
        on_text(text.getvalue().removesuffix("\n"))

    with ExitStack() as stack:
        for kind in set(map(type, trainer.loggers)):
            stack.enter_context(wrapped(kind, "log_metrics", log_metrics))
        stack.enter_context(wrapped(module(trainer, "core").LightningModule, "print", show))
        yield


def progress(trainer: Trainer) -> tuple[int, dict[str, Any]]:
    """Return the index of the latest training batch, and the values that the progress bar shows."""
    return batches_done(trainer) - 1, trainer._logger_connector._progress_bar_metrics


def draw_progress(trainer: Trainer, batch_idx: int, metrics: dict[str, Any]) -> None:
    """Move the progress bar to another rank's `progress`."""
    if (bar := trainer.progress_bar_callback) is None:
        return
    connector = trainer._logger_connector
    # Make the bar show the sender's metrics instead of this rank's stale ones.
    with wrapped(type(connector), "progress_bar_metrics", lambda *_: metrics):
        rate = getattr(bar, "refresh_rate", 1) or 1
        shown = (batch_idx + 1) // rate * rate - 1
        stock: Any = next(
            each for each in type(bar).__mro__ if each.__module__.startswith(module(trainer, "callbacks").__name__)
        )
        stock.on_train_batch_end(bar, trainer, trainer.lightning_module, None, None, shown)
