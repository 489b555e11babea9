"""What a fit saves in a checkpoint, and how the next takes it up."""

import warnings
from typing import Any

from lightning_hetero import compat
from lightning_hetero.data.loaders import Kind
from lightning_hetero.data.steps import Steps
from lightning_hetero.resume import checkpoints
from lightning_hetero.resume.plateau import Plateau
from lightning_hetero.resume.progress import Progress
from lightning_hetero.run.loading import Loading
from lightning_hetero.run.randomness import Randomness
from lightning_hetero.run.training import Training


class Resume:
    """Gathers a fit's state from its parts, and hands a saved one back to them."""

    def __init__(self, trainer: compat.Trainer, loading: Loading, randomness: Randomness) -> None:
        self.progress = Progress()
        self.plateau = Plateau(trainer)
        self.world_size = trainer.world_size
        """The ranks that the loaders are open for."""
        self._trainer, self._loading, self._randomness = trainer, loading, randomness
        self._global_batch = loading.global_batch
        self._loaded: dict[str, Any] | None = None

    def state(self, steps: Steps | None, training: Training | None) -> dict[str, Any]:
        """The value of our checkpoint key.

        Args:
            training: Given when all ranks are calling together. After a failure they are not, so the
                random states and PowerSGD's remainders are left out, and an open accumulation window is set to
                run again.
        """
        trainer, position = self._trainer, self.progress.position
        unsaved = 0 if training else position.batches % trainer.accumulate_grad_batches
        state = {
            "version": checkpoints.VERSION,
            "world_size": self.world_size,
            "global_batch_size": self._global_batch.size,
            "loader_batch_size": self._global_batch.loader_batch_size,
            "shuffle_seed": self._randomness.shuffle_seed,
            "seed": self._randomness.seed,
            **self.progress.state_dict(unsaved),
            "noise": self._randomness.state_dict(),
            "window": training.window_state() if training else None,
            "powersgd": training.powersgd.pool(trainer.strategy.atomically) if training and training.powersgd else None,
            "plateau": self.plateau.state_dict(),
            "scaler": trainer.precision_plugin.state_dict(),
            "costs": steps.balancer.state_dict() if steps and steps.balancer else self._loading.costs,
        }
        # Saved again before its first step, a checkpoint must still lead to the same place.
        return {**state, **self._loaded, "version": checkpoints.VERSION} if self._loaded else state

    def load(self, loaded: dict[str, Any]) -> None:
        """Take up a checkpoint, and correct it in memory for Lightning to restore."""
        state = self._loaded = loaded.get(checkpoints.KEY)
        inside = None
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
            position = self.progress.position
            inside = None if position.finished else (position.epoch, position.batches)
        if "loops" in loaded:
            compat.resume_at(loaded, inside)

    def start_training(self, training: Training) -> None:
        if self._loaded:
            compat.restore_callbacks(self._trainer)
            self._randomness.load_state_dict(self._loaded["noise"])
            if training.powersgd and self._loaded.get("powersgd"):
                training.powersgd.load_state_dict(self._loaded["powersgd"])
            if self._loaded["window"]:
                training.load_window_state(self._loaded["window"])

    def start_epoch(self, steps: Steps, skip: int, may_repeat: bool) -> bool:
        """Begin an epoch, of which ``skip`` batches were trained on before. Returns whether that was in this run."""
        loaded, self._loaded = self._loaded, None
        again = self.progress.start_epoch(self._trainer.fit_loop.epoch_progress.current.processed, steps, may_repeat)
        if skip and not again:
            self._check_mid_epoch(loaded, steps)
        elif not again:
            self.plateau.catch_up()
        return again

    def _check_mid_epoch(self, loaded: dict[str, Any] | None, steps: Steps) -> None:
        size = self._global_batch.size
        if loaded and loaded["global_batch_size"] != size:
            raise ValueError(
                f"The checkpoint was saved inside an epoch with a global batch of {loaded['global_batch_size']}, so "
                f"it cannot go on with {size}. Leave global_batch_size unset, or resume from the end of an epoch."
            )
        kinds = {source.kind for source in steps.sources}
        if loaded is None:
            doubt = "comes from another strategy. That is exact only if its global batch and order were the same"
        elif Kind.SHARDED in kinds:
            doubt = "holds no position in each shard. That is exact only with the same pinned shares"
        elif Kind.UNSLICED in kinds and loaded["world_size"] != self._trainer.world_size:
            doubt = "had another number of ranks. Each rank's own data has changed, so that is not exact"
        else:
            return
        if self._trainer.is_global_zero:
            warnings.warn(
                f"hetero: resuming inside an epoch by passing over the steps done, from a checkpoint that {doubt}.",
                stacklevel=1,
            )
