"""Giving our strategy to a script that names another. Without it, each machine would train alone."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_hetero.strategy import Hooks


def install(devices: str | None) -> None:
    """For the rest of this process, which runs nothing but the script."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        if package := sys.modules.get(name):
            package.Trainer.__init__ = _overriding(package.Trainer.__init__, package.strategies.DDPStrategy, devices)


def _overriding(stock: Callable[..., None], ddp: type, devices: str | None) -> Callable[..., None]:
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
