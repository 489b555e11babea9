"""Saves the strategy's state in a checkpoint, and restores it when a fit resumes."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_hetero.base.state import StateRegistry, chain_rollbacks
from lightning_hetero.data.loaders import LoaderKind
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.elastic import checkpoints
from lightning_hetero.elastic.progress import Position, Progress
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.resume.epoch import EpochState
from lightning_hetero.lightning.resume.migration import read_strategy_state
from lightning_hetero.lightning.resume.plateau import PlateauStep
from lightning_hetero.lightning.run.loading import LoaderManager
from lightning_hetero.lightning.run.optimizer_state import training_state_savepoint


class ResumeManager:
    """The `Resumer` of a fit. All ranks call each method together, and it may block for the others."""

    def __init__(
        self,
        trainer: Trainer,
        state: StateRegistry,
        progress: Progress,
        loading: LoaderManager,
        randomness: RngManager,
        epoch: EpochState,
    ) -> None:
        self.progress, self.plateau, self.epoch = progress, PlateauStep(trainer), epoch
        self._trainer, self._state, self._loading, self._randomness = trainer, state, loading, randomness
        loading.on_request = epoch.before_loaders
        state.register(plateau=self.plateau)
        self._is_training = False
        self._loaded: dict[str, Any] | None = None
        """The loaded state, until all of it has been restored."""
        self._state_until_first_pass: dict[str, Any] | None = None
        """The loaded state, until the first pass over the data."""
        self._rng_before_hooks: dict[str, Any] | None = None
        self._undo_hooks: Callable[[], None] = lambda: None

    @property
    def point(self) -> Position | None:
        """The position to resume at, while a checkpoint from inside an epoch is being restored."""
        return self.progress.position if self._loaded and self.progress.position.is_mid_epoch else None

    def starting_epoch(self) -> int | None:
        if not self._loaded or self._is_training:
            return None
        position = self.progress.position
        is_known = position.is_mid_epoch or position.batches
        return position.epoch + (not position.is_mid_epoch) if is_known else int(self._trainer.current_epoch)

    def state(self, together: bool) -> dict[str, Any]:
        """Collect the registered parts' state, which is stored under the strategy's key in a checkpoint.

        Args:
            together: Whether all ranks are calling. After a failure they are not, so PowerSGD's residuals and the
                other ranks' metrics are left out, and an open accumulation window is set to run again.
        """
        if self._loaded:
            # A checkpoint that is saved before the resumed fit has trained must lead to the same position.
            return self._loaded
        ranks, is_mid_epoch = self._loading.world_size, self.progress.position.is_mid_epoch
        return {
            "version": checkpoints.VERSION,
            **self._state.checkpoint_state(together),
            "rng_before_hooks": self._rng_before_hooks,
            "scaler": self._trainer.precision_plugin.state_dict(),
            "user_state": self.epoch.state_dict(is_mid_epoch, ranks, together),
        }

    def load(self, loaded: dict[str, Any]) -> None:
        """Load the strategy's state from a checkpoint, and correct the rest in memory for Lightning to restore."""
        state = self._loaded = self._state_until_first_pass = read_strategy_state(loaded)
        if state is not None:
            self._state.load_checkpoint(state)
            if state["scaler"]:
                loaded.setdefault(type(self._trainer.precision_plugin).__qualname__, state["scaler"])
        if "loops" in loaded:
            patches.correct_counters(loaded, self.point)

    def start_training(self) -> None:
        """After ``on_train_start``, restore the loaders and whatever the epoch's start hooks must see."""
        self._is_training = True
        self.epoch.start_training()
        if not (state := self._loaded):
            return
        patches.restore_callbacks(self._trainer)
        point, epoch = self.point, state["user_state"]
        if epoch:
            self._restore_loaders(state)
        hooked = [each for each in self._trainer.callbacks if patches.has_hook(each, "on_train_epoch_start")]

        def restore_rng(number: int) -> None:
            if number == self.progress.position.epoch and state["rng_before_hooks"]:
                self._randomness.restore(state["rng_before_hooks"])

        # Start hooks run again for the objects that they set. What they do to any saved state is undone.
        if point or (epoch and epoch["objects"]):
            saved = [(each, copy.deepcopy(own)) for each in hooked if (own := each.state_dict())]
            loads = (partial(each.load_state_dict, own) for each, own in saved)
            self._undo_hooks = chain_rollbacks(training_state_savepoint(self._trainer), *loads)
        if epoch:
            self.epoch.repeat_earlier_hooks(epoch, self._trainer.current_epoch, restore_rng)
        if not point:
            self.finish_restoring()
            return
        if epoch:
            self.epoch.prepare_start_hooks(epoch)
        if state["rng_before_hooks"]:
            self._randomness.restore(state["rng_before_hooks"])

    def before_start_hooks(self) -> None:
        """Save the random state and the attributes that ``on_train_epoch_start`` is about to see."""
        self._rng_before_hooks = self._randomness.state_dict()["generators"]
        self.epoch.before_start_hooks(is_repeat=self._loaded is not None)
        if not self._loaded:
            self.plateau.step_if_due()

    def after_start_hooks(self) -> None:
        self.epoch.after_start_hooks(self._trainer.current_epoch)
        if not self._loaded:
            self.progress.after_start_hooks(self._trainer.current_epoch)
            self._randomness.start_epoch()

    def finish_restoring(self) -> None:
        state, is_mid_epoch = self._loaded, self.point is not None
        assert state is not None
        self._undo_hooks()
        self._loaded, self._undo_hooks = None, lambda: None
        if state["user_state"]:
            self.epoch.load_state_dict(state["user_state"], is_mid_epoch)
        self._state.finish_resume(state)

    def start_epoch(self, steps: StepSequence, skip: int, may_repeat: bool) -> None:
        """Begin a pass over an epoch's data, of which ``skip`` batches were trained on before."""
        source, self._state_until_first_pass = self._state_until_first_pass, None
        shards = self.progress.position.shards if skip else []
        again = self.progress.start_epoch(self._trainer.fit_loop.epoch_progress.current.processed, steps, may_repeat)
        is_known = sum(count for _, count in shards) == skip and all(
            len(each) == self._loading.world_size for each, _ in shards
        )
        steps.cursors[0].replayed = [each for each, count in shards for _ in range(count)] if is_known else []
        if skip and not again:
            self._check_mid_epoch(source, steps, is_known)

    def _restore_loaders(self, state: dict[str, Any]) -> None:
        """Recreate the loaders of the last saved reload, which Lightning has replaced by the resumed epoch's."""
        trainer, saved, every = self._trainer, state["loaders"], self._trainer.reload_dataloaders_every_n_epochs
        every = every if saved["rng"] else 0
        is_due = every and trainer.current_epoch - saved["epochs"][0] >= every
        if every and not is_due:
            self.epoch.prepare_loaders(state["user_state"])
            self._randomness.restore(saved["rng"])
        if every:
            patches.reload_loaders(trainer, saved["epochs"], with_training=not is_due)
        if not is_due and self._loading.subsets != saved["subsets"] and trainer.is_global_zero:
            warnings.warn(
                "hetero: the training data is another Subset than the checkpoint's. If that is an unseeded "
                "random_split, validation now has samples that were trained on. Call seed_everything before the split.",
                stacklevel=1,
            )

    def _check_mid_epoch(self, loaded: dict[str, Any] | None, steps: StepSequence, knows_shards: bool) -> None:
        """Raise if the global batch differs from the checkpoint's, and warn if the resume may be inexact."""
        size = self._loading.global_batch.size
        if loaded and loaded["global_batch_size"] != size:
            raise ValueError(
                f"The checkpoint was saved inside an epoch with a global batch of {loaded['global_batch_size']}, so "
                f"it cannot go on with {size}. Leave global_batch_size unset, or resume from the end of an epoch."
            )
        kinds = {source.kind for source in steps.sources}
        if loaded is None:
            doubt = "comes from another strategy. That is exact only if its global batch and order were the same"
        elif kinds & {LoaderKind.UNSLICED, LoaderKind.SHARDED} and loaded["world_size"] != self._trainer.world_size:
            doubt = "had another number of ranks. Each rank's own data has changed, so that is not exact"
        elif LoaderKind.SHARDED in kinds and not knows_shards:
            doubt = "holds no position in each shard. That is exact only with the same pinned shares"
        else:
            return
        if self._trainer.is_global_zero:
            warnings.warn(
                f"hetero: resuming inside an epoch by skipping the completed steps, from a checkpoint that {doubt}.",
                stacklevel=1,
            )
