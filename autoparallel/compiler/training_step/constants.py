"""Distinguishes constants from parameters by graph structure, for weights that have no exporter metadata."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import find_active_values
from autoparallel.autodiff.registry import ARITHMETIC, MASKS, QUANTIZATION, ROTATIONS
from autoparallel.compiler.training_step.provenance import Provenance
from autoparallel.compiler.training_step.weight_uses import (
    RECURRENT_OPS,
    Use,
    count_non_unit_dims,
    find_only_use,
    find_source,
    find_uses,
    get_fill_value,
    get_fixed_role,
    get_other_operand,
    get_tensor,
    has_data,
    is_additive_mask,
    is_binary,
    is_lookup,
    is_normalization,
    is_product,
    sample_rows,
)
from autoparallel.ir import Program
from autoparallel.ir.block import is_loop
from autoparallel.rules.traits import Primitive, QuantizationRole, get_traits
from autoparallel.sharding import Array

PLACEHOLDERS = "placeholders for a norm's absent scale or bias"
_QUANTIZED_TYPES = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, ir.DataType.UINT8)
_QUANTIZED_PRODUCERS = (QuantizationRole.INTEGER_PRODUCT, QuantizationRole.DYNAMIC_QUANTIZE)
_ARITHMETIC_OPS = ("Sub", "Div", "Pow", "Min", "Max")  # their operand is usually a literal, but may be a parameter
_GATE_OPS = ("Exp", "Sigmoid", "Softplus", "Tanh")  # an exporter would have folded these into a literal
_ADDITIVE_OPS = ("Add", "Sub", "Sum", "Mean", "Neg", "Where", "ReduceSum", "ReduceMean")
_BOUNDING_OPS = ("Abs", "Clip", "Relu")
_SINGULAR_OPS = ("Div", "Log", "Pow", "Reciprocal", "Sqrt")  # a number that is added before these is an epsilon
_FORMULA_OPS = ("Add", "Mul", "Erf", "Clip", "Relu", "Cast", *_ARITHMETIC_OPS, *_GATE_OPS)
_SINE_TOLERANCE = 0.01  # of sin² + cos², in half precision
_MAX_SINE_DISTANCE = 16  # ops from a frequency to its Sin or Cos


@dataclass(frozen=True)
class Ambiguous:
    """The weight may be a parameter or a constant."""

    reason: str


type Role = str | Ambiguous | None
"""The kind of a constant, as the summary names it, or None for a parameter."""


class StructuralClassifier:
    """Classifies `weights`, the float initializers of `program`. `constant_nodes` were Constant nodes in the file."""

    def __init__(
        self, program: Program, weights: Sequence[ir.Value], constant_nodes: Set[ir.Value], provenance: Provenance
    ) -> None:
        self._program, self._weights, self._provenance = program, weights, provenance
        self._constant_nodes = constant_nodes
        self._matrices = [weight for weight in weights if count_non_unit_dims(weight) > 1]
        self._activations = find_active_values(program.main_block, self._matrices, program.facts.infos)
        self._find_formula_input = cache(self._trace_formula_input)

    def classify(self, weight: ir.Value) -> Role:
        uses = find_uses(weight)
        roles = [get_fixed_role(*use) for use in uses]
        if roles and all(roles) and ARITHMETIC not in roles:
            return roles[0]
        if uses and all(_is_dequantization_scale(*use) for use in uses):
            return QUANTIZATION
        if count_non_unit_dims(weight) == 1 and self._is_only_used_in_sines(weight, _MAX_SINE_DISTANCE):
            return ROTATIONS
        is_literal = self._is_stored_as_literal(weight)
        if uses and get_fill_value(weight) in (0, 1) and all(is_normalization(node) and index for node, index in uses):
            is_broadcast = count_non_unit_dims(weight) == 0 and not all(self._is_layer_scalar(*use) for use in uses)
            has_later_affine = all(self._has_later_affine(node) for node, _ in uses)
            return PLACEHOLDERS if is_literal or is_broadcast or has_later_affine else None
        if count_non_unit_dims(weight) == 0:
            may_be_gate = not self._provenance.is_pytorch and get_fill_value(weight) == 0
            return ARITHMETIC if is_literal and not may_be_gate else self._classify_scalar(weight, uses)
        if role := self._classify_by_elements(weight, uses):
            return ARITHMETIC if is_literal and isinstance(role, Ambiguous) else role
        if is_literal or (uses and all(self._is_constant_use(weight, *use) for use in uses)):
            return ARITHMETIC
        if uses and all(roles) and not any(node.op_type == "Sub" for node, _ in uses):
            return Ambiguous(f"only {uses[0][0].op_type} reads it")
        return None

    def _is_stored_as_literal(self, weight: ir.Value) -> bool:
        """Return True if `weight` was a Constant node in a file that stores its parameters as initializers.

        Most exporters do so, but some store every tensor as a Constant node.
        """
        if weight not in self._constant_nodes or all(other in self._constant_nodes for other in self._weights):
            return False
        is_uniform = get_fill_value(weight) is not None
        return self._provenance.is_pytorch or is_uniform or not self._has_layers_in_constant_nodes

    @cached_property
    def _has_layers_in_constant_nodes(self) -> bool:
        matrices = (weight for weight in self._matrices if weight in self._constant_nodes)
        return any(self._is_layer_matrix(weight) and not is_binary(weight) for weight in matrices)

    def _is_layer_matrix(self, weight: ir.Value) -> bool:
        return any(is_lookup(*use) or is_product(self._program, use[0]) for use in find_uses(weight))

    def _has_later_affine(self, norm: ir.Node) -> bool:
        """Return True if the layer's real scale and bias follow `norm`, or it is a GroupNorm written with Reshape."""
        result, producer = norm.outputs[0], norm.inputs[0] and norm.inputs[0].producer()
        if norm.op_type == "InstanceNormalization" and producer and producer.op_type == "Reshape":
            return all(node.op_type == "Reshape" for node in result.consumers())
        scaling = find_only_use(result, "Mul")
        shift = scaling and find_only_use(scaling[0].outputs[0], "Add")
        if scaling and not any(norm.inputs[2:]):  # a norm without a bias needs no shift
            scale = find_source(get_other_operand(*scaling))
            if scale.is_initializer() and count_non_unit_dims(scale) == 1:
                return True
        if not scaling or not shift:
            return False
        operands = [find_source(get_other_operand(*use)) for use in (scaling, shift)]
        is_modulated = all(value in self._activations and not value.is_initializer() for value in operands)
        return is_modulated or all(value.is_initializer() and count_non_unit_dims(value) == 1 for value in operands)

    # Vectors and matrices

    def _classify_by_elements(self, weight: ir.Value, uses: Sequence[Use]) -> Role:
        """Recognize masks and sinusoidal tables by their elements, since their consumers are those of parameters."""
        if is_additive_mask(weight):
            return MASKS
        if count_non_unit_dims(weight) < 2:
            return None
        is_multiplied = any(is_product(self._program, node) for node, _ in uses)
        if not is_binary(weight):
            return ROTATIONS if not is_multiplied and weight in self._sine_tables else None
        if _is_identity(weight) and is_multiplied:
            return None
        is_in_layer = is_multiplied or (_is_identity(weight) and any(is_lookup(*use) for use in uses))
        return Ambiguous("a layer reads it, but it holds only zeros and ones") if is_in_layer else MASKS

    @cached_property
    def _sine_tables(self) -> set[ir.Value]:
        return set(_find_sine_tables(filter(has_data, self._matrices)))

    def _is_constant_use(self, weight: ir.Value, node: ir.Node, index: int) -> bool:
        if get_fixed_role(node, index) and node.op_type not in _ARITHMETIC_OPS:
            return True
        if _is_initial_state(node, index):
            return get_fill_value(weight) == 0
        if node.op_type not in ("Add", "Mul", *_ARITHMETIC_OPS) or len(node.inputs) != 2:
            return False
        if _is_standardization(node, index):
            return True
        shape = get_tensor(weight).shape.numpy()
        is_per_color = len(shape) > 2 and math.prod(shape) == 3
        is_preprocessing = count_non_unit_dims(weight) == 1 and node.outputs[0] not in self._activations
        return is_preprocessing and (is_per_color or bool(get_fixed_role(node, index)))

    def _is_only_used_in_sines(self, value: ir.Value, max_distance: int) -> bool:
        """Return True if `value` only enters angles of Sin and Cos, and no layer's result enters those."""
        consumers = [node for node, _ in find_uses(value)]
        if not max_distance or not consumers or value in self._activations:
            return False
        sines = {node for node in consumers if node.op_type in ("Sin", "Cos")}
        others = (node for node in consumers if node not in sines or node.outputs[0] in self._activations)
        return all(self._is_only_used_in_sines(result, max_distance - 1) for node in others for result in node.outputs)

    # Scalars

    def _classify_scalar(self, weight: ir.Value, uses: Sequence[Use]) -> Role:
        """Classify a scalar. Exporters share a literal among unrelated consumers, so one use as a constant decides."""
        if self._provenance.is_parameter or is_additive_mask(weight):
            return ARITHMETIC
        if any(get_fixed_role(node, index) and node.op_type not in ("Sub", "Div") for node, index in uses):
            return ARITHMETIC
        final_uses = [final for use in uses for final in _resolve_gate(*use)]
        if final_uses and all(self._is_layer_scalar(*use) or use[0].op_type in _GATE_OPS for use in final_uses):
            return None
        if self._provenance.is_pytorch and self._provenance.has_scalar_constant_nodes:
            return ARITHMETIC if weight in self._constant_nodes else None
        if weight in self._constant_nodes and not len(get_tensor(weight).shape):
            return ARITHMETIC
        if len(uses) == 1 and self._is_offset(weight, *uses[0]):
            return None if get_fill_value(weight) == 0 else Ambiguous("it is added to one activation")
        if any(self._is_activation_scale(*use) for use in final_uses) and all(_is_scaling(*use) for use in final_uses):
            return self._classify_factor(weight, final_uses, is_unfolded=final_uses != uses)
        return ARITHMETIC

    def _classify_factor(self, weight: ir.Value, uses: Sequence[Use], is_unfolded: bool) -> Role:
        """Classify a scalar that scales an activation.

        `is_unfolded` means that the graph computes a function of `weight`. An exporter would fold that of a literal.
        """
        fill_value, shape = get_fill_value(weight), get_tensor(weight).shape.numpy()
        if fill_value != 0 and all(self._is_loss_term(node.outputs[0]) for node, _ in uses):
            return ARITHMETIC
        if fill_value == 0 or is_unfolded:  # a product with a literal zero would discard the activation
            return None
        if any(self._is_sqrt_of_last_dim(get_other_operand(*use), fill_value) for use in uses):
            return ARITHMETIC
        if any(self._is_in_formula(*use) for use in uses):
            return ARITHMETIC
        if shape:  # literals have rank 0
            return None
        return ARITHMETIC if len(uses) > 1 or fill_value is None else Ambiguous("it scales one activation")

    def _is_loss_term(self, value: ir.Value) -> bool:
        """Return True if `value` is a term of the model's own loss. Such a term's coefficient has no optimum."""
        loss_shape = self._program.facts.infos[self._program.main_block.outputs[0]].shape
        if loss_shape not in ((), (1,)):
            return False
        terms = [value]
        for term in terms:
            uses = find_uses(term)
            if not all(self._is_linear(*use) for use in uses):
                return False
            terms += dict.fromkeys(node.outputs[0] for node, _ in uses if node.outputs[0] not in terms)
        return True

    def _is_linear(self, node: ir.Node, index: int) -> bool:
        if node.op_type == "Mul" or (node.op_type, index) == ("Div", 0):
            return get_other_operand(node, index) not in self._scalable_values
        return node.op_type in _ADDITIVE_OPS

    def _is_layer_scalar(self, node: ir.Node, index: int) -> bool:
        """Return True for the slope of a PRelu, and for the weight or bias of a layer with one output channel."""
        facts = self._program.facts
        shape = facts.ops[node].input(index).shape
        if not shape or any(size != 1 for size in shape):  # a scalar that Expand broadcasts is a fill value
            return False
        if (node.op_type, index) == ("Gemm", 2):
            return self._has_one_column(node.outputs[0])
        if node.op_type == "PRelu" or is_product(self._program, node) or is_normalization(node):
            return True
        if node.op_type != "Add" or shape != (1,):
            return False
        result = get_other_operand(node, index)
        return self._has_product_producer(result) and self._has_one_column(result)

    def _has_one_column(self, value: ir.Value) -> bool:
        return (self._program.facts.infos[value].shape or ())[-1:] == (1,)

    def _is_offset(self, weight: ir.Value, node: ir.Node, index: int) -> bool:
        """Return True if `weight` shifts an activation, and is no epsilon or term of a formula.

        Only TorchScript's exporter keeps literals of rank 0 out of the initializers.
        """
        may_be_parameter = self._provenance.is_pytorch or len(get_tensor(weight).shape) > 0
        if node.op_type not in ("Add", "Sub") or not may_be_parameter or get_fill_value(weight) == 1:
            return False
        if any(consumer.op_type in _SINGULAR_OPS for consumer, _ in find_uses(node.outputs[0])):
            return False
        return get_other_operand(node, index) in self._scalable_values and not self._is_in_formula(node, index)

    def _is_activation_scale(self, node: ir.Node, index: int) -> bool:
        """Return True if input `index` scales an activation or a skip connection, even one from the model's input."""
        if not _is_scaling(node, index):
            return False
        addition = find_only_use(node.outputs[0], "Add")
        return any(get_other_operand(*use) in self._scalable_values for use in ((node, index), addition) if use)

    @cached_property
    def _scalable_values(self) -> set[ir.Value]:
        """The activations, and the results of layers that have only vectors."""
        vectors = [weight for weight in self._weights if count_non_unit_dims(weight) == 1]
        layers = [vector for vector in vectors if self.classify(vector) is None]
        return find_active_values(self._program.main_block, [*self._matrices, *layers], self._program.facts.infos)

    def _is_sqrt_of_last_dim(self, value: ir.Value, factor: float | None) -> bool:
        """Return True if `factor` is the square root of the last dim of `value`, or its reciprocal."""
        shape = self._program.facts.infos[value].shape or ()
        powers = (size**power for size in shape[-1:] if isinstance(size, int) and size > 1 for power in (0.5, -0.5))
        return factor is not None and any(math.isclose(factor, power, rel_tol=1e-3) for power in powers)

    def _is_in_formula(self, node: ir.Node, index: int) -> bool:
        """Return True for a scale of attention scores, or a coefficient of an activation function."""
        producer, result = find_source(get_other_operand(node, index)).producer(), node.outputs[0]
        neighbors = [consumer for consumer, _ in find_uses(result)]
        if producer and not _is_attention_output(producer):
            neighbors.append(producer)
        if any(map(self._is_activation_product, neighbors)):
            return True
        return self._find_formula_input(result) in self._gated_values

    def _is_activation_product(self, node: ir.Node) -> bool:
        operands = [find_source(value) for value in node.inputs[:2] if value]
        is_attention = get_traits(node).attention
        return is_attention or (is_product(self._program, node) and not any(map(ir.Value.is_initializer, operands)))

    @cached_property
    def _gated_values(self) -> set[ir.Value]:
        """The inputs of activation functions such as GELU, which multiply two functions of one value."""
        products = (node for node in self._program.facts.ops if node.op_type == "Mul")
        pairs = ([self._find_formula_input(value) for value in node.inputs if value] for node in products)
        return {first for first, second in pairs if first is second}

    def _trace_formula_input(self, value: ir.Value) -> ir.Value:
        """Return the earliest value of which `value` is an elementwise function with scalar coefficients."""
        node, infos = value.producer(), self._program.facts.infos
        if node is None or node.op_type not in _FORMULA_OPS:
            return value
        operands = [x for x in node.inputs if x and any(size != 1 for size in infos[x].shape or ())]
        if node.op_type == "Add" and len(operands) > 1 and any(map(self._has_product_producer, operands)):
            return value  # a residual connection; this also bounds the depth of the recursion
        inputs = {self._find_formula_input(operand) for operand in operands}
        return inputs.pop() if len(inputs) == 1 else value

    def _has_product_producer(self, value: ir.Value) -> bool:
        return (node := value.producer()) is not None and is_product(self._program, node)


def _is_scaling(node: ir.Node, index: int) -> bool:
    return node.op_type == "Mul" or (node.op_type, index) == ("Div", 1)


def _resolve_gate(node: ir.Node, index: int) -> list[Use]:
    """Return the uses of the result if `node` bounds input `index` or computes `1 ± gate`, and else the use itself."""
    is_gate_function = node.op_type in _BOUNDING_OPS and index == 0
    if node.op_type == "Add" or (node.op_type, index) == ("Sub", 1):
        is_one = [bool(value and value.is_initializer() and get_fill_value(value) == 1) for value in node.inputs]
        is_gate_function = is_one[1 - index] and not (node.op_type == "Add" and is_one[index])
    if not is_gate_function:
        return [(node, index)]
    return [final for use in find_uses(node.outputs[0]) for final in _resolve_gate(*use)]


def _is_attention_output(node: ir.Node) -> bool:
    """Return True if the result of `node` is the output of an attention, and not its scores."""
    producers = (find_source(value).producer() for value in node.inputs if value)
    follows_softmax = any(producer and producer.op_type in ("Softmax", "Dropout") for producer in producers)
    return get_traits(node).attention or follows_softmax


def _is_identity(weight: ir.Value) -> bool:
    """Return True if the ones of the binary `weight` are the diagonal of a matrix, or a convolution's Dirac kernel."""
    array = get_tensor(weight).numpy()
    rows, columns, *_ = np.nonzero(array) if array.ndim != 3 or len(array) > 1 else np.nonzero(array[0])
    return np.array_equal(rows, np.arange(len(rows))) and np.array_equal(rows, columns)


def _is_initial_state(node: ir.Node, index: int) -> bool:
    if node.op_type in RECURRENT_OPS:
        return index in (5, 6)
    return is_loop(node) or (node.op_type.startswith("Scatter") and index == 0)


def _is_standardization(node: ir.Node, index: int) -> bool:
    """Return True for either vector of `(x - mean) / deviation`."""
    subtraction = node if node.op_type == "Sub" else get_other_operand(node, index).producer()
    if subtraction is None or subtraction.op_type != "Sub":
        return False
    division = find_only_use(subtraction.outputs[0], "Div")
    if division is None or node not in (subtraction, division[0]):
        return False
    mean = find_source(get_other_operand(subtraction, 0))
    return mean.is_initializer() and count_non_unit_dims(mean) == 1


def _is_dequantization_scale(node: ir.Node, index: int) -> bool:
    """Return True if `node` multiplies input `index` by quantized values, or by the scale of quantized activations."""
    if get_traits(node).primitive is not Primitive.MULTIPLY:
        return False
    other = find_source(get_other_operand(node, index))
    if producer := other.producer():
        return get_traits(producer).quantization_role in _QUANTIZED_PRODUCERS
    return other.is_initializer() and other.dtype in _QUANTIZED_TYPES


def _find_sine_tables(weights: Iterator[ir.Value]) -> Iterator[ir.Value]:
    """Yield the tables in which each row holds sines and their cosines, and the pairs of sine and cosine tables."""

    def is_uniform(numbers: Array) -> bool:
        return bool(np.ptp(numbers) < _SINE_TOLERANCE * numbers.mean())

    by_shape = defaultdict(list)
    for weight in weights:
        sample = sample_rows(weight)
        starts_at_angle_zero = len(np.unique(sample[0])) <= 2 and np.isfinite(sample).all() and np.ptp(sample[1:]) > 0
        if starts_at_angle_zero:
            by_shape[sample.shape].append((weight, squares := np.square(sample)))
            yield from [weight] if is_uniform(squares.sum(1)) else []
    for tables in by_shape.values():
        for (first, first_squares), (second, second_squares) in combinations(tables, 2):
            yield from (first, second) if is_uniform(first_squares + second_squares) else ()
