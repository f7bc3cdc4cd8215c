"""Reads what the exporter recorded about each weight: PyTorch's metadata, and where constants are stored."""

import re
from dataclasses import dataclass
from typing import Self

import onnx
import onnx_ir as ir

from autoparallel.onnx_graph.traversal import get_model_graphs, walk_model_nodes

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_FX_NODE = "pkg.torch.onnx.fx_node"
_PARAMETER = "PARAMETER"
_SAME_OPERAND_ORDER = ("Conv", "ConvTranspose", "Gemm")  # and the normalizations: the ATen call's order is ONNX's


@dataclass(frozen=True)
class Provenance:
    """The exporter's records. A "module tensor" is a parameter, buffer or tensor attribute of the PyTorch module."""

    is_parameter: dict[str, bool]  # by module tensor
    placeholders: dict[str, str]  # the module tensor of each placeholder of the FX graph
    origins: dict[str, tuple[str, ...]]  # by initializer: the module tensors that it is, or was computed from
    constant_nodes: frozenset[str]  # the outputs of Constant nodes
    has_scalar_constant_nodes: bool
    is_pytorch: bool

    @classmethod
    def read(cls, model: onnx.ModelProto) -> Self:
        """Collect the records of `model`. All of them may be absent."""
        signature = next((entry.value for entry in model.graph.metadata_props if entry.key == _SIGNATURE), "")
        specs = re.findall(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature, re.MULTILINE)
        metadata = {
            info.name: {entry.key: entry.value for entry in info.metadata_props}
            for graph in get_model_graphs(model)
            for info in (*graph.input, *graph.value_info)
        }
        kinds = {target: kind for _, kind, target in specs}
        kinds |= {name: entries[_KIND] for name, entries in metadata.items() if _KIND in entries}
        is_parameter = {name: kind == _PARAMETER for name, kind in kinds.items() if kind != "USER_INPUT"}
        origins = {
            name: tuple(source for source in re.findall(r"'(.*?)'", entries[_FOLDED_FROM]) if source in is_parameter)
            for name, entries in metadata.items()
            if _FOLDED_FROM in entries and is_parameter
        }
        constants = [node for node in walk_model_nodes(model) if node.op_type == "Constant" and not node.domain]
        return cls(
            is_parameter,
            {placeholder: target for placeholder, _, target in specs},
            origins | {name: (name,) for name in is_parameter},
            frozenset(node.output[0] for node in constants),
            any(map(_is_float_scalar, constants)),
            model.producer_name == "pytorch",
        )

    def find_module_tensors(self, node: ir.Node, index: int) -> tuple[str, ...] | None:
        """Return the module tensor that `node` read as input `index` before the exporter merged equal initializers.

        The result is empty if the exporter created the operand itself, and None if the metadata does not say.
        """
        call = node.metadata_props.get(_FX_NODE, "")
        arguments = _parse_arguments(call)
        candidates = [self.placeholders[name] for name in arguments if name in self.placeholders]
        operand = node.inputs[index]
        if not arguments or not self.placeholders or operand is None or operand.const_value is None:
            return None
        if node.op_type == "InstanceNormalization" and "aten.group_norm." in call:
            return ()
        if node.op_type in _SAME_OPERAND_ORDER or node.op_type.endswith("Normalization"):
            arguments = _order_as_operands(call, arguments)
            argument = arguments[index] if index < len(arguments) else ""
            return (self.placeholders[argument],) if argument in self.placeholders else None if argument else ()
        if operand.const_value.size == 1 and f"aten.{node.op_type.lower()}." not in call:
            return None  # it may be a literal of the call's decomposition
        if not candidates:
            computed = {value.name for value in node.inputs if value and not value.is_initializer()}
            return () if computed.issuperset(filter(None, arguments)) else None
        if len(candidates) == 1 or node.op_type in ("MatMul", "Mul", "Transpose"):
            return (candidates[0],)
        return (candidates[-1],) if node.op_type == "Add" else None

    def find_removed_bias(self, node: ir.Node) -> str | None:
        """Return the parameter that was the bias of `node`, if the exporter removed it because it held only zeros."""
        if node.op_type not in _SAME_OPERAND_ORDER or any(node.inputs[2:]):
            return None
        call = node.metadata_props.get(_FX_NODE, "")
        biases = (self.placeholders.get(name, "") for name in _order_as_operands(call, _parse_arguments(call))[2:3])
        return next(filter(self.is_parameter.get, biases), None)


def was_in_training_mode(node: ir.Node) -> bool:
    """Return True for a BatchNormalization that PyTorch ran in training mode, but exported with training_mode=0."""
    return "aten._native_batch_norm_legit_functional." in node.metadata_props.get(_FX_NODE, "")


def _parse_arguments(call: str) -> list[str]:
    """Return the names of the tensor arguments of the FX node `call`, with an empty name for each None."""
    return re.findall(r"%(\w+)|None", call.partition("(args = ")[2])


def _order_as_operands(call: str, arguments: list[str]) -> list[str]:
    """Return `arguments` in the order of the ONNX inputs: the bias is first in addmm and last in Gemm."""
    return [*arguments[1:], *arguments[:1]] if "aten.addmm." in call else arguments


def _is_float_scalar(constant: onnx.NodeProto) -> bool:
    attributes = {attribute.name: attribute for attribute in constant.attribute}
    if (value := attributes.get("value")) is None:
        return "value_float" in attributes
    return not value.t.dims and ir.DataType(value.t.data_type).is_floating_point()
