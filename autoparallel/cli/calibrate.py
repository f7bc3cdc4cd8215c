"""The `calibrate` command."""

from pathlib import Path

import click

from autoparallel.cli.options import PATH, POSITIVE, add_verbose_option
from autoparallel.errors import InputError
from autoparallel.formats.atomic_write import replace_file


@click.command()
@click.option("-o", "--output", metavar="FILE", type=PATH, help="[default: print it]")
@click.option("--threads", type=POSITIVE, default=1, show_default=True, help="Threads per rank.")
@click.option("--seconds", type=click.FloatRange(0, 600), default=1, show_default=True, help="Time per measurement.")
@add_verbose_option
def calibrate(output: Path | None, threads: int, seconds: float) -> None:
    """Measure this machine's CPU, and write a cluster file for `partition --cluster`. Keep the machine idle."""
    from rich.console import Console

    from autoparallel import calibration
    from autoparallel.cluster import format_cluster

    if output and (output.is_dir() or not output.parent.is_dir()):
        cause = "it is a directory" if output.is_dir() else "its directory is missing"
        raise InputError(f"cannot write {output}: {cause}")
    if output and output.suffix.lower() == ".json":
        raise InputError(f"calibrate writes TOML, so name the file {output.with_suffix('.toml')}")
    with Console(stderr=True).status("Starting") as status:
        cluster = calibration.calibrate(threads, seconds, status.update)
    text = f"# Measured by `autoparallel calibrate --threads {threads}`.\n{format_cluster(cluster)}"
    if output:
        try:
            with replace_file(output) as temporary_path:
                temporary_path.write_text(text, "utf-8")
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}. The measurements were:\n{text}") from None
    click.echo(f"{text}\nWrote {click.format_filename(output)}" if output else text.rstrip())
