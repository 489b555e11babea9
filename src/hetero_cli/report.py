"""`hetero report` writes a run's page as one HTML file."""

import os
from pathlib import Path

import click

from hetero_cli import page, record, runs
from hetero_cli.output import as_json, emit
from hetero_cli.page.view import describe, view_of

_LISTED_RUNS = 10


@click.command()
@click.argument("logdir", type=click.Path(exists=True, path_type=Path))
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Default: beside the record.")
@as_json
def report(logdir: Path, output: Path | None, json: bool) -> None:
    """Write the latest run in LOGDIR as one HTML file, which needs no internet.

    With --json it prints a summary, and writes the file only if --output is given.
    """
    try:
        latest, *others = runs.find(logdir)
        found = record.read(latest.path)
    except record.UnreadableRecord as error:
        raise click.ClickException(str(error)) from None
    if others:
        listed = "".join(f"\n  {describe(each)}{os.sep}{each.path.name}" for each in others[:_LISTED_RUNS])
        click.echo(
            f"hetero: this is the latest of {1 + len(others)} runs. For another, name its record:{listed}", err=True
        )
    if output or not json:
        page.require("plotly")
        output = output or found.path.with_suffix(".html")
        if output.exists() and output.samefile(found.path):
            raise click.UsageError(f"{output} is the record itself. Pass another --output.")
        try:
            output.write_text(page.html(view_of(found, is_live=False)), "utf-8")
        except OSError as error:
            raise click.ClickException(
                f"{output} cannot be written: {error.strerror}. Pass another --output."
            ) from None
    emit(found.summary() if json else str(output))
