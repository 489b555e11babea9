"""Lightning, as the engine sees it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_hetero import compat
from lightning_hetero.data.batches import leaves
from lightning_hetero.data.step import Step
from lightning_hetero.engine import holdings
from lightning_hetero.recovery.savepoint import optimizer_settings
from lightning_hetero.run.randomness import Randomness
from lightning_hetero.sync.lists import OutputLists


class LightningHost:
    """Serves one loop. It is a `Host`, and prepares micro-batches as Lightning prepares a batch.

    Args:
        savepoint: As `Host.savepoint`.
    """

    def __init__(
        self,
        trainer: compat.Trainer,
        stage: str,
        randomness: Randomness,
        savepoint: Callable[[str], Callable[[], None]],
    ) -> None:
        self.savepoint, self._randomness = savepoint, randomness
        self.seed_transfer, self.seeded = randomness.seed_transfer, randomness.in_call
        self.is_compiled = False
        self.has_start_hooks = self.has_end_hooks = self.hooks_read_batch = self.hooks_read_outputs = False
        """These are about the batch hooks that the user has written."""
        self._trainer, self._stage, self._start_hook = trainer, stage, f"on_{stage}_batch_start"
        self._arguments: tuple[Any, ...] = ()
        self._before_hooks: tuple[list[tuple[int, int]], dict[str, Any]] | None = None
        self._overwritten: dict[str, Any] = {}
        """The module's attributes that this step's start hooks have set, as they were before."""
        self._start_hooks_read_batch = self._hooks_prepare_batches = False

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self._trainer.lightning_module
        return module

    def start_epoch(self) -> None:
        trainer, end_hook, predicts = self._trainer, f"on_{self._stage}_batch_end", self._stage == "predict"
        self.is_compiled = compat.is_compiled(self.module)
        self.has_start_hooks = bool(compat.owners_of(trainer, self._start_hook))
        self.has_end_hooks = bool(compat.owners_of(trainer, end_hook))
        self._start_hooks_read_batch = compat.hooks_read(trainer, self._start_hook, 0)
        # Lightning's own prediction writer hands the batch on to the user.
        self.hooks_read_batch = predicts or self._start_hooks_read_batch or compat.hooks_read(trainer, end_hook, 1)
        self.hooks_read_outputs = compat.hooks_read(trainer, end_hook, 0)

    def before_start_hooks(self, batch: Any, *arguments: Any) -> None:
        self._arguments = arguments
        if self._start_hooks_read_batch:
            self._before_hooks = (_identity(batch), dict(vars(self.module)))
            self._randomness.seed_start_hooks()
        elif self.has_start_hooks and self._stage == "train":
            self._randomness.seed_shared()

    def after_start_hooks(self, batch: Any) -> bool:
        """Whether they have now, for the first time, changed a batch in place or left something of it on the module."""
        if self._before_hooks is None:
            return False
        (identity, attributes), self._before_hooks = self._before_hooks, None
        now = vars(self.module)
        changed = [
            name for name, value in now.items() if value is not attributes.get(name) and name != "_current_fx_name"
        ]
        self._overwritten = {name: attributes[name] for name in changed if name in attributes}
        is_new = not self._hooks_prepare_batches and (bool(changed) or identity != _identity(batch))
        self._hooks_prepare_batches |= is_new
        return is_new

    def prepare(self, step: Step, batches: list[Any]) -> Any:
        """If the start hooks have a hand in a batch, they are called on this one too, as if for the first time."""
        batch = compat.transfer(self._trainer, batches, step.loader_idx)
        if self._hooks_prepare_batches:
            owners = [self.module, *self._trainer.callbacks]
            rollbacks = [holdings.savepoint(map(vars, owners[1:])), OutputLists(lambda: owners).savepoint()]
            vars(self.module).update(self._overwritten)
            self._randomness.seed_start_hooks()
            compat.call_users_hooks(self._trainer, self._start_hook, batch, *self._arguments)
            for rollback in rollbacks:
                rollback()
        return batch

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Under manual optimization the step itself zeroes gradients, steps schedulers and toggles optimizers."""
        trainer = self._trainer
        with ExitStack() as stack:
            if self._stage == "train" and not trainer.lightning_module.automatic_optimization:
                stack.callback(compat.loop_savepoint(trainer))
                stack.callback(optimizer_settings(trainer))
                for parameter in self.module.parameters():
                    stack.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
            yield


def _identity(batch: Any) -> list[tuple[int, int]]:
    return [
        (id(each), each._version if isinstance(each, Tensor) and not each.is_inference() else 0)
        for each in leaves(batch)
    ]
