"""`hetero launch` runs a script as this machine's part of a job."""

import os

import click

from hetero_cli import allocation
from hetero_cli.placement import Placement, global_batch_option, placement_options


@click.command(context_settings={"allow_interspersed_args": False})
@placement_options
@global_batch_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(placement: Placement, script: str, arguments: tuple[str, ...]) -> None:
    """Run a Lightning SCRIPT under the "hetero" strategy, on this machine or on several.

    For several machines, pass a Ray cluster's --address. Or pass --coordinator and --nodes on any one machine, which
    prints the command to paste on the others. Inside a SLURM or PBS job, all of the job's nodes are used. Without
    --devices, the script chooses the devices.
    """
    other_nodes = None
    if not (placement.address or placement.coordinator) and (job := allocation.find(os.environ)):
        placement, other_nodes = job.prepare_launch(placement, script, arguments)
        if isinstance(job, allocation.Slurm) and job.here is None:
            raise SystemExit(other_nodes.run(job.forward_signal))
    placement.prepare("launch", [script, *arguments])
    # The script replaces this process, so that it gets the signals and sets the exit code.
    command = placement.command(script, arguments, helpers=other_nodes and [other_nodes.commands, other_nodes.file])
    os.execv(command[0], command)
