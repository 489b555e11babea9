"""`hetero launch`: run a script as this machine's part of a job."""

import os

import click

from hetero_cli import allocation
from hetero_cli.placement import Placement, global_batch, placed


@click.command(context_settings={"allow_interspersed_args": False})
@placed
@global_batch
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(placement: Placement, script: str, arguments: tuple[str, ...]) -> None:
    """Run a Lightning SCRIPT under the "hetero" strategy, on this machine or on several.

    For several, pass a Ray cluster's --address. Or pass --coordinator and --nodes on any of them, which prints the line
    to paste on the others. Inside a SLURM or PBS job, it uses all of the job's nodes. Without --devices, the script
    chooses them.
    """
    helpers = None
    if not (placement.address or placement.coordinator) and (job := allocation.find(os.environ)):
        placement, helpers = job.spread(placement, script, arguments)
        if isinstance(job, allocation.Slurm) and job.here is None:
            raise SystemExit(helpers.run(job.pass_on))
    placement.prepare("launch", [script, *arguments])
    # The script takes this process over, so that signals and the exit code are its own.
    command = placement.command(script, arguments, helpers=helpers and [helpers.commands, helpers.file])
    os.execv(command[0], command)
