"""Conditions that shape functions rely on and that input sizes can violate. They are checked at run time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, permutations, zip_longest
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.ir.op import Op, TensorInfo, Unknown, collect_symbols
from autoparallel.ir.registry import OpRegistry
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import broadcast_sizes, get_symbols, get_unsliced_size, is_at_most, minimum


class Assumption(NamedTuple):
    """The condition `lesser <= greater`, on which an inferred shape depends.

    Attributes:
        lesser: An integer or a symbolic size.
        greater: An integer or a symbolic size.
        text: The end of the error message "The plan assumes ...". `{op}` is replaced by the node's type and name.
    """

    lesser: Size
    greater: Size
    text: str

    @property
    def is_proved(self) -> bool:
        """True if the condition holds for all sizes, so that it needs no run-time check."""
        return is_at_most(self.lesser, self.greater)


def equal(a: Size, b: Size, text: str) -> Iterator[Assumption]:
    """Yield the two assumptions that together state that the sizes `a` and `b` are equal, each with `text`."""
    yield Assumption(a, b, text)
    yield Assumption(b, a, text)


def assume_broadcastable(shapes: Iterable[Shape]) -> Iterator[Assumption]:
    """Yield the assumption of `broadcast_shapes` that a slice `x[:n]` has n entries or one.

    It is violated if `x` is empty and n is 1, because the broadcast result is then empty.
    """
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        for pair in zip(accumulate(column, broadcast_sizes), column[1:]):
            for size, count in permutations(pair):
                if not isinstance(count, int) and (full_size := get_unsliced_size(size, count)) is not None:
                    yield Assumption(minimum(count, 1), full_size, "that no operand of {op} is a slice of an empty dim")


type AssumptionFunction = Callable[[Op], Iterable[Assumption]]
_ASSUMPTIONS = OpRegistry[AssumptionFunction]("assumption function")


def assumes(*op_types: str, domain: str = "") -> Callable[[AssumptionFunction], AssumptionFunction]:
    """Return a decorator that registers the assumptions of an op's shape function.

    The decorated function takes an `Op` and yields the `Assumption`s under which the shapes in `op.outputs` equal ONNX
    Runtime's. It need not exclude sizes at which both the unsplit op and the ranks fail.

    Args:
        *op_types: The op types that the function applies to.
        domain: Their ONNX domain.
    """

    return _ASSUMPTIONS.make_decorator(domain, op_types)


def get_unproved_assumptions(op: Op) -> tuple[Assumption, ...]:
    """Return the assumptions of `op` that need a run-time check, except those on sizes that `op` itself produces."""
    if function := _ASSUMPTIONS.get(op.domain, op.type):
        known = collect_symbols(op.inputs)
        with suppress(Unknown):
            unproved = (assumption for assumption in function(op) if not assumption.is_proved)
            return tuple(bound for bound in unproved if get_symbols(bound.lesser - bound.greater) <= known)
    return ()


def assume_no_int32_overflow(info: TensorInfo) -> Iterator[Assumption]:
    """Yield the assumptions that the contents of `info` fit in int32. Inference computes with unbounded integers."""
    text = "that the int32 arithmetic that computes the size operands of {op} does not overflow"
    for element in info.contents or () if info.dtype == ir.DataType.INT32 else ():
        bounds = Assumption(-(2**31), element, text), Assumption(element, 2**31 - 1, text)
        yield from (bound for bound in bounds if not bound.is_proved)
