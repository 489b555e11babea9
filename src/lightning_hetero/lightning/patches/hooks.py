"""These patches reach Lightning's loaders, data fetcher, hook calls and signals, which a strategy's hooks do not.

`intercept` applies them for the length of one run, and only to that run's Trainer.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightning_hetero.data.step import Step
from lightning_hetero.lightning.patches.batches import as_one_batch
from lightning_hetero.lightning.patches.state import STAGES, Trainer, module
from lightning_hetero.lightning.patches.wrapping import wrapped

_SIGNALS = "trainer.connectors.signal_connector:_SignalConnector"
_STEP_HOOKS = {"on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"}
_STEP_HOOKS |= {"on_before_optimizer_step", "on_train_batch_end"}


class HookListener(Protocol):
    """A listener receives the calls that `intercept` takes from Lightning."""

    def request_loaders(self, stage: str, request: Callable[[], Any]) -> Any: ...

    def prepare_loader(self, stage: str, loader: Any) -> Any: ...

    def open_loaders(self, stage: str, loaders: Sequence[Any], mode: str) -> None: ...

    def walk(self, limits: list[int | float] | None) -> Generator[Step]:
        """Yield this rank's steps for one epoch, given each loader's limit on batches."""

    def call_callbacks(self, hook: str, args: tuple[Any, ...], call: Callable[..., None] | None) -> None:
        """Run the callbacks' ``hook`` as ``call(*args)``. ``call`` is ``None`` if no callback overrides it."""

    def call_module(
        self, hook: str, args: tuple[Any, ...], call: Callable[..., Any] | None, then: Callable[..., None] | None
    ) -> Any:
        """Run the module's ``hook`` likewise. ``then``, if given, runs the deferred checkpoint callbacks."""

    def on_sigterm(self) -> None: ...

    def on_requeue(self) -> None: ...

    def on_plateau_step(self, interval: str) -> None:
        """Note that the plateau schedulers have stepped, which is the last event of a step or an epoch."""

    def find_checkpoint(self, find: Callable[[], Any]) -> Any: ...

    def restore_checkpoint(self, restore: Callable[[], None]) -> None: ...

    def log_step(self, log: Callable[[], None]) -> None:
        """Call ``log``, which sends the loggers a training step's values, unless those are not known yet."""

    def before_checkpoint(self) -> None:
        """Prepare the weights that are about to be put in a checkpoint."""

    def gather_collection(self, data: Any, gather: Callable[[Any], Any], sync_grads: bool) -> Any: ...

    @property
    def step(self) -> Step | None: ...

    @property
    def window_is_open(self) -> bool:
        """Return whether the ranks have run steps whose results they have not yet exchanged."""

    @property
    def validation_is_due(self) -> bool: ...

    @property
    def awaits_ranks(self) -> bool:
        """Return whether ranks sit out that must be present for a checkpoint."""


@contextmanager
def intercept(trainer: Trainer, listener: HookListener) -> Iterator[None]:
    """Send this Trainer's loading, hook calls, signals and gathers to ``listener``. Every rank enters it."""
    with ExitStack() as stack:

        def wrap(path: str, name: str, wrapper: Callable[..., Any]) -> None:
            """Wrap a function whose first argument is a Trainer, or a method of an object that belongs to one."""
            module_name, _, class_name = path.partition(":")
            owner = module(trainer, module_name)
            owner = getattr(owner, class_name) if class_name else owner

            def ours_only(original: Callable[..., Any], first: Any, *args: Any, **kwargs: Any) -> Any:
                ours = first is trainer or vars(first).get("trainer") is trainer or _is_source_of(trainer, first)
                return wrapper(original, first, *args, **kwargs) if ours else original(first, *args, **kwargs)

            # Older releases of Lightning lack this method, and the broadcast that it makes.
            if name != "_broadcast_sigterm_tensor" or hasattr(owner, name):
                stack.enter_context(wrapped(owner, name, ours_only))

        _intercept_data(wrap, trainer, listener)
        _intercept_hooks(wrap, trainer, listener)
        _intercept_loop_and_signals(wrap, listener)
        _intercept_checkpoints(wrap, listener)
        _intercept_predictions(wrap, listener)
        writer = module(trainer, "callbacks").BasePredictionWriter

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def all_gather(
            original: Callable[..., Any], model: Any, data: Any, group: Any = None, sync_grads: bool = False
        ) -> Any:
            gather = partial(original, model, group=group, sync_grads=sync_grads)
            ours = model._trainer is trainer and group in (None, dist.group.WORLD)
            return listener.gather_collection(data, gather, sync_grads) if ours else gather(data)

        def skip_borrowed(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if listener.step is None or listener.step.count:
                original(*args, **kwargs)

        def between_windows(original: Callable[..., None], callback: Any, owner: Trainer, *args: Any) -> None:
            saves = getattr(callback, "_train_time_interval", None)
            must_wait = listener.window_is_open or (saves and listener.awaits_ranks)
            if not ((saves or getattr(callback, "_duration", None)) and owner is trainer and must_wait):
                original(callback, owner, *args)

        for name in ("Timer", "ModelCheckpoint"):
            kind = getattr(module(trainer, "callbacks"), name)
            # Time-based callbacks broadcast from rank 0 after every batch, which would hold up the fast ranks.
            stack.enter_context(wrapped(kind, "on_train_batch_end", between_windows))
        for kind in {type(each) for each in trainer.callbacks if isinstance(each, writer)}:
            # A writer would also write the predictions for borrowed samples.
            stack.enter_context(wrapped(kind, "on_predict_batch_end", skip_borrowed))
        # The strategy's own hook gets one tensor at a time, and ranks may hold lists of unequal length.
        stack.enter_context(wrapped(module(trainer, "core").LightningModule, "all_gather", all_gather))
        if dist.get_backend() == "bridge" or trainer.num_nodes > 1:
            connector = module(trainer, "trainer.connectors.data_connector")
            # Lightning's barrier opens a Gloo group, which is unauthenticated and cannot join macOS to Linux.
            stack.enter_context(wrapped(connector, "_InfiniteBarrier", lambda _: _prepare_data_barrier()))
        yield


@contextmanager
def _prepare_data_barrier() -> Iterator[None]:
    """Block every rank on exit until all have finished ``prepare_data``, however long that takes."""
    group = dist.new_group(timeout=timedelta(days=365), backend="bridge")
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


def _intercept_data(wrap: _Wrap, trainer: Trainer, listener: HookListener) -> None:
    # One loop may set up another's loaders, so the Trainer's current stage does not identify them.
    def stage_in(loop: str) -> str:
        evaluation = "test" if trainer.state.fn == "test" else "validation"
        return {"fit_loop": "train", "prediction_loop": "predict"}.get(loop, evaluation)

    def select_fetcher(loop: str, original: Callable[..., Any], *args: Any) -> "_DataFetcher":
        if type(original(*args)).__name__ == "_DataLoaderIterDataFetcher":
            raise ValueError(
                "strategy='hetero' cannot weight a step that takes `dataloader_iter`, since it does not see "
                "the batches. Take `batch` instead."
            )
        return _DataFetcher(trainer, listener, stage_in(loop))

    def request(loop: str, original: Callable[..., Any], source: Any) -> Any:
        return listener.request_loaders(stage_in(loop), partial(original, source))

    def prepare(_: Any, connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        return listener.prepare_loader(STAGES[mode.value], loader)

    for loop in ("fit_loop", "evaluation_loop", "prediction_loop"):
        # No hook chooses the fetcher, and Lightning's own would load batches without regard to the plan.
        wrap(f"loops.{loop}", "_select_data_fetcher", partial(select_fetcher, loop))
        # No hook surrounds the call of the user's `*_dataloader`, which must not be repeated when the ranks change.
        wrap(f"loops.{loop}", "_request_dataloader", partial(request, loop))
    # Lightning would add a DistributedSampler, which pads the dataset and splits it equally.
    wrap("trainer.connectors.data_connector:_DataConnector", "_prepare_dataloader", prepare)


def _intercept_hooks(wrap: _Wrap, trainer: Trainer, listener: HookListener) -> None:
    """Send hook calls to ``listener``. Empty step hooks are skipped, since they would cost 5% of a short step."""
    callback, model = module(trainer, "callbacks").Callback, module(trainer, "core.hooks").ModelHooks
    is_profiled = type(trainer.profiler).__name__ != "PassThroughProfiler"
    saving: list[Callable[..., None]] = []

    def is_empty(hook: str, owners: Sequence[Any], base: type) -> bool:
        if hook not in _STEP_HOOKS or is_profiled:
            return False
        return all(getattr(getattr(each, hook), "__func__", None) is getattr(base, hook) for each in owners)

    def callbacks(original: Callable[..., None], trainer: Trainer, hook: str, *args: Any, **kwargs: Any) -> None:
        call = None if is_empty(hook, trainer.callbacks, callback) else partial(original, trainer, hook, **kwargs)
        if call and hook == "on_train_batch_end" and not is_empty(hook, [trainer.lightning_module], model):
            # A checkpoint saved before the module's own hook would lack that hook's effects, such as a weight average.
            saving[:] = [partial(call, monitoring_callbacks=True)]
            call = partial(call, monitoring_callbacks=False)
        listener.call_callbacks(hook, args, call)

    def module_hook(original: Callable[..., Any], trainer: Trainer, hook: str, *args: Any, **kwargs: Any) -> Any:
        call = None if is_empty(hook, [trainer.lightning_module], model) else partial(original, trainer, hook, **kwargs)
        return listener.call_module(hook, args, call, saving.pop() if saving and hook == "on_train_batch_end" else None)

    # A strategy has no hook that runs before and around the callbacks' hooks.
    wrap("trainer.call", "_call_callback_hooks", callbacks)
    # A strategy has no hook around the module's hooks, after which the ranks exchange logged values.
    wrap("trainer.call", "_call_lightning_module_hook", module_hook)


def _intercept_loop_and_signals(wrap: _Wrap, listener: HookListener) -> None:
    def should_validate(original: Callable[..., bool], loop: Any, *args: Any) -> bool:
        if getattr(loop.trainer, "_val_check_time_interval", None) is None:
            return original(loop, *args)
        last = loop.trainer._last_val_time
        loop.trainer._last_val_time = -math.inf if listener.validation_is_due else math.inf
        try:
            return original(loop, *args)
        finally:
            loop.trainer._last_val_time = last

    def update_schedulers(
        original: Callable[..., None], loop: Any, interval: str, update_plateau_schedulers: bool
    ) -> None:
        original(loop, interval, update_plateau_schedulers)
        if update_plateau_schedulers:
            listener.on_plateau_step(interval)

    epoch_loop = "loops.training_epoch_loop:_TrainingEpochLoop"
    # Each rank would check a time-based `val_check_interval` on its own clock, and they would disagree.
    wrap(epoch_loop, "_should_check_val_fx", should_validate)
    # No hook follows the plateau schedulers, and a checkpoint must record whether they have stepped.
    wrap(epoch_loop, "update_lr_schedulers", update_schedulers)
    # The loggers would get the values of an earlier step, if the ranks have not exchanged this one's.
    connector = "trainer.connectors.logger_connector.logger_connector:_LoggerConnector"
    wrap(connector, "update_train_step_metrics", lambda original, own: listener.log_step(partial(original, own)))
    # Lightning broadcasts on the default group before every batch, which ranks reach at different moments.
    wrap(epoch_loop, "_broadcast_sigterm_tensor", lambda *_: None)
    # Lightning's handler broadcasts on the default group, at a moment that differs between ranks.
    wrap(_SIGNALS, "_sigterm_notifier_fn", lambda *_: listener.on_sigterm())
    # SLURM's requeue signal would make each rank save a checkpoint at whatever point it had reached.
    wrap(_SIGNALS, "_slurm_sigusr_handler_fn", lambda *_: listener.on_requeue())


def _intercept_checkpoints(wrap: _Wrap, listener: HookListener) -> None:
    def through(handle: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return handle(partial(original, *args, **kwargs))

    def dump(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        listener.before_checkpoint()
        return original(*args, **kwargs)

    connector = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
    # The strategy's `save_checkpoint` comes after the weights have been read, and after the user's hooks.
    wrap(connector, "dump_checkpoint", dump)
    # Each rank would resolve "last" or "best" on its own disk, which may lack the file or hold an older one.
    wrap(connector, "_select_ckpt_path", partial(through, listener.find_checkpoint))
    # `load_checkpoint` cannot tell this read, which all ranks make together, from a read by one rank alone.
    wrap(connector, "resume_start", partial(through, listener.restore_checkpoint))


def _intercept_predictions(wrap: _Wrap, listener: HookListener) -> None:
    def store_indices(_: Any, loop: Any, batch_idx: int, loader_idx: int) -> bool:
        writer = module(loop, "callbacks").BasePredictionWriter
        on_epoch = any(each.interval.on_epoch for each in loop.trainer.callbacks if isinstance(each, writer))
        if (step := listener.step) and step.count:
            loop.current_batch_indices = step.indices or []
            if on_epoch and step.indices:
                loop.epoch_batch_indices[loader_idx].append(step.indices)
        return on_epoch

    def predict_step(original: Callable[..., None], loop: Any, *args: Any) -> None:
        step = listener.step
        assert step is not None
        kept = loop._predictions[step.loader_idx]
        before = len(kept)
        original(loop, *args)
        if not step.count:
            del kept[before:]

    # Lightning takes the indices from the loader's batch sampler, which does not know this rank's samples.
    wrap("loops.prediction_loop:_PredictionLoop", "_store_data_for_prediction_writer", store_indices)
    # Lightning would keep the predictions for borrowed samples.
    wrap("loops.prediction_loop:_PredictionLoop", "_predict_step", predict_step)


class _DataFetcher:
    """This class replaces Lightning's data fetcher. It starts loading at the first batch, when the epoch is known."""

    def __init__(self, trainer: Trainer, listener: HookListener, stage: str) -> None:
        self.done, self.fetched, self._stage = False, 0, stage
        self._modes = module(trainer, "utilities.combined_loader")._SUPPORTED_MODES
        self._listener: HookListener | None = listener
        self._steps: Generator[Step] | None = None
        self._start_profiler = self._stop_profiler = _do_nothing

    def setup(self, combined: Any) -> None:
        assert self._listener is not None
        self._combined = combined
        self._listener.open_loaders(self._stage, combined.flattened, combined._mode)

    def __iter__(self) -> "_DataFetcher":
        self._stop()
        # Lightning reads the number of steps from this iterator, which is never started.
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
        return as_one_batch(self._combined, step.take_shown()), step.batch_idx, step.loader_idx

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
