"""Determines the effect of feeding a scalar input as a vector of one element, which ONNX Runtime accepts.

The ranks always receive the scalar. That is correct only if the extra dim changes no value in the unsplit model.
"""

from dataclasses import replace

import onnx_ir as ir

from autoparallel.ir import Program, TensorInfo
from autoparallel.ir.block import get_subgraphs
from autoparallel.ir.inference import infer_op
from autoparallel.ops.elementwise import BROADCASTING_OPS
from autoparallel.ops.unary import STEP_OPS, UNARY_DERIVATIVES

_ELEMENTWISE = frozenset(
    {*UNARY_DERIVATIVES, *STEP_OPS, *BROADCASTING_OPS, "Cast", "CastLike", "Clip", "Identity", "Neg", "PRelu"}
)
_WITHOUT_AXES = _ELEMENTWISE | {"Expand", "MatMul", "Reshape"}  # ops with no axis that a leading dim shifts
_CONTROL_INPUTS = {"If": (0,), "Loop": (0, 1)}  # input indices of conditions and trip counts


def find_widenable_scalars(source: Program) -> dict[str, tuple[str, ...]]:
    """Return the value of `Program.unsqueezed_outputs`. Call it before any pass, which may fold a scalar's Shape."""
    scalars = (value for value in source.main_block.inputs if source.facts.infos[value].shape == ())
    widened_outputs = {value.name or "": _find_widened_outputs(source, value) for value in scalars}
    return {name: outputs for name, outputs in widened_outputs.items() if outputs is not None}


def _find_widened_outputs(source: Program, scalar: ir.Value) -> tuple[str, ...] | None:
    """Return the outputs that gain a leading dim of 1, or None if the results may differ in any other way."""
    widened, pending = {scalar}, [scalar]
    while pending:
        value = pending.pop()
        if _is_subgraph_result(source, value):
            return None
        for node, index in value.uses():
            if node not in source.facts.ops or index in _CONTROL_INPUTS.get(node.op_type, ()):
                continue
            results = _infer_widened_results(source, node, widened)
            if results is None:
                return None
            pending += results - widened
            widened |= results
    return tuple(value.name or "" for value in source.main_block.outputs if value in widened)


def _is_subgraph_result(source: Program, value: ir.Value) -> bool:
    """Return True if `value` is an output of a subgraph, other than the condition of a Loop."""
    for block in source.main_block.walk():
        if block.owner is not None:
            results = list(block.outputs)[1:] if block.owner.op_type == "Loop" else block.outputs
            if value in results:
                return True
    return False


def _infer_widened_results(source: Program, node: ir.Node, widened: set[ir.Value]) -> set[ir.Value] | None:
    """Return the outputs of `node` that gain the dim from its inputs, or None if it may compute other values."""
    op = source.facts.ops[node]
    operands = [info for value, info in zip(node.inputs, op.inputs) if value in widened and info]
    reads_only_scalars = all(info.shape == () for info in operands)
    if get_subgraphs(node) or not (reads_only_scalars or op.type in _WITHOUT_AXES):
        return None
    inputs = tuple(_widen(info) if value in widened and info else info for value, info in zip(node.inputs, op.inputs))
    results = set()
    for result, before, after in zip(node.outputs, infer_op(op), infer_op(replace(op, inputs=inputs))):
        if not result.name:
            continue
        if before.shape is None:
            if op.type not in _ELEMENTWISE:
                return None
        elif after.shape == (1, *before.shape):
            results.add(result)
        elif after.shape is None and reads_only_scalars:
            continue  # ONNX requires a scalar here, as for Range. ONNX Runtime accepts the vector as one, or fails.
        elif after.shape != before.shape:
            return None
    return results


def _widen(info: TensorInfo) -> TensorInfo:
    return TensorInfo(info.dtype, (1, *(info.shape or ())))
