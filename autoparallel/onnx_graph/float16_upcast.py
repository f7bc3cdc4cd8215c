"""Rewrites a rank's program for the CPU, so that it computes and communicates float16 values in float32.

ONNX Runtime's CPU kernels compute float16 ops in float32 and pass the results on without rounding. So a model can
work with intermediate values far above 65504, such as attention scores. A collective, a guard or a segment boundary
would round those to infinity. Inputs, outputs, weights and compressed collectives keep their type.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.metadata import PARTIAL, ROUNDING, WIRE_TYPE, Rounding
from autoparallel.onnx_graph.traversal import get_metadata, get_subgraphs, walk_graphs, walk_initializers, walk_nodes
from autoparallel.onnx_graph.value_types import get_declared_types, has_element_type, walk_value_infos

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_UPCAST_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", DOMAIN)
_CONTROL_FLOW = ("If", "Loop", "Scan")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_SELECTION_OPS = frozenset({"Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})
"""These only select elements of their first input, and stay float16 so that a lookup does not upcast a whole table."""
_SHAPE_OPS = frozenset({"Shape", "Size"})
_TYPE_SENSITIVE_OPS = ("BitCast", "Optional", "Sequence")
"""Substrings of the op types whose result depends on the exact element type."""
_ROUNDING_SENSITIVE_OPS = frozenset({"QuantizeLinear", "DequantizeLinear", "IsInf"})
"""These have float16 kernels, so rounding affects their results. Fusions also require the scales as stored."""
_INSERTED_CAST = "autoparallel.upcast"
"""The metadata key of the Casts that this module inserts."""


def upcast_float16(main: GraphProto) -> None:
    """Rewrite the graph `main` in place. A graph without float16 values is left unchanged."""
    values, weights = list(walk_value_infos(main)), list(walk_initializers(main))
    declared = {value.name for value in values if _is_half(value)}
    if declared or any(tensor.data_type == _HALF for tensor in weights):
        typed = {value.name for value in values if has_element_type(value.type)} | {tensor.name for tensor in weights}
        types = defaultdict(TypeProto, get_declared_types(main))
        types |= {tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for tensor in weights}
        _Upcaster(declared, typed | {""}, types).rewrite_main(main)


def _is_half(value: ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == _HALF)


def _make_cast(source: str, target: str, element_type: int) -> NodeProto:
    cast = helper.make_node("Cast", [source], [target], f"{target}/widening/Cast", to=element_type)
    cast.metadata_props.add(key=_INSERTED_CAST, value="true")
    return cast


class _Upcaster:
    """Each float16 value either stays float16, and is then in `_half`, or becomes float32 under the same name."""

    def __init__(self, declared: set[str], typed: set[str], types: Mapping[str, TypeProto]) -> None:
        self._types = types
        self._declared_half = declared
        self._typed = typed  # values with any declared type
        self._maybe_half: set[str] = set()  # untyped results of nodes that keep their original types
        self._half: set[str] = set()
        self._needs_upcast: set[str] = set()  # float16 values whose float32 copy is consumed
        self._cast_inputs: set[str] = set()  # inputs of the source model's Casts, which ONNX Runtime does round
        self._cast_count = 0

    def rewrite_main(self, graph: GraphProto) -> None:
        self._half.update(value.name for value in graph.input if _is_half(value))
        for node in reversed([node for block in walk_graphs(graph) for node in block.node]):
            if _is_source_cast(node) or (_is_selection(node) and node.output[0] in self._cast_inputs):
                self._cast_inputs.add(node.input[0])
        outputs = dict.fromkeys(value.name for value in graph.output if _is_half(value))
        self._rewrite_block(graph)
        computed = [name for name in outputs if name not in self._half]
        _rename_values(graph, {name: _get_float32_name(name) for name in computed})
        graph.node.extend(_make_cast(_get_float32_name(name), name, _HALF) for name in computed)

    def _rewrite_block(self, graph: GraphProto, is_body: bool = False) -> None:
        self._half.update(tensor.name for tensor in graph.initializer if tensor.data_type == _HALF)
        nodes = [rewritten for node in graph.node for rewritten in self._rewrite_node(node)]
        if is_body:
            for value in filter(_is_half, (*graph.input, *graph.output)):
                value.name, value.type.tensor_type.elem_type = self._use_float32(value.name), _FLOAT
        for value in graph.value_info:
            if _is_half(value) and value.name not in self._half:
                value.type.tensor_type.elem_type = _FLOAT
        # Each upcast follows the value's definition, so that branches that share a weight also share its copy.
        ordered = list(self._make_upcasts(value.name for value in (*graph.input, *graph.initializer)))
        for node in nodes:
            ordered += node, *self._make_upcasts(node.output)
        del graph.node[:]
        graph.node.extend(ordered)
        # Lowering needs a message's type, and ONNX Runtime may need operand shapes to expand a function op.
        inserted_casts = (node for node in ordered if get_metadata(node, _INSERTED_CAST))
        graph.value_info.extend(map(self._make_cast_info, inserted_casts))

    def _make_cast_info(self, cast: NodeProto) -> ValueInfoProto:
        result = ValueInfoProto(name=cast.output[0], type=self._types[cast.input[0]])
        result.type.tensor_type.elem_type = cast.attribute[0].i
        return result

    def _make_upcasts(self, names: Iterable[str]) -> Iterator[NodeProto]:
        required = filter(self._needs_upcast.__contains__, dict.fromkeys(names))
        return (_make_cast(name, _get_float32_name(name), _FLOAT) for name in required)

    def _use_float32(self, name: str) -> str:
        if name not in self._half:
            return name
        self._needs_upcast.add(name)
        return _get_float32_name(name)

    def _rewrite_node(self, original: NodeProto) -> list[NodeProto]:
        node = NodeProto()
        node.CopyFrom(original)
        is_typed = self._typed.issuperset((*node.input, *node.output))
        reads_rounded_values = node.op_type in _ROUNDING_SENSITIVE_OPS and is_typed
        if _must_keep_types(node) or reads_rounded_values or self._maybe_half.intersection(node.input):
            return self._keep_float16_operands(node)
        if not node.domain and node.op_type in _SHAPE_OPS:
            return [node]
        if _is_selection(node) and node.input[0] in self._half:
            self._half.update(node.output)
            return [node]
        # ONNX Runtime may remove a Dropout and use a computed ratio as its result, so the ratio is not upcast.
        operand_count = 1 if node.op_type == "Dropout" else len(node.input)
        node.input[:operand_count] = list(map(self._use_float32, node.input[:operand_count]))
        for body in get_subgraphs(node):
            inputs, outputs = ([*filter(_is_rounded_in_loop, values)] for values in (body.input, body.output))
            self._rewrite_block(body, is_body=True)
            if node.op_type != "If":
                _round_between_iterations(body, inputs, outputs)
        for attribute in node.attribute:
            is_cast_to_half = attribute.name == "to" and attribute.i == _HALF
            if is_cast_to_half and self._is_rounding_cast(node):
                self._half.update(node.output)
            else:
                _upcast_attribute(attribute)
        masks = original.input[3:4] if (node.domain, node.op_type) == ("", "Attention") else ()
        has_half_mask = any(self._types[name].tensor_type.elem_type == _HALF for name in masks)
        return _upcast_attention_mask(node) if has_half_mask else [node]

    def _is_rounding_cast(self, cast: NodeProto) -> bool:
        (result,) = cast.output
        must_round = get_metadata(cast, ROUNDING) == Rounding.ALWAYS
        return must_round or (_is_source_cast(cast) and result in self._cast_inputs)

    def _keep_float16_operands(self, node: NodeProto) -> list[NodeProto]:
        """Return `node` with its original types, after downcasts of the inputs and captures that became float32."""
        names, bodies = {}, get_subgraphs(node)
        consumers = [node, *(nested for body in bodies for nested in walk_nodes(body))]
        defined = {value.name for body in bodies for value in walk_value_infos(body)}
        defined |= {tensor.name for body in bodies for tensor in walk_initializers(body)}
        for name in dict.fromkeys(name for consumer in consumers for name in consumer.input):
            if name in self._declared_half and name not in self._half and name not in defined:
                self._cast_count += 1
                names[name] = f"{name}/as_float16/{self._cast_count}"
        for consumer in consumers:
            consumer.input[:] = [names.get(name, name) for name in consumer.input]
        self._half.update(self._declared_half.intersection(node.output))
        self._maybe_half.update(set(node.output) - self._typed)
        return [*(_make_cast(name, half_name, _HALF) for name, half_name in names.items()), node]


def _upcast_attention_mask(attention: NodeProto) -> list[NodeProto]:
    """Map float16's lowest value in the mask to float32's.

    The kernel masks a key only at the lowest value of its type, and returns zeros if all keys of a query are masked.
    """
    mask, prefix = attention.input[3], f"{attention.output[0]}/mask"
    attention.input[3] = prefix
    return [
        helper.make_node("Constant", [], [f"{prefix}/lowest"], value_float=float(np.finfo(np.float16).min)),
        helper.make_node("Constant", [], [f"{prefix}/never"], value_float=float(np.finfo(np.float32).min)),
        helper.make_node("Equal", [mask, f"{prefix}/lowest"], [f"{prefix}/is_hidden"]),
        helper.make_node("Where", [f"{prefix}/is_hidden", f"{prefix}/never", mask], [prefix]),
        attention,
    ]


def _is_rounded_in_loop(value: ValueInfoProto) -> bool:
    return _is_half(value) and not get_metadata(value, PARTIAL)


def _round_between_iterations(body: GraphProto, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> None:
    """Round the inputs and outputs of a loop body, as ONNX Runtime does. The difference accumulates over iterations."""

    def make_rounding(source: str, target: str) -> list[NodeProto]:
        return [_make_cast(source, f"{target}/rounded", _HALF), _make_cast(f"{target}/rounded", target, _FLOAT)]

    nodes: list[NodeProto] = []
    for value in inputs:
        body.value_info.append(value)
        name, value.name = value.name, f"{value.name}/unrounded"
        nodes += make_rounding(value.name, name)
    nodes += body.node
    for index, value in enumerate(outputs):
        body.value_info.append(value)
        name, value.name = value.name, f"{value.name}/{body.name}/output{index}"
        nodes += make_rounding(name, value.name)
    del body.node[:]
    body.node.extend(nodes)


def _get_float32_name(name: str) -> str:
    return f"{name}/as_float32"


def _is_selection(node: NodeProto) -> bool:
    return not node.domain and node.op_type in _SELECTION_OPS


def _is_source_cast(node: NodeProto) -> bool:
    return node.op_type == "Cast" and get_metadata(node, ROUNDING) != Rounding.NEVER


def _must_keep_types(node: NodeProto) -> bool:
    """Return True if `node` cannot be upcast. A custom op may lack a float32 kernel, or have a fixed subgraph type."""
    has_opaque_body = bool(get_subgraphs(node)) and node.op_type not in _CONTROL_FLOW
    is_type_sensitive = any(part in node.op_type for part in _TYPE_SENSITIVE_OPS) and node.op_type != "ReverseSequence"
    is_compressed = node.domain == DOMAIN and get_metadata(node, WIRE_TYPE) is not None
    return node.domain not in _UPCAST_DOMAINS or is_compressed or has_opaque_body or is_type_sensitive


def _upcast_attribute(attribute: AttributeProto) -> None:
    if attribute.name in _TYPE_ATTRIBUTES and attribute.i == _HALF:
        attribute.i = _FLOAT
    elif attribute.type == AttributeProto.TENSOR and attribute.t.data_type == _HALF:
        attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))


def _rename_values(graph: GraphProto, names: dict[str, str]) -> None:
    """Apply `names` everywhere in `graph` except in its own output list."""
    for block in walk_graphs(graph):
        for node in block.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for value in (*block.value_info, *(() if block is graph else block.output)):
            value.name = names.get(value.name, value.name)
    for value in graph.output:
        if value.name in names:
            graph.value_info.append(value)
            graph.value_info[-1].name, graph.value_info[-1].type.tensor_type.elem_type = names[value.name], _FLOAT
