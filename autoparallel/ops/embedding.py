"""BERT's fused embedding layer."""

from collections.abc import Sequence

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, SymbolicTensor, decomposes
from autoparallel.ir import Op, TensorInfo
from autoparallel.ir.inference import register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.indexing import localize_indices
from autoparallel.ops.normalization import standardize
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.context import require_split
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.notation import repeat_notation
from autoparallel.rules.traits import declare_traits

_EMBEDDINGS = ("EmbedLayerNormalization", "QEmbedLayerNormalization")

declare_traits("EmbedLayerNormalization", domain=CONTRIB_DOMAIN, tables={0: 2, 1: 4, 8: 3}, mask_operands=[7])

declare_traits("QEmbedLayerNormalization", domain=CONTRIB_DOMAIN, tables={0: 2, 1: 4}, mask_operands=[7])


@register_shapes(*_EMBEDDINGS, domain=CONTRIB_DOMAIN)
def infer_embed_layer_norm_shapes(op: Op) -> list[TensorInfo]:
    dtype = op.input(2 if op.type == "EmbedLayerNormalization" else 8).dtype
    hidden = TensorInfo(dtype, (*op.shape(), op.shape(2)[1]))
    return [hidden, TensorInfo(ir.DataType.INT32, op.shape()[:1]), hidden]


@register_spmd_rule(*_EMBEDDINGS, domain=CONTRIB_DOMAIN, attributes="epsilon mask_index_type")
def build_embed_layer_norm_rule(op: Op) -> Signature:
    """With the vocabulary split, the word embeddings are looked up and all-reduced before the kernel runs."""
    other_inputs = "b _" if op.type == "EmbedLayerNormalization" else repeat_notation(range(10), "*_")
    text = f"b _, b _, row _, *_, *_, *_, *_, b _, {other_inputs} -> b _ _, b, b _ _"
    return signature(op, text, exchanges="row", contiguous="row")


@register_dist_op(*_EMBEDDINGS, domain=CONTRIB_DOMAIN)
@require_split("row")
def lower_embed_layer_norm(context: DistOpContext) -> Sequence[ir.Value]:
    """Pass the looked-up word embeddings to the kernel as its table, in token order, so it otherwise runs unchanged."""
    build, ids, table, dtype = context.build, context.input(), context.input(2), context.dtype(2)
    batch, tokens = context.shape()
    info = TensorInfo(dtype, (batch * tokens, context.shape(2)[1]))

    def look_up() -> list[ir.Value]:
        indices, is_local = localize_indices(context, ids, "row")
        mask = build.unsqueeze(is_local, [2])
        rows = build.where(mask, build.emit("Gather", table, indices), build.constant(0, dtype), dtype)
        return [build.emit("Flatten", rows, axis=2)]

    def run_kernel() -> Sequence[ir.Value]:
        flat_indices = build.cast(build.range(0, batch * tokens), ir.DataType.INT32)
        row_indices = build.reshape(flat_indices, (batch * tokens,), (batch, tokens))
        # Keep negative IDs, so that the kernel rejects them. The Gather above wraps them around.
        is_negative = build.emit("Less", ids, build.constant(0, ir.DataType.INT32))
        word_ids = build.emit("Where", is_negative, ids, row_indices)
        return context.copy([word_ids, context.inputs[1], words, *context.inputs[3:]])

    (partial_words,) = build.unless_empty(build.get_guard_lengths(context.dist_attr.layouts), look_up, [info])
    words = build.all_reduce(declare_type(partial_words, info), info, context.axes("row"))
    return build.unless_empty(build.get_guard_lengths([context.get_layout("b")]), run_kernel, context.results)


@decomposes("EmbedLayerNormalization", domain=CONTRIB_DOMAIN)
def decompose_embed_layer_norm(call: ForwardCall) -> list[SymbolicTensor | None]:
    ids, positions = call.input(), call.optional_input(8)
    total = call.input(2).gather(ids) + call.input(3).gather(positions or call.builder.range(ids.dim(1)))
    total = total + call.input(4).gather(call.input(1)) if call.op.has(1) else total
    normalized, _ = standardize(total, [2], call.attribute("epsilon", 1e-12))
    return [normalized * call.input(5) + call.input(6), None, total]
