"""The command line that starts another rank: the one that started this process."""

import os
import sys
from typing import NamedTuple


class Command(NamedTuple):
    arguments: tuple[str, ...]
    cwd: str | None


def current_command() -> Command:
    """How to run the program that this process is running, up to the same call of the Trainer."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) is not None and main.__spec__ is not None:
        program = ["-m", main.__spec__.name]
    elif os.path.isfile(script := getattr(main, "__file__", "")):
        program = [os.path.abspath(script)]
    else:
        raise RuntimeError(
            "strategy='hetero' starts its other ranks by running your script again, and this process has no "
            "script file. Put the code in a file and run that, or pass devices=1."
        )
    arguments, cwd = _hydra_job() or (sys.argv[1:], None)
    return Command((sys.executable, *program, *arguments), cwd)


def _hydra_job() -> tuple[list[str], str] | None:
    """The arguments for this one Hydra job. Given the sweep's own, each rank would run a sweep."""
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
