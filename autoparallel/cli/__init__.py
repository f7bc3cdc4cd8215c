"""The command line. Commands import what they need when they run, so that `--help` is fast."""

import os
import signal
import sys
import threading
import warnings
from typing import Any

import click

from autoparallel.cli.annotate import annotate
from autoparallel.cli.bench import bench
from autoparallel.cli.calibrate import calibrate
from autoparallel.cli.explain import explain
from autoparallel.cli.export import export
from autoparallel.cli.generate import generate
from autoparallel.cli.partition import partition
from autoparallel.cli.run import run
from autoparallel.cli.serve import serve
from autoparallel.cli.train import train
from autoparallel.cli.verify import verify
from autoparallel.errors import AutoParallelError, InputError, PartitionWarning, escape_control_characters


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AutoParallelError as error:
            click.echo(f"Error: {escape_control_characters(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(
    cls=_CommandGroup,
    commands=[partition, run, verify, explain, bench, calibrate, annotate, export, generate, serve, train],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="onnx-autoparallel")
def command() -> None:
    """Split an ONNX model over a mesh of devices, and run it there.

    \b
    Examples:
      autoparallel partition model.onnx --mesh 2x2
      autoparallel verify model.onnx model.2x2
      autoparallel run model.2x2 --input in.npz --output out.npz
    """


def main() -> None:
    # Raise SystemExit on SIGTERM, so that partly written files are removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    warnings.simplefilter("ignore", PartitionWarning)  # the summary prints them
    warnings.formatwarning = lambda message, *_: f"Warning: {escape_control_characters(str(message))}\n"
    try:
        command()
    except SystemExit as exit_request:
        # An interrupted solver may take seconds to notice, and Python would wait for its thread.
        if any(thread.name.startswith("solver") for thread in threading.enumerate()):
            sys.stderr.flush()
            os._exit(exit_request.code if isinstance(exit_request.code, int) else 1)
        raise
