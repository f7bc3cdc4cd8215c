"""Fused ops, with every optional input and attribute that their rules support."""

import numpy as np

from tests.support.onnx_cases import Sample

MS = "com.microsoft"
PADDING = [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]]


def make_sample(inputs, node, outputs="o", opset=21, **overrides):
    """All outputs except `mask` are floats. Their shapes are inferred."""
    results = ", ".join(f"{'int32' if name == 'mask' else 'float'}[] {name}" for name in outputs.split(", "))
    return Sample.parse(f"({inputs}) => ({results}) {{ {outputs} = {node} }}", opset, **overrides)


def make_gqa(
    tokens, past, lengths, attributes="", extra_inputs="", operands="", outputs="o, k2, v2", total="", **overrides
):
    """GroupQueryAttention with two groups of three heads. The total length is a constant, or the input `total`."""
    batch = len(lengths)
    inputs = f"float[{batch},{tokens},96] q, float[{batch},{tokens},32] k, float[{batch},{tokens},32] v"
    inputs += f", float[{batch},2,{past},16] pk, float[{batch},2,{past},16] pv, int32[{batch}] n, int32 {total or 'wt'}"
    node = (
        f"GroupQueryAttention<num_heads=6, kv_num_heads=2{attributes}>(q, k, v, pk, pv, n, {total or 'wt'}{operands})"
    )
    return make_sample(
        inputs + extra_inputs, f"{MS}.{node}", outputs, n=lengths, **{total or "wt": max(lengths) + 1}, **overrides
    )


def make_packed_gqa(heads, groups):
    inputs = f"float[3,4,{(heads + 2 * groups) * 8}] q, int32[3,1] n, int32 wt"
    node = f'{MS}.GroupQueryAttention<num_heads={heads}, kv_num_heads={groups}>(q, "", "", "", "", n, wt)'
    return make_sample(inputs, node, "o, k2, v2", n=[[3], [3], [1]], wt=4)


def make_self_attention(extra_inputs, operands, attributes="", outputs="o", width=24, **overrides):
    node = f"{MS}.Attention<num_heads=4{attributes}>(a, w, wb, {operands})"
    return make_sample(
        f"float[3,4,6] a, float[6,{width}] w, float[{width}] wb, {extra_inputs}", node, outputs, 11, **overrides
    )


def make_mha(extra_inputs, operands, attributes="", outputs="o", keys="[3,4,8]", values="[3,4,8]", **overrides):
    node = f"{MS}.MultiHeadAttention<num_heads=4{attributes}>(q, k, v, {operands})"
    return make_sample(f"float[3,4,8] q, float{keys} k, float{values} v, {extra_inputs}", node, outputs, **overrides)


ROTARY = ", float[12,8] wc, float[12,8] ws"
EMBEDDING = "int32[3,4] i, int32[3,4] t, {0}[7,6] w, {0}[5,6] wp, {0}[3,6] wt, {0}[6] wg, {0}[6] wb, int32[3,4] m"
TOKEN_IDS = np.arange(12).reshape(3, 4) % 7

SAMPLES = [
    *(make_sample("float[3,2,5] a", f"{MS}.{name}(a)") for name in ("Gelu", "FastGelu", "QuickGelu<alpha=1.0>")),
    *(make_sample("float[3,2,5] a, float[5] w", f"{MS}.{name}(a, w)") for name in ("FastGelu", "BiasGelu")),
    make_sample("float[2,3,6,4] a, float[3,5,6] b", f"{MS}.FusedMatMul<alpha=0.5, transA=1, transB=1>(a, b)"),
    make_sample(
        "float[4,2,3,6] a, float[5,2,3,6] b", f"{MS}.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(a, b)"
    ),
    make_sample("float[3,6] a, float[5,6] w, float[5] wb", f'{MS}.FusedGemm<activation="Relu", transB=1>(a, w, wb)'),
    make_sample(
        EMBEDDING.format("float"),
        f"{MS}.EmbedLayerNormalization(i, t, w, wp, wt, wg, wb, m)",
        "o, mask",
        11,
        i=TOKEN_IDS,
        m=PADDING,
    ),
    make_sample(
        EMBEDDING.format("float") + ", int32[1,4] p",
        f'{MS}.EmbedLayerNormalization<mask_index_type=1>(i, "", w, wp, "", wg, wb, m, p)',
        "o, mask, total",
        i=TOKEN_IDS,
        m=PADDING,
    ),
    make_sample(
        EMBEDDING.format("uint8") + ", float ws, uint8 wz",
        f"{MS}.QEmbedLayerNormalization(i, t, w, wp, wt, wg, wb, m{', ws' * 5}{', wz' * 5})",
        "o, mask",
        i=TOKEN_IDS,
        m=PADDING,
    ),
    make_sample("float[3,4,5,8] a, int64[3,5] p, float[6,4] wc, float[6,4] ws", f"{MS}.RotaryEmbedding(a, p, wc, ws)"),
    make_sample(
        "float[3,2,32] a, int64[1] wp, float[6,4] wc, float[6,4] ws", f"{MS}.RotaryEmbedding(a, wp, wc, ws)", wp=[2]
    ),
    make_sample(
        "float[3,2,32] a, int64[3,2] p, float[6,2] wc, float[6,2] ws",
        f"{MS}.RotaryEmbedding<num_heads=4, rotary_embedding_dim=4, interleaved=1, scale=1.0>(a, p, wc, ws)",
    ),
    make_sample(
        "float[3,4,24] q, float[3,2,8] k, float[3,2,8] v, float[3,6,4,5] m, float[3,2,3,4] pk, float[3,2,3,4] pv",
        "Attention<q_num_heads=6, kv_num_heads=2>(q, k, v, m, pk, pv)",
        "o, k2, v2, scores",
        23,
    ),
    make_sample("float[3,4,4,2] q, float[3,1,4,2] k, float[3,1,4,2] v", "Attention<is_causal=1>(q, k, v)", opset=23),
    make_gqa(4, 0, [3, 1, 2], ", do_rotary=1, softcap=2.0, scale=0.3", ROTARY, ", wc, ws"),
    make_gqa(1, 5, [5, 2, 4], ", do_rotary=1, rotary_interleaved=1, local_window_size=2", ROTARY, ", wc, ws"),
    make_gqa(1, 9, [5, 2, 4], ", smooth_softmax=1"),
    make_gqa(3, 2, [4], ", causal=0"),
    make_gqa(4, 0, [3, 3], total="t"),
    make_gqa(2, 0, [1, 1], ", do_rotary=1", ROTARY + ", int64[2,2] p", ", wc, ws, p", p=[[0, 1], [5, 6]]),
    make_gqa(
        1, 3, [3, 3], ", qk_output=2", ", float[2,6,1,4] m, float[6] wh", ', "", "", "", m, wh', "o, k2, v2, scores"
    ),
    make_packed_gqa(3, 3),
    make_packed_gqa(4, 2),
    make_self_attention("int32[3] m", "m", ", mask_filter_value=-1e30, scale=0.4", m=[4, 2, 1]),
    make_self_attention("int32[6] m", "m", ", qkv_hidden_sizes=[8,8,8]", m=[4, 3, 2, 0, 1, 1]),
    make_self_attention("int32[3,4] m, float[1,4,4,4] c", 'm, "", c', m=PADDING),
    make_self_attention("int32[3,4,4] m", "m", ", qkv_hidden_sizes=[8,8,12]", width=28, m=np.tril(np.ones((3, 4, 4)))),
    make_self_attention("float[2,3,4,5,2] p", '"", p', ", unidirectional=1", "o, p2"),
    make_sample(
        "uint8[3,4,6] a, int8[6,24] w, float[24] wb, float ws, float[24] wt, int32[3] m, uint8 wy, int8[24] wz",
        f"{MS}.QAttention<num_heads=4>(a, w, wb, ws, wt, m, wy, wz)",
        m=[4, 2, 1],
        ws=0.01,
        wt=np.linspace(0.01, 0.02, 24),
    ),
    make_mha("float[24] wb, int32[3,4] m, float[3,1,4,4] c", "wb, m, c", ", scale=0.4", m=PADDING),
    make_mha("float[28] wb, int32[3] m", "wb, m", values="[3,4,12]", m=[4, 2, 1]),
    make_mha("float[3,4,2,2] pk, float[3,4,2,2] pv", '"", "", "", pk, pv', ", unidirectional=1", "o, k2, v2"),
    make_mha("float[24] wb", "wb", keys="[3,4,5,2]", values="[3,4,5,2]"),
]
