"""Finds the packages whose versions differ between machines."""

import hashlib
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from lightning_hetero.base.log import logger

ABSENT = "not installed"
Versions = Mapping[str, str]

_MUST_MATCH = ("python", "lightning-hetero", "lightning", "torch")


def installed() -> dict[str, str]:
    """Return this machine's versions without build suffixes, since a Mac's torch and a CUDA one are one release."""
    found = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in ("lightning-hetero", "lightning", "torch", "torchmetrics", "numpy"):
        try:
            found[name] = metadata.version(name).partition("+")[0]
        except metadata.PackageNotFoundError:
            found[name] = ABSENT
    return found


def source_digest() -> str:
    """Return a digest of this package's code. It is installed from clones, whose version number may be the same."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256("".join(each.read_text("utf-8") for each in files).encode()).hexdigest()[:12]


def remedy(package: str, wanted: str) -> str:
    """Return a sentence that says how to get the ``wanted`` version of one of the packages in `installed`."""
    if package == "python":
        return f"Use Python {wanted}."
    if package == "lightning-hetero":
        return "Install the same commit of lightning-hetero."
    return f"Run `pip install {package}=={wanted}`."


def install_command(module: str) -> str | None:
    """Return the command that installs this machine's version of a top-level ``module``, if a package provides it."""
    names = dict.fromkeys(metadata.packages_distributions().get(module, ()))
    wanted = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]
    return f"pip install {' '.join(wanted)}" if wanted else None


def differences(machines: Mapping[str, Versions]) -> dict[str, str]:
    """Map each package that differs between ``machines`` to a clause that says which version is where."""
    clauses = {}
    for package in next(iter(machines.values())):
        holders: dict[str, list[str]] = {}
        for machine, versions in machines.items():
            holders.setdefault(versions.get(package, ABSENT), []).append(machine)
        if len(holders) > 1:
            places = (f"{version} on {', '.join(names)}" for version, names in holders.items())
            clauses[package] = f"{package} is {' but '.join(places)}"
    return clauses


def warn(clauses: Mapping[str, str]) -> None:
    if clauses:
        logger.warning(f"{'; '.join(clauses.values())}. Their results may differ slightly.")


def pickle_conflicts(machines: Mapping[str, Versions]) -> list[str]:
    """Return the packages that differ too much to share a pickled Trainer or module. torch's patch level may differ."""
    series = {name: {**each, "torch": ".".join(each["torch"].split(".")[:2])} for name, each in machines.items()}
    return [package for package in differences(series) if package in _MUST_MATCH]
