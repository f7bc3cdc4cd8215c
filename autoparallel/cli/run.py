"""The `run` command."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from autoparallel.cli.options import FILE, PATH, add_session_options
from autoparallel.errors import InputError


@click.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--input", "input_file", metavar="IN.npz", type=FILE, required=True, help="The global inputs, by name.")
@click.option("--output", "output_file", metavar="OUT.npz", type=FILE, required=True, help="The global outputs.")
@add_session_options
def run(directory: Path, input_file: Path, output_file: Path, hostfile: Path | None, **options: Any) -> None:
    """Run a partitioned model, one process per rank.

    Under mpiexec, srun or torchrun, each process is one rank, and rank 0 reads the inputs and writes the outputs.
    """
    from autoparallel.formats.manifest import Manifest
    from autoparallel.formats.npz import read_npz, write_npz
    from autoparallel.runtime import Executor, ProcessGroup, Session, Settings

    with ExitStack() as stack:
        world = None
        if Executor.has_external_launcher():
            if hostfile is not None:
                raise InputError("A launcher has already started this process as a rank.\nRemove --hostfile.")
            # Join before anything can fail: a launcher may wait forever for a process that exits without joining.
            world = stack.enter_context(ProcessGroup.join("gloo" if options["backend"] == "gloo" else "mpi"))
            if world.rank != 0:
                Executor.serve(world, directory, Settings.from_arguments(**options))
                return
        # Starting the ranks can take long, so all checks that do not need them come first.
        manifest = Manifest.read(directory, require_files=hostfile is None and world is None)
        feeds = read_npz(input_file, manifest.containers)
        if not output_file.parent.is_dir():
            raise InputError(f"Cannot write {output_file}: the directory {output_file.parent} does not exist.")
        Session.check_request(directory, manifest, feeds)
        outputs = stack.enter_context(Session(directory, hostfile=hostfile, launcher=world, **options)).run(None, feeds)
    write_npz(output_file, {spec.name: output for spec, output in zip(manifest.outputs, outputs)})
