from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)


def test_heads_are_split_inside_quantization_block():
    """With three heads of 16 per rank and blocks of 32, the output projection is split by columns instead."""
    nbits = "com.microsoft.MatMulNBits<K=96, N=96, bits=4, block_size=32>"
    weights = ", ".join(f"uint8[96,3,16] w{name}, float[96,3] ws{name}" for name in "qkvo")
    projections = "  ".join(f"{name} = {nbits}(a, w{name}, ws{name})" for name in "qkv")
    model = parse_test_model(
        f"""(float[1,2,96] a, {weights}) => (float[1,2,96] o) {{ {projections}
            y = com.microsoft.MultiHeadAttention<num_heads=6, scale=0.01>(q, k, v)  o = {nbits}(y, wo, wso) }}"""
    )
    parts = partition_and_check(model, mesh="tp=2")
    assert get_weight_share(parts) == 0.5 and count_collectives(parts) == {"AllGather": 1}


def test_output_projection_follows_uneven_heads_of_fused_attention():
    parts = partition_and_check(
        """(float[1,2,48] a, float[48,144] w, float[144] wb, float[48,48] wo) => (float[1,2,48] o) {
            y = com.microsoft.Attention<num_heads=3>(a, w, wb)  p = MatMul(y, wo)  o = Softmax(p) }""",
        mesh="tp=2",
    )
    assert get_planned_layout(parts, "wo") == "3:tp*16,_" and count_collectives(parts) == {"AllReduce": 1}
