"""Queries on a weight's consumers and elements, used to classify weights that have no exporter metadata."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff.registry import FROZEN_OPERANDS
from autoparallel.ir import Program
from autoparallel.ir.op import DATA_MISSING
from autoparallel.rules import get_signature
from autoparallel.rules.traits import Primitive, get_traits
from autoparallel.sharding import Array

type Use = tuple[ir.Node, int]
"""A consumer, and the index of the input."""

RECURRENT_OPS = ("RNN", "GRU", "LSTM")
_SAMPLE_SIZE = 1 << 16  # elements
_MASK_THRESHOLD = -1e4  # the least negative number that exporters add to a masked score
_FORWARDING = (Primitive.CAST, Primitive.BROADCAST, Primitive.TRANSPOSE)


def get_tensor(weight: ir.Value) -> ir.TensorProtocol:
    assert weight.const_value is not None
    return weight.const_value


def count_non_unit_dims(weight: ir.Value) -> int:
    """Return the number of dims whose size is not 1."""
    return sum(size != 1 for size in get_tensor(weight).shape.numpy())


def has_data(weight: ir.Value) -> bool:
    """Return False if the external data is absent, which `plan_only` allows."""
    tensor = get_tensor(weight)
    return not (isinstance(tensor, ir.LazyTensor) and DATA_MISSING in tensor.meta)


def sample_rows(weight: ir.Value) -> Array:
    """Return the first rows of `weight` as a float32 matrix."""
    tensor = get_tensor(weight)
    column_count = tensor.shape.numpy()[-1] if len(tensor.shape) else 1
    with np.errstate(over="ignore"):
        return tensor.numpy().reshape(-1, column_count)[: max(_SAMPLE_SIZE // column_count, 2)].astype(np.float32)


def get_fill_value(weight: ir.Value) -> float | None:
    """Return the value of all elements of `weight`, or None if they differ or are absent."""
    if not has_data(weight):
        return None
    elements = get_tensor(weight).numpy().reshape(-1)
    is_uniform = all((part == elements[0]).all() for part in (elements[:_SAMPLE_SIZE], elements))
    return float(elements[0]) if is_uniform else None


def is_binary(weight: ir.Value) -> bool:
    """Return True if the sampled rows hold both 0 and 1, and no other value."""
    if not has_data(weight):
        return False
    sample = sample_rows(weight)
    return bool(sample.min() == 0 and sample.max() == 1 and not (sample % 1).any())


def is_additive_mask(weight: ir.Value) -> bool:
    return has_data(weight) and bool(sample_rows(weight).min() <= _MASK_THRESHOLD)


def find_uses(value: ir.Value) -> list[Use]:
    """Return the uses of `value`, looking through the ops that only reshape, transpose, broadcast or cast it."""
    return [use for node, index in value.uses() for use in resolve_use(node, index)]


def resolve_use(node: ir.Node, index: int) -> Iterator[Use]:
    """Yield the uses that input `index` of `node` leads to, as `find_uses` defines them."""
    if index == 0 and _is_forwarding_op(node):
        yield from find_uses(node.outputs[0])
    elif node.op_type not in ("Shape", "Size", "CastLike"):
        yield node, index


def find_source(value: ir.Value) -> ir.Value:
    """Return the value that `value` is a reshaped, transposed, broadcast or cast form of."""
    while (node := value.producer()) and _is_forwarding_op(node) and node.inputs[0]:
        value = node.inputs[0]
    return value


def find_only_use(value: ir.Value, op_type: str) -> Use | None:
    """Return the use of `value` if it has exactly one, by an op of type `op_type`."""
    uses = find_uses(value)
    return uses[0] if len(uses) == 1 and uses[0][0].op_type == op_type else None


def get_other_operand(node: ir.Node, index: int) -> ir.Value:
    """Return the input of the binary op `node` that is not input `index`."""
    operand = node.inputs[1 - index]
    assert operand is not None
    return operand


def get_fixed_role(node: ir.Node, index: int) -> str | None:
    """Return the kind of constant that input `index` of `node` is registered as, or None if it may be a parameter."""
    return (FROZEN_OPERANDS.get(node.domain, node.op_type) or {}).get(index)


def is_product(program: Program, node: ir.Node) -> bool:
    """Return True for matrix products, convolutions and the ops that contain them."""
    return bool(get_signature(program.facts.ops[node]).flops)


def is_lookup(node: ir.Node, index: int) -> bool:
    return index == 0 and get_traits(node).primitive is Primitive.LOOKUP


def is_normalization(node: ir.Node) -> bool:
    return node.op_type.endswith(("Normalization", "GroupNorm"))


def _is_forwarding_op(node: ir.Node) -> bool:
    traits = get_traits(node)
    return traits.view or traits.primitive in _FORWARDING or node.op_type == "CastLike"
