"""The `annotate` command."""

from pathlib import Path
from typing import Any

import click

from autoparallel.cli.options import FILE, MESH_HELP, PATH, add_plan_options


@click.command()
@click.argument("model", type=PATH)
@click.option("--mesh", required=True, help=MESH_HELP)
@click.option("-o", "--output", metavar="OUT.onnx", required=True, type=FILE)
@add_plan_options
def annotate(
    model: Path, mesh: str, output: Path, shard: list[tuple[str, str]], shardings: Path | None, **options: Any
) -> None:
    """Write MODEL with its plan as ONNX's multi-device annotations (IR 11).

    ONNX Runtime still runs the result unsplit, and `partition` produces the same programs from it.

    \b
    Example:
      autoparallel annotate model.onnx --mesh 2x2 -o annotated.onnx
    """
    from rich.console import Console

    from autoparallel import compiler
    from autoparallel.formats.tables import read_shardings

    layouts = [*(read_shardings(shardings).items() if shardings else ()), *shard]
    with Console(stderr=True).status("Planning"):
        compiler.annotate(model, mesh, output, shardings=layouts, **options)
    click.echo(f"Wrote {click.format_filename(output)}")
