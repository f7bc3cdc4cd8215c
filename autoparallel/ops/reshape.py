"""Ops that change a tensor's shape and preserve the order of its elements.

Each is lowered with its own local target shape, even if the source model shares the shape input between nodes.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates
from autoparallel.ir import UNKNOWN_SIZE, Op, Unknown
from autoparallel.ir.inference import get_flat_contents, make_unknown_shape, register_contents, register_shapes
from autoparallel.ir.inference.assumptions import Assumption, assumes, equal
from autoparallel.ir.op import normalize_axis
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import (
    exact_quotient,
    find_common_divisor,
    get_symbols,
    is_at_most,
    maximum,
    minimum,
    product,
    quotient,
    substitute,
    with_size,
)

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

register_contents(*_RESHAPES)(get_flat_contents)

declare_traits("Reshape", view=True, takes_shape=True, moved_operands=[0])

declare_traits("Flatten", "Squeeze", "Unsqueeze", view=True, moved_operands=[0])


@register_shapes("Reshape")
def infer_reshape_shapes(op: Op) -> list[Shape]:
    target = op.input(1).contents
    if target is None:
        return [make_unknown_shape(op, 1)]
    source = op.input(0).shape
    if not op.attributes.get("allowzero"):
        target = tuple((source[i] if source else UNKNOWN_SIZE) if size == 0 else size for i, size in enumerate(target))
    if -1 in target:
        others = product(size for size in target if size != -1)
        inferred = UNKNOWN_SIZE if source is None else quotient(product(source), others)
        return [with_size(target, target.index(-1), inferred)]
    # At run time S - 1 may be -1 (infer this dim), and N may be 0 (copy this dim). In both cases the
    # other dims determine the size.
    maybe_inferred = [axis for axis, size in enumerate(target) if not is_at_most(0, size)]
    dynamic = [axis for axis, size in enumerate(target) if not isinstance(size, int)]
    if len(dynamic) == 1 and source is not None and all(isinstance(size, int) and size for size in source):
        maybe_inferred = dynamic
    if source is not None and len(maybe_inferred) == 1:
        remaining = exact_quotient(product(source), product(with_size(target, maybe_inferred[0], 1)))
        return [with_size(target, maybe_inferred[0], UNKNOWN_SIZE if remaining is None else remaining)]
    return [tuple(size if is_at_most(0, size) else UNKNOWN_SIZE for size in target)]


@assumes("Reshape")
def get_reshape_assumptions(op: Op) -> Iterator[Assumption]:
    """A target entry of 0 copies the input's dim, which changes nothing only if that dim is 0 too."""
    source, zero_copies_dim = op.input(0).shape, not op.attributes.get("allowzero")
    for axis, (entry, size) in enumerate(zip(op.contents(1), op.result_shape())):
        if isinstance(entry, int) or entry != size:
            continue
        copied = 1 if source is None else source[axis] if axis < len(source) else 0  # 0 fails past the input's rank
        if zero_copies_dim and not _is_zero_whenever(copied, entry):
            yield Assumption(minimum(copied, 1), entry, f"that entry {axis} of the target shape of {{op}} is not 0")
        yield Assumption(0, entry, f"that entry {axis} of the target shape of {{op}} is not negative")
    yield from _get_element_count_assumptions(op)


def _get_element_count_assumptions(op: Op) -> Iterator[Assumption]:
    """If the kernel may receive -1 for an entry, it accepts a target shape with a different element count."""
    source, target, result = op.input(0).shape, op.contents(1), op.result_shape()
    if source is None or -1 in target:
        return
    computed = [axis for axis, size in enumerate(result) if not isinstance(size, int) and source[axis:][:1] != (size,)]
    if len(computed) == 1:  # ONNX Runtime's optimizer replaces that entry with -1
        yield from equal(product(source), product(result), "that the target shape of {op} fits its operand")
    for axis, (entry, size) in enumerate(zip(target, result)):
        if not isinstance(entry, int) and entry != size:  # it was inferred from the others, as a -1 would be
            others = product(with_size(result, axis, 1))
            if not is_at_most(1, others):
                differs = minimum(maximum(entry - size, size - entry), 1)
                text = f"that entry {axis} of the target shape of {{op}} fits its operand"
                yield Assumption(differs, others, text)


def _is_zero_whenever(size: Size, other: Size) -> bool:
    if size == 0 or exact_quotient(size, other) is not None:
        return True
    return str(other) in get_symbols(other) and substitute(size, {str(other): 0}) == 0


@register_shapes("Flatten")
def infer_flatten_shapes(op: Op) -> list[Shape]:
    axis = op.attributes.get("axis", 1)
    return [(product(op.shape()[:axis]), product(op.shape()[axis:]))]


@register_shapes("Squeeze")
def infer_squeeze_shapes(op: Op) -> list[Shape]:
    axes = op.ints(1, "axes")
    if not axes:
        if not all(isinstance(size, int) for size in op.shape()):
            raise Unknown("it has no axes, and any dynamic dim may be 1 at run time")
        return [tuple(size for size in op.shape() if size != 1)]
    dropped = {normalize_axis(axis, op.rank()) for axis in axes}
    return [tuple(size for axis, size in enumerate(op.shape()) if axis not in dropped)]


@register_spmd_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", attributes="allowzero axis axes")
def build_reshape_rule(op: Op) -> Signature:
    if op.introduces_symbols or (op.has(1) and op.input(1).contents is None):
        raise Unknown("its target shape is not known")
    source, target, sizes = _factorize_shapes(op.shape(), op.result_shape())
    return signature(op, f"{source}, - -> {target}", sizes=sizes, moves=True)


def _factorize_shapes(source: Shape, target: Shape) -> tuple[str, str, dict[str, Size]]:
    """Return the notation for both shapes, and the sizes of their common factors.

    Common divisors are taken from the left, then from the right. The remainder between them is not split.
    """
    remainders = list(source), list(target)
    names: list[list[tuple[list[str], list[str]]]] = [[([], []) for _ in shape] for shape in (source, target)]
    sizes: dict[str, Size] = {}
    for end, direction in enumerate((1, -1)) if 0 not in source + target else ():
        for positions, size in _extract_common_factors(*remainders, direction):
            sizes[name := f"f{len(sizes)}"] = size
            for side, position in zip(names, positions):
                side[position][end].append(name)

    def format_side(side: int) -> str:
        dims = zip(names[side], remainders[side])
        factors = (left + ["_"] * (rest != 1 or not left + right) + right[::-1] for (left, right), rest in dims)
        return " ".join(f"({' '.join(dim)})" for dim in factors)

    return format_side(0), format_side(1), sizes


def _extract_common_factors(
    source: list[Size], target: list[Size], direction: int
) -> Iterator[tuple[tuple[int, int], Size]]:
    """Divide common factors out of both shapes in place, from one end. Yield the two axes and the size of each."""
    while True:
        i, j = (next((k for k in range(len(sizes))[::direction] if sizes[k] != 1), None) for sizes in (source, target))
        if i is None or j is None or (size := find_common_divisor(source[i], target[j])) == 1:
            return
        source[i], target[j] = exact_quotient(source[i], size) or 1, exact_quotient(target[j], size) or 1
        yield (i, j), size


@register_dist_op("Reshape")
def lower_reshape(context: DistOpContext) -> Sequence[ir.Value]:
    target = context.op.contents(1)
    inferred = target.index(-1) if -1 in target else None
    return [context.build.reshape(context.input(), context.shape(), context.result_shape(), inferred)]


@register_dist_op("Unsqueeze")
def lower_unsqueeze(context: DistOpContext) -> Sequence[ir.Value]:
    return [context.build.unsqueeze(context.input(), context.op.ints(1, "axes") or ())]


@register_dist_op("Squeeze")
def lower_squeeze(context: DistOpContext) -> Sequence[ir.Value]:
    # Without explicit axes, Squeeze would also remove a dim whose local size is 1.
    axes = context.op.ints(1, "axes") or [axis for axis, size in enumerate(context.op.shape()) if size == 1]
    return [context.build.squeeze(context.input(), axes)]


@differentiates(*_RESHAPES)
def differentiate_reshape(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy.reshape_as(call.input())]
