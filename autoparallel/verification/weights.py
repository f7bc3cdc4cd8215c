"""Compares the ranks' shards with the model's weights, since no input reads every table row or every expert."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from autoparallel.formats.manifest import resolve_data_directory
from autoparallel.ir import Program, maps
from autoparallel.onnx_graph.rank_programs import read_programs
from autoparallel.sharding import Array
from autoparallel.verification.placements import PlannedValue


def find_wrong_weights(
    directory: Path, rank_count: int, program: Program, planned_values: Sequence[PlannedValue]
) -> Iterator[str]:
    """Yield each wrong shard. Weights that a pass renamed, retyped or reshaped are checked only through the outputs."""
    name_counts = Counter(value.name for value in program.values())
    weights = [entry for entry in planned_values if entry.op.role == "weight" and name_counts[entry.value.name] == 1]
    for rank in range(rank_count):
        graph = maps.from_proto(read_programs(directory, rank)[0]).graph
        ir.external_data.set_base_dir(graph, resolve_data_directory(directory))
        for weight in weights:
            tensor, initializer = weight.value.const_value, graph.initializers.get(weight.key.name)
            shard = initializer.const_value if initializer else None
            if tensor is None or shard is None or shard.dtype != tensor.dtype or shard.dtype == ir.DataType.STRING:
                continue
            shapes = tuple(tensor.shape.numpy()), tuple(shard.shape.numpy())
            if shapes != (weight.layout.shape, weight.layout.get_local_shape(rank)):
                continue
            expected = weight.layout.get_shard(tensor.numpy(), rank)
            if not np.array_equal(_view_bytes(shard.numpy()), _view_bytes(expected)):
                yield f"'{weight.key.name}' on rank {rank}"


def _view_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
