"""Traverses and queries ONNX protobuf graphs without `onnx_ir`, so that a worker starts quickly."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from autoparallel.errors import InputError
from autoparallel.formats.communication import BARRIER, DOMAIN


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_metadata(proto: ModelProto | NodeProto | ValueInfoProto, key: str) -> str | None:
    """Return the value of `key` in the `metadata_props` of `proto`, or None."""
    return next((entry.value for entry in proto.metadata_props if entry.key == key), None)


def describe_node(node: NodeProto) -> str:
    return f"{node.op_type} '{node.name or next(iter(node.output), '')}'"


def get_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def walk_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph` and all nested subgraphs, in pre-order."""
    yield graph
    for node in graph.node:
        for subgraph in get_subgraphs(node):
            yield from walk_graphs(subgraph)


def walk_model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield the nodes of the main graph, the functions and all their subgraphs, in pre-order."""
    for container in (model.graph, *model.functions):
        yield from walk_nodes(container)


def walk_nodes(container: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Yield the nodes of `container` and of all nested subgraphs, in pre-order."""
    for node in container.node:
        yield node
        for subgraph in get_subgraphs(node):
            yield from walk_nodes(subgraph)


def walk_initializers(graph: GraphProto) -> Iterator[TensorProto]:
    """Yield the initializers of `graph` and of all nested subgraphs."""
    return (tensor for block in walk_graphs(graph) for tensor in block.initializer)


def get_model_graphs(model: ModelProto) -> list[GraphProto]:
    """Return the main graph and all subgraphs, including those inside functions."""
    return [model.graph, *(subgraph for node in walk_model_nodes(model) for subgraph in get_subgraphs(node))]


def resolve_data_symlinks(graph: GraphProto, model_path: Path) -> Path:
    """Return the directory of the external data of `graph`, rewriting its locations if they are symlinks into it.

    In a model hub's cache, a model file and its data are symlinks into one blob directory. ONNX Runtime follows them
    only for a model that it opens by path.
    """
    target_directory = model_path.resolve().parent
    tensors = walk_initializers(graph)
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    targets = {name: (model_path.parent / name).resolve() for name in {entry.value for entry in entries}}
    if not model_path.is_symlink() or any(target.parent != target_directory for target in targets.values()):
        return model_path.absolute().parent
    for entry in entries:
        entry.value = targets[entry.value].name
    return target_directory


def has_communication(node: NodeProto) -> bool:
    """Return True if `node` is, or contains, a collective, a message or a barrier, which ONNX Runtime cannot run."""
    nested_nodes = (nested for subgraph in get_subgraphs(node) for nested in walk_nodes(subgraph))
    return node.domain == DOMAIN or any(nested.domain == DOMAIN for nested in nested_nodes)


def is_barrier(node: NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type == BARRIER


def check_arity(node: NodeProto) -> None:
    """Raise InputError if `node` is a barrier or an AllReduce that lacks one output for each input."""
    if node.op_type in (BARRIER, "AllReduce") and not len(node.input) == len(node.output) > 0:
        raise InputError(f"{describe_node(node)} needs as many outputs as inputs, and at least one")


def get_section(node: NodeProto) -> str | None:
    """Return the name of the section that begins at `node`, or None."""
    return (get_attributes(node).get("section", b"").decode() or None) if is_barrier(node) else None


def is_asynchronous(node: NodeProto) -> bool:
    return node.domain == DOMAIN and not get_attributes(node).get("sync_op", 1)


def get_consumed_names(node: NodeProto) -> list[str]:
    """Return the distinct names of the inputs of `node` and of the outer values that its subgraphs capture."""
    names = [*node.input, *(name for subgraph in get_subgraphs(node) for name in _get_captured_names(subgraph))]
    return [name for name in dict.fromkeys(names) if name]


def _get_captured_names(graph: GraphProto) -> list[str]:
    defined = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
    defined.update(tensor.name for tensor in graph.initializer)
    defined.update(tensor.values.name for tensor in graph.sparse_initializer)
    used = [name for node in graph.node for name in get_consumed_names(node)] + [value.name for value in graph.output]
    return [name for name in used if name not in defined]
