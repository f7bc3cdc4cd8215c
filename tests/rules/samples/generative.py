"""Ops that onnxruntime-genai's model builder and the optimizer for diffusion models produce."""

import numpy as np

from tests.rules.samples.fused import MS, ROTARY, make_gqa, make_sample
from tests.support.onnx_cases import Sample


def make_linear_attention(
    queries, keys, values, extra_inputs="", operands="", attributes='update_rule="linear"', window=""
):
    inputs = f"float[3,4,{queries * 4}] q, float[3,4,{keys * 4}] k, float[3,4,{values * 2}] v"
    inputs += f", float[{window}3,{values},4,2] state{extra_inputs}"
    node = f"{MS}.LinearAttention<q_num_heads={queries}, kv_num_heads={values}, {attributes}>(q, k, v, state{operands})"
    return make_sample(inputs, node, "o, next")


def make_causal_conv(x, state, attributes='activation="silu"'):
    node = f"{MS}.CausalConvWithState<{attributes}>(a, w, wb, state)"
    return make_sample(f"float{x} a, float[6,1,3] w, float[6] wb, float{state} state", node, "o, next")


def make_multimodal_rotary(x, attributes):
    node = f"{MS}.MRotaryEmbedding<mrope_section=[2,1,1], {attributes}>(a, p, wc, ws)"
    return make_sample(f"float{x} a, int64[3,2,4] p, float[12,4] wc, float[12,4] ws", node)


def make_gqa_with_quantized_cache(kind, scales):
    inputs = f"""float[3,1,96] q, float[3,1,32] k, float[3,1,32] v, int8[3,2,4,16] pk, int8[3,2,4,16] pv, int32[3] n,
        int32 wt, float{scales} ws"""
    attributes = f'num_heads=6, kv_num_heads=2, kv_cache_bit_width=8, k_quant_type="{kind}", v_quant_type="{kind}"'
    node = f'{MS}.GroupQueryAttention<{attributes}>(q, k, v, pk, pv, n, wt, "", "", "", "", "", ws, ws)'
    steps = np.linspace(0.02, 0.04, 32).reshape(1, 2, 1, 16) if kind == "PER_CHANNEL" else [0.03]
    return Sample.parse(
        f"({inputs}) => (float[] o, int8[] k2, int8[] v2) {{ o, k2, v2 = {node} }}", n=[4] * 3, wt=5, ws=steps
    )


def make_attention_with_past(kind, mask, causal=0):
    """`mask` may hide all keys from the first query."""
    inputs = (
        f"float[2,4,2,3] q, float[2,2,2,3] k, float[2,2,2,5] v, {kind}[2,7] m, float[2,2,5,3] pk, float[2,2,5,5] pv"
    )
    return make_sample(inputs, f"Attention<is_causal={causal}>(q, k, v, m, pk, pv)", "o, k2, v2", 23, m=mask)


def make_paged_attention(heads, groups):
    inputs = f"""float[3,{heads * 4}] q, float[3,{groups * 4}] k, float[3,{groups * 4}] v, float[4,2,{groups},4] kc,
        float[4,2,{groups},4] vc, int32[2] ends, int32[1] past, int32[1,4] pages"""
    node = f"{MS}.PagedAttention<num_heads={heads}, kv_num_heads={groups}>(q, k, v, kc, vc, ends, past, pages)"
    return make_sample(inputs, node, "o, k2, v2", ends=[0, 3], past=[2], pages=[[3, 0, 2, 1]])


DELTA = 'update_rule="gated_delta"'
LSTM = """float[3,4,5] a, uint8[2,5,24] w, uint8[2,6,24] wr, float[2,48] wb, float[2,4,6] h,
    float[2] ws, uint8[2] wz, float[2,24] wrs, uint8[2,24] wrz"""
NORM = "float[2,4,5,12] a, float[12] wg, float[12] wb"

SAMPLES = [
    make_linear_attention(4, 2, 2),
    make_linear_attention(3, 3, 6, ", float[3,4,6] g, float[3,4,6] b", ", g, b", DELTA),
    make_linear_attention(4, 2, 4, ", float[3,4,16] g, float[3,4,1] b", ", g, b", DELTA),
    make_sample(
        "float[3,4,5] a, float[5] w, float[5] ws, float[3,4,5] b", f"{MS}.LinearAttentionGate(a, w, ws, b)", "o, p"
    ),
    make_causal_conv("[3,6,4]", "[3,6,2]", 'activation="silu", ndim=1, state_window=0'),
    make_causal_conv("[3,6,4]", "[3,6,4]", "dilation=2"),
    make_causal_conv("[3,4,3,2]", "[3,2,3,2]", "channels_last=1"),
    make_sample("float[3,2,12] a, float[4] w, float[3,2,12] g", f"{MS}.GatedRMSNorm<epsilon=0.01>(a, w, g)"),
    make_sample("float[3,2,5] a, float[3,2,5] b, float[3,2,1] g", f"{MS}.GatedAdd(a, b, g)"),
    make_multimodal_rotary("[2,4,24]", "num_heads=3, mrope_layout=1, is_packed_batching=0"),
    make_multimodal_rotary("[2,3,4,8]", "interleaved=1"),
    make_gqa(
        1,
        4,
        [2, 3, 1],
        ", qk_norm_epsilon=0.01",
        ", float[16] wq, float[16] wk",
        ', "", "", "", "", "", "", "", wq, wk',
    ),
    make_gqa(1, 4, [7, 9, 5], ", local_window_size=4, sliding_window_cache=1"),
    make_gqa(2, 6, [3, 4, 2], extra_inputs=", int32[3] counts", operands=', ""' * 9 + ", counts", counts=[2, 2, 2]),
    make_gqa_with_quantized_cache("PER_TENSOR", "[1]"),
    make_gqa_with_quantized_cache("PER_CHANNEL", "[1,2,1,16]"),
    make_gqa(4, 6, [3, 1, 2], ", local_window_size=2, do_rotary=1", ROTARY, ", wc, ws"),  # a padded prompt
    make_gqa(3, 4, [6], ", softcap=3.0", ", float[6] wsinks", ', "", "", "", "", wsinks'),
    make_attention_with_past("bool", [[0] * 7, [1, 0, 1, 0, 0, 1, 1]]),
    make_attention_with_past("bool", [[0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 1, 1]], causal=1),
    make_attention_with_past("float", [[np.finfo("f").min] * 7, [0, -np.inf, 0, 1, 2, 0, -1]]),
    make_paged_attention(6, 3),
    make_paged_attention(6, 1),
    make_sample(NORM, f"{MS}.GroupNorm<groups=3, activation=1>(a, wg, wb)"),
    make_sample(
        "float[2,12,4,5] a, float[12] wg, float[12] wb",
        f"{MS}.GroupNorm<groups=4, activation=0, channels_last=0>(a, wg, wb)",
    ),
    *(
        make_sample(
            f"{NORM}, float{skip} s, float[12] wa",
            f"{MS}.SkipGroupNorm<groups=3, activation=1>(a, wg, wb, s, wa)",
            "o, t",
        )
        for skip in ("[2,4,5,12]", "[2,12]", "[2,1,1,12]")
    ),
    make_sample("float[3,4,6] a, float[6] w, float[3,4,6] s", f"{MS}.BiasAdd(a, w, s)"),
    make_sample("float[3,4,10] a, float[10] w", f"{MS}.BiasSplitGelu(a, w)"),
    make_sample("float[3,4,6] a, float[6,5] w, float[5] wb", f"{MS}.GemmFastGelu(a, w, wb)"),
    make_sample("float[3,4,6] a, float[5,6] b", f"{MS}.TransposeMatMul<transB=1>(a, b)"),
    make_sample("float[2,7,6,4] a, float[6,3,3,4] w, float[6] wb", f"{MS}.NhwcConv<pads=[1,1,1,1]>(a, w, wb)"),
    make_sample("float[2,9,6,4] a, float[6,3,1,2] w", f"{MS}.NhwcConv<group=2, strides=[2,1], pads=[1,0,0,0]>(a, w)"),
    make_sample(
        LSTM,
        f'{MS}.DynamicQuantizeLSTM<hidden_size=6, direction="bidirectional">'
        + '(a, w, wr, wb, "", h, h, "", ws, wz, wrs, wrz)',
        "o, last",
        ws=[0.01, 0.02],
        wrs=np.full((2, 24), 0.01),
        wrz=np.full((2, 24), 50),
    ),
]
