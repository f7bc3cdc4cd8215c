"""Fused mixtures of experts."""

import numpy as np

from tests.rules.samples.fused import MS, make_sample

GATED = 'activation_type="swiglu", swiglu_fusion=1, activation_alpha=1.7, swiglu_limit=7.0'


def make_moe(attributes, tokens="3,2", rows=6, fused=2, **overrides):
    weights = f"float[5,{24 * fused},8] w1, float[5,{24 * fused}] wb1, float[5,8,24] w2, float[5,8] wb2"
    node = f"{MS}.MoE<{attributes}>(a, r, w1, wb1, w2, wb2)"
    return make_sample(f"float[{tokens},8] a, float[{rows},5] r, {weights}", node, **overrides)


def make_qmoe(bits=4, block=0, zero_points=False, attributes="normalize_routing_weights=1", inner=64):
    def format_shape(rows, columns, per_byte=1):
        return f"[3,{rows},{columns // block // per_byte}]" if block else f"[3,{rows // per_byte}]"

    pack = 8 // bits
    inputs = f"""float[4,32] a, float[4,3] r, uint8[3,{2 * inner},{32 // pack}] w1,
        float{format_shape(2 * inner, 32)} ws1,
        float[3,{2 * inner}] wb1, uint8[3,32,{inner // pack}] w2, float{format_shape(32, inner)} ws2, float[3,32] wb2"""
    operands = "a, r, w1, ws1, wb1, w2, ws2, wb2"
    if zero_points:
        inputs += f", uint8{format_shape(2 * inner, 32, pack)} wz1, uint8{format_shape(32, inner, pack)} wz2"
        operands += ', "", "", "", wz1, wz2'
    all_attributes = f"{GATED}, k=2, expert_weight_bits={bits}, {attributes}" + f", block_size={block}" * bool(block)
    return make_sample(inputs, f"{MS}.QMoE<{all_attributes}>({operands})")


SAMPLES = [
    make_moe(f"{GATED}, k=2, normalize_routing_weights=1"),
    make_moe('activation_type="gelu", k=3', tokens="6", fused=1),
    make_moe(f"{GATED}, k=2", r=np.tile([9, 8, 0, 0, 0], (6, 1))),  # all tokens go to the same two experts
    make_moe(f"{GATED}, k=2, normalize_routing_weights=1", r=np.eye(6, 5)),  # the second-best score is tied
    make_qmoe(),
    make_qmoe(bits=8, attributes="normalize_routing_weights=0"),
    make_qmoe(zero_points=True),
    make_qmoe(block=16),
    make_qmoe(block=16, zero_points=True),
]
