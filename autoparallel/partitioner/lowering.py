"""Writes one op that is not control flow for one rank, and handles empty shards and random ops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir import TensorInfo
from autoparallel.partitioner.context import DistOp, DistOpContext, get_dist_op
from autoparallel.rules.traits import get_traits, is_random
from autoparallel.sharding.roles import get_stage_count
from autoparallel.sharding.sizes import maximum, product, with_size


def lower_op(context: DistOpContext) -> Sequence[ir.Value]:
    """Write the op of `context` with its dist op, guarded against empty shards, and return the local outputs."""
    builder, attr = context.build, context.dist_attr
    dist_op = get_dist_op(context.op, attr)
    # A dist op that communicates must run on all ranks, and guards its own kernels.
    guarded = (layout for factor, layout in attr.split_factors if not factor.takes_empty)
    lengths = [] if context.exchanges else builder.get_guard_lengths(guarded)
    has_rank_dependent_size = attr.signature.routes_tokens and context.op.introduces_symbols
    if not lengths or has_rank_dependent_size:
        results = dist_op(context)
    elif context.op.introduces_symbols:
        results = _lower_on_padded_inputs(context, dist_op)
    else:
        reduction = next((output.reduction for output in attr.outputs if output), "sum")
        results = builder.unless_empty(lengths, lambda: dist_op(context), context.results, reduction)
    return _broadcast_random_results(context, results) if is_random(context.op) else results


def lower_op_with_bodies(context: DistOpContext, bodies: Mapping[str, ir.Graph]) -> Sequence[ir.Value]:
    """Copy an op such as SequenceMap, with the `bodies` that were copied for this rank."""
    mesh = context.build.mesh
    for node in context.work_block.get_nested_nodes(context.src_op)[1:] if mesh.size > get_stage_count(mesh) else ():
        if _may_be_random(node) and "seed" not in node.attributes:
            raise InputError(
                f"{node.op_type} in the body of {context.op.type} has no seed, so each rank would draw different "
                "numbers.\nSet its attribute seed, or use a mesh with only the axis pp."
            )
    return context.copy(**bodies)


def _may_be_random(node: ir.Node) -> bool:
    traits = get_traits(node)
    if traits.random_switch is None:
        return traits.random
    switch = node.inputs[traits.random_switch] if traits.random_switch < len(node.inputs) else None
    constant = ir.convenience.get_const_tensor(switch) if switch else None
    return switch is not None and (constant is None or bool(constant.numpy().any()))


def _broadcast_random_results(context: DistOpContext, results: Sequence[ir.Value]) -> list[ir.Value]:
    """Broadcast each result from the first of the ranks that hold the same shard, so that all have equal numbers."""
    builder = context.build
    return [
        builder.broadcast(value, info, (axis for axis in builder.mesh.axes if axis not in output.axes))
        if info and output
        else value
        for value, info, output in zip(results, context.results, context.dist_attr.outputs)
    ]


def _lower_on_padded_inputs(context: DistOpContext, dist_op: DistOp) -> list[ir.Value]:
    """Write an op whose output size depends on data, on a rank whose shard may be empty.

    That rank must learn the size too, so it cannot skip the op. It pads each empty dim with zeros to one entry, and
    slices the padding off the outputs.
    """
    builder = context.build
    inputs = list(context.inputs)
    for position, (attr, info) in enumerate(zip(context.dist_attr.inputs, context.op.inputs)):
        if attr is None or info is None:
            continue
        shape = list(context.shape(position))
        for dim, layout in enumerate(attr.dims):
            if builder.get_guard_lengths([layout]):
                lengths = (factor.get_span(builder.mesh, builder.coordinates)[1] for factor in layout)
                padded = product(maximum(n, 1) if factor.axes else n for factor, n in zip(layout, lengths))
                padding_shape = with_size(tuple(shape), dim, padded - shape[dim])
                zeros = builder.fill_with_identity(TensorInfo(info.dtype, padding_shape))
                inputs[position], shape[dim] = builder.emit("Concat", inputs[position], zeros, axis=dim), padded
    results = list(dist_op(replace(context, inputs=inputs)))
    for index, attr in enumerate(context.dist_attr.outputs):
        if attr is not None:
            padded_dims = [dim for dim, layout in enumerate(attr.dims) if builder.get_guard_lengths([layout])]
            windows = {dim: (0, context.result_shape(index)[dim]) for dim in padded_dims}
            results[index] = builder.slice(results[index], windows)
    return results
