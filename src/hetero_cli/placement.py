"""This module defines the options of `launch`, `test` and `benchmark` that say where a script's ranks run."""

import json
import os
import re
import secrets
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import wraps
from typing import Any

import click

TOKEN = "HETERO_TOKEN"
_WAIT = 600
_KINDS = {"cuda", "xpu", "mps", "cpu"}

global_batch_option = click.option(
    "--global-batch-size",
    type=click.IntRange(min=1),
    help="Default: the loader's batch_size for each rank, not counting the CPU that 'auto' adds beside GPUs.",
)


@dataclass(frozen=True)
class Placement:
    devices: str | None = None
    address: str | None = None
    """The address names a Ray cluster."""
    hosts: list[str] | None = None
    """Only these nodes of the Ray cluster are used."""
    coordinator: tuple[str, int] | None = None
    nodes: int = 1
    wait: int = _WAIT
    global_batch_size: int | None = None
    """This size keeps the global batch from growing with the number of ranks."""

    @property
    def workers(self) -> int | dict[str, int] | None:
        """Return ``devices`` as the ``workers`` argument of a `RayCluster`."""
        text = (self.devices or "auto").strip().lower()
        if text == "auto" or text.isdigit():
            return int(text) if text.isdigit() else None
        return dict(Counter(name.partition(":")[0] for name in re.findall(r"[^\s,]+", text)))

    def rendezvous_options(self) -> list[str]:
        """Return the command-line options that every machine of the job needs."""
        assert self.coordinator is not None
        host, port = self.coordinator
        options = ["--coordinator", f"[{host}]:{port}" if ":" in host else f"{host}:{port}", "--nodes", str(self.nodes)]
        options += [] if self.wait == _WAIT else ["--wait", str(self.wait)]
        return options + (["--global-batch-size", str(self.global_batch_size)] if self.global_batch_size else [])

    def prepare(self, command: str, arguments: Sequence[str]) -> None:
        """If a coordinator has no secret, put one in the environment and print the command for the other machines."""
        if self.coordinator and not os.environ.get(TOKEN, "").strip():
            os.environ[TOKEN] = secrets.token_hex(16)
            line = shlex.join(["hetero", command, *self.rendezvous_options(), *arguments])
            if self.nodes > 1:
                click.echo(f"hetero: on each other machine, run\n\n  {TOKEN}={os.environ[TOKEN]} {line}\n", err=True)

    def command(self, script: str, arguments: Sequence[str], **more: Any) -> list[str]:
        """Return the command line that runs ``script`` with this placement. ``more`` goes to `hetero_cli.runner`."""
        settings = json.dumps({"placement": asdict(self), **more})
        return [sys.executable, "-P", "-m", "hetero_cli.runner", settings, script, *arguments]


def host_and_port(context: click.Context, option: click.Parameter, value: str | None) -> tuple[str, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"([\w.-]{1,253}|\[[\da-fA-F:.]+]):(\d+)", value.strip())
    if not match or not 0 < int(match[2]) < 65536 or match[1] in ("0.0.0.0", "[::]"):
        raise click.BadParameter(
            f"{value!r} is not HOST:PORT. Name one of the machines, as in 192.168.1.10:29400 or [fd00::1]:29400."
        )
    return match[1].strip("[]"), int(match[2])


def device_names(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """Check the spelling of --devices. Only the machine that runs the script knows which of them exist."""
    if set(re.findall(r"[a-z]+", (value or "").lower())) - {"auto", "gpu", "rocm", *_KINDS}:
        raise click.BadParameter(f"{value!r} is not auto, a count, or names such as cuda:0,cuda:1,cpu.")
    return value


def ray_address(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"auto|local|ray://\S+|[^\s/]+:\d+", value):
        raise click.BadParameter(f"{value!r} is not auto, local, HOST:PORT or ray://HOST:PORT.")
    return value


def placement_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the placement options to a command, and pass them and any --global-batch-size as one `Placement`."""

    @click.option(
        "--devices",
        callback=device_names,
        help="This machine's, such as auto or cuda:0,cpu. On Ray, the workers' kinds.",
    )
    @click.option("--address", callback=ray_address, help="A Ray cluster: auto, local, HOST:PORT or ray://HOST:PORT.")
    @click.option("--hosts", help="With --address: the only nodes to use, as in box,laptop.")
    @click.option(
        "--coordinator",
        metavar="HOST:PORT",
        callback=host_and_port,
        help="Rank 0's machine and a free port. With --share, they go in the join code.",
    )
    @click.option("--nodes", type=click.IntRange(min=1), help="How many machines take part, the coordinator included.")
    @click.option(
        "--wait", type=click.IntRange(min=1), default=_WAIT, show_default=True, help="Seconds to wait for the others."
    )
    @wraps(command)
    def with_placement(
        devices: str | None,
        address: str | None,
        hosts: str | None,
        coordinator: tuple[str, int] | None,
        nodes: int | None,
        wait: int,
        **others: Any,
    ) -> None:
        if others.get("is_shared") and address:
            raise click.UsageError("--address is for Ray, and --share for machines without it. Pass one.")
        if (coordinator is None) != (nodes is None) and not others.get("is_shared"):
            raise click.UsageError("Pass --coordinator and --nodes together, or neither.")
        if coordinator and address:
            raise click.UsageError("--address is for Ray, and --coordinator for machines without it. Pass one.")
        named = None if hosts is None else re.findall(r"[^\s,]+", hosts)
        if named is not None and not (named and address):
            raise click.UsageError("--hosts names some nodes of the Ray cluster at --address. Pass both.")
        size = others.pop("global_batch_size", None)
        placement = Placement(devices, address, named, coordinator, nodes or 1, wait, size)
        wanted = placement.workers if address else None
        if wanted in (0, {}) or (isinstance(wanted, dict) and not wanted.keys() <= _KINDS):
            raise click.UsageError("On Ray, --devices is auto, a count, or a kind for each worker, as in cuda,mps,cpu.")
        command(placement, **others)

    return with_placement
