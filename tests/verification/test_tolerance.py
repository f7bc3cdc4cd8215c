import pytest

from autoparallel.verification.reference import read_graph
from autoparallel.verification.tolerance import DEFAULT, FLOAT16, ErrorBound, compute_output_bounds
from tests.verification.models import parse_model


@pytest.mark.parametrize(
    ("nodes", "bound"),
    [
        ("h = Cast <to = 10> (x)  y = Cast <to = 1> (h)", ErrorBound(FLOAT16)),
        ("w = Cast <to = 1> (half)  y = Mul(x, w)", ErrorBound(DEFAULT)),
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", ErrorBound(is_quantized=True)),
        ("q = QuantizeLinear(scale, scale)  w = DequantizeLinear(q, scale)  y = Mul(x, w)", ErrorBound(DEFAULT)),
        ("y = com.microsoft.MatMulNBits <accuracy_level = 4> (x, scale, scale)", ErrorBound(is_quantized=True)),
        ("w = DequantizeLinear(half, scale)  y = MatMul(x, w)", ErrorBound(FLOAT16, is_quantized=True)),
        ("y = com.microsoft.MatMulNBits (x, scale, scale)", ErrorBound(DEFAULT)),
        (
            """r = RandomNormalLike(x)
            y = If (c) <then_branch = t () => (float[2] a) { a = Neg(r) },
                        else_branch = e () => (float[2] a) { a = Neg(x) }>""",
            ErrorBound(may_be_random=True),
        ),
    ],
)
def test_error_bound_applies_only_to_downstream_outputs(nodes, bound):
    signature = "(float[2] x, bool c) => (float[2] y, float[2] other) <float16 half = {15360}, float scale = {1.0}>"
    graph = read_graph(parse_model(f"{signature} {{ {nodes}  other = Neg(x) }}"))
    assert compute_output_bounds(graph) == {"y": bound, "other": ErrorBound()}
