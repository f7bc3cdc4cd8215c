"""Rotary embeddings, which are split by batch and by heads."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import Dim, ForwardCall, SymbolicTensor, decomposes
from autoparallel.autodiff.registry import ROTATIONS, freeze_operands
from autoparallel.ir import Op
from autoparallel.ir.inference import infer_like_input, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.attention import get_head_count
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import quotient

_ATTRIBUTES = "interleaved is_packed_batching num_heads rotary_embedding_dim scale"

register_shapes("RotaryEmbedding", "MRotaryEmbedding", domain=CONTRIB_DOMAIN)(infer_like_input)

declare_traits("RotaryEmbedding", tables={3: 1})

declare_traits("RotaryEmbedding", "MRotaryEmbedding", domain=CONTRIB_DOMAIN, tables={1: 2})


def _build_rotary_signature(op: Op, other_inputs: str, heads: Size, whole: str = "") -> Signature:
    x = "b head s _" if op.rank() == 4 else "b s (head _)"
    return signature(op, f"{x}, {other_inputs} -> {x}", sizes={"head": heads}, whole=whole, linear=[[0]])


@register_spmd_rule("RotaryEmbedding", attributes="interleaved num_heads rotary_embedding_dim")
def build_rotary_rule(op: Op) -> Signature:
    heads = op.shape()[1] if op.rank() == 4 else get_head_count(op, "num_heads")
    return _build_rotary_signature(op, "_ _, _ _, b s" if op.has(3) else "b s _, b s _", heads)


@register_spmd_rule("RotaryEmbedding", domain=CONTRIB_DOMAIN, attributes=_ATTRIBUTES)
def build_contrib_rotary_rule(op: Op) -> Signature:
    """If position_ids is a single value, it is the position of the first token."""
    if op.rank(1) == 2:
        return _build_rotary_signature(op, "b s, _ _, _ _", _infer_head_count(op))
    return _build_rotary_signature(op, "*_, _ _, _ _", _infer_head_count(op), whole="s")


@register_spmd_rule("MRotaryEmbedding", domain=CONTRIB_DOMAIN, attributes=f"{_ATTRIBUTES} mrope_layout mrope_section")
def build_multimodal_rotary_rule(op: Op) -> Signature:
    """Each token has three positions: time, height and width."""
    return _build_rotary_signature(op, "_ b s, _ _, _ _", _infer_head_count(op))


def _infer_head_count(op: Op) -> Size:
    """Return the head count of a contrib op. Without num_heads, it follows from the width of the cosine table."""
    heads = op.shape()[1] if op.rank() == 4 else op.attributes.get("num_heads")
    return heads or quotient(op.shape()[2], 2 * op.shape(2)[1])


@register_dist_op("RotaryEmbedding")
@register_dist_op("RotaryEmbedding", "MRotaryEmbedding", domain=CONTRIB_DOMAIN)
def lower_rotary(context: DistOpContext) -> Sequence[ir.Value]:
    if not context.axes("head") or not context.op.attributes.get("num_heads"):
        return context.copy()
    heads = context.span("head")[1]
    return context.copy(num_heads=heads if isinstance(heads, int) else None)


freeze_operands("RotaryEmbedding", operands=dict.fromkeys((1, 2), ROTATIONS))
freeze_operands("RotaryEmbedding", "MRotaryEmbedding", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((2, 3), ROTATIONS))


@decomposes("RotaryEmbedding")
def decompose_rotary(call: ForwardCall) -> list[SymbolicTensor]:
    x, *tables = (call.input(index) for index in range(3))
    tables = [table.gather(call.input(3)) for table in tables] if call.op.has(3) else tables
    return [_rotate_input(call, x, call.attribute("num_heads"), tables)]


@decomposes("RotaryEmbedding", domain=CONTRIB_DOMAIN)
def decompose_contrib_rotary(call: ForwardCall) -> list[SymbolicTensor]:
    call.reject(attributes=["is_packed_batching"])
    x, positions, *tables = call.inputs
    if positions.rank < 2:
        positions = positions.reshape(1, 1) + call.builder.range(x.dim(-2))
    return [_rotate_input(call, x, _emit_head_count(call), [table.gather(positions) for table in tables])]


@decomposes("MRotaryEmbedding", domain=CONTRIB_DOMAIN)
def decompose_multimodal_rotary(call: ForwardCall) -> list[SymbolicTensor]:
    """Each table column is read at one of the token's three positions."""
    call.reject(attributes=["is_packed_batching"])
    x, positions, *tables = call.inputs
    sections = call.attribute("mrope_section")
    position_axes = np.repeat(range(3), sections)
    if call.attribute("mrope_layout"):  # interleaved layout; time gets the remaining columns
        columns = np.arange(sum(sections))
        position_axes = np.where(columns // 3 < np.take(sections, columns % 3), columns % 3, 0)
    one_hot = call.builder.constant(np.arange(3).reshape(3, 1, 1, 1) == position_axes, x.dtype)
    selector = one_hot * call.attribute("scale", 1.0)
    tables = [(table.gather(positions).slice(-1, 0, len(position_axes)) * selector).sum([0], False) for table in tables]
    return [_rotate_input(call, x, _emit_head_count(call), tables)]


def _emit_head_count(call: ForwardCall) -> Dim:
    x = call.input()
    return x.dim(1) if x.rank == 4 else call.attribute("num_heads") or x.dim(2) // (2 * call.input(2).dim(1))


def _rotate_input(call: ForwardCall, x: SymbolicTensor, heads: Dim, tables: Sequence[SymbolicTensor]) -> SymbolicTensor:
    width, is_interleaved = call.attribute("rotary_embedding_dim"), call.attribute("interleaved")
    cos, sin = (table.slice(-1, 0, width // 2) if width else table for table in tables)
    if x.rank == 4:
        return apply_rotary(x, cos.unsqueeze(1), sin.unsqueeze(1), is_interleaved)
    by_heads = x.reshape(x.dim(0), x.dim(1), heads, x.dim(2) // heads)
    return apply_rotary(by_heads, cos.unsqueeze(2), sin.unsqueeze(2), is_interleaved).reshape_as(x)


def apply_rotary(x: SymbolicTensor, cos: SymbolicTensor, sin: SymbolicTensor, is_interleaved: bool) -> SymbolicTensor:
    """Rotate as many pairs along the last dim of `x` as `cos` and `sin` have columns."""
    *leading, width = x.dims
    pairs, concat = cos.dim(-1), x.builder.concat
    rotating, *rest = [x] if 2 * cos.shape[-1] == x.shape[-1] else x.split(-1, [2 * pairs, width - 2 * pairs])
    axis, sizes = (-1, (pairs, 2)) if is_interleaved else (-2, (2, pairs))
    a, b = rotating.reshape(*leading, *sizes).split(axis, [1, 1])
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return concat([concat([a * cos - b * sin, b * cos + a * sin], axis).reshape_as(rotating), *rest], -1)
