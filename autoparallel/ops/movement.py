"""Ops that reorder, repeat or mask elements."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.ir import UNKNOWN_SIZE, Op
from autoparallel.ir.inference import get_contents_array, make_unknown_shape, register_contents, register_shapes
from autoparallel.ir.inference.assumptions import Assumption, assume_broadcastable, assumes
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims
from autoparallel.rules.traits import Primitive, declare_traits
from autoparallel.sharding import Array, Shape
from autoparallel.sharding.sizes import broadcast_shapes, exact_quotient, quotient


@register_contents("Transpose")
def compute_transpose_contents(op: Op) -> Array:
    return get_contents_array(op).transpose(op.attributes.get("perm"))


@register_spmd_rule("Transpose", attributes="perm")
def build_transpose_rule(op: Op) -> Signature:
    perm = op.attributes.get("perm", range(op.rank())[::-1])
    return signature(op, f"{format_dims(op.rank())} -> {' '.join(f'd{i}' for i in perm)}", moves=True)


declare_traits("Transpose", primitive=Primitive.TRANSPOSE, moved_operands=[0])


@differentiates("Transpose")
def differentiate_transpose(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    perm = call.attribute("perm", range(dy.rank)[::-1])
    return [dy.transpose(*map(perm.index, range(dy.rank)))]


@register_shapes("DepthToSpace")
def infer_depth_to_space_shapes(op: Op) -> list[Shape]:
    (n, c, h, w), block = op.shape(), op.attributes["blocksize"]
    return [(n, quotient(c, block * block), h * block, w * block)]


@register_shapes("SpaceToDepth")
def infer_space_to_depth_shapes(op: Op) -> list[Shape]:
    (n, c, h, w), block = op.shape(), op.attributes["blocksize"]
    return [(n, c * block * block, quotient(h, block), quotient(w, block))]


@register_spmd_rule("DepthToSpace", "SpaceToDepth", attributes="blocksize mode")
def build_pixel_shuffle_rule(op: Op) -> Signature:
    is_depth_to_space = op.type == "DepthToSpace"
    channels = op.shape()[1] if not is_depth_to_space else op.result_shape()[1]
    spatial = op.result_shape()[2:] if is_depth_to_space else op.shape()[2:]
    # A dynamic size that is not known to be a multiple of the block size is not split.
    h, w = (f"({name} _)" if exact_quotient(n, op.attributes["blocksize"]) else "_" for name, n in zip("hw", spatial))
    depth = "(c _)" if op.attributes.get("mode") == "CRD" else "(_ c)"
    if not isinstance(channels, int):
        depth = "_"
    sides = f"n {depth} h w", f"n c {h} {w}"
    return signature(op, " -> ".join(sides if is_depth_to_space else sides[::-1]), moves=True)


@decomposes("DepthToSpace", "SpaceToDepth")
def decompose_pixel_shuffle(call: ForwardCall) -> list[SymbolicTensor]:
    x, block, is_crd = call.input(), call.attribute("blocksize"), call.attribute("mode") == "CRD"
    n, c, h, w = x.dims
    if call.op.type == "SpaceToDepth":
        pixels, perm = x.reshape(n, c, h // block, block, w // block, block), (0, 1, 3, 5, 2, 4)
        perm = perm if is_crd else (0, 3, 5, 1, 2, 4)
    elif is_crd:
        pixels, perm = x.reshape(n, c // block**2, block, block, h, w), (0, 1, 4, 2, 5, 3)
    else:
        pixels, perm = x.reshape(n, block, block, c // block**2, h, w), (0, 3, 4, 1, 5, 2)
    return [pixels.transpose(*perm).reshape_as(call.output())]


@register_shapes("Expand")
def infer_expand_shapes(op: Op) -> list[Shape]:
    target = op.input(1).contents
    if target is not None:
        return [broadcast_shapes([op.shape(), target])]
    pairs = zip_longest(reversed(op.shape()), make_unknown_shape(op, 1), fillvalue=1)
    return [tuple(a if b == 1 or (isinstance(a, int) and a != 1) else UNKNOWN_SIZE for a, b in pairs)[::-1]]


@assumes("Expand")
def get_expand_assumptions(op: Op) -> Iterator[Assumption]:
    return assume_broadcastable([op.shape(), op.contents(1)])


@register_contents("Expand")
def compute_expand_contents(op: Op) -> Array:
    return get_contents_array(op)


@register_spmd_rule("Expand")
def build_expand_rule(op: Op) -> Signature:
    op.contents(1)
    return signature(op, "*d, - -> *d", creates="*d", moves=True)


@register_dist_op("Expand")
def lower_expand(context: DistOpContext) -> Sequence[ir.Value]:
    source, target = context.shape(), context.result_shape()
    if source == target:
        return [context.input()]
    padded = (1,) * (len(target) - len(source)) + source
    expansion = tuple(1 if old == new else new for old, new in zip(padded, target))
    return context.copy([context.input(), context.build.sizes.vector(expansion)])


declare_traits("Expand", primitive=Primitive.BROADCAST, takes_shape=True, moved_operands=[0])


@differentiates("Expand")
def differentiate_expand(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy]


@register_shapes("Tile")
def infer_tile_shapes(op: Op) -> list[Shape]:
    return [tuple(size * count for size, count in zip(op.shape(), op.contents(1), strict=True))]


@register_spmd_rule("Tile")
def build_tile_rule(op: Op) -> Signature:
    repeats = op.contents(1)
    result = " ".join(f"(r{axis} d{axis})" for axis in range(len(repeats)))
    sizes = {f"r{axis}": count for axis, count in enumerate(repeats)}
    text = f"{format_dims(op.rank())}, - -> {result}"
    return signature(op, text, sizes=sizes, creates=" ".join(sizes), moves=True)


@register_dist_op("Tile")
def lower_tile(context: DistOpContext) -> Sequence[ir.Value]:
    repeats = tuple(context.span(f"r{axis}")[1] for axis in range(context.op.rank()))
    return context.copy([context.input(), context.build.sizes.vector(repeats)])


declare_traits("Tile", takes_shape=True, moved_operands=[0])


@differentiates("Tile")
def differentiate_tile(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x, repeats = call.inputs
    pairs = ((repeats.slice(0, axis, axis + 1), length) for axis, length in enumerate(x.dims))
    return [dy.reshape(*chain(*pairs)).sum(range(0, 2 * x.rank, 2), keepdims=False)]


@register_spmd_rule("Trilu", attributes="upper")
def build_trilu_rule(op: Op) -> Signature:
    return signature(op, "*b m n, *_ -> *b m n", contiguous="m n", linear=[[0]])


@register_dist_op("Trilu")
def lower_trilu(context: DistOpContext) -> Sequence[ir.Value]:
    """Shift the diagonal `k` by the offset of the local shard."""
    build, shift = context.build, context.span("m")[0] - context.span("n")[0]
    if shift == 0:
        return context.copy()
    k = build.sizes.scalar(shift)
    return context.copy([context.input(), build.emit("Add", context.input(1), k) if context.op.has(1) else k])


@differentiates("Trilu")
def differentiate_trilu(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy.op("Trilu", *filter(None, [call.optional_input(1)]), **call.op.attributes)]
