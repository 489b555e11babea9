"""Running a script under our strategy:  python -m hetero_cli.runner DEVICES SCRIPT [ARGUMENTS]

If a script kept another strategy, each machine would train alone.
"""

import os
import runpy
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_hetero.strategy import Hooks


def main() -> None:
    devices, sys.argv = sys.argv[1], sys.argv[2:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    for name in ("lightning.pytorch", "pytorch_lightning"):
        if package := sys.modules.get(name):
            package.Trainer.__init__ = _overriding(package.Trainer.__init__, package.strategies.DDPStrategy, devices)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _overriding(stock: Callable[..., None], ddp: type, devices: str) -> Callable[..., None]:
    knows_us = False

    @wraps(stock)
    def make(trainer: Any, *args: Any, **given: Any) -> None:
        nonlocal knows_us
        strategy = given.get("strategy", "auto")
        name = strategy.lower() if isinstance(strategy, str) else type(strategy).__name__
        changes: dict[str, Any] = {"accelerator": "hetero", "devices": devices} if devices else {}
        if name == "hetero" or isinstance(strategy, Hooks):
            knows_us = True
        elif knows_us:
            changes = {}  # Such a script means what it says of a further Trainer.
        elif name == "auto" or name.startswith("ddp") or type(strategy) is ddp:
            changes["strategy"] = "hetero"
        else:
            raise ValueError(
                f"hetero launch replaces 'auto' and 'ddp', but the script's strategy is {name}. Remove it."
            )
        stock(trainer, *args, **given | changes)
        said = [f"{key}={value!r}" for key, value in changes.items() if given.get(key) != value]
        if said and trainer.local_rank == 0:
            print(f"hetero: running the script's Trainer with {', '.join(said)}.", file=sys.stderr)

    return make


if __name__ == "__main__":
    main()
