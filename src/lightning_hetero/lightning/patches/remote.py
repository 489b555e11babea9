"""Running a Trainer's call in another process, and bringing back what it changed."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch._dynamo import OptimizedModule

from lightning_hetero.lightning.patches.state import Trainer, module
from lightning_hetero.lightning.patches.wrapping import replaced, wrapped

_COMPILED = ("forward", "training_step", "validation_step", "test_step", "predict_step", "_compiler_ctx")


def run_stage(trainer: Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What ``fit`` and the others do once they have checked their arguments."""
    return module(trainer, "trainer.call")._call_and_handle_interrupt(trainer, function, *args, **kwargs)


def abandon(trainer: Trainer) -> None:
    """Clear up after a call that is to be made again, with no exception hooks."""
    trainer._teardown()


def attach(trainer: Trainer, arguments: Sequence[Any]) -> Any:
    """Tie a call's objects to this Trainer, so that no earlier one travels too. Returns the data module."""
    trainer.strategy.connect(trainer.lightning_module)
    trainer._callback_connector._attach_model_logging_functions()
    kind = module(trainer, "core").LightningDataModule
    datamodule = next((each for each in arguments if isinstance(each, kind)), trainer.datamodule)
    if datamodule is not None:
        datamodule.trainer = trainer
    return datamodule


def loop_parts(trainer: Trainer) -> list[Any]:
    """The objects that hold a Trainer's counters and metrics."""
    loop = module(trainer, "loops.loop")._Loop
    loops = [each for each in vars(trainer).values() if isinstance(each, loop)]
    for outer in loops:
        loops += [each for each in vars(outer).values() if isinstance(each, loop)]
    return [trainer, trainer._logger_connector, trainer._checkpoint_connector, *loops]


def is_progress(trainer: Trainer, name: str, value: object) -> bool:
    """Whether this attribute of one of the `loop_parts` says how far a run came, or with what result."""
    if name in ("callbacks", "datamodule", "state", "_ckpt_path") or name.endswith("_metrics"):
        return True
    if isinstance(value, list) and name.endswith("max_batches"):
        return True
    progress = module(trainer, "loops.progress")._BaseProgress
    return name != "_user_managed" and isinstance(value, int | float | enum.Enum | progress)


def is_drawing(owner: object, name: str, value: object) -> bool:
    """Whether this attribute is part of a progress bar as it is drawn on one screen."""
    drawn = name.startswith("_") or type(value).__module__.startswith(("rich", "tqdm", "lightning", "pytorch_l"))
    return drawn and any(kind.__name__ == "ProgressBar" for kind in type(owner).__mro__)


def find_checkpoint(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    return trainer._checkpoint_connector._select_ckpt_path(*args, **kwargs)


def rewire(trainer: Trainer, launcher: object, find: Callable[..., Any]) -> None:
    """Have a Trainer that has travelled resolve ``ckpt_path`` by ``find``, and forget its first machine."""
    connector, strategy = trainer._accelerator_connector, trainer.strategy
    trainer._checkpoint_connector._select_ckpt_path = _CheckpointFinder(strategy, find)
    connector.accelerator = strategy.accelerator
    connector.cluster_environment = strategy.cluster_environment = module(
        trainer, "plugins.environments"
    ).LightningEnvironment()
    strategy._launcher = launcher


class _CheckpointFinder:
    def __init__(self, strategy: Any, find: Callable[..., Any]) -> None:
        self._strategy, self._find = strategy, find

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._strategy.run.checkpoint_reader.find(lambda: self._find(*args, **kwargs))

    def __reduce__(self) -> Any:
        return object, ()


@contextmanager
def uncompiled(model: Any) -> Iterator[Any]:
    """Compiled methods cannot be pickled, but what compiles them again can."""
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
    """Replace the ways in which ``ModelCheckpoint`` reaches a disk, and have them survive the loss of rank 0."""

    def link_on_first(trainer: Trainer, target: str, name: str) -> None:
        trainer.strategy.atomically(lambda: link(target, name) if trainer.is_global_zero else None)

    def atomically(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return trainer.strategy.atomically(partial(stock, *args, **kwargs))

    callbacks = module(trainer, "callbacks.model_checkpoint")
    with (
        replaced(callbacks, "get_filesystem", file_system),
        replaced(callbacks.ModelCheckpoint, "_link_checkpoint", staticmethod(link_on_first)),
        wrapped(callbacks.ModelCheckpoint, "file_exists", atomically),
        wrapped(callbacks.ModelCheckpoint, "_remove_checkpoint", atomically),
    ):
        yield


@contextmanager
def broadcasts_from_any_rank(trainer: Trainer) -> Iterator[None]:
    """Let the broadcasts that Lightning makes during a fit survive the loss of rank 0.

    Lightning works each of these values out on every rank. A user's value may exist only on the source.
    """

    def from_any_rank(stock: Callable[..., Any], owner: Any, *args: Any) -> Any:
        # A ModelCheckpoint that does not go by the clock broadcasts nothing itself, but may call the user's hooks.
        trainer.strategy.any_source_will_do = getattr(owner, "_train_time_interval", True) is not None
        try:
            return stock(owner, *args)
        finally:
            trainer.strategy.any_source_will_do = False

    callbacks = module(trainer, "callbacks")
    with (
        wrapped(module(trainer, "trainer").Trainer, "log_dir", from_any_rank),
        wrapped(callbacks.Timer, "_check_time_remaining", from_any_rank),
        wrapped(callbacks.ModelCheckpoint, "on_train_batch_end", from_any_rank),
    ):
        yield


def link_checkpoint(trainer: Trainer, target: str, name: str) -> None:
    module(trainer, "callbacks").ModelCheckpoint._link_checkpoint(trainer, target, name)


def save_cli_config(trainer: Trainer) -> None:
    """Have LightningCLI write its config now, on this machine. Its callback then has nothing left to do."""
    for callback in trainer.callbacks:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            for logger in trainer.loggers:
                # As in a run, each logger first makes its folder.
                getattr(logger, "experiment", None)
            callback.setup(trainer, trainer.lightning_module, trainer.state.fn)
