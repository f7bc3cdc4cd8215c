"""Shape inference for one op: ONNX's inference, refined by the functions that are registered here."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from autoparallel.ir.op import INDEX_TYPES, MAX_TRACKED_ELEMENTS, Op, TensorInfo, Unknown
from autoparallel.ir.registry import OpRegistry
from autoparallel.sharding import Array, Expr, Shape, Size, parse_size
from autoparallel.sharding.sizes import product, symbol

UNKNOWN_SIZE = symbol("?")
"""A size that depends on data. Inference replaces each occurrence with a new symbol."""

_MAX_COEFFICIENT = 2**40

type ShapeFunction = Callable[[Op], Sequence[Shape | TensorInfo | None]]
type ContentsFunction = Callable[[Op], Array]
_SHAPES = OpRegistry[ShapeFunction]("shape function")
_CONTENTS = OpRegistry[ContentsFunction]("contents function")


class ShapeFunctionWarning(UserWarning):
    """A shape function raised an exception other than `Unknown`. The test suite treats this warning as an error."""


def register_shapes[F: ShapeFunction](*op_types: str, domain: str = "") -> Callable[[F], F]:
    """Return a decorator that registers a shape function.

    The function returns the shape of each output, or its whole `TensorInfo` if ONNX has no inference for the op.
    """

    return _SHAPES.make_decorator(domain, op_types)


def register_contents(*op_types: str) -> Callable[[ContentsFunction], ContentsFunction]:
    """Return a decorator that registers a contents function: it returns the op's only output as an array of sizes."""

    return _CONTENTS.make_decorator("", op_types)


def get_contents_function(op: Op) -> ContentsFunction:
    if function := _CONTENTS.get(op.domain, op.type):
        return function
    raise Unknown("it has no contents function")


def infer_op(op: Op) -> list[TensorInfo]:
    """Return what is known about each output. `op.outputs` only needs to show which outputs are present."""
    results = _infer_with_onnx(op)
    try:
        if function := _SHAPES.get(op.domain, op.type):
            for index, inferred in enumerate(function(op)[: len(results)]):
                if isinstance(inferred, TensorInfo):
                    results[index] = inferred
                elif inferred is not None:
                    results[index] = results[index]._replace(shape=inferred)
        if results:
            results[0] = _add_contents(op, results[0])
    except Unknown:
        pass
    except Exception as error:  # only a warning: ONNX Runtime reports an invalid node if it is ever run
        message = f"The shape function of {op.type} raised {type(error).__name__}: {error}."
        warnings.warn(f"{message} Either the node is invalid or the function has a bug.", ShapeFunctionWarning, 2)
    return results


def _add_contents(op: Op, result: TensorInfo) -> TensorInfo:
    function = _CONTENTS.get(op.domain, op.type)
    count = None if result.shape is None else product(result.shape)
    is_small = isinstance(count, int) and count <= MAX_TRACKED_ELEMENTS
    if function is None or not is_small or result.dtype not in INDEX_TYPES:
        return result
    elements = np.asarray(function(op), object)
    if elements.size != count:
        elements = np.broadcast_to(elements, result.shape)  # type: ignore[arg-type]
    contents = tuple(element if isinstance(element, Expr) else int(element) for element in elements.flat)
    limit = 2 ** (31 if result.dtype == ir.DataType.INT32 else 63)
    return result._replace(contents=contents) if all(_is_in_range(element, limit) for element in contents) else result


def _is_in_range(element: Size, limit: int) -> bool:
    """Return True if `element` is within `limit`.

    For a symbolic size this rejects only sums such as `S + INT64_MAX`. Run-time assumptions cover int32 overflow.
    """
    if isinstance(element, int):
        return -limit <= element < limit
    return all(abs(coefficient) < _MAX_COEFFICIENT for coefficient in element.terms.values())


def _infer_with_onnx(op: Op) -> list[TensorInfo]:
    inputs = [f"in{i}" if info else "" for i, info in enumerate(op.inputs)]
    outputs = [f"out{i}" if info else "" for i, info in enumerate(op.outputs)]
    node = helper.make_node(op.type, inputs, outputs, domain=op.domain)
    input_infos = {name: info for name, info in zip(inputs, op.inputs) if info}
    data = {name: tensor for name, info in input_infos.items() if (tensor := _to_tensor_proto(info))}
    try:
        for name, kind, value in op.attribute_items:
            if isinstance(value, TensorInfo):
                value = _to_tensor_proto(value) or onnx.TensorProto(data_type=value.dtype, dims=value.shape)  # type: ignore[arg-type]
            if value is not None:
                node.attribute.append(helper.make_attribute(name, value, attr_type=kind.value))
        schema = onnx.defs.get_schema(op.type, op.opset, op.domain)
        types = {name: _to_type_proto(info) for name, info in input_infos.items()}
        imports = [helper.make_opsetid(op.domain, op.opset)]
        output_types = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    except onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError:
        output_types = {}
    return [_from_type_proto(output_types[name]) if name in output_types else TensorInfo() for name in outputs]


def _to_tensor_proto(info: TensorInfo) -> onnx.TensorProto | None:
    elements = info.floats if info.contents is None else info.contents
    if elements is None or info.dtype is None or any(isinstance(element, Expr) for element in elements):
        return None
    return numpy_helper.from_array(np.array(elements, info.dtype.numpy()).reshape(info.shape))  # type: ignore[arg-type]


def _to_type_proto(info: TensorInfo) -> onnx.TypeProto:
    if info.container:
        container: onnx.TypeProto = onnx.TypeProto.FromString(info.container)
        return container
    dims = None if info.shape is None else [size if isinstance(size, int) else str(size) for size in info.shape]
    return helper.make_tensor_type_proto(info.dtype or 0, dims)


def _from_type_proto(proto: onnx.TypeProto) -> TensorInfo:
    if not proto.HasField("tensor_type"):
        return TensorInfo(container=proto.SerializeToString() or None)

    def convert_dim(dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return parse_size(dim.dim_param) if dim.dim_param else UNKNOWN_SIZE

    tensor = proto.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    return TensorInfo(dtype, tuple(map(convert_dim, tensor.shape.dim)) if tensor.HasField("shape") else None)
