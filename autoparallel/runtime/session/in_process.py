"""Runs models in this process: all ranks on threads, for tests and meshes of any size, or the unsplit model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from onnx import ModelProto
from onnxruntime import SessionOptions

from autoparallel.errors import InputError, format_error
from autoparallel.formats import FilePath
from autoparallel.formats.directory_snapshot import guard_files
from autoparallel.formats.manifest import Manifest, resolve_data_directory
from autoparallel.formats.model_io import ModelIO
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.rank_programs import read_programs
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.protocol.messages import Values
from autoparallel.runtime.settings import Settings
from autoparallel.runtime.worker import host_resources
from autoparallel.runtime.worker.model_runner import ModelRunner
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.providers import find_provider

type _Programs = Sequence[tuple[ModelProto, ModelProto]]


def run_in_process(folder: FilePath, feeds: Mapping[str, Value]) -> dict[str, Value]:
    """Run a partitioned model once, with one thread per rank.

    Args:
        folder: The output directory of `partition`.
        feeds: The global inputs, by name.

    Returns:
        The global outputs, by name.

    Raises:
        InputError: If the directory is damaged, or `feeds` do not match the model's inputs.
        AutoParallelError: If a rank fails, or the ranks deadlock.
    """
    manifest = Manifest.read(folder)
    model_io = ModelIO(manifest)
    request = model_io.split(feeds, None)
    with guard_files(Path(folder), manifest):
        programs = [read_programs(Path(folder), rank) for rank in range(manifest.mesh.size)]
        results = _run_on_threads(programs, request.feeds, OrtSessionFactory(resolve_data_directory(folder)))
    return dict(zip(request.outputs, model_io.join(request, results)))


def run_ranks_in_process(programs: _Programs, feeds: Sequence[Values]) -> list[dict[str, Value]]:
    """Run each rank's (main, startup) pair in `programs` once on its local `feeds`, and return its local results."""
    return _run_on_threads(programs, feeds, OrtSessionFactory())


def load_unsplit_model(
    path: Path, feeds: Mapping[str, Value], settings: Settings, thread_count: int
) -> tuple[Callable[[], object], int]:
    """Load the model at `path` with the provider and custom ops of `settings`, and run it once on `feeds`.

    Return a function that repeats that step, and the bytes of memory that loading and running have added.
    """
    provider, options = find_provider(*settings.providers[0]), SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    host_resources.trim_heap()
    memory_before = host_resources.measure_memory()
    try:
        for library in settings.custom_ops:
            options.register_custom_ops_library(library)
        run_step = partial(provider.create_session(path, options).run, None, feeds)
        run_step()
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise InputError(f"ONNX Runtime cannot run {path} on these inputs: {format_error(error)}") from error
    host_resources.trim_heap()
    return run_step, host_resources.measure_memory() - memory_before


def _run_on_threads(programs: _Programs, feeds: Sequence[Values], factory: OrtSessionFactory) -> list[dict[str, Value]]:
    def run_rank(world: ProcessGroup) -> dict[str, Value]:
        runner = ModelRunner(*programs[world.rank], world, factory)
        return runner.run(feeds[world.rank], runner.outputs)

    return ProcessGroup.on_threads(len(programs), run_rank)
