"""These functions intercept the steps of Lightning's fit loop, and save, restore and transfer its position."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from lightning_hetero.lightning.patches.resuming import describe_results, load_results
from lightning_hetero.lightning.patches.state import Trainer, module
from lightning_hetero.lightning.patches.wrapping import wrapped

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_SAVING = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation", "current_score")


class LoopWrapper(Protocol):
    """A loop wrapper runs each part of a fit's inner loop, which it is given as ``run``."""

    def step(self, run: Callable[[], None]) -> None:
        """Run a training step, from fetching its batch to the end of its hooks."""

    def after_step(self, run: Callable[[], None]) -> None:
        """Run what follows a training step, which may include a validation."""

    def validation(self, run: Callable[[], Any]) -> Any: ...

    def epoch_end(self, run: Callable[[], None]) -> None: ...

    def train_end(self, run: Callable[[], None]) -> None: ...

    def fit(self, run: Callable[[], None]) -> None:
        """Run the whole loop. The tuner's callbacks run it again from inside a hook."""


@contextmanager
def intercept_loops(trainer: Trainer, wrapper: LoopWrapper) -> Iterator[None]:
    """Run the inner loop's parts through ``wrapper``. No public hook can catch a failure in one and repeat it."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def through(ours: Any, handle: Callable[..., Any], original: Callable[..., Any], loop: Any, *args: Any) -> Any:
        return handle(partial(original, loop, *args)) if loop is ours else original(loop, *args)

    def advance(original: Callable[..., None], loop: Any, fetcher: Any) -> None:
        # A rank that joins may have created a new fetcher since its loop began.
        wrapper.step(lambda: original(loop, trainer.fit_loop._data_fetcher)) if loop is epoch_loop else original(
            loop, fetcher
        )

    with (
        # A step must be rolled back and run again if a rank is lost.
        wrapped(type(epoch_loop), "advance", advance),
        # Validation, schedulers and loggers run here, outside `advance`.
        wrapped(type(epoch_loop), "on_advance_end", partial(through, epoch_loop, wrapper.after_step)),
        # A validation is repeated by itself, without the step before it.
        wrapped(type(epoch_loop.val_loop), "run", partial(through, epoch_loop.val_loop, wrapper.validation)),
        # A rank that sits out comes back before these two, or skips them.
        wrapped(type(fit_loop), "on_advance_end", partial(through, fit_loop, wrapper.epoch_end)),
        wrapped(type(fit_loop), "on_run_end", partial(through, fit_loop, wrapper.train_end)),
        wrapped(type(fit_loop), "run", partial(through, fit_loop, wrapper.fit)),
    ):
        yield


def setting_holders(trainer: Trainer) -> list[object]:
    """Return the objects that hold settings such as ``gradient_clip_val``, ``max_epochs`` and ``max_steps``."""
    return [trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop]


def epoch_is_over(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop.epoch_loop.done)


class LoopCounters(NamedTuple):
    """The counters hold a fit's position and latest metrics, in a form that another process can restore."""

    trackers: list[dict[str, int]]
    others: list[Any]
    metrics: list[dict[str, Any]]


def counters(trainer: Trainer) -> LoopCounters:
    trackers = [{name: n for name, n in vars(each).items() if isinstance(n, int)} for each in _trackers(trainer)]
    others = [getattr(owner, name) for owner, name in _others(trainer)]
    seen = trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader.copy()
    return LoopCounters(
        trackers, [*others, seen], [dict(getattr(trainer._logger_connector, each)) for each in _METRICS]
    )


def set_counters(trainer: Trainer, saved: LoopCounters) -> None:
    for tracker, values in zip(_trackers(trainer), saved.trackers, strict=True):
        vars(tracker).update(values)
    for (owner, name), value in zip(_others(trainer), saved.others, strict=False):
        setattr(owner, name, value)
    trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader = saved.others[-1].copy()
    for name, values in zip(_METRICS, saved.metrics, strict=True):
        setattr(trainer._logger_connector, name, dict(values))


def loop_savepoint(trainer: Trainer) -> Callable[[], None]:
    """Return a function that restores the counters and logged values, and cleans up after interrupted hooks."""
    saved = counters(trainer)
    logged = [(each, {key: (value, vars(value).copy()) for key, value in each.items()}) for each in _results(trainer)]
    running = set(getattr(trainer.profiler, "current_actions", ()))

    def rollback() -> None:
        set_counters(trainer, saved)
        for results, before in logged:
            results.clear()
            for key, (value, state) in before.items():
                results[key] = value
                vars(value).update(state)
        for action in set(getattr(trainer.profiler, "current_actions", ())) - running:
            trainer.profiler.stop(action)
        trainer.lightning_module._param_requires_grad_state = {}

    return rollback


def restart_fetcher(trainer: Trainer) -> None:
    """Restart the training data fetcher, which then skips the batches that are done."""
    iter(trainer.fit_loop._data_fetcher)


def prepare_validation_again(trainer: Trainer, reuse: Callable[[Any], Any]) -> None:
    """Set up the validation loaders again after the ranks have changed.

    Args:
        reuse: Returns a context in which Lightning gets the given loaders, or calls the user's hook if given ``None``.
    """
    loop = trainer.fit_loop.epoch_loop.val_loop
    held, epoch, is_due = loop._combined_loader, loop._last_val_dl_reload_epoch, loop._should_reload_val_dl
    seen, loop._combined_loader = loop._seen_batches_per_dataloader, None
    try:
        with reuse(None if is_due else held):
            loop.setup_data()
    finally:
        loop._combined_loader = held if loop._combined_loader is None else loop._combined_loader
    if not is_due:
        loop._last_val_dl_reload_epoch, loop._seen_batches_per_dataloader = epoch, seen


def set_up_loaders_on_join(trainer: Trainer, reuse: Callable[[Any], Any]) -> None:
    """On a joining rank, after `load`, set up the loaders that the other ranks have in this epoch."""
    loop, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    held, loop._combined_loader = loop._combined_loader, None
    if trainer.reload_dataloaders_every_n_epochs:
        held = validation._combined_loader = None
    current = loop.epoch_progress.current
    epoch, current.processed = current.processed, loop._last_train_dl_reload_epoch
    with reuse(held):
        loop.setup_data()
    current.processed = epoch
    for each in (loop, loop.epoch_loop, validation):
        each.on_iteration_done()


def set_sampler_epoch(trainer: Trainer) -> None:
    loop = trainer.fit_loop
    for loader in loop._combined_loader.flattened:
        module(trainer, "loops.fit_loop")._set_sampler_epoch(loader, loop.epoch_progress.current.processed)


def dump(trainer: Trainer) -> dict[str, Any]:
    """Return a checkpoint, plus the counters, callback state and logged values that a joining rank needs.

    The weights and the optimizers are also given as they are, since a hook may leave them out or round them.
    """
    connector, strategy = trainer._checkpoint_connector, trainer.strategy
    weights = strategy.lightning_module_state_dict()
    with wrapped(type(connector), "_get_lightning_module_state_dict", lambda *_: copy.copy(weights)):
        checkpoint = connector.dump_checkpoint(False)
    for key in ("loops", *_HYPERPARAMETERS):
        checkpoint.pop(key, None)
    unedited = {
        "state_dict": weights,
        "optimizer_states": [strategy.optimizer_state(each) for each in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
    }
    saving = [
        {name: vars(each)[name] for name in _SAVING if name in vars(each)} for each in trainer.checkpoint_callbacks
    ]
    logged = [describe_results(results) for results in _results(trainer)]
    return {
        "checkpoint": checkpoint,
        "unedited": unedited,
        "counters": counters(trainer),
        "saving": saving,
        "logged": logged,
    }


def load(trainer: Trainer, dumped: dict[str, Any]) -> None:
    """Load another rank's `dump`, between two steps."""
    connector, device = trainer._checkpoint_connector, trainer.strategy.root_device
    moved = partial(module(trainer, "utilities").move_data_to_device, device=device)
    set_counters(trainer, dumped["counters"]._replace(metrics=moved(dumped["counters"].metrics)))
    model, owners = trainer.lightning_module, (trainer.lightning_module, trainer.datamodule)
    own = {key: dict(each.hparams) for key, each in zip(_HYPERPARAMETERS, owners, strict=True) if each is not None}
    connector._loaded_checkpoint = dumped["checkpoint"] | own
    try:
        module(trainer, "trainer.call")._call_lightning_module_hook(
            trainer, "on_load_checkpoint", connector._loaded_checkpoint
        )
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector._loaded_checkpoint = dumped["unedited"]
        trainer.strategy.load_model_state_dict(dumped["unedited"], strict=model.strict_loading)
        connector.restore_optimizers_and_schedulers()
    finally:
        connector._loaded_checkpoint = {}
    for timer in (each for each in trainer.callbacks if isinstance(each, module(trainer, "callbacks").Timer)):
        # Its loaded state already counts the time until now.
        timer.on_train_start(trainer, model)
    for callback, values in zip(trainer.checkpoint_callbacks, dumped["saving"], strict=True):
        vars(callback).update(values)
    for results, described in zip(_results(trainer), dumped["logged"], strict=True):
        load_results(trainer, results, described)


def show_progress(trainer: Trainer) -> None:
    """Start drawing the progress bar in the middle of an epoch."""
    bar = trainer.progress_bar_callback
    bar.enable()
    bar.on_train_start(trainer, trainer.lightning_module)
    bar.on_train_epoch_start(trainer, trainer.lightning_module)


def hide_progress(trainer: Trainer) -> None:
    """Stop drawing the progress bar in the middle of an epoch. tqdm's ends with training, and Rich's at teardown."""
    bar = trainer.progress_bar_callback
    bar.on_train_end(trainer, trainer.lightning_module)
    bar.teardown(trainer, trainer.lightning_module, "fit")
    bar.disable()


def _results(trainer: Trainer) -> list[Any]:
    return [trainer.fit_loop.epoch_loop._results, trainer.fit_loop.epoch_loop.val_loop._results]


def _trackers(trainer: Trainer) -> list[Any]:
    """Return the fit's progress trackers, in an order that is the same in every process."""
    epoch_loop = trainer.fit_loop.epoch_loop
    optimizer = epoch_loop.automatic_optimization.optim_progress.optimizer
    outer = [
        trainer.fit_loop.epoch_progress,
        epoch_loop.batch_progress,
        epoch_loop.scheduler_progress,
        epoch_loop.val_loop.batch_progress,
        epoch_loop.manual_optimization.optim_step_progress,
        optimizer.step,
        optimizer.zero_grad,
    ]
    return [each for progress in outer for each in (progress, progress.total, progress.current)]


def _others(trainer: Trainer) -> list[tuple[Any, str]]:
    """Return the owner and name of each attribute outside the trackers that `LoopCounters` holds."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return [
        (trainer, "should_stop"),
        (trainer, "accumulate_grad_batches"),
        (trainer.state, "stage"),
        (trainer._checkpoint_connector, "_ckpt_path"),
        (trainer._logger_connector, "_first_loop_iter"),
        (trainer.fit_loop, "_last_train_dl_reload_epoch"),
        (epoch_loop, "_batches_that_stepped"),
        (epoch_loop.val_loop, "_has_run"),
        (epoch_loop.val_loop, "_max_batches"),
        (epoch_loop.val_loop, "_last_val_dl_reload_epoch"),
    ]
