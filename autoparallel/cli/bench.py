"""The `bench` command."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autoparallel.cli.options import FILE, PATH, add_session_options, make_dim_option
from autoparallel.errors import AutoParallelError, InputError, escape_control_characters, report_write_error

if TYPE_CHECKING:
    from autoparallel.formats.manifest import Manifest

_MIB = 2**20
_MAX_LISTED_INPUTS = 4


@click.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--against", metavar="MODEL", type=FILE, help="Also measure this unsplit model, on as many threads.")
@click.option("--trace", metavar="FILE", type=FILE, help="Write a timeline of a few steps, which Perfetto opens.")
@click.option("--input", "input_file", metavar="IN.npz", type=FILE, help="Use these inputs instead of generated ones.")
@make_dim_option("A dim of generated inputs.")
@click.option(
    "--seconds", type=click.FloatRange(0, 86400), default=3, show_default=True, help="How long to time each model."
)
@add_session_options
def bench(
    directory: Path,
    against: Path | None,
    trace: Path | None,
    input_file: Path | None,
    dims: dict[str, int],
    seconds: float,
    **options: Any,
) -> None:
    """Measure a partitioned model: latency, throughput, memory per rank and the time spent in communication."""
    from autoparallel import measurement
    from autoparallel.formats.manifest import Manifest
    from autoparallel.formats.model_io import ModelIO
    from autoparallel.runtime import Session, load_unsplit_model

    if trace is not None and not trace.parent.is_dir():
        raise InputError(f"Cannot write {trace}: the directory {trace.parent} does not exist.")
    if against is not None and not against.is_file():
        raise InputError(f"The model {against} does not exist.")
    manifest = Manifest.read(directory, require_files=options["hostfile"] is None)
    feeds = _load_feeds(directory, manifest, input_file, dims)
    ModelIO(manifest).split(feeds, None)

    with Session(directory, **options) as session:
        runners: dict[str, Callable[[], object]] = {"split": partial(session.run, None, feeds)}
        try:
            runners["split"]()
        except AutoParallelError as error:
            if input_file is not None:
                raise
            hint = f"The inputs were generated: {_format_shapes(feeds)}. Give --dim or --input."
            raise InputError(f"{error}\n{hint}") from error
        statuses = measurement.get_worker_statuses(session)
        threads = sum(status["threads"] for status in statuses)
        rank_bytes = [status["memory"] - status["idle_memory"] for status in statuses]
        memory, settings = {"split": max(rank_bytes)}, session.executor.settings
        if against is not None:
            runners["unsplit"], memory["unsplit"] = load_unsplit_model(against, feeds, settings, threads)
        times = dict(zip(runners, measurement.measure_latencies(list(runners.values()), seconds)))
        steps = measurement.trace_steps(session, feeds)

    backend = f"{options['backend']} ({statuses[0]['executor']})"
    click.echo(f"mesh {manifest.mesh} on {backend}, {threads} threads in all; inputs {_format_shapes(feeds)}\n")
    rows = [[name, *_format_timing(step_times), f"{memory[name] / _MIB:.0f} MiB"] for name, step_times in times.items()]
    if against is not None:
        ratio = statistics.median(times["split"]) / statistics.median(times["unsplit"])
        rows.append(["ratio", f"{ratio:.2f}", "", "", f"{memory['split'] / max(memory['unsplit'], 1):.2f}"])
    _print_table(["", "median latency", "90th percentile", "throughput", "memory per process"], rows)
    click.echo()
    rows, kinds = [], ("compute", "communication")
    for rank, byte_count in enumerate(rank_bytes):
        fractions = (f"{measurement.get_median_time_fraction(steps, rank, kind):.1%}" for kind in kinds)
        rows.append([str(rank), f"{byte_count / _MIB:.0f} MiB", *fractions])
    _print_table(["rank", "memory", *kinds], rows)
    click.echo("\nMemory is what loading and running added to a process. Communication includes waiting for others.")
    click.echo(escape_control_characters(_describe_concurrency(manifest)))
    if trace is not None:
        with report_write_error(trace):
            trace.write_text(json.dumps(measurement.build_trace_document(steps)))
        click.echo(f"The timeline is in {trace}: open it in Perfetto.")


def _describe_concurrency(manifest: Manifest) -> str:
    """Describe how calls from several threads share the ranks."""
    from autoparallel.sharding.roles import get_stage_count

    concurrency, mesh = manifest.concurrency, manifest.mesh
    counts = {
        "replicas": mesh.get_group_size(concurrency.replica_axes),
        "stages": get_stage_count(mesh) if concurrency.stages_overlap else 1,
    }
    overlapping = " of ".join(f"{count} {kind}" for kind, count in counts.items() if count > 1)
    lines = [f"Concurrent calls overlap, on {overlapping}." if overlapping else "Concurrent calls take turns."]
    lines += [f"  {reason[0].upper()}{reason[1:]}." for reason in concurrency.obstacles]
    if concurrency.dependent_rows:
        return "\n".join([*lines, f"Requests cannot be merged, since {concurrency.dependent_rows}."])
    return "\n".join([*lines, "Requests can be merged (max_batch)."])


def _load_feeds(
    directory: Path, manifest: Manifest, input_file: Path | None, dims: Mapping[str, int]
) -> dict[str, Any]:
    from autoparallel.formats.npz import read_npz

    if input_file is not None:
        if dims:
            raise InputError("--dim applies only to generated inputs. Remove either --dim or --input.")
        return read_npz(input_file, manifest.containers)
    from autoparallel.verification.sample import generate_sample_inputs

    return generate_sample_inputs(directory, manifest, dims)


def _format_timing(times: Sequence[float]) -> list[str]:
    median, percentile_90 = statistics.median(times), statistics.quantiles(times, n=10, method="inclusive")[-1]
    return [f"{1e3 * median:.2f} ms", f"{1e3 * percentile_90:.2f} ms", f"{len(times) / sum(times):.1f} steps/s"]


def _format_shapes(feeds: Mapping[str, Any]) -> str:
    shown = [f"{name}{list(getattr(value, 'shape', ()))}" for name, value in list(feeds.items())[:_MAX_LISTED_INPUTS]]
    more = [f"and {len(feeds) - _MAX_LISTED_INPUTS} more"] if len(feeds) > _MAX_LISTED_INPUTS else []
    return escape_control_characters(" ".join(shown + more))


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    for first, *rest in (header, *rows):
        click.echo("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
