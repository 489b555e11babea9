"""What a fit saves in a checkpoint, and how the next takes it up."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_hetero import compat
from lightning_hetero.data.loaders import Kind
from lightning_hetero.data.steps import Steps
from lightning_hetero.engine.holdings import chain_rollbacks
from lightning_hetero.recovery.savepoint import training_state_savepoint
from lightning_hetero.resume import checkpoints
from lightning_hetero.resume.epoch import EpochState
from lightning_hetero.resume.plateau import Plateau
from lightning_hetero.resume.progress import Position, Progress
from lightning_hetero.run.loading import Loading
from lightning_hetero.run.randomness import Randomness
from lightning_hetero.run.training import Training


class Resume:
    """Gathers a fit's state from its parts, and hands a saved one back to them. It is a `compat.Resumer`."""

    def __init__(self, trainer: compat.Trainer, loading: Loading, randomness: Randomness, epoch: EpochState) -> None:
        self.progress = Progress()
        self.plateau = Plateau(trainer)
        self.world_size = trainer.world_size
        """The ranks that the loaders are open for."""
        self._trainer, self._loading, self._randomness, self.epoch = trainer, loading, randomness, epoch
        self._global_batch, loading.on_request = loading.global_batch, epoch.before_loaders
        self._training: Training | None = None
        self._loaded: dict[str, Any] | None = None
        """Until all of it has been handed back."""
        self._source: dict[str, Any] | None = None
        """The same, until the first pass over the data."""
        self._before_hooks: dict[str, Any] | None = None
        self._undo_hooks: Callable[[], None] = lambda: None

    @property
    def point(self) -> Position | None:
        return self.progress.position if self._loaded and self.progress.position.is_mid_epoch else None

    def starting_epoch(self) -> int | None:
        if not self._loaded or self._training:
            return None
        position = self.progress.position
        is_known = position.is_mid_epoch or position.batches
        return position.epoch + (not position.is_mid_epoch) if is_known else int(self._trainer.current_epoch)

    def state(self, steps: Steps | None, together: bool) -> dict[str, Any]:
        """The value of our checkpoint key.

        Args:
            together: Whether all ranks are calling. After a failure they are not, so PowerSGD's remainders and the
                other ranks' metrics are left out, and an open accumulation window is set to run again.
        """
        if self._loaded:
            # Saved again before it has gone on, a checkpoint must still lead to the same place.
            return self._loaded
        trainer, training, position = self._trainer, self._training, self.progress.position
        is_lost = training and training.mid_window and not together
        compressor = training.powersgd if training and together else None
        return {
            "version": checkpoints.VERSION,
            "world_size": self.world_size,
            "global_batch_size": self._global_batch.size,
            "loader_batch_size": self._global_batch.loader_batch_size,
            "shuffle_seed": self._randomness.shuffle_seed,
            "seed": self._randomness.seed,
            **self.progress.state_dict(position.batches % trainer.accumulate_grad_batches if is_lost else 0),
            "rng": self._randomness.state_dict(),
            "rng_before_hooks": self._before_hooks,
            "loaders": {
                "epochs": compat.reload_epochs(trainer),
                "rng": self._loading.drawn_from if trainer.reload_dataloaders_every_n_epochs else None,
                "subsets": self._loading.subsets,
            },
            "window": training.window_state() if training and together else None,
            "powersgd": compressor.pool(trainer.strategy.atomically) if compressor else None,
            "plateau": self.plateau.state_dict(),
            "scaler": trainer.precision_plugin.state_dict(),
            "costs": steps.balancer.state_dict() if steps and steps.balancer else self._loading.costs,
            "user_state": self.epoch.state_dict(position.is_mid_epoch, self.world_size, together),
        }

    def load(self, loaded: dict[str, Any]) -> None:
        """Take up a checkpoint, and correct it in memory for Lightning to restore."""
        state = self._loaded = self._source = checkpoints.our_part(loaded)
        if state is not None:
            self.progress.load_state_dict(state)
            self._loading.costs = state["costs"]
            self.plateau.load_state_dict(state["plateau"])
            self._randomness.shuffle_seed, self._randomness.seed = state["shuffle_seed"], state["seed"]
            if state["global_batch_size"]:
                reloading = bool(self._trainer.reload_dataloaders_every_n_epochs)
                self._global_batch.keep(state["global_batch_size"], state["loader_batch_size"], reloading)
            if state["scaler"]:
                loaded.setdefault(type(self._trainer.precision_plugin).__qualname__, state["scaler"])
        if "loops" in loaded:
            compat.correct_counters(loaded, self.point)

    def start_training(self, training: Training) -> None:
        """After ``on_train_start``."""
        self._training = training
        self.epoch.start_training()
        if not (state := self._loaded):
            return
        compat.restore_callbacks(self._trainer)
        point, epoch = self.point, state["user_state"]
        if epoch:
            self._take_up_loaders(state)
        hooked = [each for each in self._trainer.callbacks if compat.has_hook(each, "on_train_epoch_start")]

        def draw_as_then(number: int) -> None:
            if number == self.progress.position.epoch and state["rng_before_hooks"]:
                self._randomness.restore(state["rng_before_hooks"])

        # Start hooks run again for the objects that they set. What they do to any saved state is undone.
        if point or (epoch and epoch["objects"]):
            saved = [(each, copy.deepcopy(own)) for each in hooked if (own := each.state_dict())]
            loads = (partial(each.load_state_dict, own) for each, own in saved)
            self._undo_hooks = chain_rollbacks(training_state_savepoint(self._trainer), *loads)
        if epoch:
            self.epoch.repeat_earlier_hooks(epoch, self._trainer.current_epoch, draw_as_then)
        if not point:
            self.finish_restoring()
            return
        if epoch:
            self.epoch.prepare_start_hooks(epoch)
        if state["rng_before_hooks"]:
            self._randomness.restore(state["rng_before_hooks"])

    def before_start_hooks(self) -> None:
        """Before ``on_train_epoch_start``."""
        self._before_hooks = self._randomness.state_dict()["generators"]
        self.epoch.before_start_hooks(is_repeat=self._loaded is not None)
        if not self._loaded:
            self.plateau.catch_up()

    def after_start_hooks(self) -> None:
        self.epoch.after_start_hooks(self._trainer.current_epoch)
        if not self._loaded:
            self.progress.after_start_hooks(self._trainer.current_epoch)
            self._randomness.start_epoch()

    def finish_restoring(self) -> None:
        state, training, is_mid_epoch = self._loaded, self._training, self.point is not None
        assert state is not None
        assert training is not None
        self._undo_hooks()
        self._loaded, self._undo_hooks = None, lambda: None
        if state["user_state"]:
            self.epoch.load_state_dict(state["user_state"], is_mid_epoch)
        if state["rng"]:
            self._randomness.load_state_dict(state["rng"])
        if training.powersgd and state["powersgd"]:
            training.powersgd.load_state_dict(state["powersgd"])
        if state["window"]:
            training.load_window_state(state["window"])

    def start_epoch(self, steps: Steps, skip: int, may_repeat: bool) -> None:
        """Begin a pass over an epoch's data, of which ``skip`` batches were trained on before."""
        source, self._source = self._source, None
        shards = self.progress.position.shards if skip else []
        again = self.progress.start_epoch(self._trainer.fit_loop.epoch_progress.current.processed, steps, may_repeat)
        is_known = sum(count for _, count in shards) == skip and all(len(each) == self.world_size for each, _ in shards)
        steps.cursors[0].replayed = [each for each, count in shards for _ in range(count)] if is_known else []
        if skip and not again:
            self._check_mid_epoch(source, steps, is_known)

    def _take_up_loaders(self, state: dict[str, Any]) -> None:
        """Have those of the latest reload, which Lightning has replaced by the resumed epoch's."""
        trainer, saved, every = self._trainer, state["loaders"], self._trainer.reload_dataloaders_every_n_epochs
        every = every if saved["rng"] else 0
        is_due = every and trainer.current_epoch - saved["epochs"][0] >= every
        if every and not is_due:
            self.epoch.prepare_loaders(state["user_state"])
            self._randomness.restore(saved["rng"])
        if every:
            compat.reload_as_in(trainer, saved["epochs"], with_training=not is_due)
        if not is_due and self._loading.subsets != saved["subsets"] and trainer.is_global_zero:
            warnings.warn(
                "hetero: the training data is another Subset than the checkpoint's. If that is an unseeded "
                "random_split, validation now has samples that were trained on. Call seed_everything before the split.",
                stacklevel=1,
            )

    def _check_mid_epoch(self, loaded: dict[str, Any] | None, steps: Steps, knows_shards: bool) -> None:
        size = self._global_batch.size
        if loaded and loaded["global_batch_size"] != size:
            raise ValueError(
                f"The checkpoint was saved inside an epoch with a global batch of {loaded['global_batch_size']}, so "
                f"it cannot go on with {size}. Leave global_batch_size unset, or resume from the end of an epoch."
            )
        kinds = {source.kind for source in steps.sources}
        if loaded is None:
            doubt = "comes from another strategy. That is exact only if its global batch and order were the same"
        elif kinds & {Kind.UNSLICED, Kind.SHARDED} and loaded["world_size"] != self._trainer.world_size:
            doubt = "had another number of ranks. Each rank's own data has changed, so that is not exact"
        elif Kind.SHARDED in kinds and not knows_shards:
            doubt = "holds no position in each shard. That is exact only with the same pinned shares"
        else:
            return
        if self._trainer.is_global_zero:
            warnings.warn(
                f"hetero: resuming inside an epoch by passing over the steps done, from a checkpoint that {doubt}.",
                stacklevel=1,
            )
