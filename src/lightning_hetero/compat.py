"""Everything that relies on Lightning's private names, for both `lightning` and `pytorch_lightning`.

A strategy's public hooks do not reach the sampler, the data fetcher, ``self.log`` or the signal flags.
`intercept` reaches them for the length of one run, and only on behalf of that run's trainer.
"""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_unflatten
from torchmetrics import Metric

from lightning_hetero.data.steps import Step
from lightning_hetero.patching import wrapped

Trainer = Any
"""A ``Trainer`` of either package."""

_STAGES = {
    "train": "train",
    "sanity_check": "validation",
    "validate": "validation",
    "test": "test",
    "predict": "predict",
}


def module(owner: object, name: str) -> Any:
    """The module ``name`` of the copy of Lightning that ``owner`` belongs to."""
    legacy = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(owner).__mro__)
    return import_module(f"{'pytorch_lightning' if legacy else 'lightning.pytorch'}.{name}")


def is_stock(callback: object) -> bool:
    return type(callback).__module__.startswith(("lightning.", "pytorch_lightning."))


def stage_of(trainer: Trainer) -> str:
    """The loop that is running, by the word in its hooks' names."""
    return _STAGES[trainer.state.stage.value] if trainer.state.stage else "train"


class StrategyInternals:
    """The private methods and attributes through which a Trainer sets up a ``DDPStrategy``."""

    sync_batchnorm = False

    def make_launcher(self) -> object:
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        self._launcher: Any = self.make_launcher()

    def _setup_model(self, model: Any) -> Any:
        return model

    @property
    def _layer_sync(self) -> Any:
        return None

    @_layer_sync.setter
    def _layer_sync(self, plugin: Any) -> None:
        if plugin is not None and type(plugin).__name__ != "TorchSyncBatchNorm":
            raise ValueError(
                f"strategy='hetero' cannot use {type(plugin).__name__}, which would count borrowed samples. "
                "Pass Trainer(sync_batchnorm=True) instead."
            )
        self.sync_batchnorm = plugin is not None


class Listener(Protocol):
    """What `intercept` hands Lightning's calls to."""

    def request_loaders(self, stage: str, request: Callable[[], Any]) -> Any: ...

    def prepare_loader(self, stage: str, loader: Any) -> Any: ...

    def open_loaders(self, stage: str, loaders: Sequence[Any], mode: str) -> None: ...

    def walk(self, limits: list[int | float] | None) -> Generator[Step]: ...

    def before_callbacks(self, hook: str, args: tuple[Any, ...]) -> None: ...

    def after_callbacks(self, hook: str) -> None: ...

    def after_module(self, hook: str) -> None: ...

    def on_sigterm(self) -> None: ...

    def on_plateau_step(self) -> None: ...

    def gather_collection(self, data: Any, gather: Callable[[Any], Any], sync_grads: bool) -> Any: ...

    @property
    def step(self) -> Step | None: ...

    @property
    def validation_is_due(self) -> bool: ...


@contextmanager
def intercept(trainer: Trainer, listener: Listener) -> Iterator[None]:
    with ExitStack() as stack:

        def wrap(path: str, name: str, wrapper: Callable[..., Any]) -> None:
            """Wrap a function that takes a trainer first, or a method of an object that has one."""
            module_name, _, class_name = path.partition(":")
            owner = module(trainer, module_name)
            owner = getattr(owner, class_name) if class_name else owner

            def ours_only(stock: Callable[..., Any], first: Any, *args: Any, **kwargs: Any) -> Any:
                ours = first is trainer or vars(first).get("trainer") is trainer or _is_source_of(trainer, first)
                return wrapper(stock, first, *args, **kwargs) if ours else stock(first, *args, **kwargs)

            # Older releases lack some of these, along with the behaviour that is being replaced.
            if name != "_broadcast_sigterm_tensor" or hasattr(owner, name):
                stack.enter_context(wrapped(owner, name, ours_only))

        _intercept_data(wrap, trainer, listener)
        _intercept_hooks(wrap, listener)
        _intercept_flags(wrap, listener)
        _intercept_predictions(wrap, listener)
        writer = module(trainer, "callbacks").BasePredictionWriter

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def all_gather(
            stock: Callable[..., Any], model: Any, data: Any, group: Any = None, sync_grads: bool = False
        ) -> Any:
            gather = partial(stock, model, group=group, sync_grads=sync_grads)
            ours = model._trainer is trainer and group in (None, dist.group.WORLD)
            return listener.gather_collection(data, gather, sync_grads) if ours else gather(data)

        def write_real(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if listener.step is None or listener.step.count:
                stock(*args, **kwargs)

        for kind in {type(each) for each in trainer.callbacks if isinstance(each, writer)}:
            stack.enter_context(wrapped(kind, "on_predict_batch_end", write_real))
        stack.enter_context(wrapped(module(trainer, "core").LightningModule, "all_gather", all_gather))
        if dist.get_backend() == "bridge":
            connector = module(trainer, "trainer.connectors.data_connector")
            stack.enter_context(wrapped(connector, "_InfiniteBarrier", lambda _: _patient_barrier()))
        yield


@contextmanager
def _patient_barrier() -> Iterator[None]:
    """Wait for ``prepare_data`` for as long as it takes. Lightning's own barrier would open a Gloo group."""
    group = dist.new_group(timeout=timedelta(days=365))
    yield
    dist.barrier(group)
    dist.destroy_process_group(group)


_Wrap = Callable[[str, str, Callable[..., Any]], None]


def _is_source_of(trainer: Trainer, source: object) -> bool:
    loops = (
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
        trainer.predict_loop,
    )
    return any(loop._data_source is source for loop in loops)


def _intercept_data(wrap: _Wrap, trainer: Trainer, listener: Listener) -> None:
    # One loop may set up another's loaders, so the trainer's own stage says nothing about whose they are.
    def stage_in(loop: str) -> str:
        evaluation = "test" if trainer.state.fn == "test" else "validation"
        return {"fit_loop": "train", "prediction_loop": "predict"}.get(loop, evaluation)

    def select_fetcher(loop: str, stock: Callable[..., Any], *args: Any) -> "_Fetcher":
        if type(stock(*args)).__name__ == "_DataLoaderIterDataFetcher":
            raise ValueError(
                "strategy='hetero' cannot weight a step that takes `dataloader_iter`, since it does not see "
                "the batches. Take `batch` instead."
            )
        return _Fetcher(trainer, listener, stage_in(loop))

    def request(loop: str, stock: Callable[..., Any], source: Any) -> Any:
        return listener.request_loaders(stage_in(loop), partial(stock, source))

    def prepare(_: Any, connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        return listener.prepare_loader(_STAGES[mode.value], loader)

    for loop in ("fit_loop", "evaluation_loop", "prediction_loop"):
        wrap(f"loops.{loop}", "_select_data_fetcher", partial(select_fetcher, loop))
        wrap(f"loops.{loop}", "_request_dataloader", partial(request, loop))
    wrap("trainer.connectors.data_connector:_DataConnector", "_prepare_dataloader", prepare)


def _intercept_hooks(wrap: _Wrap, listener: Listener) -> None:
    def callbacks(stock: Callable[..., None], trainer: Trainer, hook: str, *args: Any, **kwargs: Any) -> None:
        listener.before_callbacks(hook, args)
        stock(trainer, hook, *args, **kwargs)
        listener.after_callbacks(hook)

    def module_hook(stock: Callable[..., Any], trainer: Trainer, hook: str, *args: Any, **kwargs: Any) -> Any:
        output = stock(trainer, hook, *args, **kwargs)
        listener.after_module(hook)
        return output

    wrap("trainer.call", "_call_callback_hooks", callbacks)
    wrap("trainer.call", "_call_lightning_module_hook", module_hook)


def _intercept_flags(wrap: _Wrap, listener: Listener) -> None:
    def should_validate(stock: Callable[..., bool], loop: Any, *args: Any) -> bool:
        if getattr(loop.trainer, "_val_check_time_interval", None) is None:
            return stock(loop, *args)
        last = loop.trainer._last_val_time
        loop.trainer._last_val_time = -math.inf if listener.validation_is_due else math.inf
        try:
            return stock(loop, *args)
        finally:
            loop.trainer._last_val_time = last

    def update_schedulers(
        stock: Callable[..., None], loop: Any, interval: str, update_plateau_schedulers: bool
    ) -> None:
        stock(loop, interval, update_plateau_schedulers)
        if interval == "epoch" and update_plateau_schedulers:
            listener.on_plateau_step()

    epoch_loop = "loops.training_epoch_loop:_TrainingEpochLoop"
    wrap(epoch_loop, "_should_check_val_fx", should_validate)
    wrap(epoch_loop, "update_lr_schedulers", update_schedulers)
    # Both of these broadcast on the default group at moments that differ between ranks.
    wrap(epoch_loop, "_broadcast_sigterm_tensor", lambda *_: None)
    wrap(
        "trainer.connectors.signal_connector:_SignalConnector",
        "_sigterm_notifier_fn",
        lambda *_: listener.on_sigterm(),
    )


def _intercept_predictions(wrap: _Wrap, listener: Listener) -> None:
    def note_indices(_: Any, loop: Any, batch_idx: int, loader_idx: int) -> bool:
        writer = module(loop, "callbacks").BasePredictionWriter
        on_epoch = any(each.interval.on_epoch for each in loop.trainer.callbacks if isinstance(each, writer))
        if (step := listener.step) and step.count:
            loop.current_batch_indices = step.indices or []
            if on_epoch and step.indices:
                loop.epoch_batch_indices[loader_idx].append(step.indices)
        return on_epoch

    def predict_step(stock: Callable[..., None], loop: Any, *args: Any) -> None:
        step = listener.step
        assert step is not None
        kept = loop._predictions[step.loader_idx]
        before = len(kept)
        stock(loop, *args)
        if not step.count:
            del kept[before:]

    wrap("loops.prediction_loop:_PredictionLoop", "_store_data_for_prediction_writer", note_indices)
    wrap("loops.prediction_loop:_PredictionLoop", "_predict_step", predict_step)


class _Fetcher:
    """Stands in for Lightning's data fetcher. It starts at the first batch, when the epoch is known."""

    def __init__(self, trainer: Trainer, listener: Listener, stage: str) -> None:
        self.done, self.fetched, self._stage = False, 0, stage
        self._modes = module(trainer, "utilities.combined_loader")._SUPPORTED_MODES
        self._listener: Listener | None = listener
        self._steps: Generator[Step] | None = None
        self._start_profiler = self._stop_profiler = _do_nothing

    def setup(self, combined: Any) -> None:
        assert self._listener is not None
        self._combined = combined
        self._listener.open_loaders(self._stage, combined.flattened, combined._mode)

    def __iter__(self) -> "_Fetcher":
        self._stop()
        # Lightning takes the number of steps from this object. It is never started.
        combined = self._combined
        combined._iterator = self._modes[combined._mode]["iterator"](combined.flattened, combined.limits)
        return self

    def __next__(self) -> tuple[Any, int, int]:
        assert self._listener is not None
        self._steps = self._steps or self._listener.walk(self._combined.limits)
        self._start_profiler()
        try:
            step = next(self._steps, None)
        finally:
            self._stop_profiler()
        self.done = step is None or step.last
        if step is None:
            raise StopIteration
        self.fetched += 1
        sequential = self._combined._mode == "sequential"
        batch = step.batches[0] if sequential else tree_unflatten(step.batches, self._combined._spec)
        return batch, step.batch_idx, step.loader_idx

    def teardown(self) -> None:
        self._stop()
        self._combined.reset()

    def __getstate__(self) -> dict[str, Any]:
        # Spawned loader workers pickle the trainer along with a data module's collate function.
        return {**vars(self), "_listener": None, "_steps": None}

    def _stop(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self.done, self.fetched, self._steps = False, 0, None


def _do_nothing() -> None:
    pass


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
        if results is not trainer._results or kwargs.get("sync_dist_group") is not None or "sync_dist_fn" not in kwargs:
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

    with (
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
    return trainer._results


def write_log(results: Any, hook: str, name: str, value: Any, batch_size: int, options: dict[str, Any]) -> None:
    """Log a value that needs no further syncing."""
    arguments = {key: options[key] for key in (*_LOG_OPTIONS, "reduce_fx")} | {"sync_dist": True}
    results.log(hook, name, value, batch_size=batch_size, **arguments)


def forget_log(results: Any, hook: str, name: str) -> None:
    results.pop(f"{hook}.{name}", None)


def known_metrics(trainer: Trainer) -> dict[str, Any]:
    """``callback_metrics`` as last read, which involves no other rank."""
    return dict(trainer._logger_connector._callback_metrics)


def step_plateau_schedulers(trainer: Trainer, monitored: dict[str, float]) -> None:
    trainer._logger_connector._callback_metrics.update({name: torch.tensor(each) for name, each in monitored.items()})
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def restore_callbacks(trainer: Trainer) -> None:
    """Put stock callbacks in the state that an unbroken run would have them in."""
    stock = module(trainer, "callbacks")
    for callback in trainer.callbacks:
        if isinstance(callback, stock.GradientAccumulationScheduler):
            # It acts at an epoch's start, which a run that resumes inside the epoch never reaches.
            callback.on_train_epoch_start(trainer)
        elif isinstance(callback, stock.ModelCheckpoint) and (every := callback._every_n_train_steps):
            # It would save this step again inside the next window, which changes the order of that window's sum.
            callback._last_global_step_saved = trainer.global_step // every * every


@contextmanager
def in_hook(model: Any, name: str) -> Iterator[None]:
    """Have ``self.log`` file its values under this hook."""
    before, model._current_fx_name = model._current_fx_name, name
    try:
        yield
    finally:
        model._current_fx_name = before


def writes_logs_now(trainer: Trainer) -> bool:
    """Whether Lightning sends this training step's values to the loggers."""
    accumulating = trainer.lightning_module.automatic_optimization and is_accumulating(trainer)
    return bool(not accumulating and (trainer._logger_connector.should_update_logs or trainer.fast_dev_run))


def logging_step(trainer: Trainer) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def batches_done(trainer: Trainer) -> int:
    """The batches of this epoch that came before the one about to be fetched."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def is_compiled(model: Any) -> bool:
    parts = (hasattr(part, "_orig_mod") or part._compiled_call_impl is not None for part in model.modules())
    return model._compiler_ctx is not None or any(parts)


def validation_time_has_come(trainer: Trainer) -> bool:
    """By this rank's own clock."""
    interval = getattr(trainer, "_val_check_time_interval", None)
    return interval is not None and time.monotonic() - trainer._last_val_time >= interval


def deliver_sigterm(trainer: Trainer) -> None:
    """Have Lightning stop at the end of this step."""
    trainer._signal_connector.received_sigterm = True


def predictions(trainer: Trainer) -> list[list[Any]] | None:
    """The outputs for each loader that ``predict`` is about to return, if it returns any."""
    return trainer.predict_loop._predictions if trainer.predict_loop.return_predictions else None


def resume_at(checkpoint: dict[str, Any], inside: tuple[int, int] | None) -> None:
    """Correct a checkpoint's loop counters, in memory.

    Lightning counts an epoch that was stopped half-way as finished, and with ``max_steps`` it carries a
    finished epoch's batch count into the next.

    Args:
        inside: The epoch and the number of its batches that are done, if the run stopped inside one.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if inside is None:
        if epochs["current"]["processed"] == epochs["current"]["started"]:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        return
    epoch, done = inside
    for counter in (epochs["total"], epochs["current"]):
        counter.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
    if batches["current"]["ready"] > done:
        total = batches["total"]["ready"] - batches["current"]["ready"] + done
        batches.update(total=dict.fromkeys(batches["total"], total), current=dict.fromkeys(batches["current"], done))
        batches["is_last_batch"] = False
