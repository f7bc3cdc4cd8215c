"""Builds small random-weight decoders in the style of real exports, so that nothing has to be downloaded.

As in a file from PyTorch or Optimum, batch and length are dynamic, Reshape targets are computed from `Shape`, and the
causal mask indexes the batch. Run as a script, it writes the default model to the path given.
"""

import argparse
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 18
IR_VERSION = 10


@dataclass(frozen=True)
class Config:
    """The options of `build`."""

    layers: int = 2
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None  # defaults to `heads`
    hidden: int | None = None  # the MLP's width; defaults to 4 * `width`
    vocabulary: int = 251
    positions: int = 256
    qkv: Literal["separate", "split", "slices", "reshape"] = "separate"  # or the op that unpacks a fused one
    tied: bool = False  # the output projection is the transposed embedding
    cache: bool = False  # the KV cache is an input and an output
    rotary: bool = False  # rotary positions, not a learned table
    gated: bool = False  # SwiGLU, not a GELU MLP
    gemm: bool = False  # projections are Gemm on [B*S,C], not MatMul and Add
    seed: int = 0

    def __post_init__(self) -> None:
        if self.qkv not in ("separate", "split", "slices", "reshape"):
            raise ValueError(f"qkv must be separate, split, slices or reshape, got {self.qkv!r}")
        if self.width % self.heads or self.heads % self.key_heads:
            raise ValueError("heads must divide width, and kv_heads must divide heads")
        if self.qkv == "reshape" and self.key_heads != self.heads:
            raise ValueError("a Reshape to [B,S,3,H,D] needs as many kv_heads as heads")
        if self.rotary and self.head_width % 2:
            raise ValueError("rotary positions need heads of even width")

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def build(**options) -> onnx.ModelProto:
    """Return a decoder from `input_ids`, `attention_mask` and `position_ids` to `logits`. `Config` lists the options.

    With `cache=True` it also takes `past_key_values.N.key` and `.value`, and returns `present.N.key` and `.value`.
    """
    return _DecoderBuilder(Config(**options)).build_model()


def build_feeds(model: onnx.ModelProto, batch: int = 2, length: int = 5, past: int = 0) -> dict[str, np.ndarray]:
    """Return inputs for a model from `build`: `length` new tokens, after `past` cached ones if it has a cache."""
    rng = np.random.default_rng([batch, length, past])
    vocabulary = model.graph.output[0].type.tensor_type.shape.dim[2].dim_value
    caches = [value for value in model.graph.input if value.name.startswith("past_key_values.")]
    past = past if caches else 0
    mask = rng.random((batch, past + length)) < 0.8  # rows differ, so a rank that reads the wrong row is caught
    mask[:, 0] = True
    inputs = {
        "input_ids": rng.integers(vocabulary, size=(batch, length), dtype=np.int64),
        "attention_mask": mask.astype(np.int64),
        "position_ids": mask.cumsum(axis=1, dtype=np.int64)[:, past:] - 1,
    }
    for value in caches:
        _, heads, _, width = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
        inputs[value.name] = rng.standard_normal((batch, heads, past, width), dtype=np.float32)
    return inputs


class _GraphBuilder:
    """Collects nodes and weights. An operand is a value's name, or a literal that becomes a Constant."""

    def __init__(self, seed: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(seed)

    def emit(self, op_type: str, *operands, name: str | None = None, **attributes) -> str:
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        output = name or f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], f"{op_type}_{len(self.nodes)}", **attributes))
        return output

    def split(self, value: str, sizes: list[int], names: list[str], axis: int) -> list[str]:
        inputs = [value, self.add_constant(sizes)]
        self.nodes.append(helper.make_node("Split", inputs, names, f"Split_{len(self.nodes)}", axis=axis))
        return names

    def add_constant(self, literal) -> str:
        array = np.asarray(literal)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.emit("Constant", value=numpy_helper.from_array(array))

    def add_weight(self, name: str, *shape: int, mean: float = 0.0, std: float = 0.1) -> str:
        array = self.rng.normal(mean, std, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def get_dim(self, value: str, axis: int) -> str:
        return self.emit("Gather", self.emit("Shape", value), axis)

    def build_shape(self, *dims: int | str) -> str:
        parts = [self.emit("Unsqueeze", dim, [0]) if isinstance(dim, str) else [dim] for dim in dims]
        return self.emit("Concat", *parts, axis=0)

    def reshape(self, value: str, *dims: int | str) -> str:
        return self.emit("Reshape", value, self.build_shape(*dims))


class _DecoderBuilder(_GraphBuilder):
    """A pre-norm decoder. B is the batch, S the new tokens, T all tokens, H heads, D a head's width, C the width."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.seed)
        self.config = config

    def build_model(self) -> onnx.ModelProto:
        config = self.config
        embedding = self.add_weight("embedding", config.vocabulary, config.width)
        x = self.emit("Gather", embedding, "input_ids")
        angles = self.build_angles() if config.rotary else None
        if not config.rotary:
            x = self.emit(
                "Add",
                x,
                self.emit("Gather", self.add_weight("positions", config.positions, config.width), "position_ids"),
            )
        mask = self.build_mask()
        for layer in range(config.layers):
            x = self.emit("Add", x, self.add_attention(self.add_norm(x, f"layers.{layer}.norm1"), mask, angles, layer))
            x = self.emit("Add", x, self.add_mlp(self.add_norm(x, f"layers.{layer}.norm2"), f"layers.{layer}"))
        if config.tied:
            head = self.emit("Transpose", embedding, perm=[1, 0])
        else:
            head = self.add_weight("head", config.width, config.vocabulary)
        self.emit("MatMul", self.add_norm(x, "norm"), head, name="logits")
        graph = helper.make_graph(self.nodes, "transformer", *self.build_signature(), self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def build_signature(self) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
        config, declare = self.config, helper.make_tensor_value_info
        total = "past_sequence_length + sequence_length" if config.cache else "sequence_length"
        inputs = [
            declare("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            declare("attention_mask", TensorProto.INT64, ["batch_size", total]),
            declare("position_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
        ]
        outputs = [declare("logits", TensorProto.FLOAT, ["batch_size", "sequence_length", config.vocabulary])]

        def declare_cache(name: str, length: str) -> onnx.ValueInfoProto:
            return declare(name, TensorProto.FLOAT, ["batch_size", config.key_heads, length, config.head_width])

        for layer in range(config.layers if config.cache else 0):
            for part in ("key", "value"):
                inputs.append(declare_cache(f"past_key_values.{layer}.{part}", "past_sequence_length"))
                outputs.append(declare_cache(f"present.{layer}.{part}", total))
        return inputs, outputs

    def build_mask(self) -> str:
        """Return [B,1,S,T]: 0 where a token may attend, and a large negative number elsewhere."""
        batch, length = self.get_dim("input_ids", 0), self.get_dim("input_ids", 1)
        past = self.get_dim("past_key_values.0.key", 2) if self.config.cache else 0
        total = self.emit("Add", past, length) if self.config.cache else length
        rows = self.emit("Unsqueeze", self.emit("Range", 0, batch, 1), [1, 2, 3])
        queries = self.emit("Unsqueeze", self.emit("Range", past, total, 1), [0, 1, 3])
        keys = self.emit("Unsqueeze", self.emit("Range", 0, total, 1), [0, 1, 2])
        flat = self.emit("Reshape", self.emit("Cast", "attention_mask", to=TensorProto.BOOL), [-1])
        unpadded = self.emit(
            "Gather", flat, self.emit("Add", self.emit("Mul", rows, self.get_dim("attention_mask", 1)), keys)
        )
        return self.emit("Where", self.emit("And", self.emit("LessOrEqual", keys, queries), unpadded), 0.0, -1e9)

    def build_angles(self) -> tuple[str, str]:
        """Return the cosines and sines of rotary positions, each [B,1,S,D]."""
        width = self.config.head_width
        positions = self.emit("Unsqueeze", self.emit("Cast", "position_ids", to=TensorProto.FLOAT), [1, 3])
        half = self.emit("Mul", positions, 10000.0 ** (-np.arange(0, width, 2) / width))
        angles = self.emit("Concat", half, half, axis=-1)
        return self.emit("Cos", angles), self.emit("Sin", angles)

    def rotate(self, x: str, cos: str, sin: str) -> str:
        width = self.config.head_width
        first, second = self.emit("Slice", x, [0], [width // 2], [3]), self.emit("Slice", x, [width // 2], [width], [3])
        rotated = self.emit("Concat", self.emit("Neg", second), first, axis=-1)
        return self.emit("Add", self.emit("Mul", x, cos), self.emit("Mul", rotated, sin))

    def add_norm(self, x: str, name: str) -> str:
        width = self.config.width
        scale, bias = self.add_weight(f"{name}.scale", width, mean=1.0), self.add_weight(f"{name}.bias", width)
        return self.emit("LayerNormalization", x, scale, bias, axis=-1)

    def add_linear(self, x: str, name: str, rows: int, columns: int) -> str:
        weight = self.add_weight(f"{name}.weight", rows, columns, std=rows**-0.5)
        bias = self.add_weight(f"{name}.bias", columns)
        if not self.config.gemm:
            return self.emit("Add", self.emit("MatMul", x, weight), bias)
        y = self.emit("Gemm", self.reshape(x, -1, rows), weight, bias)
        return self.reshape(y, self.get_dim(x, 0), self.get_dim(x, 1), columns)

    def project_qkv(self, x: str, name: str) -> list[str]:
        """Return the queries, keys and values, each [B,H,S,D]."""
        config = self.config
        batch, length = self.get_dim(x, 0), self.get_dim(x, 1)
        widths = [heads * config.head_width for heads in (config.heads, config.key_heads, config.key_heads)]
        if config.qkv == "separate":
            parts = [self.add_linear(x, f"{name}.{part}", config.width, width) for part, width in zip("qkv", widths)]
        else:
            fused = self.add_linear(x, f"{name}.qkv", config.width, sum(widths))
            if config.qkv == "reshape":
                stacked = self.reshape(fused, batch, length, 3, config.heads, config.head_width)
                stacked = self.emit("Transpose", stacked, perm=[2, 0, 3, 1, 4])
                return [self.emit("Gather", stacked, index) for index in range(3)]
            if config.qkv == "split":
                parts = self.split(fused, widths, [f"{name}.{part}" for part in "qkv"], axis=2)
            else:
                ends = np.cumsum(widths)
                parts = [self.emit("Slice", fused, [end - width], [end], [2]) for width, end in zip(widths, ends)]
        by_heads = [self.reshape(part, batch, length, -1, config.head_width) for part in parts]
        return [self.emit("Transpose", part, perm=[0, 2, 1, 3]) for part in by_heads]

    def repeat_heads(self, x: str) -> str:
        """Repeat each key or value head for the query heads of its group."""
        config = self.config
        if config.key_heads == config.heads:
            return x
        batch, total = self.get_dim(x, 0), self.get_dim(x, 2)
        groups = self.build_shape(batch, config.key_heads, config.heads // config.key_heads, total, config.head_width)
        repeated = self.emit("Expand", self.emit("Unsqueeze", x, [2]), groups)
        return self.reshape(repeated, batch, config.heads, total, config.head_width)

    def add_attention(self, x: str, mask: str, angles: tuple[str, str] | None, layer: int) -> str:
        config = self.config
        q, k, v = self.project_qkv(x, f"layers.{layer}")
        if angles:
            q, k = self.rotate(q, *angles), self.rotate(k, *angles)
        if config.cache:
            k = self.emit("Concat", f"past_key_values.{layer}.key", k, axis=2, name=f"present.{layer}.key")
            v = self.emit("Concat", f"past_key_values.{layer}.value", v, axis=2, name=f"present.{layer}.value")
        scale = self.emit("Sqrt", self.emit("Cast", self.get_dim(q, 3), to=TensorProto.FLOAT))
        scores = self.emit("MatMul", q, self.emit("Transpose", self.repeat_heads(k), perm=[0, 1, 3, 2]))
        attention = self.emit("Softmax", self.emit("Add", self.emit("Div", scores, scale), mask), axis=-1)
        context = self.emit("Transpose", self.emit("MatMul", attention, self.repeat_heads(v)), perm=[0, 2, 1, 3])
        context = self.reshape(context, self.get_dim(x, 0), self.get_dim(x, 1), config.width)
        return self.add_linear(context, f"layers.{layer}.out", config.width, config.width)

    def add_mlp(self, x: str, name: str) -> str:
        width = self.config.width
        hidden = self.config.hidden or 4 * width
        up = self.add_linear(x, f"{name}.up", width, hidden)
        if self.config.gated:
            gate = self.add_linear(x, f"{name}.gate", width, hidden)
            activation = self.emit("Mul", self.emit("Mul", gate, self.emit("Sigmoid", gate)), up)
        else:
            erf = self.emit("Erf", self.emit("Div", up, 2**0.5))
            activation = self.emit("Mul", self.emit("Mul", up, self.emit("Add", erf, 1.0)), 0.5)
        return self.add_linear(activation, f"{name}.down", hidden, width)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a small decoder with a KV cache.")
    parser.add_argument("path")
    onnx.save(build(cache=True), parser.parse_args().path)
