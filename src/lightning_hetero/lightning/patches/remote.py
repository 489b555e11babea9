"""These functions let a worker process run a Trainer's call, and let the driver take over what the call changed."""

import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch._dynamo import OptimizedModule

from lightning_hetero.lightning.patches.state import Trainer, module
from lightning_hetero.lightning.patches.wrapping import replaced, wrapped

_COMPILED = ("forward", "training_step", "validation_step", "test_step", "predict_step", "_compiler_ctx")


def run_stage(trainer: Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` through the launcher and Lightning's error handling, as ``fit`` does after its checks."""
    return module(trainer, "trainer.call")._call_and_handle_interrupt(trainer, function, *args, **kwargs)


def abandon(trainer: Trainer) -> None:
    """Tear down a Trainer call that will be retried, without calling the exception hooks."""
    trainer._teardown()


def attach(trainer: Trainer, arguments: Sequence[Any]) -> Any:
    """Attach the model and data module to this Trainer, so no earlier Trainer is pickled. Return the data module."""
    trainer.strategy.connect(trainer.lightning_module)
    trainer._callback_connector._attach_model_logging_functions()
    kind = module(trainer, "core").LightningDataModule
    datamodule = next((each for each in arguments if isinstance(each, kind)), trainer.datamodule)
    if datamodule is not None:
        datamodule.trainer = trainer
    return datamodule


def loop_parts(trainer: Trainer) -> list[Any]:
    """Return the Trainer, connectors and loops that hold its counters and metrics."""
    loop = module(trainer, "loops.loop")._Loop
    loops = [each for each in vars(trainer).values() if isinstance(each, loop)]
    for outer in loops:
        loops += [each for each in vars(outer).values() if isinstance(each, loop)]
    return [trainer, trainer._logger_connector, trainer._checkpoint_connector, *loops]


def is_progress(trainer: Trainer, name: str, value: object) -> bool:
    """Return whether this attribute of one of the `loop_parts` holds a run's progress or results."""
    if name in ("callbacks", "datamodule", "state", "_ckpt_path") or name.endswith("_metrics"):
        return True
    if isinstance(value, list) and name.endswith("max_batches"):
        return True
    progress = module(trainer, "loops.progress")._BaseProgress
    return name != "_user_managed" and isinstance(value, int | float | enum.Enum | progress)


def is_progress_bar_state(owner: object, name: str, value: object) -> bool:
    """Return whether this attribute is a progress bar's display state, which belongs to one terminal."""
    drawn = name.startswith("_") or type(value).__module__.startswith(("rich", "tqdm", "lightning", "pytorch_l"))
    return drawn and any(kind.__name__ == "ProgressBar" for kind in type(owner).__mro__)


def find_checkpoint(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    return trainer._checkpoint_connector._select_ckpt_path(*args, **kwargs)


def resume_arguments(
    fit: Callable[..., Any], args: Any, kwargs: Any, path: str, saved_by_this_fit: bool
) -> tuple[Any, Any]:
    """Return the arguments of ``Trainer._fit_impl`` with another ``ckpt_path``.

    Args:
        saved_by_this_fit: If true, the file is loaded with ``weights_only=False``, unless the user has set that.
    """
    bound = inspect.signature(fit).bind(*args, **kwargs)
    bound.arguments["ckpt_path"] = path
    if saved_by_this_fit and bound.arguments.get("weights_only", False) is None:
        bound.arguments["weights_only"] = False
    return bound.args, bound.kwargs


def prepare_for_worker(trainer: Trainer, launcher: object, find: Callable[..., Any]) -> None:
    """Prepare an unpickled Trainer for a worker: give it ``launcher``, a new cluster environment and ``find``.

    ``find`` resolves ``ckpt_path``.
    """
    connector, strategy = trainer._accelerator_connector, trainer.strategy
    trainer._checkpoint_connector._select_ckpt_path = _CheckpointFinder(strategy, find)
    connector.accelerator = strategy.accelerator
    connector.cluster_environment = strategy.cluster_environment = module(
        trainer, "plugins.environments"
    ).LightningEnvironment()
    strategy._launcher = launcher


class _CheckpointFinder:
    """This callable replaces ``_select_ckpt_path``. It pickles as a plain object, so the Trainer stays picklable."""

    def __init__(self, strategy: Any, find: Callable[..., Any]) -> None:
        self._strategy, self._find = strategy, find

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._strategy.run.checkpoint_reader.find(lambda: self._find(*args, **kwargs))

    def __reduce__(self) -> Any:
        return object, ()


@contextmanager
def uncompiled(model: Any) -> Iterator[Any]:
    """Remove the model's compiled methods, which cannot be pickled, and yield the argument for `compile_again`."""
    if (context := model._compiler_ctx) is None:
        yield None
        return
    kept = {name: vars(model).pop(name) for name in _COMPILED}
    model._compiler_ctx = None
    try:
        yield context["dynamo_ctx"]
    finally:
        vars(model).update(kept)


def compile_again(model: Any, compiler: Any) -> None:
    module(model, "utilities.compile").from_compiled(OptimizedModule(model, compiler))


@contextmanager
def redirected_files(
    trainer: Trainer, file_system: Callable[[Any], Any], link: Callable[[str, str], None]
) -> Iterator[None]:
    """Redirect ``ModelCheckpoint``'s file operations, and make all ranks repeat one during which rank 0 is lost."""

    def link_on_rank_zero(trainer: Trainer, target: str, name: str) -> None:
        trainer.strategy.atomically(lambda: link(target, name) if trainer.is_global_zero else None)

    def atomically(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return trainer.strategy.atomically(partial(original, *args, **kwargs))

    callbacks = module(trainer, "callbacks.model_checkpoint")
    with (
        # `CheckpointIO` has no hook for looking up files, which would happen on the worker's disk.
        replaced(callbacks, "get_filesystem", file_system),
        # Lightning links with `os.symlink`, which bypasses that file system.
        replaced(callbacks.ModelCheckpoint, "_link_checkpoint", staticmethod(link_on_rank_zero)),
        # Only rank 0 looks, so losing it would give the answer "no" and overwrite the file.
        wrapped(callbacks.ModelCheckpoint, "file_exists", atomically),
        # Only rank 0 removes the file, so losing it would leave the file behind.
        wrapped(callbacks.ModelCheckpoint, "_remove_checkpoint", atomically),
    ):
        yield


@contextmanager
def broadcasts_from_any_rank(trainer: Trainer) -> Iterator[None]:
    """Let the broadcasts that Lightning makes during a fit survive the loss of rank 0.

    Every rank computes these values, whereas a user's may exist only on the source. `broadcast` cannot tell which is
    which, so these callers are wrapped to mark theirs.
    """

    def from_any_rank(original: Callable[..., Any], owner: Any, *args: Any) -> Any:
        # A ModelCheckpoint without `train_time_interval` broadcasts nothing itself, but may call the user's hooks.
        trainer.strategy.broadcast_from_any_rank = getattr(owner, "_train_time_interval", True) is not None
        try:
            return original(owner, *args)
        finally:
            trainer.strategy.broadcast_from_any_rank = False

    callbacks = module(trainer, "callbacks")
    with (
        # Each read of the property broadcasts the folder.
        wrapped(module(trainer, "trainer").Trainer, "log_dir", from_any_rank),
        # The timer broadcasts whether `max_time` has passed.
        wrapped(callbacks.Timer, "_check_time_remaining", from_any_rank),
        # The callback broadcasts whether `train_time_interval` has passed.
        wrapped(callbacks.ModelCheckpoint, "on_train_batch_end", from_any_rank),
    ):
        yield


def link_checkpoint(trainer: Trainer, target: str, name: str) -> None:
    module(trainer, "callbacks").ModelCheckpoint._link_checkpoint(trainer, target, name)


def save_cli_config(trainer: Trainer) -> None:
    """Make LightningCLI write its config on this machine, so that its callback does not write it on a worker."""
    for callback in trainer.callbacks:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            for logger in trainer.loggers:
                # Reading `experiment` creates the logger's folder, which a run also does first.
                getattr(logger, "experiment", None)
            callback.setup(trainer, trainer.lightning_module, trainer.state.fn)
