"""`hetero test` trains on the user's devices, and compares the result with that of one process."""

from dataclasses import replace
from pathlib import Path

import click

from hetero_cli import doctor
from hetero_cli.output import Check, as_json, report_checks
from hetero_cli.placement import Placement, placement_options
from hetero_cli.trials import running

_SCRIPT = str(Path(running.__file__).with_name("comparison.py"))
_REPORT = "Please report this, with all of this output. Until it is explained, leave out devices with --devices."


@click.command("test")
@placement_options
@as_json
def selftest(placement: Placement, json: bool) -> None:
    """Train briefly on every device, and check the weights against those of one process.

    The exit code is 1 if they differ. Include the output in a bug report.
    """
    placement.prepare("test", [])
    placement = replace(placement, devices=placement.devices or "auto")
    checks = list(doctor.versions())
    click.echo("hetero: training, which takes about a minute.", err=True)
    try:
        found = running.run(placement, _SCRIPT, [], None)
    except running.TrialError as failure:
        checks.append(Check("training", "stopped with an error", f"its output ended as follows.\n\n{failure}"))
    else:
        for rank, each in enumerate(found["ranks"]):
            checks.append(Check(f"rank {rank}", "{device} on {host}: {kind}; over {backend}".format(**each)))
        for each in found["results"]:
            figures = f"differs from one process by {each['error']:.1e}; the limit is {each['limit']:.0e}"
            checks.append(Check(each["name"], figures, None if each["error"] <= each["limit"] else _REPORT))
        if len(found["ranks"]) == 1:
            click.echo("hetero: that was one rank. For two on one device, pass --devices cpu,cpu.", err=True)
    report_checks(checks, json)
