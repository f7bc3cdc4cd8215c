"""The `partition` command."""

import json
import re
from pathlib import Path
from typing import Any

import click

from autoparallel.cli.options import MESH_HELP, PATH, POSITIVE, add_plan_options, add_training_options

_MICRO_BATCHES_HELP = "Cut each pipeline or training step into N micro-batches.  [default: by the step's sizes]"


@click.command()
@click.argument("model", type=PATH)
@click.option("--mesh", help=MESH_HELP)
@click.option("--devices", metavar="N", type=int, help="Search for the best mesh of N devices, instead of --mesh.")
@click.option("-o", "--output", metavar="DIR", type=PATH, help="[default: MODEL's stem.MESH]")
@click.option("--file", "files", multiple=True, metavar="GLOB", help="The directory's models to split.  [default: all]")
@add_plan_options
@click.option("--micro-batches", metavar="N", type=POSITIVE, help=_MICRO_BATCHES_HELP)
@add_training_options
@click.option("--pass", "passes", multiple=True, metavar="NAME", help="Run this pass too.")
@click.option("--no-pass", "no_passes", multiple=True, metavar="NAME", help="Skip this default pass.")
@click.option("--strict", is_flag=True, help="Fail if an op can only run replicated.")
@click.option(
    "--plan-only", is_flag=True, help="Write no programs; with -o, only a plan for `explain`. Weights may be absent."
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def partition(
    model: Path,
    mesh: str | None,
    output: Path | None,
    files: tuple[str, ...],
    shard: list[tuple[str, str]],
    shardings: Path | None,
    plan_only: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Write one program per rank for MODEL: an ONNX file, a directory of models, or a Hugging Face repository.

    \b
    Examples:
      autoparallel partition model.onnx --devices 4 --memory-limit 8GiB
      autoparallel partition model.onnx --devices 8 --cluster dgx-h100 --backend nccl
      autoparallel partition model.onnx --mesh 2x2
      autoparallel partition model.onnx --mesh tp=4 --dim sequence_length=1 -o out
      autoparallel partition mlp.onnx --mesh x=2 --shard 'w1=_,x' --plan propagate
      autoparallel partition encoder.onnx --mesh pp=2 --objective throughput --dim batch_size=16
      autoparallel partition gpt2.onnx --mesh dp=2 --train causal-lm:logits
    """
    from rich.console import Console

    from autoparallel import compiler
    from autoparallel.compiler.hub import download_repository, is_repository_id
    from autoparallel.compiler.output_directory import list_previous_output
    from autoparallel.compiler.parts import predict_combined_peak
    from autoparallel.compiler.source_directory import find_source_directory
    from autoparallel.formats.tables import read_shardings
    from autoparallel.ir.files import find_model_file

    repository_name = model.name if is_repository_id(model) else None
    if repository_name:
        model = download_repository(model.as_posix(), files)

    def get_output_directory(mesh_text: str) -> Path:
        normalized = re.sub(r"\s", "", mesh_text).lower().replace("\N{MULTIPLICATION SIGN}", "x").replace("*", "x")
        source = find_source_directory(model, files)
        first, *others = source.models.values() if source else [find_model_file(model)]
        suffix = ".train" if options["train"] else ""
        name = repository_name or (model.resolve().name if others else first.stem)
        return output or Path(f"{name}{suffix}.{normalized}")

    if not plan_only and (output or mesh):
        list_previous_output(get_output_directory(mesh or ""))
    options["shardings"] = [*(read_shardings(shardings).items() if shardings else ()), *shard]
    with Console(stderr=True).status("Starting") as status:
        parts = compiler.partition(model, mesh, plan_only=plan_only, files=files, progress=status.update, **options)
        directory = get_output_directory(mesh or str(parts.context.mesh.as_requested))
        if not plan_only:
            parts.save(directory, progress=status.update)
        elif output:
            parts.save_plan(output)
    if as_json:
        document = {"folder": None if plan_only and not output else str(directory), **parts.summary.to_json()}
        if len(parts.models) > 1:
            document["models"] = {name: model_parts.summary.to_json() for name, model_parts in parts.models.items()}
            document["peak_bytes"] = predict_combined_peak(parts.models.values())
        click.echo(json.dumps(document, indent=2))
    elif plan_only:
        click.echo(repr(parts))
    else:
        count = len(parts) * max(len(parts.models), 1)
        click.echo(f"{parts!r}\nWrote {count} rank programs to {click.format_filename(directory)}")
