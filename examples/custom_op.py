"""Registers a custom operator with the partitioner: SegmentSum, whose kernel is in custom_op.c. Needs a C compiler.

SegmentSum(rows, ids) sums the rows that have the same id. The ids are sorted, and the last one determines the number
of segments. The example model uses it to pool the points of several point clouds.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import autoparallel as ap

DOMAIN = "com.example"
POINT_COUNT = 1000


def infer_segment_sum_shapes(op):
    return [ap.TensorInfo(op.input().dtype, (ap.UNKNOWN_SIZE, *op.shape()[1:]))]


@ap.register_spmd_rule("SegmentSum", domain=DOMAIN, shapes=infer_segment_sum_shapes)
def segment_sum_rule(op):
    """Feature dims pass through. Sharding the rows gives partial sums. The ids stay replicated."""
    return ap.signature(op, "row *f, _ -> _ *f", reduces="row", contiguous="row", linear=[[0]])


@ap.register_dist_op("SegmentSum", domain=DOMAIN)
def segment_sum(context):
    """Compute the local sums, which end at the rank's last id, and pad them with zeros for the later segments."""
    if not context.axes("row"):
        return context.copy()
    builder, rows, ids = context.build, context.input(0), context.input(1)
    start, length = context.span("row")
    local_ids = builder.slice(ids, {0: (start, start + length)})
    (sums,) = context.copy([rows, local_ids])
    last = builder.constant([-1])
    missing_count = builder.emit("Sub", builder.emit("Gather", ids, last), builder.emit("Gather", local_ids, last))
    rank = context.op.rank()
    pads = builder.emit(
        "Concat", builder.constant([0] * rank), missing_count, builder.constant([0] * (rank - 1)), axis=0
    )
    return [builder.emit("Pad", sums, pads)]


def compile_library(output_directory: Path) -> Path:
    """Compile custom_op.c and return the path of the shared library."""
    source, library = Path(__file__).with_suffix(".c"), output_directory / "libsegment_sum.so"
    include_directory = Path(ap.__file__).with_name("native")
    subprocess.run(["cc", "-shared", "-fPIC", "-I", include_directory, source, "-o", library], check=True)
    return library


def build_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "{DOMAIN}": 1]>
        clouds (float[{POINT_COUNT},3] points, int64[{POINT_COUNT}] cloud) => (float[clouds,10] scores) {{
            lifted = MatMul(points, w1)
            features = Relu(lifted)
            pooled = {DOMAIN}.SegmentSum(features, cloud)
            scores = MatMul(pooled, w2)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"w1": (3, 64), "w2": (64, 10)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return model


def make_inputs(clouds: int) -> dict[str, np.ndarray]:
    points = np.random.default_rng(1).standard_normal((POINT_COUNT, 3), np.float32)
    return {"points": points, "cloud": np.arange(POINT_COUNT) * clouds // POINT_COUNT}


def main() -> int:
    model = build_model()
    parts = ap.partition(model, "x=2", shardings={"points": "x,_"}, plan="propagate", strict=True)
    print(parts.summary)
    with tempfile.TemporaryDirectory() as directory:
        library, output_directory = compile_library(Path(directory)), Path(directory, "parts")
        parts.save(output_directory)
        report = ap.verify(model, output_directory, inputs=make_inputs(clouds=7), custom_ops=[library], threads=1)
        print(f"\n{report}")
        with ap.Session(output_directory, custom_ops=[library], threads=1) as session:
            (scores,) = session.run(None, make_inputs(clouds=3))
    print(f"\nThree clouds give scores of shape {scores.shape}.")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
