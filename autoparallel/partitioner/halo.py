"""Halo exchange for ops such as convolutions, where each output element reads a window of a split dim.

A rank receives the entries adjacent to its shard from other ranks, and runs the op unchanged on the extended shard. The
op treats the edges of that shard as the edges of the tensor, so some outputs near them are wrong and are sliced off.
This way padding needs no special code, and sizes may be symbolic.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise, permutations
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import TensorInfo
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.context import DistOpContext
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.factors import get_dim_axes, get_dim_span
from autoparallel.sharding.sizes import maximum, minimum, with_size


class ReceptiveField(NamedTuple):
    """The range `start:stop` of an input dim from which a range of outputs is computed.

    Attributes:
        leading_excess: The number of extra outputs that the op produces from that range before the requested ones.
        has_trailing_excess: Whether it may also produce extra outputs after them.
    """

    start: Size
    stop: Size
    leading_excess: Size
    has_trailing_excess: bool = True


type Stencil = Callable[[int, Size, Size], ReceptiveField]
"""Maps (axis, start, stop) of a range of outputs to its receptive field."""

type HaloKernel = Callable[[ir.Value, Mapping[int, ReceptiveField]], ir.Value]


def write_with_halos(
    context: DistOpContext, stencil: Stencil, kernel: HaloKernel, dtype: ir.DataType | None = None
) -> ir.Value:
    """Exchange halos along every split dim that the rule marks `loose`, and return this rank's shard of the output.

    Args:
        context: The op. Only its first input is extended.
        stencil: Gives the receptive field of a range of outputs.
        kernel: Writes the op, given the extended input and the receptive field of each extended axis.
        dtype: The element type that `kernel` returns, if it is not that of the op's output.
    """
    builder, attr = context.build, context.dist_attr
    x, shape, result_shape = context.input(), context.shape(), context.result_shape()
    operand = attr.signature.inputs[0]
    assert operand
    fields = {}
    for axis, (index, *_) in enumerate(operand.dims):
        if attr.signature.factors[index].loose and get_dim_axes(attr.layouts[index]):
            # Dims are exchanged one at a time, so corner entries arrive through a neighbor.
            x, field = exchange_halo(context, x, shape, axis, stencil)
            shape, fields[axis] = with_size(shape, axis, maximum(field.stop - field.start, 0)), field
    windows = {
        axis: (field.leading_excess, field.leading_excess + result_shape[axis])
        for axis, field in fields.items()
        if field.leading_excess != 0 or field.has_trailing_excess
    }
    lengths = builder.get_guard_lengths(attr.layouts) if context.exchanges else []  # else `lower_op` guards the op
    info = TensorInfo(dtype or (context.results[0] or TensorInfo()).dtype, result_shape)
    (shard,) = builder.unless_empty(lengths, lambda: [builder.slice(kernel(x, fields), windows)], [info])
    return declare_type(shard, info)


def exchange_halo(
    context: DistOpContext,
    x: ir.Value,
    shape: Shape,
    axis: int,
    stencil: Stencil,
    input_index: int = 0,
    output_index: int = 0,
) -> tuple[ir.Value, ReceptiveField]:
    """Return the range of an input along `axis` that this rank's output shard needs, and its receptive field.

    Args:
        x: The local value of the input.
        shape: The local shape of `x`.
        stencil: Gives the receptive field of a range of outputs.
        input_index: The index of `x` among the op's inputs.
        output_index: The index of the output whose layout decides what each rank needs.
    """
    builder, attr, rank, dtype = context.build, context.dist_attr, context.rank_id, context.op.input().dtype
    source, target = attr.attr(input_index).dims[axis], attr.attr(len(attr.inputs) + output_index).dims[axis]
    members = builder.get_group(get_dim_axes(source))
    spans = {member: get_dim_span(source, builder.mesh, member) for member in members}
    fields = {}
    for member in members:
        output_start, count = get_dim_span(target, builder.mesh, member)
        fields[member] = stencil(axis, output_start, output_start + count) if count != 0 else ReceptiveField(0, 0, 0)

    def get_overlap(sender: int, receiver: int) -> tuple[Size, Size]:
        """Return the local offset and the length of the part of `sender`'s shard that `receiver` needs."""
        (offset, length), field = spans[sender], fields[receiver]
        start = maximum(field.start, offset)
        return start - offset, maximum(minimum(field.stop, offset + length) - start, 0)

    def get_chunk_info(sender: int, receiver: int) -> TensorInfo:
        return TensorInfo(dtype, with_size(shape, axis, get_overlap(sender, receiver)[1]))

    def slice_chunk(receiver: int) -> ir.Value:
        start, length = get_overlap(rank, receiver)
        if receiver == rank and length == shape[axis]:
            return x
        return declare_type(builder.slice(x, {axis: (start, start + length)}), get_chunk_info(rank, receiver))

    # With symbolic sizes a halo may span any number of shards. Then all pairs exchange messages, most of them empty.
    pairs = {pair for pair in permutations(members, 2) if get_overlap(*pair)[1] != 0}
    if pairs and context.work_block is not context.main_block:
        pairs.update(pairwise(members))  # ranks must agree on whether a branch or a loop communicates
    outgoing = {receiver: slice_chunk(receiver) for receiver in members if (rank, receiver) in pairs}
    chunks = {rank: slice_chunk(rank)}
    for receiver, value in outgoing.items():
        (token,) = builder.emit_node("Send", [value], 1, DOMAIN, group=(rank, receiver))
        declare_type(token, TensorInfo(ir.DataType.INT64, ()))
    for sender in (sender for sender in members if (sender, rank) in pairs):
        (chunk,) = builder.emit_node("Recv", [], 1, DOMAIN, group=(sender, rank))
        chunks[sender] = declare_type(chunk, get_chunk_info(sender, rank))
    ordered = [chunks[member] for member in members if member in chunks]
    field = fields[rank]
    if len(ordered) == 1:
        return ordered[0], field
    extended = TensorInfo(dtype, with_size(shape, axis, maximum(field.stop - field.start, 0)))
    return declare_type(builder.emit("Concat", *ordered, axis=axis), extended), field
