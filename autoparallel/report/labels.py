"""The names, types and roles of plan nodes in reports."""

import onnx_ir as ir

from autoparallel.ir.block import get_node_name
from autoparallel.plan import NodeKind, PlanNode

MIN_WEIGHT_ELEMENTS = 16
"""Smaller initializers are sizes, axes and scalars, which reports omit. Untuned."""

OPTIMIZER_STATE = "optimiser state"
"""The reported type of optimizer state. Its stored role is "weight"."""

_STORED_ROLES = {
    NodeKind.INPUT: "input",
    NodeKind.INITIALIZER: "weight",
    NodeKind.OP: "op",
    NodeKind.OUTPUT: "output",
    NodeKind.ANNOTATION: "pin",
}


def is_weight_initializer(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size >= MIN_WEIGHT_ELEMENTS


def is_reported_weight(node: PlanNode) -> bool:
    return _is_trained(node) or (node.kind is NodeKind.INITIALIZER and is_weight_initializer(node.tensors[0].value))


def _is_trained(node: PlanNode) -> bool:
    """A trained weight and its optimizer state are inputs of the rank programs."""
    return node.kind is NodeKind.INPUT and node.is_resident and node.is_weight


def get_stored_role(node: PlanNode) -> str:
    """Return the `role` of `node` in `plan.json`."""
    if _is_trained(node):
        return "weight"
    return "tie" if node.kind.is_forwarding else _STORED_ROLES[node.kind]


def get_reported_type(node: PlanNode) -> str:
    """Return the reported type of `node`. A forwarding node has the type of the op for which it forwards a value."""
    if node.op:
        return node.op.op_type
    if _is_trained(node) and not node.is_model_weight:
        return OPTIMIZER_STATE
    if not node.kind.is_forwarding:
        return "annotation" if node.kind is NodeKind.ANNOTATION else get_stored_role(node)
    owners = (slot.owner if isinstance(slot.owner, ir.Node) else block.owner for slot, block in node.slots.values())
    owner = next(owners, None) or node.block.owner
    return owner.op_type if owner else "body"


def get_reported_name(node: PlanNode) -> str:
    if node.op:
        return get_node_name(node.op)
    return next((tensor.value.name or "" for tensor in (node.results or node.tensors).values()), "")


def format_label(node: PlanNode) -> str:
    """Return a description of `node` for use as the subject of a sentence."""
    if node.op:
        return f"{get_reported_type(node)} '{get_reported_name(node)}'"
    is_annotated = node.annotation is not None and node.kind is not NodeKind.ANNOTATION
    return f"the annotated {get_reported_type(node)}" if is_annotated else f"the {get_reported_type(node)}"
