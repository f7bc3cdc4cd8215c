"""Graphs with the shapes of published models, and with random weights or none."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONTRIB_DOMAIN = "com.microsoft"


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._rng, self._offset = np.random.default_rng(0), 0

    def emit(self, op_type: str, *inputs: str, outputs: list[str] | None = None, **attributes: object) -> str:
        outputs = outputs or [f"{op_type}_{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs[0]

    def add_constant(self, array: np.ndarray | list[int]) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def add_random_weight(self, *shape: int, scale: float = 1) -> str:
        return self.add_constant(self._rng.standard_normal(shape, np.float32) * np.float32(scale))

    def add_missing_weight(self, *shape: int) -> str:
        """Add a float16 weight that refers to a data file that does not exist."""
        tensor = TensorProto(name=f"weight_{len(self.weights)}", dims=shape, data_type=TensorProto.FLOAT16)
        tensor.data_location, length = TensorProto.EXTERNAL, 2 * math.prod(shape)
        for key, value in {"location": "absent.data", "offset": self._offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._offset += length
        self.weights.append(tensor)
        return tensor.name

    def build_model(self, inputs: list[onnx.ValueInfoProto], outputs: list[str], element: int) -> onnx.ModelProto:
        results = [helper.make_tensor_value_info(name, element, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "main", inputs, results, self.weights)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        )


def build_qwen3_235b() -> onnx.ModelProto:
    """Return 94 layers of 128 experts, in the fused ops that onnxruntime-genai writes."""
    width, heads, groups, head_size, experts, expert_width, vocabulary = 4096, 64, 4, 128, 128, 1536, 151936
    graph, declare = _GraphBuilder(), helper.make_tensor_value_info
    inputs = [declare("input_ids", TensorProto.INT64, ["batch", "tokens"])]
    inputs += [declare("attention_mask", TensorProto.INT64, ["batch", "total"])]
    lengths = graph.emit("ReduceSum", "attention_mask", graph.add_constant([1]), keepdims=0)
    last_indices = graph.emit("Cast", graph.emit("Sub", lengths, graph.add_constant([1])), to=TensorProto.INT32)
    total = graph.emit("Gather", graph.emit("Shape", "attention_mask"), graph.add_constant(np.array(1)))
    total, tables = (
        graph.emit("Cast", total, to=TensorProto.INT32),
        [graph.add_missing_weight(40960, head_size // 2) for _ in "cs"],
    )
    residual = graph.emit("Gather", graph.add_missing_weight(vocabulary, width), "input_ids")
    x, outputs = graph.emit("SimplifiedLayerNormalization", residual, graph.add_missing_weight(width)), []

    def add_residual_norm(y: str) -> tuple[str, str]:
        names = [f"normal_{len(graph.nodes)}", "", "", f"sum_{len(graph.nodes)}"]
        graph.emit(
            "SkipSimplifiedLayerNormalization",
            residual,
            y,
            graph.add_missing_weight(width),
            outputs=names,
            domain=CONTRIB_DOMAIN,
        )
        return names[0], names[3]

    for layer in range(94):
        pasts, presents = ([f"{side}.{layer}.{kind}" for kind in ("key", "value")] for side in ("past", "present"))
        inputs += [declare(name, TensorProto.FLOAT16, ["batch", groups, "past", head_size]) for name in pasts]
        outputs += presents
        q, k, v = (
            graph.emit("MatMul", x, graph.add_missing_weight(width, count * head_size))
            for count in (heads, groups, groups)
        )
        operands = [
            q,
            k,
            v,
            *pasts,
            last_indices,
            total,
            *tables,
            *[""] * 5,
            graph.add_missing_weight(head_size),
            graph.add_missing_weight(head_size),
        ]
        counts = {"num_heads": heads, "kv_num_heads": groups, "do_rotary": 1}
        y = graph.emit(
            "GroupQueryAttention", *operands, outputs=[f"attended_{layer}", *presents], domain=CONTRIB_DOMAIN, **counts
        )
        x, residual = add_residual_norm(graph.emit("MatMul", y, graph.add_missing_weight(heads * head_size, width)))
        scores = graph.emit(
            "Reshape",
            graph.emit("MatMul", x, graph.add_missing_weight(width, experts)),
            graph.add_constant([-1, experts]),
        )
        weights = (
            graph.add_missing_weight(experts, 2 * expert_width, width),
            "",
            graph.add_missing_weight(experts, width, expert_width),
        )
        gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        x, residual = add_residual_norm(graph.emit("MoE", x, scores, *weights, domain=CONTRIB_DOMAIN, k=8, **gated))
    logits = graph.emit("MatMul", x, graph.add_missing_weight(width, vocabulary), outputs=["logits"])
    return graph.build_model(inputs, [logits, *outputs], TensorProto.FLOAT16)


def build_vae_decoder() -> onnx.ModelProto:
    """Return Stable Diffusion's VAE decoder, with its norms as PyTorch exports them. It upscales a latent by 8."""
    graph = _GraphBuilder()

    def add_conv(x: str, in_channels: int, out_channels: int, size: int = 3) -> str:
        kernel = graph.add_random_weight(
            out_channels, in_channels, size, size, scale=(in_channels * size * size) ** -0.5
        )
        return graph.emit("Conv", x, kernel, graph.add_random_weight(out_channels, scale=0.1), pads=[size // 2] * 4)

    def add_norm(x: str, channels: int) -> str:
        ones, zeros = (graph.add_constant(np.full(32, fill, np.float32)) for fill in (1, 0))
        y = graph.emit("InstanceNormalization", graph.emit("Reshape", x, graph.add_constant([0, 32, -1])), ones, zeros)
        y = graph.emit("Mul", graph.emit("Reshape", y, graph.emit("Shape", x)), graph.add_random_weight(channels, 1, 1))
        return graph.emit("Add", y, graph.add_random_weight(channels, 1, 1, scale=0.1))

    def add_norm_and_silu(x: str, channels: int) -> str:
        y = add_norm(x, channels)
        return graph.emit("Mul", y, graph.emit("Sigmoid", y))

    def add_block(x: str, in_channels: int, out_channels: int) -> str:
        y = add_conv(
            add_norm_and_silu(add_conv(add_norm_and_silu(x, in_channels), in_channels, out_channels), out_channels),
            out_channels,
            out_channels,
        )
        return graph.emit("Add", x if in_channels == out_channels else add_conv(x, in_channels, out_channels, 1), y)

    def add_attention(x: str, channels: int) -> str:
        tokens = graph.emit("Reshape", add_norm(x, channels), graph.add_constant([0, channels, -1]))
        tokens, scale = graph.emit("Transpose", tokens, perm=[0, 2, 1]), channels**-0.5
        q, k, v = (
            graph.emit("MatMul", tokens, graph.add_random_weight(channels, channels, scale=s))
            for s in (scale**2, scale, scale)
        )
        weights = graph.emit("Softmax", graph.emit("MatMul", q, graph.emit("Transpose", k, perm=[0, 2, 1])))
        y = graph.emit(
            "MatMul", graph.emit("MatMul", weights, v), graph.add_random_weight(channels, channels, scale=scale)
        )
        return graph.emit(
            "Add", x, graph.emit("Reshape", graph.emit("Transpose", y, perm=[0, 2, 1]), graph.emit("Shape", x))
        )

    x, channels = add_block(add_attention(add_block(add_conv("latent", 4, 512), 512, 512), 512), 512, 512), 512
    for level, out_channels in enumerate((512, 512, 256, 128)):
        for _ in range(3):
            x, channels = add_block(x, channels, out_channels), out_channels
        if level < 3:
            modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
            x = add_conv(
                graph.emit("Resize", x, "", graph.add_constant(np.float32([1, 1, 2, 2])), **modes), channels, channels
            )
    latent = helper.make_tensor_value_info("latent", TensorProto.FLOAT, ["batch", 4, "height", "width"])
    return graph.build_model([latent], [add_conv(add_norm_and_silu(x, channels), channels, 3)], TensorProto.FLOAT)
