"""The `explain` command."""

import json
from pathlib import Path

import click

from autoparallel.errors import InputError


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--html", "html_file", metavar="FILE", type=click.Path(path_type=Path), help="Write an interactive page.")
@click.option("--json", "as_json", is_flag=True, help="Print the explanation as JSON.")
def explain(directory: Path, html_file: Path | None, as_json: bool) -> None:
    """Explain the plan in DIR, and how to change it.

    For each layer it shows the layouts, every collective with its reason, and what stayed replicated. The page of
    --html works offline, and also shows the ranks' shards, their memory, the timeline and the graph.

    \b
    Examples:
      autoparallel explain model.2x2
      autoparallel explain model.2x2 --html plan.html
    """
    from dataclasses import asdict

    from autoparallel.formats.manifest import FILE_NAME, Manifest
    from autoparallel.formats.plan_record import PlanRecord
    from autoparallel.report import explanation, page, terminal
    from autoparallel.report.layers import find_layers

    record = PlanRecord.read(directory)
    if html_file:
        stored_files = (FILE_NAME, *Manifest.read(directory, require_files=False, allow_plan_only=True).files)
        if html_file.resolve() in {(directory / name).resolve() for name in stored_files}:
            raise InputError(f"{html_file} is a file of the partition.\nGive the page another name.")
        try:
            html_file.write_bytes(page.render_page(record, directory.resolve().name).encode())
        except OSError as error:
            raise InputError(f"cannot write the page {html_file}: {error.strerror}") from error
    if html_file and not as_json:
        click.echo(f"Wrote {click.format_filename(html_file)}")
    else:
        result = explanation.explain(record, find_layers(record))
        click.echo(json.dumps(asdict(result), indent=2) if as_json else terminal.format_explanation(result))
