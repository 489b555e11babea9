"""These functions print a command's results, as text or as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import click
from tabulate import tabulate

as_json = click.option("--json", is_flag=True, help="Print the result as JSON.")


class Check(NamedTuple):
    """A check holds the result of one diagnostic. It has failed if it has a remedy."""

    name: str
    found: str
    remedy: str | None = None


def emit(report: str | dict[str, Any]) -> None:
    click.echo(report if isinstance(report, str) else json.dumps(report, indent=2, allow_nan=False))


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> str:
    return tabulate(rows, headers, "simple" if headers else "plain", disable_numparse=True)


def report_checks(checks: Sequence[Check], json: bool, **more: Any) -> None:
    """Print the checks, and exit with 1 if any has failed."""
    failed = [each for each in checks if each.remedy]
    if json:
        emit({"ok": not failed, "checks": [each._asdict() | {"ok": not each.remedy} for each in checks], **more})
    else:
        emit(table([("FAILED" if each.remedy else "ok", each.name, each.found) for each in checks]))
        for each in failed:
            emit(f"\n{each.name}: {each.remedy}")
    if failed:
        raise SystemExit(1)
