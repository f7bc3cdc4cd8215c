#!/usr/bin/env python3
"""Partitions full-size models with no annotations, verifies them at several sizes, and prints a table of the results.

Collectives and weight bytes are counted in the written rank programs, not taken from the plan. The time is that of
partitioning and saving.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel.formats.manifest import Manifest, get_main_file_name
from scripts.fetch_models import DEFAULT_DIR, RECIPES, fetch_model

MESHES = dict.fromkeys(RECIPES, "2x2") | {"piper": "2", "kokoro": "2"}
COLLECTIVES = {"AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Broadcast", "Gather", "Scatter", "Send", "Recv"}
ROW_FORMAT = "{:<14} {:<5} {:>5} {:>11} {:>9} {:>6} {:>11} {:>12} {:>11}  {}"


type Inputs = dict[str, np.ndarray]


def generate_piper_inputs() -> Iterator[Inputs]:
    """Yield inputs whose two noise scales are 0, since Piper's output is otherwise random."""
    rng = np.random.default_rng(0)
    for batch, length in [(1, 9), (1, 40), (3, 17)]:
        phonemes, scales = rng.integers(1, 100, (batch, length)), np.array([0, 1, 0], np.float32)
        yield {"input": phonemes, "input_lengths": np.full(batch, length), "scales": scales}


def count_weight_bytes(graph: ir.Graph) -> int:
    tensors = [value.const_value for block in (graph, *graph.subgraphs()) for value in block.initializers.values()]
    attributes = (attribute for node in graph.all_nodes() for attribute in node.attributes.values())
    tensors += [attribute.as_tensor() for attribute in attributes if attribute.type == ir.AttributeType.TENSOR]
    return sum(tensor.nbytes for tensor in tensors)


def count_collectives(graph: ir.Graph) -> int:
    """Count the collectives of one step. A Loop's body counts once, and an If counts as its larger branch."""
    count = 0
    for node in graph:
        blocks = [
            attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH
        ]
        count += node.domain == "ai.autoparallel" and node.op_type in COLLECTIVES
        count += max(map(count_collectives, blocks), default=0)
    return count


def check_model(name: str, model: Path, output_directory: Path) -> bool:
    mesh, all_inputs = MESHES[name], generate_piper_inputs() if name == "piper" else [None]
    start = time.process_time()
    ap.partition(model, mesh=mesh).save(output_directory)
    seconds = time.process_time() - start
    reports = [ap.verify(model, output_directory, inputs=inputs, threads=1) for inputs in all_inputs]
    rank_graphs = [
        ir.load(output_directory / get_main_file_name(rank)).graph
        for rank in range(Manifest.read(output_directory).mesh.size)
    ]
    ok = all(report.ok for report in reports)
    cells = [
        sum(len(report.cases) for report in reports),
        f"{max((error for report in reports for error in report.errors.values()), default=np.nan):.1e}",
        f"{max(comparison.tolerance.value for report in reports for comparison in report.comparisons):g}",
        max(report.segment_count for report in reports) or 1,
        max(map(count_collectives, rank_graphs)),
        f"{max(map(count_weight_bytes, rank_graphs)) / count_weight_bytes(ir.load(model).graph):.3f}",
        f"{seconds:.1f}",
    ]
    print(ROW_FORMAT.format(name, mesh, *cells, "ok" if ok else "FAILED"), flush=True)
    for report in reports:
        if not report.ok:
            print(report, file=sys.stderr)
    return ok


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(MESHES)}")
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR, help="where the models are, or are fetched to")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MESHES]:
        parser.error(f"no model '{unknown[0]}'; choose from {', '.join(MESHES)}")
    models = {name: fetch_model(name, arguments.dir) for name in arguments.names or MESHES}

    titles = "cases", "worst error", "tolerance", "pieces", "collectives", "weight share", "CPU seconds"
    print(ROW_FORMAT.format("model", "mesh", *titles, ""))
    pass_count = 0
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as work_directory:
            try:
                pass_count += check_model(name, model, Path(work_directory))
            except ap.AutoParallelError as error:
                print(f"{name:<14} {MESHES[name]:<5} FAILED: {error}", flush=True)
    return 0 if pass_count == len(models) else 1


if __name__ == "__main__":
    sys.exit(main())
