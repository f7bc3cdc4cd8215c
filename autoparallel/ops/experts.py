"""Fused mixture-of-experts ops.

Factors: `b` and `s` are the tokens, `e` the experts, and `i` the chunks of an expert's inner dim. A rank that
holds a subset of the experts routes the tokens itself, and passes the kernel one row per token and expert.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.autodiff.registry import QUANTIZATION, freeze_operands
from autoparallel.ir import Op, Unknown
from autoparallel.ir.inference import infer_like_input, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.dispatch import dispatch_to_experts
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import CostClass, declare_traits
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import product

_ATTRIBUTES = (
    "activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit "
    "swiglu_limit_after_activation use_sparse_mixer"
)
_QUANTIZED_ATTRIBUTES = (
    "accuracy_level block_size expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits "
    "fc3_expert_weight_bits quant_type weights_prepacked"
)
_ROUTER_WEIGHTS = 14
_ACTIVATION_SCALES = (17, 18)
_ALIGNMENT = 8
"""In elements. GPU kernels require each weight row to be a multiple of 16 bytes."""


class _LayerInputs(NamedTuple):
    """The input indices of one linear layer of an expert."""

    weight: int
    bias: int
    scales: int | None = None
    zero_points: int | None = None


class _ExpertInputs(NamedTuple):
    first: _LayerInputs
    last: _LayerInputs
    gate: _LayerInputs  # the second projection of a gated unit, if it is not fused into `first`


_EXPERT_INPUTS = {
    "MoE": _ExpertInputs(_LayerInputs(2, 3), _LayerInputs(4, 5), _LayerInputs(6, 7)),
    "QMoE": _ExpertInputs(_LayerInputs(2, 4, 3, 11), _LayerInputs(5, 7, 6, 12), _LayerInputs(8, 10, 9, 13)),
}


def _uses_int8_activations(node: ir.Node) -> bool:
    attributes = node.attributes
    is_int8 = attributes.get_int("accuracy_level") == 4 or attributes.get_int("expert_weight_bits") == 8
    return is_int8 and bool(attributes.get_int("block_size"))


declare_traits("MoE", domain=CONTRIB_DOMAIN, cost_class=CostClass.EXPERTS)

declare_traits("QMoE", domain=CONTRIB_DOMAIN, cost_class=CostClass.EXPERTS, rounds_activations=_uses_int8_activations)

register_shapes("MoE", "QMoE", domain=CONTRIB_DOMAIN)(infer_like_input)


@register_spmd_rule("MoE", domain=CONTRIB_DOMAIN, attributes=_ATTRIBUTES)
@register_spmd_rule("QMoE", domain=CONTRIB_DOMAIN, attributes=f"{_ATTRIBUTES} {_QUANTIZED_ATTRIBUTES}")
def build_experts_rule(op: Op) -> Signature:
    layers, hidden = _EXPERT_INPUTS[op.type], op.shape()[-1]
    experts, inner = op.shape(layers.first.weight)[0], _get_inner_size(op)
    if not isinstance(experts, int) or op.shape(1)[1] != experts:
        raise Unknown("its router is not known to have exactly one column per expert")
    tokens = "b s" if op.rank() == 3 else "b"
    operands = [f"{tokens} _", f"({tokens}) _", *("e *_" if op.has(n) else "-" for n in range(2, len(op.inputs)))]
    for index in (index for index in _ACTIVATION_SCALES if op.has(index) and op.shape(index) == (1,)):
        operands[index] = "_"  # one scale for the activations of all experts
    if op.has(_ROUTER_WEIGHTS):
        operands[_ROUTER_WEIGHTS] = operands[1]
    sizes: dict[str, Size] = {}
    if chunk_count := _count_inner_chunks(op, inner):
        sizes = {"i": chunk_count, "_half": 2} if _has_concatenated_halves(op) else {"i": chunk_count}
        for index, text in _format_inner_operands(op).items():
            operands[index] = text
    whole = "" if _can_route_locally(op) else "e"
    text = f"{', '.join(operands)} -> {tokens} _"
    base = signature(op, text, sizes=sizes, reduces="e i", whole=whole, dispatches="e", width=op.attributes.get("k", 1))
    matmul_count = 2 + _is_gated(op)
    return replace(base, flops=2 * matmul_count * op.attributes.get("k", 1) * product(op.shape()[:-1]) * hidden * inner)


def _is_gated(op: Op) -> bool:
    return op.attributes.get("activation_type") in ("swiglu", "geglu") or op.has(_EXPERT_INPUTS[op.type].gate.weight)


def _is_fused(op: Op) -> bool:
    """Return True if the first layer holds both halves of a gated unit."""
    return _is_gated(op) and not op.has(_EXPERT_INPUTS[op.type].gate.weight)


def _has_concatenated_halves(op: Op) -> bool:
    """Return True if the halves of a fused gated unit are concatenated rather than interleaved."""
    return _is_fused(op) and op.attributes.get("swiglu_fusion") == 2


def _get_weight_bits(op: Op, layer: str) -> int:
    bits: int = op.attributes.get(f"{layer}_expert_weight_bits") or op.attributes.get("expert_weight_bits", 4)
    return bits


def _get_inner_size(op: Op) -> Size:
    """Derive the inner size from the element count, because older models swap the last two dims of a weight."""
    elements, hidden = product(op.shape(_EXPERT_INPUTS[op.type].last.weight)[1:]), op.shape()[-1]
    if not isinstance(elements, int) or not isinstance(hidden, int) or not hidden:
        raise Unknown("the size of its experts is not known")
    is_packed = op.type == "QMoE" and op.input(2).dtype == ir.DataType.UINT8
    return (elements * 8 // _get_weight_bits(op, "fc2") if is_packed else elements) // hidden


def _count_inner_chunks(op: Op, inner: Size) -> int:
    """Return how many chunks the inner dim has that share no byte or quantization block, or 0 if it cannot be split."""
    layers, attributes = _EXPERT_INPUTS[op.type], op.attributes
    rows = op.shape(layers.first.weight)[1], op.shape(layers.last.weight)[1]
    has_current_layout = rows == (inner * (2 if _is_fused(op) else 1), op.shape()[-1])
    has_known_fusion = not _is_fused(op) or attributes.get("swiglu_fusion") in (1, 2)
    if not (isinstance(inner, int) and has_current_layout and has_known_fusion):
        return 0
    if op.type == "MoE":
        return inner // math.gcd(inner, _ALIGNMENT)
    # Only the CPU kernel takes float32. With other dtypes, weights may be prepacked for the GPU kernel.
    is_row_major = attributes.get("weights_prepacked", -1) == 0 or op.input().dtype == ir.DataType.FLOAT
    if attributes.get("quant_type", "int") != "int" or not is_row_major:
        return 0
    block_size = attributes.get("block_size") or 1
    has_implicit_blocks = block_size == 1 and layers.last.scales is not None and op.rank(layers.last.scales) == 3
    has_zero_points = any(layer.zero_points and op.has(layer.zero_points) for layer in layers)
    per_byte = math.lcm(*(8 // math.gcd(8, _get_weight_bits(op, layer)) for layer in ("fc1", "fc2", "fc3")))
    chunk_size = block_size * per_byte if has_zero_points else math.lcm(block_size, per_byte)
    return 0 if has_implicit_blocks or inner % chunk_size else inner // chunk_size


def _format_inner_operands(op: Op) -> dict[int, str]:
    """Return the notation of each input that has the inner dim, by input index."""
    layers = _EXPERT_INPUTS[op.type]
    halves = "(_half i _)" if _has_concatenated_halves(op) else "(i _)"
    texts = {index: f"e {halves} *_" for index in layers.first if index}
    texts |= {index: "e (i _) *_" for index in layers.gate if index}
    by_columns = (index for index in layers.last if index and op.has(index) and op.rank(index) == 3)
    texts |= dict.fromkeys(by_columns, "e _ (i _)")
    return {index: text for index, text in texts.items() if op.has(index)}


def _can_route_locally(op: Op) -> bool:
    """Return False if the CPU and GPU kernels weight the experts differently, or not by the router scores alone."""
    attributes = op.attributes
    kernels_agree = op.type == "MoE" or attributes.get("normalize_routing_weights")
    return bool(kernels_agree) and not attributes.get("use_sparse_mixer") and not op.has(_ROUTER_WEIGHTS)


@register_dist_op("MoE", "QMoE", domain=CONTRIB_DOMAIN)
def lower_experts(context: DistOpContext) -> Sequence[ir.Value]:
    inputs, bias = list(context.inputs), _EXPERT_INPUTS[context.op.type].last.bias
    splits_inner_dim = any(factor.name == "i" for factor, _ in context.dist_attr.split_factors)
    if splits_inner_dim and context.op.has(bias) and not context.build.is_first_along(context.axes("i")):
        inputs[bias] = None  # the partial outputs are summed, so only one rank adds the bias
    if not context.axes("e"):
        return context.copy(inputs)

    def run_kernel(rows: ir.Value, scores: ir.Value) -> ir.Value:
        return context.copy([rows, scores, *inputs[2:]], k=1, normalize_routing_weights=1)[0]

    return [dispatch_to_experts(context, *_emit_routing(context), run_kernel)]


def _emit_routing(context: DistOpContext) -> tuple[ir.Value, ir.Value]:
    """Return each token's top k experts and their float32 weights. Like the CPU kernel, break ties toward the last."""
    build, attributes, count = context.build, context.op.attributes, context.op.shape(1)[1]
    scores = build.cast(build.slice(context.input(1), {1: (-1, -count - 1)}, [-1]), ir.DataType.FLOAT)
    top_scores, indices = build.emit_node("TopK", [scores, build.constant([attributes.get("k", 1)])], 2, axis=1)
    if attributes.get("normalize_routing_weights"):
        weights = build.emit("Softmax", top_scores, axis=1)
    else:
        weights = build.emit("GatherElements", build.emit("Softmax", scores, axis=1), indices, axis=1)
    return build.emit("Sub", build.sizes.scalar(count - 1), indices), weights


freeze_operands("QMoE", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((3, 6, 9, *range(15, 21)), QUANTIZATION))
