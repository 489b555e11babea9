"""This module runs a script under the "hetero" strategy:  python -m hetero_cli.runner SETTINGS SCRIPT [ARGUMENTS]

The arguments of its Trainer or Fabric are overridden, because under another strategy each machine would train alone.
"""

import json
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from hetero_cli.node_commands import NodeCommands
from hetero_cli.placement import Placement
from hetero_cli.trials import overlay
from hetero_cli.trials.running import exit_after_trial

_CLASSES = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}
_NO_DRIVER = (
    "A script that uses Fabric runs on every rank, so it cannot be sent to workers with --share or --address. Copy it "
    "to each machine, and run `hetero launch --coordinator HOST:PORT --nodes N` there."
)


class _TrainerOverride:
    """This import hook patches `_CLASSES` on import, so the script can first set variables that torch reads."""

    def __init__(self, script: str, settings: dict[str, Any], other_nodes: NodeCommands) -> None:
        self.trainers = 0
        self._script, self._placement, self._other_nodes = script, Placement(**settings["placement"]), other_nodes
        self._trial, self._shared = settings.get("trial"), settings.get("shared")
        self._wants_several_ranks = False
        """Once the script has asked for several ranks, a later Trainer with one device is left as it is."""

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        # Some environments import Lightning as Python starts.
        for name in sys.modules.keys() & _CLASSES:
            self._patch(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CLASSES else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_wrap(module: ModuleType) -> None:
                load(module)
                self._patch(module)

            loader.exec_module = load_and_wrap
        return spec

    def _patch(self, module: ModuleType) -> None:
        kind = getattr(module, name := _CLASSES[module.__name__])
        kind.__init__ = self._wrap(kind.__init__, name)
        if self._trial:
            overlay.protect(self._trial["folder"])
        if self._trial and name == "Trainer":
            kind.fit = exit_after_trial(kind.fit, self._trial["folder"])

    def _wrap(self, original: Callable[..., None], name: str) -> Callable[..., None]:
        @wraps(original)
        def make(trainer: Any, *args: Any, **given: Any) -> None:
            is_plain = type(given.get("strategy")).__name__ == "ElasticStrategy"
            if is_plain and self._trial:
                sys.exit("hetero: this command does not support a DistributedTrainer. Run it without a script.")
            if name == "Fabric" and not is_plain and (self._shared or self._placement.address):
                sys.exit(f"hetero: {_NO_DRIVER}")
            if original.__module__.startswith("lightning_fabric"):
                sys.exit("hetero: the script imports Fabric from `lightning_fabric`. Import it from `lightning`.")
            self._configure_launchers()
            changes = self._changes(given)
            notices = [f"{key}={value!r}" for key, value in changes.items() if given.get(key) != value]
            if type(given.get("strategy")).__name__ == "DDPStrategy":
                notices.append("without the DDPStrategy's arguments")
            if self._placement.address and (changes or self._is_ours(given.get("strategy"))):
                changes["strategy"] = self._on_ray((given | changes)["strategy"], trainer)
                notices.append(f"on the Ray cluster {self._placement.address!r}")
            if self._trial:
                changes |= _trial_arguments(name, given | changes, trainer, self._trial)
            original(trainer, *args, **given | changes)
            self._other_nodes.mark_connected()
            if name == "Fabric" and changes and not is_plain:
                from lightning_hetero.lightning import patches

                patches.launch_on_first_use(trainer)
            if name == "Fabric" and self._trial:
                from hetero_cli.trials import updates

                updates.follow_fabric(trainer, self._trial)
            hint = self._set_global_batch(trainer.strategy, notices) if self._is_ours(trainer.strategy) else ""
            if notices and trainer.local_rank == 0:
                print(f"hetero: running the script's {name} with {', '.join(notices)}.{hint}", file=sys.stderr)

        return make

    def _set_global_batch(self, strategy: Any, notices: list[str]) -> str:
        """Apply --global-batch-size. Return a warning if the size depends on ranks that the script did not choose."""
        placement = self._placement
        if size := placement.global_batch_size:
            strategy.settings = replace(strategy.settings, global_batch_size=size)
            notices.append(f"a global batch of {size}")
        if self._shared and not strategy.settings.global_batch_size:
            return " The global batch does not grow when machines join. To set it, pass --global-batch-size."
        is_moved = placement.devices or placement.address or placement.nodes > 1
        if is_moved and not strategy.settings.global_batch_size:
            return " The global batch grows with the number of GPUs or CPU ranks, unless you pass --global-batch-size."
        return ""

    def _configure_launchers(self) -> None:
        """Count a Trainer. At the first, tell the launchers how to start more ranks and where the nodes meet."""
        from lightning_hetero.launchers import command, rendezvous, shared_run, start

        if not self.trainers:
            placement = self._placement
            settings = {"placement": asdict(replace(placement, coordinator=None)), "trial": self._trial}
            command.runner[:] = ["-P", "-m", "hetero_cli.runner", json.dumps(settings), self._script]
            if self._shared:
                shared_run.runs[:] = [shared_run.SharedRun(**self._shared)]
            if placement.coordinator:
                start.coordinators[:] = [
                    rendezvous.NodeRendezvous(*placement.coordinator, placement.nodes, placement.wait)
                ]
        self.trainers += 1

    def _changes(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the Trainer arguments to override, given those that the script passed."""
        strategy, placement = given.get("strategy", "auto"), self._placement
        name = strategy.lower() if isinstance(strategy, str) else type(strategy).__name__
        if name == "auto" and given.get("devices") in (1, [0]):
            if self._wants_several_ranks:
                return {}
        elif self._is_ours(strategy) or name in ("auto", "DDPStrategy") or name.startswith("ddp"):
            self._wants_several_ranks = True
        else:
            raise ValueError(f"hetero launch replaces 'auto' and 'ddp', but the strategy is {name}. Remove it.")
        changes: dict[str, Any] = {}
        if placement.address or placement.devices:
            changes = {"accelerator": "hetero", "devices": "auto" if placement.address else placement.devices}
        if placement.address and given.get("num_nodes", 1) != 1:
            changes["num_nodes"] = 1
        return changes if self._is_ours(strategy) else changes | {"strategy": "hetero"}

    def _on_ray(self, strategy: Any, trainer: Any) -> Any:
        """Return the strategy, set to use the Ray cluster. The script's own `RayCluster` keeps its other arguments."""
        from lightning_hetero.lightning import patches

        ours = patches.our_classes(trainer)
        strategy = ours.HeteroStrategy() if isinstance(strategy, str) else strategy
        placement = self._placement
        named = {name: value for name, value in vars(strategy.cluster or ours.RayCluster()).items() if name[0] != "_"}
        workers = {"workers": placement.workers} if placement.devices else {}
        fewest = {"min_workers": 1} if self._trial else {}
        strategy.cluster = ours.RayCluster(**named | workers | fewest | {"address": placement.address})
        strategy.cluster._hosts = placement.hosts
        return strategy

    @staticmethod
    def _is_ours(strategy: Any) -> bool:
        if isinstance(strategy, str):
            return strategy.lower() == "hetero"
        return any(kind.__name__ == "HeteroStrategy" for kind in type(strategy).__mro__)


def _trial_arguments(name: str, given: dict[str, Any], owner: Any, trial: dict[str, Any]) -> dict[str, Any]:
    from hetero_cli.trials import timer, updates

    if name == "Trainer":
        return (timer if trial["kind"] == "timing" else updates).trainer_arguments(given, owner, trial)  # type: ignore[no-any-return]
    if trial["kind"] == "timing":
        sys.exit("hetero: `hetero benchmark` times a Trainer, and the script uses Fabric. Run it without the script.")
    return updates.fabric_arguments(given, owner, trial)


def main() -> None:
    settings, sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    script = sys.argv[0] = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(script))
    other_nodes = NodeCommands(*settings.get("helpers") or [[]])
    if other_nodes.commands:
        other_nodes.start()
    if shared := settings.get("shared"):
        os.set_inheritable(shared["descriptor"], False)
    override = _TrainerOverride(script, settings, other_nodes)
    override.install()
    if trial := settings.get("trial"):
        overlay.protect(trial["folder"])
    if trial and trial["kind"] == "updates":
        from hetero_cli.trials import updates

        updates.prepare_script(trial)
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        other_nodes.has_failed = not isinstance(error, SystemExit) or bool(error.code)
        raise
    finally:
        if other_nodes.commands and override.trainers and not other_nodes.has_failed:
            from lightning_hetero.launchers import start

            other_nodes.survivors_code = start.wait_for_survivors()
    if not override.trainers:
        sys.exit("hetero: the script made no Lightning Trainer or Fabric, so it ran as it does without this command.")


if __name__ == "__main__":
    main()
