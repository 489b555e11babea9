"""Rebuilds the command line that started this process, so that it can start another rank."""

import os
import sys
from typing import NamedTuple

runner: list[str] = []
"""The interpreter arguments that `hetero launch` puts before the script's own."""


class Command(NamedTuple):
    arguments: tuple[str, ...]
    """The arguments for the Python interpreter."""
    cwd: str | None


def is_interactive() -> bool:
    """Return whether this process has no program that another could run too, as in a notebook or a REPL."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or not _program()


def current_command() -> Command:
    """Return the command that runs this process's program up to the same call of the Trainer."""
    arguments, cwd = _hydra_job() or (sys.argv[1:], None)
    return Command((*_program(), *arguments), cwd)


def _program() -> list[str]:
    main = sys.modules["__main__"]
    if runner:
        return runner
    if (spec := getattr(main, "__spec__", None)) is not None:
        return ["-m", spec.name]
    return [os.path.abspath(script)] if os.path.isfile(script := getattr(main, "__file__", "")) else []


def _hydra_job() -> tuple[list[str], str] | None:
    """Return the arguments and folder of the current Hydra job. With the sweep's own, each rank would run a sweep."""
    if "hydra" not in sys.modules:
        return None
    from hydra.core.hydra_config import HydraConfig

    if not HydraConfig.initialized():
        return None
    config = HydraConfig.get()
    flags = [
        argument
        for argument in sys.argv[1:]
        if argument not in ("-m", "--multirun")
        and (argument.startswith("-") or not ("=" in argument or argument.startswith("~")))
    ]
    own = [
        "hydra.mode=RUN",
        f'hydra.run.dir="{config.runtime.output_dir}"',
        "hydra.output_subdir=null",
        "hydra.job.name=hetero_rank_${oc.env:LOCAL_RANK}",
    ]
    kept = [
        override
        for override in config.overrides.hydra
        if override.lstrip("+").startswith(("hydra.job.chdir", "hydra.job.env", "hydra.searchpath"))
    ]
    return [*flags, *config.overrides.task, *kept, *own], config.runtime.cwd
