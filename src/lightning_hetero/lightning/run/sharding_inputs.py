"""Tells the sharding of a fit what it needs to know of the Trainer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_hetero.base.attributes import is_framework
from lightning_hetero.base.code_search import search
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.parallel import replicas

# These hooks exist to handle gradients.
_CALLBACK_HOOKS = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_MODULE_HOOKS = ("backward", "clip_gradients", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad")
_AFTER_UPDATE_HOOKS = ("optimizer_step", "lr_scheduler_step")


class TrainerShardingInputs:
    """Implements `ShardingInputs` for a Trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def optimizers(self) -> Sequence[Optimizer]:
        return list(dict.fromkeys(self._trainer.optimizers))

    def dense_parameters(self) -> Sequence[Tensor]:
        module = self._trainer.lightning_module
        sparse = set(replicas.sparse_parameters(module))
        return [each for each in replicas.named_parameters(module, self.optimizers()) if each not in sparse]

    def reads_gradients(self) -> bool:
        """Return whether the user's code may use gradients. Any use that this misses raises an error."""
        trainer, module = self._trainer, self._trainer.lightning_module
        # In its epoch for BatchNorm statistics, this callback has Lightning step with the last step's gradients.
        averaging = patches.module(trainer, "callbacks").StochasticWeightAveraging
        return (
            not (module.automatic_optimization and patches.is_stock(trainer.precision_plugin))
            or any(patches.user_hook_owners(trainer, hook) for hook in _CALLBACK_HOOKS)
            or not all(patches.is_stock(getattr(module, hook)) for hook in _MODULE_HOOKS)
            or any(isinstance(each, averaging) for each in trainer.callbacks)
            or "grad" in search([module, *trainer.callbacks], is_framework).names
        )

    def may_overlap(self, survives: bool) -> bool:
        """Return whether the next forward pass may start before the new weights arrive.

        Every read must be guarded, which rules out compiled code. A run that ``survives`` a lost rank must also not
        read weights between steps, where it could not recover if their sender were lost.
        """
        trainer, module = self._trainer, self._trainer.lightning_module
        if patches.has_compiled_code(module):
            return False
        return not survives or (
            module.automatic_optimization
            and patches.is_stock(trainer.precision_plugin)
            and all(patches.is_stock(getattr(module, hook)) for hook in _AFTER_UPDATE_HOOKS)
            and not patches.may_read_weights(trainer, "on_train_batch_end")
            and not any(map(patches.has_step_post_hooks, self.optimizers()))
        )

    def watch_reads(self, on_read: Callable[[Any], None]) -> AbstractContextManager[None]:
        return patches.intercept_parameter_reads(on_read)

    def scratch_folder(self) -> str | None:
        """Return the checkpoints' folder if this rank can reach it. The temporary folder may be held in memory."""
        folder = checkpoint_folder(self._trainer)
        return None if self._trainer.strategy.has_driver or "://" in folder else folder


def checkpoint_folder(trainer: Trainer) -> str:
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir)
