"""Registers the ONNX schemas of the ops in `formats.communication`."""

from functools import partial

import onnx
import onnx.reference  # must precede registration: it fails if two domains share an op name, such as Gather
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceContext, InferenceError

from autoparallel.formats.communication import BARRIER, DOMAIN, OPS, TRANSFER_OPS, VERSION
from autoparallel.ir.block import get_subgraphs

_ELEMENT_TYPES = [f"tensor({kind.lower()})" for kind in onnx.TensorProto.DataType.keys()[1:]]
_VARIADIC = OpSchema.FormalParameterOption.Variadic
_Parameter = OpSchema.FormalParameter
_new_schema = partial(OpSchema, domain=DOMAIN, since_version=VERSION, type_constraints=[("T", _ELEMENT_TYPES, "")])


def communicates(node: ir.Node) -> bool:
    """Return True if `node`, or any node in its bodies, exchanges data between ranks. A barrier does not.

    Args:
        node: A node of a rank's program.
    """
    if node.domain == DOMAIN:
        return node.op_type in TRANSFER_OPS
    bodies = get_subgraphs(node)
    return bool(bodies) and any(communicates(inner) for body in bodies.values() for inner in body)


def barrier_devices(node: ir.Node, device: int) -> list[int]:
    """Return the device of each input, and of the corresponding output, of an AsyncNetBarrier.

    Args:
        node: The barrier. If it has `cross_device=1`, input i is on device i.
        device: The device that the barrier runs on.
    """
    count = len(node.inputs)
    return list(range(count)) if node.attributes.get_int("cross_device", 0) else [device] * count


def _make_schema(name: str, inputs: str, attributes: str, doc: str) -> OpSchema:
    types = {"group": OpSchema.AttrType.INTS, "op": OpSchema.AttrType.STRING}
    option = _VARIADIC if name == "AllReduce" else OpSchema.FormalParameterOption.Single
    result = "tensor(int64)" if name in ("CreateGroup", "Send") else "T"
    names = ["group", *attributes.split()]
    required = [OpSchema.Attribute(key, types.get(key, OpSchema.AttrType.INT)) for key in names]
    optional = [] if name == "CreateGroup" else [_make_flag_attribute("sync_op", 1)]
    operands = [_Parameter(key, "T" if key == "x" else "tensor(int64)", param_option=option) for key in inputs.split()]
    outputs = [_Parameter("y", result, param_option=option)]
    return _new_schema(name, doc=doc, inputs=operands, outputs=outputs, attributes=required + optional)


def _make_barrier_schema() -> OpSchema:
    doc = "Forwards each input, without a copy, once all are ready. It orders work within a rank, not across ranks."
    x, y = (_Parameter(name, "T", param_option=_VARIADIC, is_homogeneous=False) for name in ("x", "y"))
    return _new_schema(BARRIER, doc=doc, inputs=[x], outputs=[y], attributes=[_make_flag_attribute("cross_device", 0)])


def _make_flag_attribute(name: str, default: int) -> OpSchema.Attribute:
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, default))


def _infer_output_types(context: InferenceContext) -> None:
    if context.get_num_inputs() != context.get_num_outputs():
        raise InferenceError("it needs as many outputs as inputs")
    for index in range(context.get_num_inputs()):
        if (input_type := context.get_input_type(index)) is not None:
            context.set_output_type(index, input_type)


for _schema in (_make_barrier_schema(), *(_make_schema(name, *parts) for name, parts in OPS.items())):
    if _schema.name in (BARRIER, "AllReduce"):
        _schema.set_type_and_shape_inference_function(_infer_output_types)
    if not onnx.defs.has(_schema.name, DOMAIN):
        onnx.defs.register_schema(_schema)
