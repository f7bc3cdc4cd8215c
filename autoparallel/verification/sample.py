"""Generates inputs of a typical size for benchmarks, from an output directory alone."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest, get_main_file_name
from autoparallel.formats.values import parse_dtype
from autoparallel.sharding.roles import get_batch_axes
from autoparallel.verification.dims import CaseSizes, apply_fixed_dims, propose_assignments, resolve_dim
from autoparallel.verification.reference import FilePath, read_graph
from autoparallel.verification.roles import InputInfo, InputRole, analyze_input

_LENGTH = 128


def generate_sample_inputs(directory: FilePath, manifest: Manifest, dims: Mapping[str, int]) -> dict[str, Any]:
    """Return one row per `dp` rank, with 128 tokens, or 1 token after 128 cached ones. `dims` overrides those sizes."""
    first_ranks = {spec.name: spec.ranks[0] for spec in manifest.inputs if spec.ranks}
    graphs = {rank: read_graph(Path(directory, get_main_file_name(rank))) for rank in set(first_ranks.values())}
    inputs = []
    for spec in (spec for spec in manifest.inputs if spec.default is None):
        if spec.dtype in (None, "string") or spec.shape is None:
            raise InputError(f"Cannot generate the input '{spec.name}'.\nGive the inputs with --input.")
        graph_inputs = graphs[first_ranks[spec.name]].inputs if spec.ranks else ()
        local = [value for value in graph_inputs if value.name == spec.name]
        unused = InputInfo(spec.name, parse_dtype(str(spec.dtype)), (), InputRole.DATA, None, None, {})
        inputs.append(replace(analyze_input(local[0]) if local else unused, dims=spec.shape, fixed_sizes={}))
    length = 1 if any(info.cache_axis is not None for info in inputs) else _LENGTH
    row_count = manifest.mesh.get_group_size(get_batch_axes(manifest.mesh))
    sizes = apply_fixed_dims(inputs, CaseSizes(row_count, length, _LENGTH), dims)
    assignment, rng = next(propose_assignments(inputs, (), dims)), np.random.default_rng(0)
    feeds = {}
    for info in inputs:
        shape = [resolve_dim(dim, assignment, sizes) for dim in info.dims]
        values = rng.uniform(0.1, 0.9, shape) if info.role == InputRole.DATA else info.role != InputRole.INDEX
        feeds[info.name] = np.full(shape, values).astype(info.dtype)
    return feeds
