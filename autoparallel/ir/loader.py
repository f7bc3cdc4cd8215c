"""Loads a model and normalizes it to the form that `Program` requires."""

import logging
import os
import re
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from autoparallel.errors import InputError, format_error, get_root_cause
from autoparallel.ir import maps
from autoparallel.ir.block import Block, describe_node
from autoparallel.ir.control_flow import check_control_flow
from autoparallel.ir.defaults import extract_defaults
from autoparallel.ir.external import attach_external_data, make_tensor_reader
from autoparallel.ir.files import find_model_file, read_model
from autoparallel.ir.initializers import normalize_initializers
from autoparallel.ir.limits import check_limits
from autoparallel.ir.model_metadata import describe_model
from autoparallel.ir.opset_upgrade import MIN_OPSET, fix_upgraded_nodes, resolve_opsets, upgrade_opset
from autoparallel.ir.program import Program
from autoparallel.ir.scopes import check_shadowed_values, hoist_opaque_weights

# onnx_ir warns about problems such as unsorted nodes. The loader either fixes those or raises an error.
logging.getLogger("onnx_ir.serde").addHandler(logging.NullHandler())


def load(model: str | os.PathLike[str] | onnx.ModelProto, *, need_weights: bool = True) -> Program:
    """Load an ONNX model for partitioning.

    Local functions are inlined, and a model below opset 11 is upgraded to it. Weights stay on disk until they are read.

    Args:
        model: A model file, a directory that contains exactly one, or a ModelProto, which is not modified.
        need_weights: If False, external data files may be missing. That suffices for planning.

    Returns:
        The normalized program.

    Raises:
        InputError: If the model cannot be read, is malformed, or exceeds a size limit.
    """
    if isinstance(model, onnx.ModelProto):
        path, proto = None, model
    else:
        proto = read_model(path := find_model_file(model))
    if not proto.graph.output:
        raise InputError(f"{path or 'the model'} is not an ONNX model, or is truncated: it has no outputs")
    check_limits(proto)
    normalized = normalize_initializers(proto, make_tensor_reader(path, need_weights))
    try:
        loaded = deserialize_model(normalized)
        opset = loaded.opset_imports[""]
        if opset < MIN_OPSET:
            loaded = deserialize_model(upgrade_opset(maps.to_proto(loaded), opset))
    except ir.serde.SerdeError as error:
        raise InputError(f"{path or 'the model'} is malformed: {_summarize_error(get_root_cause(error))}") from None
    loaded.ir_version = max(loaded.ir_version, 4)  # before 4, every initializer had to be an input
    attach_external_data(loaded, path, need_weights)
    initialized_inputs = [value.name or "" for value in loaded.graph.inputs if value.const_value is not None]
    initializers = (item for graph in loaded.graphs() for item in graph.initializers.items())
    element_counts = {name: 0 if value.const_value is None else value.const_value.size for name, value in initializers}
    defaults = extract_defaults(loaded.graph, allow_defaults=proto.ir_version >= 4)
    _normalize_graph(loaded.graph)
    fix_upgraded_nodes(opset, loaded)
    program = Program(loaded)
    program.defaults = defaults
    program.listed_weights = tuple(name for name in initialized_inputs if name not in defaults)
    program.description = describe_model(proto, element_counts)
    return program


def deserialize_model(proto: onnx.ModelProto) -> ir.Model:
    """Convert `proto` to `onnx_ir`, with its functions inlined and with the opsets that ONNX Runtime would use."""
    model = maps.from_proto(proto)
    for declaration, value in zip(proto.graph.input, model.graph.inputs):
        if declaration.type.HasField("tensor_type"):  # an output or a value_info may have overwritten it
            ir.serde.deserialize_value_info_proto(declaration, value)
    resolve_opsets(proto, model)
    if model.functions:
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ir.passes.PreconditionError, ValueError, RecursionError) as error:
            raise InputError(f"cannot inline the model's functions: {format_error(get_root_cause(error))}") from None
        model.functions.clear()  # InlinePass leaves unused functions in the model
    return model


def _summarize_error(error: BaseException) -> str:
    """Return the message of `error` without the dump of `onnx_ir` objects that follows it."""
    return re.split(r" Original declaration|\n", format_error(error))[0]


def _normalize_graph(graph: ir.Graph) -> None:
    main = Block(graph)
    check_control_flow(main)
    if not _resolve_names(main, {}):
        try:
            graph.sort()
        except ValueError:
            raise InputError(f"the model's nodes form a cycle: {_describe_cycle(main)}") from None
    for block in main.walk():
        _lift_constants(block.graph)
    check_shadowed_values(main)
    hoist_opaque_weights(main)


def _describe_cycle(main: Block) -> str:
    import networkx  # slow to import, and needed only for this error

    nodes = ((block, node) for block in main.walk() for node in block)
    uses = ((node, value.producer()) for block, node in nodes for value in block.get_used_values(node))
    edges = networkx.find_cycle(networkx.DiGraph([(consumer, producer) for consumer, producer in uses if producer]))
    return " reads ".join(describe_node(edge[0]) for edge in (*edges[:8], *edges[:1] * (len(edges) <= 8)))


def _lift_constants(graph: ir.Graph) -> None:
    """Convert Constant nodes to initializers. The pass in `onnx_ir` is several times slower on typical exports."""
    for node in [node for node in graph if node.op_type == "Constant" and not node.domain]:
        try:
            (value,), ((attribute_name, attribute),) = node.outputs, node.attributes.data.items()
            tensor: Any = attribute.value if attribute_name == "value" else ir.convenience.get_const_tensor(value)
            tensor_type, shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        except ValueError, TypeError, AttributeError:
            raise InputError(f"{describe_node(node)} needs one output and one dense value of a known type") from None
        if value.name and not value.is_graph_output():
            tensor.name = value.name
            lifted = ir.Value(name=value.name, type=tensor_type, shape=shape, const_value=tensor)
            graph.initializers.add(lifted)
            value.replace_all_uses_with(lifted)
            graph.remove(node, safe=True)


def _make_encoding_error(block: Block) -> InputError:
    """Return the error for a name that is not valid UTF-8, which protobuf returns as bytes."""
    return InputError(f"{block.path}: a name is not valid UTF-8, so the model is corrupt")


def _resolve_names(
    block: Block, outer: dict[str | None, ir.Value], outer_defined: frozenset[ir.Value] = frozenset()
) -> bool:
    """Bind each name that `block` reads to its definition, and return True if the nodes are topologically sorted.

    A body's output that no node of that body produces gets an Identity node. `outer` has the enclosing blocks' values
    by name, and `outer_defined` those of them that are defined before the block's owner.
    """
    scope = outer | {value.name: value for value in block.defined_values}
    graph = block.graph
    if bytes in map(type, scope):
        raise _make_encoding_error(block)
    for index, value in enumerate(graph.outputs):
        if value.name not in scope:
            raise InputError(f"{block.path}: nothing computes the output '{value.name}'")
        if block.parent and (value.producer() is None or value.producer().graph is not graph):  # type: ignore[union-attr]
            copy = ir.node("Identity", [scope[value.name]])
            copy.outputs[0].name = f"{value.name}.result{index}"
            graph.append(copy)
            graph.outputs[index] = scope[copy.outputs[0].name] = copy.outputs[0]
    defined = {*outer_defined, *graph.inputs, *graph.initializers.values()}
    is_sorted = True
    for node in graph:
        if bytes in map(type, (node.op_type, node.domain, node.name, *node.attributes.data)):
            raise _make_encoding_error(block)
        if any(attribute.type == ir.AttributeType.GRAPHS for attribute in node.attributes.data.values()):
            raise InputError(f"{block.path}: {describe_node(node)} has a list of graphs, which ONNX Runtime cannot run")
        for index, operand in enumerate(node.inputs):
            if operand is not None and operand not in defined:
                if (name := operand.name) not in scope:
                    raise InputError(f"{block.path}: {describe_node(node)} reads '{name}', which nothing defines")
                node.replace_input_with(index, scope[name])
                is_sorted = False
        for body in block.get_bodies(node).values():
            is_sorted &= _resolve_names(body, scope, frozenset(defined))
        defined.update(node.outputs)
    return is_sorted
