"""Reads the output directory that is exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from autoparallel.compiler.output_files import ProgressCallback
from autoparallel.errors import InputError
from autoparallel.formats.directory_snapshot import guard_files
from autoparallel.formats.manifest import Manifest, StoredFile, get_main_file_name, get_startup_file_name
from autoparallel.formats.values import Value
from autoparallel.ir.files import read_model
from autoparallel.onnx_graph.migration import migrate_program
from autoparallel.onnx_graph.rank_programs import bind_startup_results
from autoparallel.runtime import run_ranks_in_process


@dataclass(frozen=True)
class ExportSource:
    """The programs to export. Startup results are initializers of the main programs. Weights stay in their files."""

    directory: Path
    manifest: Manifest
    mains: Sequence[ModelProto]
    startups: Sequence[ModelProto]

    @classmethod
    def read(cls, directory: Path, progress: ProgressCallback) -> ExportSource:
        progress("Checking the directory")
        manifest = Manifest.read(directory)
        ranks = range(manifest.mesh.size)
        with guard_files(directory, manifest):
            startups = [read_model(directory / get_startup_file_name(rank), load_weights=True) for rank in ranks]
            # Not `read_programs`: the weights must keep their file names, even where those are symbolic links.
            mains = [read_model(directory / get_main_file_name(rank), load_weights=True) for rank in ranks]
            for program in (*mains, *startups):
                migrate_program(program)
            return cls(directory, manifest, list(map(bind_startup_results, mains, _run_startups(startups))), startups)

    def check_copy(self, copy: Path) -> None:
        """Raise InputError if the file `copy` differs from the manifest, which was read long before it was copied."""
        stored = self.manifest.files[copy.name]
        if StoredFile.from_path(copy, stored.ranks) != stored:
            raise InputError(f"{self.directory / copy.name} changed during the export.\nExport again.")


def _run_startups(startups: Sequence[ModelProto]) -> Sequence[Mapping[str, Value]]:
    """Return each rank's startup results. All ranks run together, because a startup block may communicate."""
    if not any(startup.graph.output for startup in startups):
        return [{} for _ in startups]
    empty_model = ModelProto(ir_version=startups[0].ir_version, opset_import=startups[0].opset_import)
    results = run_ranks_in_process([(startup, empty_model) for startup in startups], [{} for _ in startups])
    for name in (name for outputs in results for name, value in outputs.items() if not isinstance(value, np.ndarray)):
        raise InputError(
            f"The startup block computes '{name}', which is not a tensor, so no file can hold it.\n"
            "Have its dist op compute it in the main block."
        )
    return results
