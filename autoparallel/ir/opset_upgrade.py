"""Resolves a model's opset imports, upgrades old opsets, and fixes the results that ONNX's converter changes."""

import numpy as np
import onnx
import onnx_ir as ir

from autoparallel.errors import InputError, format_error
from autoparallel.ir.op import TensorInfo

MIN_OPSET = 11


def resolve_opsets(proto: onnx.ModelProto, model: ir.Model) -> None:
    """Set the opsets as ONNX Runtime does: a domain's last import wins, under any alias, and also inside functions."""
    if not proto.opset_import:
        raise InputError("the model imports no opset: it is truncated, or older than ONNX 1.0")
    imports = (entry for scope in (*proto.functions, proto) for entry in scope.opset_import)
    versions = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}
    if "" not in versions and (node := next((node for node in model.graph.all_nodes() if not node.domain), None)):
        raise InputError(f"the model imports no opset of the standard ONNX domain, which its {node.op_type} needs")
    versions.setdefault("", MIN_OPSET)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        graph.opset_imports.clear()
        graph.opset_imports.update(versions)


def upgrade_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Convert `proto` from `opset` to MIN_OPSET. Its functions must be inlined, because the converter drops them."""
    proto.ir_version = max(proto.ir_version, 4)  # else the converter ignores initializers that are not inputs
    try:
        if opset < 9 and any(node.op_type == "Scan" for node in proto.graph.node):
            raise ValueError("its Scan has a batch dim, which the conversion would drop.")
        return onnx.version_converter.convert_version(proto, MIN_OPSET)
    except Exception as error:  # the converter's exceptions have no common type
        raise InputError(
            f"the model has opset {opset} and cannot be converted to {MIN_OPSET}: {format_error(error)}\n"
            f"Export it again at opset {MIN_OPSET} or later."
        ) from None


def fix_upgraded_nodes(opset: int, model: ir.Model) -> None:
    """Restore the behavior of the nodes that the conversion from the original `opset` changed."""
    if opset >= MIN_OPSET:
        return
    for node in [node for node in model.graph.all_nodes() if not node.domain]:
        if node.op_type in ("Clip", "Pad"):
            _cast_former_attributes(node)
        elif (opset, node.op_type, node.attributes.get_string("mode", "nearest")) == (10, "Resize", "nearest"):
            _fix_nearest_rounding(node)


def _cast_former_attributes(node: ir.Node) -> None:
    """Cast bounds and fill values to the data's type. The converter makes them float32 inputs in all cases."""
    dtype = node.inputs[0].dtype if node.inputs[0] else None
    for index, value in enumerate(node.inputs):
        if value and dtype and value.dtype == ir.DataType.FLOAT != dtype:
            node.prepend(cast := ir.node("Cast", [value], {"to": dtype}))
            node.replace_input_with(index, cast.outputs[0])


def _fix_nearest_rounding(resize: ir.Node) -> None:
    """Round up along the dims that shrink, as ONNX Runtime does at opset 10. The converter always rounds down."""
    x, roi, scales = resize.inputs[:3]
    assert scales is not None
    static_scales = scales.const_value and TensorInfo.from_tensor(scales.const_value).floats
    if static_scales and min(static_scales) >= 1:
        return
    rounding_up = ir.AttrString("nearest_mode", "ceil")
    if static_scales and max(static_scales) <= 1:
        resize.attributes.add(rounding_up)
        return
    one = ir.node("Constant", [], {"value": ir.tensor(np.float32(1))})
    shrinking, growing = (ir.node(op_type, [scales, *one.outputs]) for op_type in ("Min", "Max"))
    shrunk = ir.node("Resize", [x, roi, *shrinking.outputs], {**resize.attributes, rounding_up.name: rounding_up})
    resize.prepend([one, shrinking, growing, shrunk])
    resize.replace_input_with(0, shrunk.outputs[0])
    resize.replace_input_with(2, growing.outputs[0])
