"""The decomposition of a fused mixture of experts, for differentiation."""

import math

from autoparallel.autodiff import ForwardCall, SymbolicTensor, decomposes
from autoparallel.ir import Unknown
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.unary import apply_gelu, apply_silu


@decomposes("MoE", domain=CONTRIB_DOMAIN)
def decompose_experts(call: ForwardCall) -> list[SymbolicTensor]:
    """Run every expert on every token, with weight 0 if it is not selected, so that no shape depends on the routing."""
    call.reject(inputs=[6, 7], attributes=["use_sparse_mixer", "swiglu_limit_after_activation"])
    x = call.input().to_matrix()
    inner = _apply_activation(call, _apply_linear(call, x, 2, "td,eid->eti"))
    results = _apply_linear(call, inner, 4, "eti,edi->etd")
    weighted = results * _compute_routing_weights(call).swapaxes().unsqueeze(2)
    return [weighted.sum([0], keepdims=False).reshape_as(call.input())]


def _apply_linear(call: ForwardCall, x: SymbolicTensor, weight_index: int, equation: str) -> SymbolicTensor:
    weight, bias = call.input(weight_index), call.optional_input(weight_index + 1)
    if weight.shape[2] != x.shape[-1]:
        raise Unknown("its weights are not known to have the shape (experts, outputs, inputs)")
    y = x.op("Einsum", weight, equation=equation)
    return y + bias.unsqueeze(1) if bias else y


def _compute_routing_weights(call: ForwardCall) -> SymbolicTensor:
    """Return the routing weights, with shape (tokens, experts)."""
    scores = call.input(1)
    _, indices = call.builder.emit_node("TopK", [scores, call.builder.constant([call.attribute("k", 1)])], 2)
    top = scores.op("Softmax").op("GatherElements", indices, axis=1)
    top = top / top.sum([1]) if call.attribute("normalize_routing_weights") else top
    return scores.full_like(0).op("ScatterElements", indices, top, axis=1)


def _apply_activation(call: ForwardCall, x: SymbolicTensor) -> SymbolicTensor:
    match kind := call.attribute("activation_type", "relu"):
        case "identity":
            return x
        case "relu":
            return x.op("Relu")
        case "silu":
            return apply_silu(x)
        case "gelu":
            return apply_gelu(x, use_tanh=True)
        case "swiglu" if call.attribute("swiglu_fusion") == 1:
            limit, pairs = call.attribute("swiglu_limit", math.inf), x.reshape(*x.dims[:2], x.dim(2) // 2, 2)
            gate, linear = (half.squeeze(3) for half in pairs.split(3, [1, 1]))
            gate, linear = gate.op("Clip", None, limit), linear.op("Clip", -limit, limit)
            sigmoid: SymbolicTensor = (gate * call.attribute("activation_alpha", 1.0)).op("Sigmoid")
            return gate * sigmoid * (linear + float(call.attribute("activation_beta", 0)))
    raise Unknown(f"the activation {kind} is not supported" + (" unless swiglu_fusion=1" if kind == "swiglu" else ""))
