"""This module keeps a script's Trainer or Fabric from writing files during a trial."""

from dataclasses import replace
from typing import Any

from hetero_cli.trials import overlay
from lightning_hetero.lightning import patches

_WRITERS = ("Checkpoint", "SaveConfigCallback", "EarlyStopping", "ProgressBar")


class QuietCallback:
    """This ``Callback`` mixin redirects a rank's writes to the trial's ``folder``."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        # A Ray worker has not run the script, and may be on another machine.
        overlay.protect(self._folder)
        trainer.callbacks = _without_writers(trainer.callbacks)

    def on_fit_start(self, *_: Any) -> None:
        overlay.protect(self._folder).redirects_new_files = True

    def on_exception(self, trainer: Any, *_: Any) -> None:
        if getattr(trainer.strategy, "has_driver", False):
            overlay.protect(self._folder).remove()


def trainer_arguments(
    given: dict[str, Any], trainer: Any, trial: dict[str, Any], mixin: type, arguments: tuple[Any, ...]
) -> dict[str, Any]:
    """Return the Trainer arguments that a trial overrides. They add a callback of ``mixin`` with ``arguments``."""
    strategy = given.get("strategy", "auto")
    if isinstance(strategy, str):
        strategy = patches.our_classes(trainer).HeteroStrategy()
    if strategy.cluster and not trial["is_on_ray"] and not trial.get("is_reference"):
        raise ValueError("The script names a Ray cluster, so pass its --address to this command too.")
    strategy.cluster = strategy.cluster if trial["is_on_ray"] else None
    drop_per_rank_limits(strategy)
    callbacks = given.get("callbacks") or []
    callback = type(mixin.__name__, (mixin, patches.module(trainer, "callbacks").Callback), {})(*arguments)
    return {
        "strategy": strategy,
        "callbacks": [*_without_writers(callbacks if isinstance(callbacks, list) else [callbacks]), callback],
        "logger": dummy_logger(trainer, trial["folder"]),
        "default_root_dir": trial["folder"],
        "num_sanity_val_steps": 0,
        **dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary", "barebones"], False),
    }


def drop_per_rank_limits(strategy: Any) -> None:
    """Replace the script's limits for each rank, which would not fit another set of devices."""
    caps, limits = strategy.settings.max_batch_size, strategy.settings.max_memory
    strategy.settings = replace(
        strategy.settings,
        max_batch_size=min(filter(None, caps), default=None) if isinstance(caps, tuple) else caps,
        max_memory=None if isinstance(limits, tuple) else limits,
    )


def dummy_logger(owner: object, folder: str) -> Any:
    dummy = patches.module(owner, "loggers.logger").DummyLogger
    return type("DummyLogger", (dummy,), dict.fromkeys(["log_dir", "save_dir", "root_dir"], folder))()


def _without_writers(callbacks: list[Any]) -> list[Any]:
    return [each for each in callbacks if not any(kind.__name__ in _WRITERS for kind in type(each).__mro__)]
