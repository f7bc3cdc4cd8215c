"""Distinguishes inputs that have a default value from weights that the file also lists among its inputs."""

import onnx_ir as ir

from autoparallel.ir.op import INDEX_TYPES, MAX_TRACKED_ELEMENTS

MAX_DEFAULT_BYTES = 2**20
"""The limit on the total size of all defaults. They are stored in the manifest and sent in every step."""


def extract_defaults(graph: ir.Graph, *, allow_defaults: bool) -> dict[str, ir.TensorProtocol]:
    """Make each value that is both an input and an initializer of `graph` only one of the two.

    Return the default of each value that stays an input, by name. Without `allow_defaults`, all become initializers.
    """
    tensors = {value: value.const_value for value in graph.initializers.values() if value.const_value is not None}
    listed = {value: tensors[value] for value in graph.inputs if value in tensors}
    weights = {value for value, tensor in tensors.items() if _is_weight(tensor)}
    lists_all_weights = bool(weights) and weights <= listed.keys()
    defaults, remaining_bytes = {}, MAX_DEFAULT_BYTES
    candidates = listed if allow_defaults and not lists_all_weights else {}
    for value in sorted(candidates, key=lambda value: _count_bytes(listed[value])):
        tensor, name = listed[value], value.name or ""
        if _count_bytes(tensor) <= remaining_bytes and _fits_declared_shape(tensor, value):
            remaining_bytes -= _count_bytes(tensor)
            del graph.initializers[name]
            defaults[name], value.const_value, value.type = tensor, None, ir.TensorType(tensor.dtype)
            if value.shape is not None:  # drop dim names: the default's sizes may differ from other inputs'
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
    return defaults


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    """Return False for scalars and short index tensors, which tools add to a file without listing them as inputs."""
    return tensor.size > (MAX_TRACKED_ELEMENTS if tensor.dtype in INDEX_TYPES else 1)


def _count_bytes(tensor: ir.TensorProtocol) -> int:
    return tensor.numpy().nbytes if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _fits_declared_shape(tensor: ir.TensorProtocol, value: ir.Value) -> bool:
    if value.shape is None:
        return True
    pairs = zip(value.shape, tensor.shape.numpy())
    return len(value.shape) == len(tensor.shape) and all(not isinstance(a, int) or a < 0 or a == b for a, b in pairs)
