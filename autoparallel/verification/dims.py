"""Proposes assignments of size expressions to the dynamic dims of a model's inputs, the most likely first.

Declared names are unreliable: `total_sequence_length` is the sum of two other dims, `kv_cache_dim` has one valid
size, and `past_sequence_length + 1` may be wrong. So the graph suggests assignments, and running the model tests them.
"""

import ast
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from autoparallel.errors import InputError, suggest_name
from autoparallel.verification.roles import InputInfo, InputRole


@dataclass(frozen=True)
class CaseSizes:
    """The sizes that vary between cases."""

    batch: int
    length: int
    past: int


@dataclass(frozen=True)
class DimExpression:
    """The size of a dim: `constant` plus the named `fields` of `CaseSizes`."""

    fields: tuple[str, ...] = ()
    constant: int = 0

    def evaluate(self, sizes: CaseSizes) -> int:
        return self.constant + sum(int(getattr(sizes, field)) for field in self.fields)


BATCH, LENGTH, PAST = DimExpression(("batch",)), DimExpression(("length",)), DimExpression(("past",))

# A dim that an assignment omits has a name that is an expression of other dims, and is evaluated as such.
type DimAssignment = dict[str, DimExpression]

_COMMON_SIZES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 224, 256, 384, 512)
_MAX_GUESS = 4096
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


def resolve_dim(dim: int | str, assignment: DimAssignment, sizes: CaseSizes) -> int:
    if isinstance(dim, int):
        return dim
    if dim in assignment:
        return assignment[dim].evaluate(sizes)
    return max(0, _evaluate(dim, {name: expression.evaluate(sizes) for name, expression in assignment.items()}) or 0)


def apply_fixed_dims(inputs: list[InputInfo], sizes: CaseSizes, fixed_dims: Mapping[str, int]) -> CaseSizes:
    """Return `sizes` updated from the user's `fixed_dims`, so that dependent dims such as the total length follow."""
    default = _infer_assignment(inputs)
    for name, size in fixed_dims.items():
        if name not in (names := _list_dynamic_dims(inputs)):
            raise InputError(f"No input has a dynamic dim '{name}'. {suggest_name(name, names)}")
        if default.get(name) in (BATCH, LENGTH, PAST):
            sizes = replace(sizes, **{default[name].fields[0]: size})
    return sizes


def propose_assignments(
    inputs: list[InputInfo], guesses: Iterable[int], fixed_dims: Mapping[str, int], start: DimAssignment | None = None
) -> Iterator[DimAssignment]:
    """Yield `start` or the most likely assignment, and then variants that change all lengths, one dim, or two dims."""
    fixed = {name: DimExpression(constant=size) for name, size in fixed_dims.items()}
    default = start or _infer_assignment(inputs) | fixed
    names = [name for name in _list_dynamic_dims(inputs) if name not in fixed_dims]
    lengths = [name for name in names if default.get(name, BATCH).fields == LENGTH.fields]
    constants = {*_COMMON_SIZES, *guesses}
    expressions = [LENGTH, _get_total_length(inputs), DimExpression(("length",), 32), BATCH, PAST]
    expressions += [DimExpression(constant=size) for size in sorted(constants) if 0 < size <= _MAX_GUESS]
    yield default
    for expression in expressions:
        yield default | dict.fromkeys(lengths, expression)
        yield from (default | {name: expression} for name in names)
    for pair in itertools.product(expressions, repeat=2):
        yield from (default | dict(zip(changed, pair)) for changed in itertools.combinations(names, 2))


def _list_dynamic_dims(inputs: list[InputInfo]) -> list[str]:
    """Return the dynamic dims. Those of token ids come first, because the other lengths are relative to theirs."""
    ordered = sorted(inputs, key=lambda info: info.role != InputRole.INDEX)
    return list(dict.fromkeys(dim for info in ordered for dim in info.dims if isinstance(dim, str)))


def _infer_assignment(inputs: list[InputInfo]) -> DimAssignment:
    names = _list_dynamic_dims(inputs)
    occurrences: dict[str, list[tuple[InputInfo, int]]] = {}
    for name in names:
        occurrences[name] = [(info, axis) for info in inputs for axis, dim in enumerate(info.dims) if dim == name]
    cache_axes = {(info.name, info.cache_axis) for info in inputs if info.role == InputRole.DATA}
    caches = {name for name in names if all((info.name, axis) in cache_axes for info, axis in occurrences[name])}
    extra = itertools.count(0, 2)  # independent lengths get different sizes, to detect a partition that confuses them
    assignment = {}
    for name in names:
        if _evaluate(name, {other: 2 for other in names if other != name}) is not None:
            continue
        if fixed := [info.fixed_sizes[axis] for info, axis in occurrences[name] if axis in info.fixed_sizes]:
            assignment[name] = DimExpression(constant=fixed[0])
        elif any(axis == 0 for _, axis in occurrences[name]):
            assignment[name] = BATCH
        elif name in caches:
            assignment[name] = PAST
        elif caches and all(info.role == InputRole.MASK for info, _ in occurrences[name]):
            assignment[name] = _get_total_length(inputs)
        else:
            assignment[name] = replace(LENGTH, constant=next(extra))
    return assignment


def _get_total_length(inputs: list[InputInfo]) -> DimExpression:
    """Return the expression for the cached tokens plus the new tokens, whose count may be static."""
    new_tokens = next((info.dims[-1] for info in inputs if info.role == InputRole.INDEX and len(info.dims) > 1), None)
    return DimExpression(("past",), new_tokens) if isinstance(new_tokens, int) else DimExpression(("past", "length"))


def _evaluate(text: str, sizes: Mapping[str, int]) -> int | None:
    """Return the value of `text` as arithmetic on the dims in `sizes`, or None if it is anything else."""

    def evaluate_node(node: ast.expr) -> int:
        match node:
            case ast.Name(name):
                return sizes[name]
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, operation, right):
                return _OPERATORS[type(operation)](evaluate_node(left), evaluate_node(right))
        raise SyntaxError(text)

    try:
        return evaluate_node(ast.parse(text, mode="eval").body)
    except SyntaxError, KeyError, ZeroDivisionError:
        return None
