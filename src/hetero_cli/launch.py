"""`hetero launch` runs a script as this machine's part of a job."""

import os
from dataclasses import replace

import click

from hetero_cli import allocation, share
from hetero_cli.placement import Placement, global_batch_option, placement_options


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--share", "is_shared", is_flag=True, help="Start at once, and print a line with which machines can join."
)
@placement_options
@global_batch_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(placement: Placement, is_shared: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run a Lightning SCRIPT under the "hetero" strategy, on this machine or on several.

    For several machines, pass --share, or a Ray cluster's --address. To run a copy of the script on each machine, pass
    --coordinator and --nodes. Inside a SLURM or PBS job, all of the job's nodes are used. Without --devices, the script
    chooses the devices.
    """
    other_nodes = shared = None
    if is_shared:
        shared, placement = share.open_run(placement, script), replace(placement, coordinator=None, nodes=1)
    elif not (placement.address or placement.coordinator) and (job := allocation.find(os.environ)):
        placement, other_nodes = job.prepare_launch(placement, script, arguments)
        if isinstance(job, allocation.Slurm) and job.here is None:
            raise SystemExit(other_nodes.run(job.forward_signal))
    placement.prepare("launch", [script, *arguments])
    # The script replaces this process, so that it gets the signals and sets the exit code.
    helpers = other_nodes and [other_nodes.commands, other_nodes.file]
    command = placement.command(script, arguments, helpers=helpers, shared=shared)
    os.execv(command[0], command)
