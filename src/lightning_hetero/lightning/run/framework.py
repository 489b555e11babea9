"""The adapters through which the engine, which never sees a Trainer, uses Lightning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hetero.base import reachable
from lightning_hetero.base.state import Rollback, Scope, StateRegistry, chain_rollbacks
from lightning_hetero.data.batches import leaves
from lightning_hetero.data.step import Step
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.optimizer_state import optimizer_settings_savepoint
from lightning_hetero.metrics.output_lists import OutputLists


class LightningFramework:
    """Implements `Framework` for one loop. It prepares micro-batches as Lightning prepares a batch."""

    def __init__(
        self,
        trainer: Trainer,
        stage: str,
        randomness: RngManager,
        state: StateRegistry,
        lists: OutputLists,
    ) -> None:
        self._state, self._lists, self._randomness = state, lists, randomness
        self.seed_transfer, self.seeded = randomness.seed_transfer, randomness.seeded_call
        self.is_compiled = False
        self.has_start_hooks = self.has_end_hooks = self.hooks_read_batch = self.hooks_read_outputs = False
        """These four flags describe the batch hooks that the user has written."""
        self._trainer, self._stage, self._start_hook = trainer, stage, f"on_{stage}_batch_start"
        self._arguments: tuple[Any, ...] = ()
        self._before_hooks: tuple[list[tuple[int, int]], dict[str, Any]] | None = None
        self._overwritten: dict[str, Any] = {}
        """The earlier values of the module's attributes that this step's start hooks have set."""
        self._start_hooks_read_batch = self._hooks_prepare_batches = False

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self._trainer.lightning_module
        return module

    def savepoint(self, scope: Scope) -> Rollback:
        return chain_rollbacks(self._state.savepoint(scope), self._lists.savepoint())

    def uniform_draws(self, handle: Callable[..., Any]) -> AbstractContextManager[None]:
        return patches.intercept_uniform_draws(handle)

    def start_epoch(self) -> None:
        """Find out which batch hooks the user has written, and which arguments they read."""
        trainer, end_hook, predicts = self._trainer, f"on_{self._stage}_batch_end", self._stage == "predict"
        self.is_compiled = patches.is_compiled(self.module)
        self.has_start_hooks = bool(patches.user_hook_owners(trainer, self._start_hook))
        self.has_end_hooks = bool(patches.user_hook_owners(trainer, end_hook))
        self._start_hooks_read_batch = patches.hooks_read(trainer, self._start_hook, 0)
        # Lightning's own prediction writer hands the batch on to the user.
        self.hooks_read_batch = predicts or self._start_hooks_read_batch or patches.hooks_read(trainer, end_hook, 1)
        self.hooks_read_outputs = patches.hooks_read(trainer, end_hook, 0)

    def before_start_hooks(self, batch: Any, *arguments: Any) -> None:
        self._arguments = arguments
        if self._start_hooks_read_batch:
            self._before_hooks = (_leaf_versions(batch), dict(vars(self.module)))
            self._randomness.seed_start_hooks()
        elif self.has_start_hooks and self._stage == "train":
            self._randomness.seed_shared()

    def after_start_hooks(self, batch: Any) -> bool:
        """Return whether the hooks have, for the first time, changed a batch in place or set a module attribute."""
        if self._before_hooks is None:
            return False
        (versions, attributes), self._before_hooks = self._before_hooks, None
        now = vars(self.module)
        changed = [
            name for name, value in now.items() if value is not attributes.get(name) and name != "_current_fx_name"
        ]
        self._overwritten = {name: attributes[name] for name in changed if name in attributes}
        is_new = not self._hooks_prepare_batches and (bool(changed) or versions != _leaf_versions(batch))
        self._hooks_prepare_batches |= is_new
        return is_new

    def prepare(self, step: Step, batches: list[Any]) -> Any:
        """Transfer a micro-batch. If the start hooks prepare batches, call them on it as if for the first time."""
        batch = patches.transfer(self._trainer, batches, step.loader_idx)
        if self._hooks_prepare_batches:
            owners = [self.module, *self._trainer.callbacks]
            rollbacks = [reachable.savepoint(map(vars, owners[1:])), OutputLists(lambda: owners).savepoint()]
            vars(self.module).update(self._overwritten)
            self._randomness.seed_start_hooks()
            patches.call_user_hooks(self._trainer, self._start_hook, batch, *self._arguments)
            for rollback in rollbacks:
                rollback()
        return batch

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Undo a manual-optimization dry run, whose step zeroes gradients, steps schedulers and toggles optimizers."""
        trainer = self._trainer
        with ExitStack() as stack:
            if self._stage == "train" and not trainer.lightning_module.automatic_optimization:
                stack.callback(patches.loop_savepoint(trainer))
                stack.callback(optimizer_settings_savepoint(trainer))
                for parameter in self.module.parameters():
                    stack.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
            yield


class TrainerObjects:
    """Implements `UserObjects` for a Trainer.

    Args:
        loaders: Returns the training loaders.
    """

    def __init__(self, trainer: Trainer, loaders: Callable[[], Sequence[Any]]) -> None:
        self._trainer, self._loaders = trainer, loaders

    @property
    def device(self) -> torch.device:
        device: torch.device = self._trainer.strategy.root_device
        return device

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._trainer.optimizers)

    def model_and_callbacks(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.lightning_module, *(each for each in trainer.callbacks if not patches.is_stock(each))]

    def data_and_loaders(self) -> tuple[Any, Sequence[Any]]:
        return self._trainer.datamodule, self._loaders()

    def training_modes(self) -> dict[str, bool]:
        return patches.training_modes(self._trainer)

    def is_framework_attribute(self, name: Any) -> bool:
        return patches.is_lightning_attribute(name)


def _leaf_versions(batch: Any) -> list[tuple[int, int]]:
    """Return each leaf's id and version counter, which change if a hook modifies the batch in place."""
    return [
        (id(each), each._version if isinstance(each, Tensor) and not each.is_inference() else 0)
        for each in leaves(batch)
    ]
