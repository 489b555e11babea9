"""`hetero test` trains on the user's devices, and compares the result with that of one process."""

from dataclasses import replace
from pathlib import Path

import click

from hetero_cli import doctor
from hetero_cli.output import Check, as_json, report_checks
from hetero_cli.placement import Placement, global_batch_option, placement_options
from hetero_cli.trials import running, verdict

_SCRIPT = str(Path(running.__file__).with_name("comparison.py"))
_REPORT = "Please report this, with all of this output. Until it is explained, leave out devices with --devices."


@click.command("test", context_settings={"allow_interspersed_args": False})
@placement_options
@global_batch_option
@as_json
@click.argument("script", required=False, type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def selftest(placement: Placement, json: bool, script: str | None, arguments: tuple[str, ...]) -> None:
    """Train briefly on every device, and check the result against that of one process.

    It trains a small conv net, or takes the first updates of SCRIPT, whose files it leaves alone. The exit code is 1 if
    the results differ. Include the output in a bug report.
    """
    if placement.global_batch_size and not script:
        raise click.UsageError("--global-batch-size applies to a SCRIPT. Name one, or leave the option out.")
    placement.prepare("test", [script, *arguments] if script else [])
    placement = replace(placement, devices=placement.devices or "auto")
    checks = list(doctor.versions())
    try:
        checks += verdict.check_script(placement, script, arguments) if script else _check_built_in(placement)
    except running.TrialError as failure:
        cause = str(failure) if script else f"its output ended as follows.\n\n{failure}"
        checks.append(Check("training", "stopped with an error", cause))
    report_checks(checks, json)


def _check_built_in(placement: Placement) -> list[Check]:
    click.echo("hetero: training, which takes about a minute.", err=True)
    found = running.run(placement, _SCRIPT, [], None)
    description = "{device} on {host}: {kind}; over {backend}"
    checks = [Check(f"rank {rank}", description.format(**each)) for rank, each in enumerate(found["ranks"])]
    for each in found["results"]:
        figures = f"differs from one process by {each['error']:.1e}; the limit is {each['limit']:.0e}"
        checks.append(Check(each["name"], figures, None if each["error"] <= each["limit"] else _REPORT))
    if len(found["ranks"]) == 1:
        click.echo("hetero: that was one rank. For two on one device, pass --devices cpu,cpu.", err=True)
    return checks
