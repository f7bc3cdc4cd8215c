"""Assembles the shards of a tensor with standard ONNX nodes, as `sharding.assemble_shards` does with numpy."""

from collections.abc import Mapping

import onnx_ir as ir

from autoparallel.partitioner.builder import Builder
from autoparallel.sharding import DimLayout, TensorDistAttr
from autoparallel.sharding.factors import get_dim_axes, get_dim_size, is_contiguous
from autoparallel.sharding.sizes import get_symbols


def get_assembly_symbols(attr: TensorDistAttr) -> set[str]:
    """Return the symbols needed to order interleaved shards. For a model output, the inputs provide all of them."""
    return {key for dim in attr.dims if not is_contiguous(dim) for factor in dim for key in get_symbols(factor.size)}


def emit_assembly(builder: Builder, shards: Mapping[int, ir.Value], attr: TensorDistAttr) -> ir.Value:
    """Return the global tensor. `shards` has the shard of each rank in `attr.owner_ranks`."""
    for index, dim in enumerate(attr.dims):
        if axes := get_dim_axes(dim):
            groups = dict.fromkeys(attr.mesh.get_group(owner, axes) for owner in shards)
            shards = {group[0]: builder.emit("Concat", *map(shards.__getitem__, group), axis=index) for group in groups}
    assembled = shards[0]
    for index, dim in enumerate(attr.dims):
        if not is_contiguous(dim):
            assembled = builder.emit("Gather", assembled, _emit_permutation(builder, dim), axis=index)
    return assembled


def _emit_permutation(builder: Builder, dim: DimLayout) -> ir.Value:
    """Return, for each global index of `dim`, its offset in the concatenated shards."""
    group = builder.mesh.get_group(0, get_dim_axes(dim))
    indices = builder.emit("Concat", *(_emit_shard_indices(builder, dim, member) for member in group), axis=0)
    return builder.emit("ScatterElements", indices, indices, builder.range(0, get_dim_size(dim)))


def _emit_shard_indices(builder: Builder, dim: DimLayout, rank: int) -> ir.Value:
    """Return the global indices along `dim` of the shard of `rank`."""
    indices = builder.constant([0])
    for factor in dim:
        start, length = factor.get_span(builder.mesh, builder.mesh.get_coordinates(rank))
        rows = builder.unsqueeze(builder.emit("Mul", indices, builder.sizes.scalar(factor.size)), [1])
        table = builder.emit("Add", rows, builder.range(start, start + length))
        indices = builder.emit("Reshape", table, builder.constant([-1]))
    return indices
