"""A call of the Trainer, as a driver sends it and a worker runs it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from lightning_hetero.base.log import logger
from lightning_hetero.devices import rng
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.remote import proxies
from lightning_hetero.lightning.remote.trainer_diff import TrainerDiff
from lightning_hetero.lightning.remote.worker_launcher import WorkerLauncher
from lightning_hetero.parallel.sharding.state import is_sharded
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import CallResult
from lightning_hetero.remote.worker.call import WorkerCall, WorkerContext


class TrainerExtras(NamedTuple):
    """The state of a worker's strategy and precision plugin, for the driver's."""

    strategy: dict[str, Any]
    precision: dict[str, Any]
    is_fit: bool


@dataclass
class TrainerCall(WorkerCall):
    trainer: Trainer
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    datamodule: Any
    compiler: Any
    in_notebook: bool

    @property
    @override
    def is_global_zero(self) -> bool:
        return bool(self.trainer.is_global_zero)

    @override
    def open(self, worker: WorkerContext) -> None:
        self._worker, self._is_fit = worker, self.trainer.state.fn == "fit"
        self._launcher, self._owners = self._adapt(), [self.trainer.lightning_module, self.datamodule]
        # Any rank may end as the one whose changes go back.
        self._diff = TrainerDiff(self.trainer, worker.changeable, self.datamodule, worker.key)
        worker.restore_kept(self._owners)

    @override
    def run(self) -> Any:
        trainer, sanity_steps = self.trainer, self.trainer.num_sanity_val_steps
        trainer.num_sanity_val_steps = 0 if self._worker.setup.rules.is_joining else sanity_steps
        try:
            with proxies.drivers_files(trainer, self._worker.link), patches.broadcasts_from_any_rank(trainer):
                return patches.run_stage(trainer, self.function, *self.args, **self.kwargs)
        finally:
            trainer.num_sanity_val_steps = sanity_steps
            self.quorum_request, self.must_start_again = self._launcher.quorum_request, self._launcher.must_start_again

    @override
    def close(self, has_failed: bool) -> list[Kept]:
        if has_failed:
            with suppress(OSError):
                rescue.collect_shards(self.trainer)
        return self._worker.store_kept(self._owners, self._diff)

    @override
    def outcome(self, result: Any) -> CallResult:
        """Return the `CallResult`, after uploading the optimizers' state if the call was a fit."""
        trainer, strategy, is_fit = self.trainer, self.trainer.strategy, self._is_fit
        if is_fit and trainer.optimizers and not any(map(is_sharded, trainer.optimizers)):
            state = {
                "optimizer_states": [strategy.optimizer_state(each) for each in trainer.optimizers],
                "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            }
            try:
                proxies.upload(self._worker.link, None, state)
            except Exception as error:
                logger.warning(f"the optimizers' state cannot go back to the driver: {error!r}")
        own = {name: getattr(strategy, name) for name in ("last_plan", "num_nodes", *["fit_state"] * is_fit)}
        extras = TrainerExtras(own, trainer.precision_plugin.state_dict(), is_fit and bool(trainer.optimizers))
        return CallResult(result, self._diff.changes(), rng.capture(), extras)

    def _adapt(self) -> WorkerLauncher:
        """Make the driver's Trainer into this rank's, and return its launcher."""
        trainer, strategy, worker, rules = self.trainer, self.trainer.strategy, self._worker, self._worker.setup.rules
        if not worker.placement.is_local:
            strategy.accelerator = patches.our_classes(trainer).HeteroAccelerator()
            strategy.accelerator.has_strategy = True
        strategy.parallel_devices = [torch.device(worker.placement.device)]
        strategy.cluster, strategy.num_nodes, strategy.has_driver, strategy.is_driver = None, 1, True, False
        # Until it has joined, a worker acts as the last starting rank, on a node that is not rank 0's.
        strategy.role = RankInfo(rules.starting_size - 1, rules.starting_size, int(not rules.prepares), 1)
        strategy.is_joining, launcher = True, WorkerLauncher(strategy, worker.membership, worker.link.send)
        strategy.add_to_record = partial(worker.link.tell, "add_to_record")
        # The state of a worker that joins comes from a live rank.
        patches.prepare_for_worker(
            trainer, launcher, _no_checkpoint if rules.is_joining else partial(worker.link.ask, "find_checkpoint")
        )
        strategy.set_world_ranks()
        if self.compiler is not None:
            patches.compile_again(trainer.lightning_module, self.compiler)
        bars = patches.module(trainer, "callbacks")
        if self.in_notebook and type(bar := trainer.progress_bar_callback) is bars.RichProgressBar:
            # Rich draws in a notebook only from the kernel's own process.
            trainer.callbacks[trainer.callbacks.index(bar)] = plain = bars.TQDMProgressBar()
            worker.shared.alias(plain, bar)
        return launcher


def _no_checkpoint(*args: Any, **kwargs: Any) -> None:
    return None
