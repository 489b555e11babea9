"""`hetero submit` writes and submits a SLURM or PBS job that runs `hetero launch`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import click

from hetero_cli.output import as_json, emit
from hetero_cli.placement import device_names, global_batch_option

_PROGRAMS = {"slurm": "sbatch", "pbs": "qsub"}
_CPUS_PER_GPU = 4  # A scheduler would give a node's one task, and so all of its ranks, one core.


class JobRequest(NamedTuple):
    name: str | None
    nodes: int
    gpus: int | None
    cpus: int | None
    time: str | None
    queue: str | None
    account: str | None
    directives: tuple[str, ...]
    devices: str | None
    global_batch_size: int | None


def _one_line(context: click.Context, option: click.Parameter, value: str | tuple[str, ...] | None) -> object:
    """Require one line with no backslash: schedulers read directives by line, and unescape them unlike the shell."""
    for text in [value] if isinstance(value, str) else value or ():
        if not text.strip() or not text.isprintable() or "\\" in text:
            raise click.BadParameter(f"{text!r} must be one line, with no backslash.")
    return value


def _duration(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"\d+:[0-5]\d:[0-5]\d", value):
        raise click.BadParameter(f"{value!r} is not HOURS:MM:SS, as in 36:00:00.")
    return value


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--scheduler", type=click.Choice(list(_PROGRAMS)), help="Default: the one that is installed.")
@click.option("--nodes", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--gpus", type=click.IntRange(min=1), help="On each node.")
@click.option("--cpus", type=click.IntRange(min=1), help=f"On each node. Default: {_CPUS_PER_GPU} for each GPU.")
@click.option("--time", metavar="HOURS:MM:SS", callback=_duration, help="The time limit.")
@click.option("--queue", callback=_one_line, help="The queue, or SLURM's partition.")
@click.option("--account", callback=_one_line)
@click.option("--name", callback=_one_line, help="Default: the script's.")
@click.option(
    "--directive", "directives", multiple=True, callback=_one_line, help="Any other, as in --directive=--mem=64G."
)
@click.option("--devices", callback=device_names, help="Each node's devices, as for `hetero launch`.")
@global_batch_option
@click.option("--dry-run", is_flag=True, help="Print the job, and neither write nor submit it.")
@as_json
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def submit(
    scheduler: str | None, dry_run: bool, json: bool, script: str, arguments: tuple[str, ...], **options: Any
) -> None:
    """Submit a SLURM or PBS job that runs SCRIPT on all of its nodes.

    The job's file is kept in the current folder. The nodes must share that folder and this Python environment.
    """
    if "--dry-run" in arguments and not dry_run:
        raise click.UsageError(
            "Put --dry-run before the script. If it is the script's own, pass both, and submit the job that is printed."
        )
    scheduler = scheduler or _installed()
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", Path(script).stem)
    request = JobRequest(**options)
    cpus = request.cpus or (request.gpus and _CPUS_PER_GPU * request.gpus)
    text = _job_script(scheduler, request._replace(name=request.name or stem, cpus=cpus), [script, *arguments])
    if dry_run:
        emit({"scheduler": scheduler, "script": text} if json else text.removesuffix("\n"))
        return
    path = Path(f"{stem}-{datetime.now():%Y%m%d-%H%M%S-%f}.{scheduler}").absolute()
    job = _submit_file(scheduler, path, text)
    emit({"scheduler": scheduler, "script": text, "file": str(path), "job": job} if json else f"Job {job} is {path}")


def _job_script(scheduler: str, request: JobRequest, command: list[str]) -> str:
    options = {"devices": request.devices, "global-batch-size": request.global_batch_size}
    launch = [sys.executable, "-P", "-m", "hetero_cli", "launch"]
    launch += [f"--{name}={value}" for name, value in options.items() if value]
    lines = ["#!/bin/sh", *(_slurm_directives if scheduler == "slurm" else _pbs_directives)(request), "", "set -e"]
    return "\n".join([*lines, f"cd {_quoted(os.getcwd())}", f"exec {_quoted(*launch, '--', *command)}", ""])


def _quoted(*words: str) -> str:
    """Quote for the shell, and start no line like a directive, which sbatch would obey even inside quotes."""
    return shlex.join(words).replace("\n", "\n''")


def _slurm_directives(request: JobRequest) -> list[str]:
    options = {
        "job-name": request.name,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": request.gpus,
        "cpus-per-task": request.cpus,
        "time": request.time,
        "partition": request.queue,
        "account": request.account,
    }
    own = [f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value]
    # With --no-kill, the job goes on when a node fails.
    return [f"#SBATCH {each}" for each in (*own, "--no-kill", *request.directives)]


def _pbs_directives(request: JobRequest) -> list[str]:
    amounts = (f":{name}={count}" for name, count in (("ncpus", request.cpus), ("ngpus", request.gpus)) if count)
    options = [
        ("N", request.name and re.sub(r"[^A-Za-z0-9_+.-]", "_", request.name)),  # qsub refuses other characters.
        ("l", f"select={request.nodes}{''.join(amounts)}"),
        ("l", "place=scatter"),
        ("l", request.time and f"walltime={request.time}"),
        ("q", request.queue),
        ("A", request.account),
        ("j", "oe"),
    ]
    own = [f"-{letter} {shlex.quote(value)}" for letter, value in options if value]
    return [f"#PBS {each}" for each in (*own, "-V", *request.directives)]


def _installed() -> str:
    """Return the installed scheduler. SLURM is tried first, since it may provide its own qsub."""
    for scheduler, program in _PROGRAMS.items():
        if shutil.which(program):
            return scheduler
    raise click.UsageError("Neither sbatch nor qsub is on the PATH. To see the job, pass --scheduler and --dry-run.")


def _submit_file(scheduler: str, path: Path, text: str) -> str:
    if not shutil.which(program := _PROGRAMS[scheduler]):
        raise click.ClickException(f"{program} is not on the PATH. Run this on the cluster's login node.")
    try:
        path.write_text(text, errors="surrogateescape")
    except OSError as error:
        raise click.ClickException(f"The job cannot be written: {error}. Run this in a folder of your own.") from None
    options = ["--parsable"] if scheduler == "slurm" else []
    result = subprocess.run([program, *options, path], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise click.ClickException(f"{program} refused {path}. Change the options, or edit that file and submit it.")
    return result.stdout.strip().partition(";")[0]
