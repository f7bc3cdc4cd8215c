"""Normalizes initializers: each is dense, has a unique name in its graph, and is not also an input of a body."""

import math
from copy import deepcopy

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from autoparallel.errors import InputError
from autoparallel.ir.external import TensorReader
from autoparallel.ir.op import DATA_MISSING
from autoparallel.onnx_graph.traversal import get_model_graphs, get_subgraphs, walk_model_nodes

MAX_DENSE_BYTES = 2**31 - 1
"""The limit on the size of a sparse weight after expansion, which is protobuf's limit on a message."""


def normalize_initializers(model: onnx.ModelProto, read: TensorReader) -> onnx.ModelProto:
    """Return a normalized copy of `model`, or `model` itself if it needs no change, to avoid copying its weights."""
    if _is_normalized(model):
        return model
    model = deepcopy(model)
    for graph in get_model_graphs(model):
        graph.initializer.extend(_densify(sparse, read) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
        _remove_duplicates(graph, read)
    for node in walk_model_nodes(model):
        for attribute in _get_sparse_attributes(node):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _densify(attribute.sparse_tensor, read)))
        for body in get_subgraphs(node):
            _separate_from_inputs(body, node)
    return model


def _is_normalized(model: onnx.ModelProto) -> bool:
    for index, graph in enumerate(get_model_graphs(model)):
        names = {tensor.name for tensor in graph.initializer}
        is_body_input = index > 0 and any(value.name in names for value in graph.input)
        if graph.sparse_initializer or len(names) < len(graph.initializer) or is_body_input:
            return False
    return not any(map(_get_sparse_attributes, walk_model_nodes(model)))


def _get_sparse_attributes(node: onnx.NodeProto) -> list[onnx.AttributeProto]:
    return [attr for attr in node.attribute if attr.name == "sparse_value"] if node.op_type == "Constant" else []


def _densify(sparse: onnx.SparseTensorProto, read: TensorReader) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    values, indices = read(sparse.values).numpy().ravel(), read(sparse.indices).numpy()
    if math.prod(shape) * values.itemsize > MAX_DENSE_BYTES:
        raise InputError(f"the sparse weight '{name}' has more than 2 GiB when expanded; store it as a dense tensor")
    try:
        dense = np.full(shape, b"", object) if values.dtype.kind in "OS" else np.zeros(shape, values.dtype)
        offsets = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
        if offsets.shape != values.shape or offsets.min(initial=0) < 0:
            raise ValueError
        dense.reshape(-1)[offsets] = values
    except ValueError, IndexError, TypeError:
        raise InputError(f"the indices of the sparse weight '{name}' do not fit its values and shape") from None
    return numpy_helper.from_array(dense, name)


def _remove_duplicates(graph: onnx.GraphProto, read: TensorReader) -> None:
    """Remove repeated initializers. Raise InputError if two differ: ONNX Runtime's choice depends on their size."""
    by_name: dict[str, onnx.TensorProto] = {}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.name not in by_name:
            by_name[tensor.name] = tensor
        elif are_tensors_equal(read(tensor), read(by_name[tensor.name])):
            del graph.initializer[index]
        else:
            raise InputError(
                f"the model has two different initializers named '{tensor.name}', so its results are not defined.\n"
                "Remove or rename one of them."
            )


def are_tensors_equal(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if any(isinstance(tensor, ir.LazyTensor) and DATA_MISSING in tensor.meta for tensor in (a, b)):
        return True  # safe, because no program is written while data is missing
    return np.array_equal(a.numpy(), b.numpy()) if a.dtype == ir.DataType.STRING else a.tobytes() == b.tobytes()


def _separate_from_inputs(body: onnx.GraphProto, owner: onnx.NodeProto) -> None:
    """Make each value that is both an input and an initializer of `body` only one of the two.

    Before IR version 4, a body had to list its initializers as inputs. If `owner` feeds every input, they stay inputs.
    """
    shared_names = {tensor.name for tensor in body.initializer} & {value.name for value in body.input}
    feeds_all = owner.op_type in ("Loop", "Scan", "SequenceMap") and len(body.input) == len(owner.input)
    entries = body.initializer if feeds_all else body.input
    for index in reversed(range(len(entries))):
        if entries[index].name in shared_names:
            del entries[index]
