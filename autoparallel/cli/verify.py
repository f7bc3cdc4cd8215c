"""The `verify` command."""

from pathlib import Path
from typing import Any

import click

from autoparallel.cli.options import NON_NEGATIVE, add_rank_options, make_dim_option
from autoparallel.errors import escape_control_characters

_TOLERANCE_HELP = "Allowed error, relative to an output's scale.  [default: 1e-4; more for half precision]"


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="[MODEL] DIR")
@click.option("--input", "input_file", metavar="IN.npz", help="Use these inputs instead of generated ones.")
@click.option("--expected", "expected_file", metavar="OUT.npz", help="Compare with these outputs, not with MODEL.")
@make_dim_option("Fix a dynamic dim.")
@click.option("--tolerance", type=float, help=_TOLERANCE_HELP)
@add_rank_options
@click.option("--seed", type=NON_NEGATIVE, default=0, metavar="N", help="The seed for generated inputs.")
def verify(
    paths: tuple[str, ...], input_file: str | None, expected_file: str | None, dims: dict[str, int], **options: Any
) -> None:
    """Compare the rank programs in DIR with the unsplit MODEL.

    It generates valid inputs at several sizes, prints the error of each output, and exits with 1 if one differs or
    was left unchecked. For a model too large to run unsplit, leave MODEL out and give --input and --expected.
    """
    if len(paths) != (2 if expected_file is None else 1) or (expected_file is not None and input_file is None):
        raise click.UsageError("Give MODEL DIR, or DIR --input IN.npz --expected OUT.npz.")

    from autoparallel import verification
    from autoparallel.formats.manifest import Manifest
    from autoparallel.formats.models import ModelListing
    from autoparallel.formats.npz import read_npz

    def verify_model(source: str | None, output_directory: Path) -> bool:
        containers = Manifest.read(output_directory).containers
        inputs = None if input_file is None else read_npz(input_file, containers)
        expected = None if expected_file is None else read_npz(expected_file, containers)
        report = verification.verify(source, output_directory, inputs=inputs, expected=expected, dims=dims, **options)
        click.echo(report)
        return report.ok

    model, directory = paths[0] if expected_file is None else None, Path(paths[-1])
    listing = ModelListing.read(directory) if model and Path(model).is_dir() else None
    if listing is None:
        results = [verify_model(model, directory)]
    elif len(listing.models) > 1 and (input_file or dims):
        raise click.UsageError(f"{directory} holds several models. With --input or --dim, verify one of them.")
    else:
        results = []
        for name, entry in listing.models.items():
            if len(listing.models) > 1:
                click.echo(f"\n{escape_control_characters(name)}")
            results.append(verify_model(str(Path(paths[0], entry.source)), directory / entry.folder))
    if not all(results):
        raise SystemExit(1)
