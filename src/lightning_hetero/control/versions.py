"""Finds the packages whose versions differ between machines."""

import platform
from collections.abc import Mapping
from importlib import metadata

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
