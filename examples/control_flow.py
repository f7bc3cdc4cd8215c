"""Partitions an MLP inside an If, inside a while loop, and inside an If within a Loop.

One annotation is enough, on a weight that the subgraphs capture. For each graph, the script prints rank 0's program and
compares two ranks with the unsplit model.
"""

import sys
import tempfile

import numpy as np
import onnx

import autoparallel as ap

GRAPHS = {
    "conditional": """
        o = If(c) <then_branch = yes () => (float[4,8] r) { h = MatMul(a, w1)  g = Relu(h)  r = MatMul(g, w2) },
                   else_branch = no () => (float[4,8] r) { r = Neg(a) }>""",
    # The condition depends on floating-point rounding, so one rank computes it and broadcasts it.
    "while-loop": """
        o = Loop("", c, a) <body = step (int64 i, bool go, float[4,8] s) => (bool on, float[4,8] t) {
            h = MatMul(s, w1)  g = Relu(h)  p = MatMul(g, w2)  e = Abs(p)  t = Add(s, e)
            m = ReduceMax<keepdims=0>(t)  limit = Constant<value = float {20}>()  on = Less(m, limit) }>""",
    "nested": """
        o = Loop(n, "", a) <body = step (int64 i, bool go, float[4,8] s) => (bool on, float[4,8] t) {
            on = Identity(go)  one = Constant<value = int64 {1}>()  odd = Equal(i, one)
            t = If(odd) <then_branch = yes () => (float[4,8] r) { h = MatMul(s, w1)  g = Relu(h)  r = MatMul(g, w2) },
                         else_branch = no () => (float[4,8] r) { r = Sin(s) }> }>""",
}
CONTROL_INPUTS = [{"c": True, "n": 3}, {"c": False, "n": 0}]


def build_model(name: str) -> onnx.ModelProto:
    header = '<ir_version: 10, opset_import: ["": 21]> main (bool c, int64 n, float[4,8] a) => (float[4,8] o)'
    model = onnx.parser.parse_model(f"{header} {{ {GRAPHS[name]} }}")
    rng = np.random.default_rng(0)
    for weight, shape in {"w1": (8, 32), "w2": (32, 8)}.items():
        array = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, weight))
    return model


def main() -> int:
    activations = np.random.default_rng(1).standard_normal((4, 8), np.float32)
    all_match = True
    for name in GRAPHS:
        parts = ap.partition(build_model(name), mesh="tp=2", shardings={"w1": "_,tp"}, plan="propagate")
        with tempfile.TemporaryDirectory() as output_directory:
            parts.save(output_directory)
            inputs = {"a": activations, **{key: np.array(value) for key, value in CONTROL_INPUTS[0].items()}}
            report = ap.verify(build_model(name), output_directory, inputs=inputs, threads=1)
        print(f"{name}, rank 0:\n{parts[0]}\n{report}\n")
        all_match &= report.ok
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
