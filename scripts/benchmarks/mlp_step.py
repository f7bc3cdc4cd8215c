"""An MLP's data-parallel SGD step as a plain graph, with many independent all-reduces for the passes to optimize."""

import numpy as np
import onnx

import autoparallel as ap


def build(width: int = 256, layers: int = 3) -> onnx.ModelProto:
    """Return a model from a batch `h0`, a `target` and the parameters to the `loss` and the `next_` parameters."""
    parameters = {f"w{i}": f"{width},{width}" for i in range(layers)} | {f"b{i}": f"{width}" for i in range(layers)}
    lines = []
    for i in range(layers):
        lines += [f"z{i} = Gemm(h{i}, w{i}, b{i})", f"h{i + 1} = Tanh(z{i})"]
    lines += [
        f"error = Sub(h{layers}, target)  squares = ReduceSumSquare<keepdims=0>(error)",
        "size = Size(error)  count = Cast<to=1>(size)  loss = Div(squares, count)",
        f"dh{layers} = Div(error, count)",
    ]
    for i in reversed(range(layers)):
        lines += [
            f"hh{i} = Mul(h{i + 1}, h{i + 1})  slope{i} = Sub(one, hh{i})  dz{i} = Mul(dh{i + 1}, slope{i})",
            f"dw{i} = Gemm<transA=1>(h{i}, dz{i})  db{i} = ReduceSum<keepdims=0>(dz{i}, rows)",
            f"dh{i} = Gemm<transB=1>(dz{i}, w{i})",
            *(f"step_{p}{i} = Mul(d{p}{i}, rate)  next_{p}{i} = Sub({p}{i}, step_{p}{i})" for p in "wb"),
        ]
    inputs = "".join(f", float[{shape}] {name}" for name, shape in parameters.items())
    outputs = "".join(f", float[{shape}] next_{name}" for name, shape in parameters.items())
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        step (float[batch,{width}] h0, float[batch,{width}] target{inputs}) => (float loss{outputs})
        <float one = {{1}}, float rate = {{20}}, int64[1] rows = {{0}}> {{ {" ".join(lines)} }}""")


def create_inputs(model: onnx.ModelProto, batch: int = 64) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the data and the initial parameters."""
    rng = np.random.default_rng(0)
    shapes = {
        value.name: [d.dim_value or batch for d in value.type.tensor_type.shape.dim] for value in model.graph.input
    }
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    data = {"h0": arrays.pop("h0"), "target": np.tanh(arrays.pop("target"))}
    return data, {name: array * len(array) ** -0.5 for name, array in arrays.items()}


def partition(model: onnx.ModelProto, **options) -> ap.Parts:
    replicated = {"w[0-9]": "_,_", "b[0-9]": "_", "next_w*": "_,_", "next_b*": "_"}
    return ap.partition(model, mesh="dp=2", shardings={"h0": "dp,_", **replicated}, plan="propagate", **options)
