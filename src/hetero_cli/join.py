"""`hetero join` adds this machine to a run that `hetero launch --share` has started."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import click

from hetero_cli.placement import device_names, host_and_port
from hetero_cli.without_torch import skip_package_init

_CODE = "HETERO_JOIN_CODE"
_REPEATED_SIGNAL = 1.0  # Seconds. A wrapper such as `timeout` passes on the Ctrl-C that the terminal has sent.


@click.command()
@click.option("--devices", callback=device_names, help="Such as cuda:0,cpu. Default: the GPUs, or else the CPU.")
@click.option(
    "--coordinator",
    metavar="HOST:PORT",
    callback=host_and_port,
    help="Another address of the run, such as an ssh tunnel's.",
)
@click.argument("code", nargs=-1, required=True, envvar=_CODE)
def join(devices: str | None, coordinator: tuple[str, int] | None, code: tuple[str, ...]) -> None:
    """Add this machine to the run that printed CODE, until that run ends or you press Ctrl-C.

    This runs the other machine's code, with your permissions. Relative paths start from the working folder.
    """
    skip_package_init()
    from lightning_hetero.control.network import format_endpoint

    if set(code) <= set(sys.argv):
        # Any user of this machine can read a command line, so the command starts again without the secret in it.
        options = {"devices": devices, "coordinator": coordinator and format_endpoint(*coordinator)}
        command = [sys.executable, "-P", "-m", "hetero_cli", "join"]
        command += [f"--{name}={value}" for name, value in options.items() if value]
        os.execve(command[0], command, os.environ | {_CODE: " ".join(code)})
    os.environ.pop(_CODE, None)
    click.echo("hetero: this will run code that the other machine sends, with your permissions.", err=True)
    from lightning_hetero.control.join_code import JoinCode
    from lightning_hetero.control.shared_nodes import NodeOffer
    from lightning_hetero.launchers.joiner import Joiner

    try:
        decoded = JoinCode.decode("".join(code).removeprefix("heterojoin"))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    asking = [sys.executable, "-P", "-m", "hetero_cli.node_offer", *filter(None, [devices])]
    if (found := subprocess.run(asking, stdout=subprocess.PIPE)).returncode:
        raise SystemExit(1)
    offer = NodeOffer(*json.loads(found.stdout.splitlines()[-1]))
    _interrupt_on_signals()
    with closing(Joiner(decoded, offer, [coordinator] if coordinator else [])) as joiner:
        try:
            raise SystemExit(0 if joiner.serve() else 1)
        except KeyboardInterrupt:
            joiner.leave()
        except (ConnectionError, ValueError) as error:
            raise click.ClickException(str(error)) from None


def _interrupt_on_signals() -> None:
    """Have Ctrl-C, SIGTERM and a closed terminal raise ``KeyboardInterrupt``, unless ``nohup`` ignores the last."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() > last + _REPEATED_SIGNAL:
            last = time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
