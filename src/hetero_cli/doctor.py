"""`hetero doctor` checks a machine, or a Ray cluster, before training on it."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

import click
import psutil
from packaging.requirements import Requirement

from hetero_cli.output import Check, as_json, report_checks
from hetero_cli.placement import ray_address

if TYPE_CHECKING:
    import torch

_SHOWN = ("lightning", "pyzmq", "ray", "torch", "torchmetrics")
_BYTES_WITHOUT_STATE, _BYTES_AS_OWNER = 8, 16  # For a parameter: its weight and gradient, and then two moments too.
_REINSTALL = "Install this package again, in a new virtual environment."


@click.command()
@click.option(
    "--address", callback=ray_address, help="Also check this Ray cluster: auto, HOST:PORT or ray://HOST:PORT."
)
@as_json
def doctor(address: str | None, json: bool) -> None:
    """Check this machine's versions, devices and backends, and a cluster's nodes and links.

    The exit code is 1 if a check fails.
    """
    checks = list(versions())
    survey: dict[str, Any] = {}
    with redirect_stdout(sys.stderr):
        try:
            import_module("lightning_hetero")
        except Exception as error:
            checks.append(Check("import", f"{type(error).__name__}: {error}", _REINSTALL))
        else:
            checks += [*_devices(), *_backends()]
            if address:
                from hetero_cli.survey import check_cluster

                more, survey = check_cluster(address)
                checks += more
    report_checks(checks, json, **survey)


def versions() -> Iterator[Check]:
    yield Check("system", f"{platform.platform(terse=True)} on {platform.machine()}")
    yield Check("python", platform.python_version())
    yield Check("lightning-hetero", metadata.version("lightning-hetero"))
    for needed in map(Requirement, metadata.requires("lightning-hetero") or ()):
        if needed.marker is None:
            try:
                found = metadata.version(needed.name)
            except metadata.PackageNotFoundError:
                yield Check(needed.name, "not installed", f"Run: pip install '{needed}'")
                continue
            if not needed.specifier.contains(found, prereleases=True):
                yield Check(needed.name, found, f"Run: pip install --upgrade '{needed}'")
            elif needed.name in _SHOWN:
                yield Check(needed.name, found)


def describe(device: "torch.device") -> str:
    import torch

    from lightning_hetero.devices import threads

    if device.type == "cpu":
        return f"{threads.usable_cores()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    if device.type == "mps":
        return f"Apple GPU, {torch.mps.recommended_max_memory() / 1e9:.0f} GB"
    properties = torch.get_device_module(device.type).get_device_properties(device)
    return f"{properties.name}, {properties.total_memory / 1e9:.0f} GB"


def _devices() -> Iterator[Check]:
    import torch

    from lightning_hetero.devices import choice

    present = choice.present()
    for device in present:
        try:
            ones = torch.ones(64, 64, device=device)
            if (total := (ones @ ones).sum().item()) != 64**3:
                raise ArithmeticError(f"a product of matrices sums to {total}, and not {64**3}")
            yield Check(str(device), f"{describe(device)}; {_room(device)}")
        except Exception as error:
            remedy = "Install a torch that is built for this device and its driver, or leave it out with --devices."
            yield Check(str(device), str(error).partition("\n")[0], remedy)
    kinds = {device.type for device in present}
    if "cuda" not in kinds and (gpus := _nvidia_gpus()):
        remedy = "Update the driver, and check CUDA_VISIBLE_DEVICES." if torch.version.cuda else "Install a CUDA build."
        yield Check("cuda", f"the driver has {gpus} GPU(s), but torch {torch.__version__} finds none", remedy)
    if "mps" not in kinds and (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        yield Check("mps", "torch does not find this Mac's GPU", "Update macOS and torch, and unset DISABLE_MPS.")


def _room(device: "torch.device") -> str:
    """Describe the device's free memory, and the largest float32 model that it holds under AdamW."""
    from lightning_hetero.base.sizes import format_bytes
    from lightning_hetero.devices import device_for

    free = device_for(device).available_memory()
    whole, bare = (f"{free / each / 1e6:,.0f}M" for each in (_BYTES_AS_OWNER, _BYTES_WITHOUT_STATE))
    return (
        f"{format_bytes(free)} free, for at most {whole} parameters with AdamW, or {bare} if other ranks own its state"
    )


def _nvidia_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return len(re.findall(r"^GPU \d", listing, re.MULTILINE))


def _backends() -> Iterator[Check]:
    import torch.distributed as dist
    import zmq

    from lightning_hetero.control import network

    has_gloo = dist.is_gloo_available()
    yield Check("gloo", "available" if has_gloo else "missing", None if has_gloo else "Install an official torch.")
    yield Check("nccl", "available" if dist.is_nccl_available() else "absent; it serves only CUDA devices")
    if zmq.has("curve"):
        yield Check("bridge", "available, with encryption")
    else:
        yield Check("bridge", "ZeroMQ cannot encrypt", "Run: pip install --force-reinstall --only-binary :all: pyzmq")
    addresses = [f"{each} ({name})" for each, name in network.interfaces().items() if not network.is_loopback(each)]
    yield Check("network", ", ".join(addresses) or "loopback only, so no other machine can join")
