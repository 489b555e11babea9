"""`hetero launch`: run a script as this machine's part of a job."""

import json
import os
import re
import secrets
import shlex
import sys

import click

_TOKEN = "HETERO_TOKEN"


def _address(context: click.Context, option: click.Parameter, value: str | None) -> tuple[str, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"([\w.-]+):(\d+)", value.strip())
    if not match or not 0 < int(match[2]) < 65536 or match[1] == "0.0.0.0":
        raise click.BadParameter(f"{value!r} is not HOST:PORT. Name one of the machines, as in 192.168.1.10:29400.")
    return match[1], int(match[2])


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--coordinator", metavar="HOST:PORT", callback=_address, help="One of the machines, and a free port.")
@click.option("--nodes", type=click.IntRange(min=1), help="How many machines take part, the coordinator included.")
@click.option("--devices", help="This machine's devices, such as auto or cuda:0,cpu. Default: those of the script.")
@click.option(
    "--wait", type=click.IntRange(min=1), default=600, show_default=True, help="Seconds to wait for the other machines."
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(
    coordinator: tuple[str, int] | None,
    nodes: int | None,
    devices: str | None,
    wait: int,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a Lightning SCRIPT under the "hetero" strategy, on this machine or on several.

    For several, run the same line on each, in any order. The first prints the line, with the run's secret, to
    paste on the others.
    """
    if (coordinator is None) != (nodes is None):
        raise click.UsageError("Pass --coordinator and --nodes together, or neither.")
    meeting = None
    if coordinator and nodes:
        host, port = coordinator
        meeting = [host, port, nodes, wait]
        if not os.environ.get(_TOKEN):
            os.environ[_TOKEN] = secrets.token_hex(16)
            options = ["--coordinator", f"{host}:{port}", "--nodes", str(nodes), "--wait", str(wait)]
            line = shlex.join(["hetero", "launch", *options[: 4 if wait == 600 else 6], script, *arguments])
            if nodes > 1:
                click.echo(f"hetero: on each other machine, run\n\n  {_TOKEN}={os.environ[_TOKEN]} {line}\n", err=True)
    # The script takes this process over, so that signals and the exit code are its own.
    settings = json.dumps({"devices": devices, "meeting": meeting})
    os.execv(sys.executable, [sys.executable, "-P", "-m", "hetero_cli.runner", settings, script, *arguments])
