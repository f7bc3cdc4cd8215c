"""The two forms of an export: one file per rank, or one per pipeline stage."""

from pathlib import Path

from autoparallel.compiler.output_files import ProgressCallback
from autoparallel.errors import InputError
from autoparallel.exporting.ranks import build_rank_programs
from autoparallel.exporting.source import ExportSource
from autoparallel.exporting.stages import build_stage_programs
from autoparallel.exporting.writer import list_previous_export, write_export
from autoparallel.formats.manifest import get_main_file_name
from autoparallel.gc_tuning import reduce_gc_frequency
from autoparallel.native import find_library
from autoparallel.native.lowering import lower_standalone
from autoparallel.native.support import NcclPolicy, get_unsupported_reason
from autoparallel.onnx_graph.float16_upcast import upcast_float16


@reduce_gc_frequency()
def export_ranks(
    directory: Path, output: Path, backend: str = "mpi", progress: ProgressCallback = lambda step: None
) -> int:
    """Write one file per rank of `directory`, and the op library, to `output`. Return the number of ranks."""
    list_previous_export(output)
    if (library := find_library()) is None:
        raise InputError(
            "Rank files need the op library, which was not built when autoparallel was installed.\n"
            "Install a C compiler, and then autoparallel again. A pipeline's --stages need no library."
        )
    source = ExportSource.read(directory, progress)
    rank_count, files = source.manifest.mesh.size, {}
    for rank, main in enumerate(build_rank_programs(source)):
        progress(f"Lowering the program of rank {rank}")
        if reason := get_unsupported_reason(main):
            raise InputError(
                f"Rank {rank} of {directory} cannot be exported: {reason}.\n"
                "Partition with another mesh or other cuts, or use `autoparallel run`."
            )
        nccl = NcclPolicy.from_backend(backend, source.manifest.mesh, rank)
        if nccl is None:
            upcast_float16(main.graph)
        files[get_main_file_name(rank)] = lower_standalone(main, source.startups[rank], rank, rank_count, nccl)
    write_export(output, source, files, library, {"form": "ranks", "backend": backend}, progress)
    return rank_count


@reduce_gc_frequency()
def export_stages(directory: Path, output: Path, progress: ProgressCallback = lambda step: None) -> int:
    """Write one standard ONNX file per pipeline stage of `directory` to `output`. Return the number of stages."""
    list_previous_export(output)
    source = ExportSource.read(directory, progress)
    is_cpu_plan = source.manifest.plan.get("backend") != "nccl"
    for main in source.mains if is_cpu_plan else ():
        upcast_float16(main.graph)
    files = {f"stage{stage}.onnx": program for stage, program in enumerate(build_stage_programs(source))}
    write_export(output, source, files, None, {"form": "stages"}, progress)
    return len(files)
