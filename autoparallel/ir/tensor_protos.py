"""Finds the tensors in a ModelProto, and converts them to external data."""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from autoparallel.onnx_graph.traversal import get_model_graphs, walk_model_nodes

INLINE_BYTES = 1024
"""Smaller tensors are stored inline, because ONNX Runtime's shape inference does not read external data."""
ALIGNMENT = 4096
"""The alignment of weights in a data file: one page, as ONNX recommends, so that they can be memory-mapped."""


def collect_named_tensors(model: onnx.ModelProto) -> dict[str, list[onnx.TensorProto]]:
    """Return the initializers and the values of Constant nodes, by name. Sibling bodies may use the same name."""
    by_name = defaultdict(list)
    for graph in get_model_graphs(model):
        for tensor in graph.initializer:
            by_name[tensor.name].append(tensor)
        for node in (node for node in graph.node if node.op_type == "Constant" and not node.domain):
            by_name[node.output[0]] += (attribute.t for attribute in node.attribute if attribute.name == "value")
    return {name: tensors for name, tensors in by_name.items() if tensors}


def iter_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that holds data: initializers, tensor attributes, and the parts of sparse tensors."""
    attributes = [attribute for node in walk_model_nodes(model) for attribute in node.attribute]
    sparse = [attr.sparse_tensor for attr in attributes if attr.HasField("sparse_tensor")]
    for graph in get_model_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    yield from (attr.t for attr in attributes if attr.HasField("t"))
    yield from (tensor for sparse_tensor in sparse for tensor in (sparse_tensor.values, sparse_tensor.indices))


def set_external_data(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Replace the data of `tensor` with a reference to `length` bytes at `offset` in the file `location`."""
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
