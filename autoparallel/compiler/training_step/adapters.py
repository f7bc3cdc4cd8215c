"""Adds LoRA adapters: two trained low-rank matrices in parallel with each product with a frozen weight."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import GraphBuilder, SymbolicTensor
from autoparallel.compiler.training_step.forward_editor import replace_result
from autoparallel.formats.training import AdapterSpec
from autoparallel.ir import Program
from autoparallel.ir.block import get_node_name
from autoparallel.rules.traits import Primitive, QuantizationRole, get_traits

_PRODUCT_OPS = ("MatMul", "Gemm", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulInteger")


@dataclass(frozen=True)
class LinearLayer:
    """A matrix product of a float activation and a weight, which may be quantized."""

    product: ir.Node
    operand: ir.Value
    result: ir.Value
    weight: ir.Value
    in_features: int
    out_features: int


def find_linear_layers(program: Program) -> Iterator[LinearLayer]:
    infos = program.facts.infos
    for node in program.model.graph.all_nodes():
        if node.op_type not in _PRODUCT_OPS or node.attributes.get_int("transA"):
            continue
        operand, right = node.inputs[:2]
        weight, result = right and _find_initializer(right), node.outputs[0]
        if node.op_type == "MatMulInteger":
            operand, result = _find_float_operand_and_result(node) or (None, result)
        if not operand or not weight or _find_initializer(operand):
            continue
        in_features, out_features = ((infos[value].shape or (None,))[-1] for value in (operand, result))
        is_matrix = node.op_type == "MatMulNBits" or len(infos[weight].shape or ()) == 2
        if is_matrix and isinstance(in_features, int) and isinstance(out_features, int):
            yield LinearLayer(node, operand, result, weight, in_features, out_features)


def _find_initializer(value: ir.Value) -> ir.Value | None:
    """Return the initializer that `value` is a cast, transposed or dequantized form of, or None."""
    node = value.producer()
    if node is None:
        return value if value.is_initializer() else None
    traits = get_traits(node)
    is_conversion = traits.primitive in (Primitive.CAST, Primitive.COPY, Primitive.TRANSPOSE)
    is_conversion |= traits.quantization_role is QuantizationRole.DEQUANTIZE
    return _find_initializer(node.inputs[0]) if is_conversion and node.inputs[0] else None


def _find_float_operand_and_result(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Return the operand of the MatMulInteger `node` before quantization, and its result after Cast and scaling."""
    quantizer = node.inputs[0] and node.inputs[0].producer()
    role = get_traits(quantizer).quantization_role if quantizer else None
    if not quantizer or role is not QuantizationRole.DYNAMIC_QUANTIZE or not quantizer.inputs[0]:
        return None
    result = node.outputs[0]
    for primitive in (Primitive.CAST, Primitive.MULTIPLY):
        consumers = result.consumers()
        if len(consumers) != 1 or get_traits(consumers[0]).primitive is not primitive:
            return None
        result = consumers[0].outputs[0]
    return quantizer.inputs[0], result


def add_adapters(
    program: Program, layers: list[LinearLayer], rank: int, alpha: float | None, mergeable: Collection[ir.Value]
) -> list[AdapterSpec]:
    """Add an adapter of rank `rank` to each of `layers`, scaled by `alpha / rank`, or by 1 if `alpha` is None.

    The new matrices hold placeholder zeros: the trainer initializes them. `mergeable` holds the weights that an export
    can find by name in the source model.
    """
    builder, adapters = GraphBuilder(program), []
    scale = float(alpha or rank) / rank
    matrices: dict[tuple[ir.Value, int, int], tuple[ir.Value, ir.Value]] = {}  # the branches of an If share them

    def create_matrix(name: str, shape: tuple[int, int]) -> ir.Value:
        return builder.add_initializer(ir.Tensor(np.broadcast_to(np.float32(0), shape)), name).value

    products = {layer.product for layer in layers}
    adapted: dict[ir.Value, ir.Value] = {}  # one layer's result may be the next one's operand
    for layer in layers:
        operand = builder.wrap_value(adapted.get(layer.operand, layer.operand))
        result = builder.wrap_value(layer.result)
        if (key := (layer.weight, layer.in_features, layer.out_features)) not in matrices:
            down = create_matrix(f"{layer.weight.name}.lora_down", (layer.in_features, rank))
            matrices[key] = down, create_matrix(f"{layer.weight.name}.lora_up", (rank, layer.out_features))
        down, up = matrices[key]
        names = operand.value.name or "", result.value.name or "", down.name or "", up.name or ""
        target, is_transposed = _find_merge_target(layer, products) if layer.weight in mergeable else (None, False)
        adapters.append(AdapterSpec(*names, int(result.dtype), target, is_transposed, scale=scale))
        with builder.use_scope(f"{get_node_name(layer.product)}/lora"):
            add_output = partial(_add_adapter_output, operand, down, up, scale)
            adapted[layer.result] = replace_result(builder, layer.result, add_output)
    program.invalidate_facts()
    return adapters


def _add_adapter_output(
    operand: SymbolicTensor, down: ir.Value, up: ir.Value, scale: float, result: SymbolicTensor
) -> SymbolicTensor:
    builder = result.builder
    hidden = operand.with_builder(builder).cast(ir.DataType.FLOAT) @ builder.wrap_value(down)
    delta = (hidden * scale) @ builder.wrap_value(up)
    return result + delta.cast(result.dtype)


def _find_merge_target(layer: LinearLayer, products: Collection[ir.Node]) -> tuple[str | None, bool]:
    """Return the name of the weight that an export can merge the adapter into, or None, and whether it is transposed.

    The weight must be a float matrix whose consumers are all unscaled `products` that read it in the same way.
    """
    product, weight = layer.product, layer.weight

    def describe_use(node: ir.Node, index: int) -> tuple[str, int, int, float]:
        attributes = node.attributes
        return node.op_type, index, attributes.get_int("transB") or 0, attributes.get_float("alpha", 1.0)

    product_use = describe_use(product, 1)
    is_plain = product.op_type in ("MatMul", "Gemm") and product.inputs[1] is weight and product_use[-1] == 1
    if is_plain and all(use.node in products and describe_use(*use) == product_use for use in weight.uses()):
        return weight.name, bool(product.attributes.get_int("transB"))
    return None, False
