"""The `export` command."""

from pathlib import Path

import click


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("-o", "--output", metavar="OUT", required=True, type=click.Path(path_type=Path), help="A directory.")
@click.option("--stages", is_flag=True, help="Write a pipeline as plain ONNX files, which run one after another.")
@click.option(
    "--backend",
    type=click.Choice(["mpi", "nccl"]),
    help="The backend for the collectives of the rank files; nccl needs the CUDA provider.  [default: mpi]",
)
def export(directory: Path, output: Path, stages: bool, backend: str | None) -> None:
    """Write the partition in DIR as ONNX files that run without autoparallel.

    Stock ONNX Runtime runs the rank files, one process each under mpiexec, once it has registered the library
    that comes with them. They take the model's global inputs, and rank 0 returns its global outputs.

    \b
    Examples:
      autoparallel export model.2x2 -o ranks
      autoparallel export model.pp=2 -o stages --stages
    """
    if stages and backend:
        raise click.UsageError("--stages writes files that do not communicate, so it takes no --backend.")

    from rich.console import Console

    from autoparallel.exporting import export_ranks, export_stages

    with Console(stderr=True).status("Starting") as status:
        if stages:
            count = export_stages(directory, output, status.update)
            hint = "Run them one after another, in any ONNX runtime."
        else:
            count = export_ranks(directory, output, backend or "mpi", status.update)
            hint = f"Run them under `mpiexec -n {count}`, in ONNX Runtime with the library there registered."
            if backend == "nccl":
                hint += " They need the CUDA provider."
    click.echo(f"Wrote {count} {'stage' if stages else 'rank'} files to {click.format_filename(output)}\n{hint}")
