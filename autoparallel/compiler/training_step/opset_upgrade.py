"""Upgrades a program to the minimum opset of the gradient rules. ONNX's version converter would rename values."""

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff.builder import MIN_OPSET
from autoparallel.errors import InputError
from autoparallel.ir import Op, Program
from autoparallel.ir.block import describe_node

_ATTRIBUTE_TO_INPUT_IN_13 = {"ReduceSum": "axes", "Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"}
_FLATTENED_BEFORE_13 = ("Softmax", "LogSoftmax", "Hardmax")


def upgrade_opset(program: Program) -> None:
    if (opset := program.opset) >= MIN_OPSET:
        return
    for node, op in list(program.facts.ops.items()):
        if node.domain:
            continue
        if opset < 13 and (name := _ATTRIBUTE_TO_INPUT_IN_13.get(node.op_type)) in node.attributes:
            _convert_attribute_to_input(node, str(name))
        elif opset < 13 and node.op_type in _FLATTENED_BEFORE_13:
            _flatten_operand(node, op)
        elif opset < 12 and node.op_type == "Dropout":
            node.attributes.pop("ratio", None)  # these versions have no training mode
        elif node.op_type == "RoiAlign":
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
        elif opset < 14 and node.op_type == "BatchNormalization" and len(node.outputs) > 1:
            hint = "Export at opset 14 or later."
            raise InputError(f"{describe_node(node)} is in training mode at opset {opset}.\n{hint}")
    program.model.opset_imports[""] = MIN_OPSET
    program.model.ir_version = max(program.model.ir_version, 8)
    program.register_constants()
    program.invalidate_facts()


def fold_computed_axes(program: Program) -> None:
    """Replace the `axes` of each Unsqueeze by a constant if a Range of constants computes them.

    PyTorch's unoptimized export of GroupNorm has this form, and shape inference does not follow a Range's elements.
    """
    infos, is_changed = program.facts.infos, False
    for node in program.facts.ops:
        axes = node.inputs[-1] if node.op_type == "Unsqueeze" and len(node.inputs) == 2 else None
        if not axes or not (producer := axes.producer()) or producer.op_type != "Range":
            continue
        bounds = [size for value in producer.inputs if value for size in infos[value].contents or ()]
        if len(integers := [size for size in bounds if isinstance(size, int)]) == 3:
            tensor = ir.Tensor(np.array(range(*integers), np.int64))
            node.replace_input_with(1, ir.val(f"{node.outputs[0].name}/axes", const_value=tensor))
            is_changed = True
    if is_changed:
        program.register_constants()
        program.invalidate_facts()


def _convert_attribute_to_input(node: ir.Node, name: str) -> None:
    tensor = ir.Tensor(np.array(node.attributes.pop(name).as_ints(), np.int64))
    node.resize_inputs(2)
    node.replace_input_with(1, ir.val(f"{node.outputs[0].name}/{name}", const_value=tensor))


def _flatten_operand(node: ir.Node, op: Op) -> None:
    """Keep the semantics before opset 13, where `node` normalizes over `axis` and all later dims together."""
    axis, shape = op.attributes.get("axis", 1), op.input().shape
    node.attributes.add(ir.AttrInt64("axis", -1))
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return
    (x,), (y,) = node.inputs, node.outputs
    rows, target = ir.node("Flatten", [x], {"axis": axis}), ir.node("Shape", [x])
    normalized = ir.node(node.op_type, rows.outputs, {"axis": -1})
    restored = ir.node("Reshape", [*normalized.outputs, *target.outputs], {"allowzero": 1})
    nodes = [rows, target, normalized, restored]
    for new in nodes[:-1]:
        new.outputs[0].name = f"{y.name}/{new.op_type}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, [y], restored.outputs)
