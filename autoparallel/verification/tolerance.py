"""Derives the tolerance of an output, and its reason, from the ops upstream of it."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.ir import Block
from autoparallel.rules.traits import Primitive, get_traits


@dataclass(frozen=True, order=True)
class Tolerance:
    value: float  # relative to the output's scale
    reason: str


DEFAULT = Tolerance(1e-4, "a split sums in another order")
FLOAT16 = Tolerance(1e-2, "float16 rounds to 1e-3, and a split rounds at other places")
BFLOAT16 = Tolerance(5e-2, "bfloat16 rounds to 8e-3, and a split rounds partial sums that the unsplit model does not")
QUANTIZATION_NOISE = 5e-2
"""Not a tolerance. With quantized activations, noise of 1e-7 has been observed to move outputs by 1 to 3%."""

_HALF_TOLERANCES: dict[ir.DataType | None, Tolerance] = {ir.DataType.FLOAT16: FLOAT16, ir.DataType.BFLOAT16: BFLOAT16}


@dataclass(frozen=True)
class ErrorBound:
    """The sources of error among the ops that compute a value."""

    tolerance: Tolerance = DEFAULT
    may_be_random: bool = False  # the inputs may still disable the randomness
    is_quantized: bool = False  # activations are quantized, so a last-bit change can flip a rounding


def compute_common_bound(nodes: Iterable[ir.Node], inherited: Iterable[ErrorBound] = ()) -> ErrorBound:
    """Return the bound that covers all `nodes`, and the `inherited` bounds of their inputs."""
    bounds = {ErrorBound(), *inherited, *map(_compute_node_bound, nodes)}
    may_be_random = any(bound.may_be_random for bound in bounds)
    is_quantized = any(bound.is_quantized for bound in bounds)
    return ErrorBound(max(bound.tolerance for bound in bounds), may_be_random, is_quantized)


def compute_output_bounds(graph: ir.Graph) -> dict[str, ErrorBound]:
    """Return the error bound of each output of a sorted `graph`. An If, Loop or Scan counts as one op."""
    bounds: dict[ir.Value | None, ErrorBound] = {}
    for node in graph:
        nodes = Block(graph).get_nested_nodes(node)
        inherited = [bounds[value] for inner in nodes for value in inner.inputs if value in bounds]
        bounds |= dict.fromkeys(node.outputs, compute_common_bound(nodes, inherited))
    return {str(output.name): bounds.get(output, ErrorBound()) for output in graph.outputs}


def _compute_node_bound(node: ir.Node) -> ErrorBound:
    traits = get_traits(node)
    switch = traits.random_switch
    is_switched_off = switch is not None and not any(node.inputs[switch : switch + 1])
    quantizes = traits.rounds_activations is not None and traits.rounds_activations(node)
    return ErrorBound(_get_tolerance(node), traits.random and not is_switched_off, quantizes)


def _get_tolerance(node: ir.Node) -> Tolerance:
    traits, operands = get_traits(node), [value for value in node.inputs if value is not None]
    if traits.primitive is Primitive.CAST:  # a weight that is only stored in half precision adds no noise
        rounds = not operands[0].is_initializer()
        return _HALF_TOLERANCES.get(ir.DataType(node.attributes["to"].as_int()), DEFAULT) if rounds else DEFAULT
    return max((_HALF_TOLERANCES.get(value.dtype, DEFAULT) for value in operands), default=DEFAULT)
