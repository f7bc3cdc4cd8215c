"""Replaces the seeded random ops of a training program by a counter-based generator.

ONNX Runtime keeps a seeded op's generator inside its kernel, where a checkpoint cannot save it and an evaluation would
advance it. Here a number is a pure function of the seed, the input `RANDOM_COUNTER` and the element's index. The hash
is Widynski's Squares, which needs only uint64 products, sums and shifts.
"""

import hashlib
import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from autoparallel.formats.communication import DOMAIN
from autoparallel.onnx_graph.traversal import get_attributes, get_subgraphs, walk_nodes
from autoparallel.runtime.worker.seeds import is_random_op

RANDOM_COUNTER = f"{DOMAIN}/random_counter"
"""An int64 scalar input that identifies the step and the micro-batch."""
_SQUARES_KEY = 0xC8E4FD154CE32F6D
_STREAM_STRIDE = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so that the streams of nearby counters lie far apart
_ITERATION_STRIDE = 2**31 - 1
_UNIFORM_BITS = 23  # with half a unit added, a float32 holds the value exactly


def make_random_ops_stateless(graph: GraphProto) -> None:
    """Rewrite `graph` in place. It gains the input `RANDOM_COUNTER` if it has a seeded random op."""
    if _has_seeded_random_op(graph):
        graph.input.append(helper.make_tensor_value_info(RANDOM_COUNTER, TensorProto.INT64, []))
        _BlockRewriter(count()).rewrite_block(graph, RANDOM_COUNTER)


def _is_seeded_random_op(node: NodeProto) -> bool:
    has_no_training_mode = node.op_type == "Dropout" and not any(node.input[2:])
    return is_random_op(node) and "seed" in get_attributes(node) and not has_no_training_mode


def _has_seeded_random_op(graph: GraphProto) -> bool:
    return any(_is_seeded_random_op(node) for node in walk_nodes(graph))


class _BlockRewriter:
    """Collects the new nodes of one block. `name_indices` keeps their names unique among all blocks."""

    def __init__(self, name_indices: Iterator[int]) -> None:
        self._name_indices = name_indices
        self._nodes: list[NodeProto] = []

    def rewrite_block(self, block: GraphProto, counter: str) -> None:
        for node in block.node:
            if _is_seeded_random_op(node):
                for result, name in zip(self._emit_random_op(node, counter), node.output):
                    if name:
                        self._nodes.append(helper.make_node("Identity", [result], [name]))
                continue
            for body in filter(_has_seeded_random_op, get_subgraphs(node)):
                self._rewrite_body(node, body, counter)
            self._nodes.append(node)
        nodes = GraphProto(node=self._nodes).node
        del block.node[:]
        block.node.extend(nodes)

    def _rewrite_body(self, node: NodeProto, body: GraphProto, counter: str) -> None:
        """Give each iteration of a Loop or a Scan a counter of its own."""
        inner = _BlockRewriter(self._name_indices)
        if node.op_type == "Scan":  # it has no iteration number, so one is carried as its first state variable
            index = self._create_name()
            next_index = inner._emit("Add", index, np.int64(1))
            node.input.insert(0, self._emit_constant(np.int64(0)))
            node.output.insert(0, self._create_name())
            body.input.insert(0, helper.make_tensor_value_info(index, TensorProto.INT64, []))
            body.output.insert(0, helper.make_tensor_value_info(next_index, TensorProto.INT64, []))
        if node.op_type in ("Loop", "Scan"):
            iteration = inner._emit("Reshape", body.input[0].name, np.zeros(0, np.int64))
            counter = inner._emit("Add", inner._emit("Mul", counter, np.int64(_ITERATION_STRIDE)), iteration)
        inner.rewrite_block(body, counter)

    def _emit_random_op(self, node: NodeProto, counter: str) -> list[str]:
        """Return the values that replace the outputs of the random op `node`."""
        emit, options = self._emit, get_attributes(node)
        operand = node.input[0] if node.input else None
        shape = emit("Shape", operand) if operand else self._emit_constant(np.array(options["shape"], np.int64))

        def draw_uniform(shape: str, stream: int = 0) -> str:
            return self._emit_uniform(shape, counter, f"{options['seed']}/{stream}")

        def cast_result(value: str) -> str:
            if operand and "dtype" not in options:
                return emit("CastLike", value, operand)
            return emit("Cast", value, to=options.get("dtype", TensorProto.FLOAT))

        def scale_and_shift(value: str, scale: float, shift: float) -> str:
            return cast_result(emit("Add", emit("Mul", value, np.float32(scale)), np.float32(shift)))

        match node.op_type:
            case "Dropout":
                ratio = emit("Cast", node.input[1] or np.float32(0.5), to=TensorProto.FLOAT)
                ratio = emit("Where", node.input[2], ratio, np.float32(0))
                mask = emit("GreaterOrEqual", draw_uniform(shape), ratio)
                factor = emit("Div", emit("Cast", mask, to=TensorProto.FLOAT), emit("Sub", np.float32(1), ratio))
                return [emit("Mul", node.input[0], cast_result(factor)), mask]
            case "Bernoulli":
                probability = emit("Cast", node.input[0], to=TensorProto.FLOAT)
                return [cast_result(emit("Less", draw_uniform(shape), probability))]
            case "RandomUniform" | "RandomUniformLike":
                low, high = options.get("low", 0), options.get("high", 1)
                return [scale_and_shift(draw_uniform(shape), high - low, low)]
            case "RandomNormal" | "RandomNormalLike":  # the Box-Muller transform
                radius = emit("Sqrt", emit("Mul", emit("Log", draw_uniform(shape)), np.float32(-2)))
                cosine = emit("Cos", emit("Mul", draw_uniform(shape, stream=1), np.float32(math.tau)))
                return [scale_and_shift(emit("Mul", radius, cosine), options.get("scale", 1), options.get("mean", 0))]
            case _:  # Multinomial, by the Gumbel-max trick over [sample, batch, class]
                noise_shape = emit("Concat", np.array([options.get("sample_size", 1)], np.int64), shape, axis=0)
                noise = emit("Log", emit("Neg", emit("Log", draw_uniform(noise_shape))))
                scores = emit("Sub", emit("Cast", node.input[0], to=TensorProto.FLOAT), noise)
                samples = emit("Transpose", emit("ArgMax", scores, axis=2, keepdims=0))
                return [emit("Cast", samples, to=options.get("dtype", TensorProto.INT32))]

    def _emit_uniform(self, shape: str, counter: str, seed: str) -> str:
        """Return float32 values of `shape`, uniform in the open interval (0, 1)."""
        emit = self._emit

        def shift_bits(value: str, bit_count: int, direction: str) -> str:
            return emit("BitShift", value, np.uint64(bit_count), direction=direction)

        seed_offset = np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8]))
        stream = emit("Mul", emit("Cast", counter, to=TensorProto.UINT64), np.uint64(_STREAM_STRIDE))
        indices = emit("Range", np.int64(0), emit("ReduceProd", shape, keepdims=0), np.int64(1))
        positions = emit("Add", emit("Cast", indices, to=TensorProto.UINT64), emit("Add", stream, seed_offset))
        state = first = emit("Mul", positions, np.uint64(_SQUARES_KEY))
        second = emit("Add", first, np.uint64(_SQUARES_KEY))
        for addend in (first, second, first):
            state = emit("Add", emit("Mul", state, state), addend)
            state = emit("Add", shift_bits(state, 32, "RIGHT"), shift_bits(state, 32, "LEFT"))
        bits = shift_bits(emit("Add", emit("Mul", state, state), second), 64 - _UNIFORM_BITS, "RIGHT")
        centered = emit("Add", emit("Cast", bits, to=TensorProto.FLOAT), np.float32(0.5))
        return emit("Reshape", emit("Mul", centered, np.float32(2**-_UNIFORM_BITS)), shape, allowzero=1)

    def _emit(self, op_type: str, *operands: str | np.generic | np.ndarray, **options: Any) -> str:
        names = [operand if isinstance(operand, str) else self._emit_constant(operand) for operand in operands]
        self._nodes.append(helper.make_node(op_type, names, [result := self._create_name()], **options))
        return result

    def _emit_constant(self, value: np.generic | np.ndarray) -> str:
        return self._emit("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _create_name(self) -> str:
        return f"{DOMAIN}/random/{next(self._name_indices)}"
