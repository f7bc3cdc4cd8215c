"""Splits a packed projection with unequal parts, such as Q|K|V with grouped heads, into one product per part.

No layout can shard each part of such a weight by heads. Equal parts stay packed, under a layout such as `3*8:tp`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import SLICE_ORIGIN, FactorKind

PRODUCTS = {
    "MatMul",
    "Gemm",
    "FusedMatMul",
    "MatMulNBits",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
}
PACKED_ATTENTION = {"GroupQueryAttention": 2, "PagedAttention": 1}
"""The axis of the packed input that holds the heads, by op type."""
SLICEABLE_OPS = {"Add", "Mul", "Cast", "DequantizeLinear", "Reshape", "Transpose"}

type Interval = tuple[int, int]


@ap.register_pass("split_projections")
class SplitProjections(ap.Pass):
    """Split packed projections that contain no annotated value. Weights are sliced lazily, when they are read."""

    works_on = "source"

    def run(self, program: ap.Program) -> bool:
        nodes = [node for block in program.blocks for node in block]
        unpacked = [_unpack_attention(node, program) for node in nodes if node.op_type in PACKED_ATTENTION]
        if any(unpacked):
            program.register_constants()
            program.invalidate_facts()
        splitter = _ProjectionSplitter(program)
        split = [splitter.split(value) for node in nodes if node.graph for value in node.outputs]
        return any(unpacked + split)


def _create_constant(values: Sequence[int], dtype: type = np.int64) -> ir.Value:
    return ir.val("constant", const_value=ir.Tensor(np.array(values, dtype)))


def _get_static_size(program: ap.Program, value: ir.Value, axis: int) -> int:
    """Return the size of `value` along `axis`, or 0 if it is not static."""
    shape = program.facts.infos[value].shape
    return size if shape and isinstance(size := shape[axis], int) else 0


def _unpack_attention(node: ir.Node, program: ap.Program) -> bool:
    """Replace the packed input of a fused attention op with slices for Q, K and V. Return True if it did."""
    heads, kv_heads = (node.attributes.get_int(name) or 0 for name in ("num_heads", "kv_num_heads"))
    packed, graph = node.inputs[0], node.graph
    if node.domain != "com.microsoft" or heads == kv_heads or not packed or not graph or any(node.inputs[1:3]):
        return False
    head_size, remainder = divmod(_get_static_size(program, packed, -1), heads + 2 * kv_heads)
    if remainder or not head_size:
        return False
    bounds = accumulate((0, heads * head_size, kv_heads * head_size, kv_heads * head_size))
    for input_index, interval in enumerate(pairwise(bounds)):
        operands = (_create_constant([operand]) for operand in (*interval, PACKED_ATTENTION[node.op_type]))
        part = ir.node("Slice", [packed, *operands])
        part.outputs[0].name = f"{packed.name}/{'qkv'[input_index]}"
        graph.insert_before(node, part)
        node.replace_input_with(input_index, part.outputs[0])
    return True


@dataclass
class _ProjectionSplitter:
    program: ap.Program
    slices: dict[tuple[ir.Value, int, Interval], ir.Value] = field(default_factory=dict)  # shared by branches

    def split(self, packed: ir.Value) -> bool:
        """If `packed` is consumed only as unequal parts, compute each part separately and return True."""
        axis, parts = self._find_parts(packed)
        intervals = sorted(parts.values())
        edges = [0, *(stop for _, stop in intervals)]
        if len({stop - start for start, stop in intervals}) < 2 or intervals != list(pairwise(edges)):
            return False
        if edges[-1] != _get_static_size(self.program, packed, axis) or not self._can_slice(packed, axis):
            return False
        consumers = packed.consumers()
        for part, interval in parts.items():
            value_slice = self._emit_slice(packed, axis, interval)
            value_slice.name = part.name
            part.replace_all_uses_with(value_slice)
        for consumer in consumers:
            self._remove(consumer)
        return True

    def _find_parts(self, packed: ir.Value) -> tuple[int, dict[ir.Value, Interval]]:
        """Return the axis and each result's interval, if only Split or Slice nodes consume `packed`, along one axis."""
        axes: set[int] = set()
        parts: dict[ir.Value, Interval] = {}
        for node, input_index in packed.uses():
            can_replace = input_index == 0 and all(map(self._can_replace, node.outputs))
            origin = self._get_slice_start(node) if can_replace else None
            if origin is None:
                return 0, {}
            axis, start = origin
            lengths = [_get_static_size(self.program, value, axis) for value in node.outputs]
            parts.update(zip(node.outputs, pairwise(accumulate(lengths, initial=start))))
            axes.add(axis)
        return (axes.pop(), parts) if len(axes) == 1 and all(a < b for a, b in parts.values()) else (0, {})

    def _get_slice_start(self, node: ir.Node) -> tuple[int, int] | None:
        """Return the axis of a Split or a unit-step Slice, and the offset of its first result."""
        op = self.program.facts.ops.get(node)
        if not op or op.domain or op.type not in ("Split", "Slice") or not (shape := op.input().shape):
            return None
        if op.type == "Split":
            return op.axis(), 0
        operands = {index: op.input(index).contents for index in (1, 3, 4) if op.has(index)}
        starts, axes, steps = operands.get(1, (0,)), operands.get(3, (0,)), operands.get(4, (1,))
        match starts, axes, steps:
            case [(int(start),), (int(axis),), (1,)] if isinstance(size := shape[axis], int):
                return axis % len(shape), start + size if start < 0 else start
        return None

    def _can_replace(self, value: ir.Value) -> bool:
        return bool(value.name) and not value.is_graph_output() and value not in self.program.pinned

    def _find_source_axes(self, node: ir.Node, axis: int) -> dict[int, int]:
        """Map the index of each input that has the factor of the result's `axis` to its axis with that major factor."""
        op = self.program.facts.ops.get(node)
        rule = ap.get_spmd_rule(node.op_type, node.domain)
        if not op or not rule or node.op_type not in PRODUCTS | SLICEABLE_OPS:
            return {}
        signature = rule.signature(op)
        (result,) = signature.outputs
        if not result or len(result.dims[axis]) != 1:
            return {}
        (factor,) = result.dims[axis]
        operand_dims = {index: operand.dims for index, operand in enumerate(signature.inputs) if operand}
        matches = [
            (index, i, dim) for index, dims in operand_dims.items() for i, dim in enumerate(dims) if factor in dim
        ]
        is_major = all(dim[0] == factor for *_, dim in matches)
        if signature.factors[factor].kind is not FactorKind.PASS_THROUGH or not is_major:
            return {}
        return {index: source_axis for index, source_axis, _ in matches}

    def _can_slice(self, value: ir.Value, axis: int) -> bool:
        """Return True if `axis` of `value` originates only in weights, and no other node needs them unsliced."""
        node = value.producer()
        if not self._can_replace(value):
            return False
        if node is None:
            is_unsliced = value.const_value is not None and SLICE_ORIGIN not in value.meta
            return is_unsliced and len({(use.node.op_type, use.idx) for use in value.uses()}) == 1
        sources = [(node.inputs[operand], index) for operand, index in self._find_source_axes(node, axis).items()]
        return bool(sources) and all(
            source and (source.producer() is None or len(source.uses()) == 1) and self._can_slice(source, index)
            for source, index in sources
        )

    def _emit_slice(self, value: ir.Value, axis: int, interval: Interval) -> ir.Value:
        node, (start, stop) = value.producer(), interval
        name = f"{value.name}[{start}:{stop}]"
        if node is None:
            key = value, axis, interval
            value_slice = self.slices.setdefault(key, ir.val(name, const_value=_slice_lazily(value, axis, interval)))
            value_slice.meta[SLICE_ORIGIN] = value.name, axis, *interval
            return value_slice
        inputs, attributes = list(node.inputs), dict(node.attributes)
        for input_index, index in self._find_source_axes(node, axis).items():
            source = inputs[input_index]
            assert source is not None
            minor = _get_static_size(self.program, source, index) // _get_static_size(self.program, value, axis)
            inputs[input_index] = self._emit_slice(source, index, (start * minor, stop * minor))
        added = []
        if node.op_type == "MatMulNBits":
            attributes["N"] = ir.AttrInt64("N", stop - start)
        if node.op_type == "Reshape":
            axis_mask = [index == axis for index in range(len(self.program.facts.ops[node].result_shape()))]
            operands = [_create_constant(axis_mask, bool), _create_constant([stop - start]), inputs[1]]
            added.append(ir.node("Where", operands))
            inputs[1] = added[0].outputs[0]
        added.append(ir.Node(node.domain, node.op_type, inputs, attributes.values(), name=name))
        added[-1].outputs[0].name = name
        node.prepend(added)
        return added[-1].outputs[0]

    def _remove(self, node: ir.Node) -> None:
        """Remove `node`, and the nodes and weights that only it used."""
        inputs = dict.fromkeys(filter(None, node.inputs))
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        for value in (value for value in inputs if not value.uses() and self._can_replace(value) and value.graph):
            producer = value.producer()
            if producer and len(producer.outputs) == 1:
                self._remove(producer)
            elif value.is_initializer() and value.graph:
                del value.graph.initializers[value.name or ""]


def _slice_lazily(weight: ir.Value, axis: int, interval: Interval) -> ir.LazyTensor:
    tensor = weight.const_value
    assert tensor is not None
    shape = [interval[1] - interval[0] if index == axis else size for index, size in enumerate(tensor.shape.numpy())]

    def read_slice() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor.numpy()[(slice(None),) * axis + (slice(*interval),)], tensor.dtype)

    return ir.LazyTensor(read_slice, tensor.dtype, ir.Shape(shape), cache=False)
