"""Running a script under our strategy:  python -m hetero_cli.runner SETTINGS SCRIPT [ARGUMENTS]

If a script kept another strategy, each machine would train alone.
"""

import json
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class _Override:
    """Waits for the script to import Lightning, since a script may set variables that torch reads on import."""

    def __init__(self, script: str, devices: str | None, meeting: list[Any] | None) -> None:
        self.trainers = 0
        self._script, self._devices, self._meeting = script, devices, meeting
        self._is_deliberate = False
        """Whether the script has asked for several ranks, and so means it when it asks for one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _TRAINERS else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_wrap(module: ModuleType) -> None:
                load(module)
                module.Trainer.__init__ = self._wrap(module.Trainer.__init__)

            loader.exec_module = load_and_wrap
        return spec

    def _wrap(self, stock: Callable[..., None]) -> Callable[..., None]:
        @wraps(stock)
        def make(trainer: Any, *args: Any, **given: Any) -> None:
            self._announce()
            changes = self._changes(given.get("strategy", "auto"), given.get("devices"))
            stock(trainer, *args, **given | changes)
            said = [f"{key}={value!r}" for key, value in changes.items() if given.get(key) != value]
            if said and trainer.local_rank == 0:
                print(f"hetero: running the script's Trainer with {', '.join(said)}.", file=sys.stderr)

        return make

    def _announce(self) -> None:
        from lightning_hetero.launch import command, coordinator, start

        if not self.trainers:
            settings = json.dumps({"devices": self._devices, "meeting": None})
            command.runner[:] = ["-P", "-m", "hetero_cli.runner", settings, self._script]
            start.coordinators[:] = [coordinator.Coordinator(*self._meeting)] if self._meeting else []
        self.trainers += 1

    def _changes(self, strategy: Any, devices: Any) -> dict[str, Any]:
        name = strategy.lower() if isinstance(strategy, str) else type(strategy).__name__
        is_ours = name == "hetero" or any(kind.__name__ == "HeteroStrategy" for kind in type(strategy).__mro__)
        if name == "auto" and devices in (1, [0]):
            if self._is_deliberate:
                return {}
        elif is_ours or name in ("auto", "DDPStrategy") or name.startswith("ddp"):
            self._is_deliberate = True
        else:
            raise ValueError(f"hetero launch replaces 'auto' and 'ddp', but the strategy is {name}. Remove it.")
        placed = {"accelerator": "hetero", "devices": self._devices} if self._devices else {}
        return placed if is_ours else placed | {"strategy": "hetero"}


def main() -> None:
    settings, sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    script = sys.argv[0] = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(script))
    sys.meta_path.insert(0, override := _Override(script, **settings))
    runpy.run_path(script, run_name="__main__")
    if not override.trainers:
        sys.exit("hetero: the script made no Lightning Trainer, so it ran on its own, as it does without this command.")


if __name__ == "__main__":
    main()
