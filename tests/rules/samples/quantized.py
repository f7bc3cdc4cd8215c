"""Quantized ops, with scales and zero points as quantization tools produce them."""

import numpy as np

from tests.support.onnx_cases import Sample

MS = "com.microsoft"
SCALES = "<float s = {0.05}, uint8 z = {7}, float t = {0.11}, uint8 y = {90}, float big = {9.7}>"
COLUMN_SCALES = np.linspace(0.02, 0.09, 5)


def make_quantized_sample(inputs, output, node, opset=21, **overrides):
    return Sample.parse(f"({inputs}) => ({output} o) {SCALES} {{ o = {node} }}", opset, **overrides)


def make_random_bytes(*shape):
    return np.random.default_rng(3).integers(0, 256, shape)


def make_matmul_nbits(depth, bits, scales, zeros="", extra_operands="", attributes="", kind="uint8"):
    """Five columns, in blocks of 16."""
    shape = 5, -(-depth // 16), 2 * bits
    inputs = f"float[3,2,{depth}] a, uint8{list(shape)} w, float{scales} ws, {kind}{zeros or [1]} wz, float[5] wb"
    operands = f"a, w, ws{', wz' * bool(zeros)}{extra_operands}"
    node = f"{MS}.MatMulNBits<K={depth}, N=5, bits={bits}, block_size=16{attributes}>({operands})"
    overrides = {"wz": make_random_bytes(*zeros)} if zeros and kind == "uint8" else {}
    return Sample.parse(f"({inputs}) => (float[3,2,5] o) {{ o = {node} }}", w=make_random_bytes(*shape), **overrides)


def make_block_gather(table, scales, zeros, attributes, result="[3,2,D]"):
    inputs = f"{table} w, int32[3,2] i, float{scales} ws" + (f", {zeros} wz" if zeros else "")
    node = f"{MS}.GatherBlockQuantized<block_size=16, {attributes}>(w, i, ws{', wz' * bool(zeros)})"
    return Sample.parse(f"({inputs}) => (float{result} o) {{ o = {node} }}", i=[[0, -7], [6, -2], [7, -8]])


SAMPLES = [
    make_quantized_sample("float[4,6] a", "uint8[4,6]", "QuantizeLinear(a, s, z)", 11),
    make_quantized_sample("float[4,6] a", "uint8[4,6]", f"{MS}.QuantizeLinear(a, s, z)"),
    make_quantized_sample(
        "int8[4,5] a, float[5] ws, int8[5] wz", "float[4,5]", f"{MS}.DequantizeLinear<axis=-1>(a, ws, wz)"
    ),
    make_quantized_sample("int8[5,4] w, float[5] ws", "float[5,4]", "DequantizeLinear<axis=0>(w, ws)", 13),
    make_quantized_sample(
        "int4[12,5] w, float[3,5] ws, int4[3,5] wz", "float[12,5]", "DequantizeLinear<axis=0,block_size=4>(w, ws, wz)"
    ),
    make_quantized_sample("uint4[5,7] w, float[5,2] ws", "float[5,7]", "DequantizeLinear<block_size=4>(w, ws)"),
    make_quantized_sample("int8[12] a, float[3] ws", "float[12]", "DequantizeLinear<axis=0,block_size=4>(a, ws)"),
    Sample.parse("(float[3,2,5] a) => (uint8[3,2,5] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(a) }", 11),
    make_quantized_sample("uint8[3,2,6] a, int8[6,5] w, int8[5] wz", "int32[3,2,5]", "MatMulInteger(a, w, z, wz)", 11),
    make_quantized_sample(
        "uint8[3,2,6] a, uint8[3,6,5] b, uint8[3,1,5] c", "int32[3,2,5]", "MatMulInteger(a, b, z, c)"
    ),
    make_quantized_sample(
        "uint8[3,2,6] a, int8[6,5] w, float[5] ws, int8[5] wz",
        "uint8[3,2,5]",
        "QLinearMatMul(a, s, z, w, ws, wz, t, y)",
        11,
        ws=COLUMN_SCALES,
    ),
    make_quantized_sample(
        "uint8[3,6] a, int8[5,6] w, float[5] ws, int8[5] wz, int32[5] wb",
        "uint8[3,5]",
        f"{MS}.QGemm<transB=1, alpha=0.7>(a, s, z, w, ws, wz, wb, t, y)",
        ws=COLUMN_SCALES,
        wb=[900, -400, 0, 77, 2000],
    ),
    make_quantized_sample("uint8[6,3] a, uint8[6,5] b", "float[3,5]", f"{MS}.QGemm<transA=1>(a, s, z, b, t, y)"),
    make_quantized_sample(
        "uint8[3,2,6] a, int8[6,5] w, float[5] ws, int8[5] wz, float[5] wb",
        "float[3,2,5]",
        f"{MS}.MatMulIntegerToFloat(a, w, s, ws, z, wz, wb)",
    ),
    make_quantized_sample(
        "float[3,2,6] a, int8[6,5] w, float[5] ws, int8[5] wz, float[5] wb",
        "float[3,2,5]",
        f"{MS}.DynamicQuantizeMatMul(a, w, ws, wz, wb)",
    ),
    make_quantized_sample("float[3,6] a, int8[6,5] w", "float[3,5]", f"{MS}.DynamicQuantizeMatMul(a, w, s)"),
    make_matmul_nbits(96, 4, [5, 6], [5, 3], attributes=", accuracy_level=4"),
    make_matmul_nbits(80, 4, [25], [15], ', "", wb'),
    make_matmul_nbits(80, 2, [5, 5], [5, 2]),
    make_matmul_nbits(48, 8, [5, 3], [5, 3]),
    make_matmul_nbits(48, 4, [5, 3], [5, 3], kind="float"),
    make_matmul_nbits(40, 4, [5, 3]),
    make_block_gather("uint8[7,24]", [7, 3], "", "bits=4"),
    make_block_gather("uint8[7,32]", [7, 4], "uint8[7,2]", "bits=4"),
    make_block_gather("uint8[7,24]", [7, 3], "uint8[7,2]", "bits=4"),
    make_block_gather("uint8[7,48]", [7, 3], "uint8[7,3]", "bits=8"),
    make_block_gather("int4[7,48]", [7, 3], "int4[7,3]", "quantize_axis=1"),
    make_block_gather("uint4[32,7]", [2, 7], "", "gather_axis=1, quantize_axis=0", "[32,3,2]"),
    *(
        make_quantized_sample(
            "uint8[3,1,4] a, uint8[5,4] b", "uint8[3,5,4]", f"{MS}.QLinear{name}(a, s, z, b, t, y, t, y)"
        )
        for name in ("Add", "Mul")
    ),
    *(
        make_quantized_sample("uint8[3,4,5] a", "uint8[3,4,5]", f"{MS}.QLinear{name}(a, s, y, s, z)")
        for name in ("Sigmoid", "LeakyRelu<alpha=0.3>", "Softmax<axis=1, opset=13>", "Softmax<axis=1, opset=11>")
    ),
    make_quantized_sample(
        "bool[4] c, uint8[3,4] a, uint8[3,1] b", "uint8[3,4]", f"{MS}.QLinearWhere(c, a, s, z, b, t, y, t, z)"
    ),
    make_quantized_sample(
        "uint8[3,4] a, uint8[3,2] b", "uint8[3,6]", f"{MS}.QLinearConcat<axis=-1>(t, y, a, s, z, b, t, z)"
    ),
    *(
        make_quantized_sample(
            "uint8[3,4,5,6] a", "uint8[A,B,C,D]", f"{MS}.QLinear{name}channels_last={last}>(a, s, z, t, y)"
        )
        for name in ("GlobalAveragePool<", "AveragePool<kernel_shape=[2,3], strides=[2,1], pads=[1,0,1,0], ")
        for last in (0, 1)
    ),
]
