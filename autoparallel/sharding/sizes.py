"""Sizes of dims: integers, or polynomials over symbols whose values are known only at run time.

A symbol is never negative. Two expressions compare equal only if they are equal for all values of their symbols.
The arithmetic functions are named as in NumPy and SymPy: `minimum`, `maximum`, `product`, `quotient`, `symbol`.
"""

import ast
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import NamedTuple

from autoparallel.errors import InputError

_MAX_PARSED_TERMS = 1000


class Atom(NamedTuple):
    """A variable of a polynomial: a symbol, or one of `FUNCTIONS` applied to `arguments`."""

    text: str
    function: str | None = None
    arguments: tuple[Size, ...] = ()


type Monomial = tuple[Atom, ...]


class Expr:
    """A non-constant polynomial in canonical form. Equality and hashing use its `text`."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], term[1] < 0, term[0])))
        self.text = " + ".join(map(_format_term, self.terms.items())).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __lt__(self, other: Size) -> bool:
        """Compare in an arbitrary but fixed order, for sorting. Use `is_at_most` to compare values."""
        return self.text < str(other)

    def __add__(self, other: Size) -> Size:
        return _make_polynomial([*self.terms.items(), *_get_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        pairs = itertools.product(self.terms.items(), _get_terms(other).items())
        return _make_polynomial((tuple(sorted(left + right)), a * b) for (left, a), (right, b) in pairs)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


type Size = int | Expr
type Shape = tuple[Size, ...]


def symbol(name: str) -> Expr:
    return Expr({(Atom(name),): 1})


CACHE_SIZE = 2**16
"""The maximum number of entries in each cache of this package. It bounds the memory of a long-running process."""


@lru_cache(CACHE_SIZE)
def get_symbols(size: Size) -> frozenset[str]:
    """Return the names of the symbols that `size` depends on."""
    names: set[str] = set()
    for monomial in _get_terms(size):
        for atom in monomial:
            names.update(*map(get_symbols, atom.arguments), () if atom.function else [atom.text])
    return frozenset(names)


def sum_sizes(sizes: Iterable[Size]) -> Size:
    """Return the sum of `sizes` in linear time. The built-in `sum` takes quadratic time on polynomials."""
    return _make_polynomial(term for size in sizes for term in _get_terms(size).items())


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """Return `a / b` if `b` provably divides `a`, and None otherwise."""
    if a == b:
        return 1
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    if isinstance(b, int):
        is_multiple = not any(coefficient % b for coefficient in _get_terms(a).values())
        return _make_polynomial((atoms, count // b) for atoms, count in _get_terms(a).items()) if is_multiple else None
    result: Size = 0
    divisor, scale = _get_leading_term(b)
    while a != 0:
        monomial, coefficient = _get_leading_term(a)
        if coefficient % scale or not Counter(divisor) <= Counter(monomial):
            return None
        term = _make_polynomial([(tuple((Counter(monomial) - Counter(divisor)).elements()), coefficient // scale)])
        result, a = result + term, a - term * b
    return result


def find_common_divisor(a: Size, b: Size) -> Size:
    """Return a size that divides both `a` and `b`. It is the greatest if both are integers or one divides the other."""
    for small, large in ((a, b), (b, a)):
        if exact_quotient(large, small) is not None:
            return small
    return math.gcd(*_get_terms(a).values(), *_get_terms(b).values())


@lru_cache(CACHE_SIZE)
def is_at_most(a: Size, b: Size) -> bool:
    """Return True if `a <= b` provably holds for all values of the symbols."""
    if all(c >= 0 and all(map(_is_nonnegative, monomial)) for monomial, c in _get_terms(b - a).items()):
        return True
    for function, quantifier in (("min", any), ("max", all)):
        if (bounds := _get_arguments(a, function)) and quantifier(is_at_most(bound, b) for bound in bounds):
            return True
    for function, quantifier in (("max", any), ("min", all)):
        if (bounds := _get_arguments(b, function)) and quantifier(is_at_most(a, bound) for bound in bounds):
            return True
    return False


def quotient(a: Size, b: Size) -> Size:
    """Return `a / b` rounded toward zero, as ONNX's Div does for integers."""
    if isinstance(a, int) and isinstance(b, int):
        return (abs(a) // abs(b) if b else 0) * (-1 if (a < 0) != (b < 0) else 1)
    exact = exact_quotient(a, b)
    return _make_call("div", a, b) if exact is None else exact


def minimum(a: Size, b: Size) -> Size:
    return a if is_at_most(a, b) else b if is_at_most(b, a) else _make_call("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    return b if is_at_most(a, b) else a if is_at_most(b, a) else _make_call("max", *sorted((a, b), key=str))


def get_suffix_length(size: Size, count: Size) -> Size:
    """Return the length of `x[-count:]`, where `size` is the length of `x`. A `count` of 0 selects all of `x`."""
    if count in (0, size):
        return size
    return minimum(size, count) if is_at_most(1, count) else _make_call("last", size, count)


def get_unsliced_size(size: Size, count: Size) -> Size | None:
    """Return the length of `x` if `size` is the length of `x[:count]`, `x[-count:]` or `x[:1]`, and None otherwise."""
    if count in (bounds := _get_arguments(size, "min")):
        return bounds[1 - bounds.index(count)]
    if 1 in bounds and not is_at_most(count, 1) and not isinstance(count, int):  # x[:1] broadcasts to any count
        return bounds[1 - bounds.index(1)]
    full_size, suffix_count = _get_arguments(size, "last") or (None, None)
    return full_size if suffix_count == count else None


def broadcast_sizes(a: Size, b: Size) -> Size:
    """Return the size that `a` and `b` broadcast to, assuming that they can and that neither slices an empty dim."""
    for size, other in ((a, b), (b, a)):
        is_sliced_to_other = other != 1 and get_unsliced_size(size, other) is not None
        if size in (1, other) or size in _get_arguments(other, "broadcast") or is_sliced_to_other:
            return other
    for size in (a, b):
        if isinstance(size, int):
            return size
    return _make_call("broadcast", *sorted((a, b), key=str))


FUNCTIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    "div": quotient,
    "min": minimum,
    "max": maximum,
    "last": get_suffix_length,
    "broadcast": broadcast_sizes,
}


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reduce(broadcast_sizes, column) for column in columns)[::-1]


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    """Return `shape` with the dim at `axis` replaced by `size`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Return `size` with each symbol that is a key of `values` replaced by its value."""
    if isinstance(size, int):
        return size

    def substitute_atom(atom: Atom) -> Size:
        if atom.function is None:
            return values[atom.text] if atom.text in values else symbol(atom.text)
        return FUNCTIONS[atom.function](*(substitute(argument, values) for argument in atom.arguments))

    return sum_sizes(product(map(substitute_atom, atoms)) * coefficient for atoms, coefficient in size.terms.items())


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """Return `size` as an integer. Raise InputError if it depends on a symbol that is not in `values`."""
    result = substitute(size, values)
    if isinstance(result, Expr):
        raise InputError(f"no size is known for {', '.join(sorted(get_symbols(result)))}")
    return result


def parse_size(text: str) -> Size:
    """Parse the text that `str(size)` produces. Raise InputError if `text` is not a size expression."""
    operators = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}

    def convert(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.Name(id=name):
                return symbol(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -convert(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in operators:
                a, b = convert(left), convert(right)
                if len(_get_terms(a)) * len(_get_terms(b)) > _MAX_PARSED_TERMS:
                    raise InputError(f"the size {text!r:.80} is too large once it is multiplied out")
                result: Size = operators[type(op)](a, b)
                return result
            case ast.Call(func=ast.Name(id=name), args=[left, right], keywords=[]) if name in FUNCTIONS:
                return FUNCTIONS[name](convert(left), convert(right))
        raise SyntaxError

    try:
        return convert(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise InputError(f"{text!r:.80} is not a size: write a number, a dim's name, or sums and products") from None


def _get_terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size}


def _make_polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    sums = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
    return Expr(sums) if any(sums) else sums.get((), 0)


def _get_leading_term(size: Size) -> tuple[Monomial, int]:
    return max(_get_terms(size).items(), key=lambda term: (len(term[0]), term[0]))


def _format_term(term: tuple[Monomial, int]) -> str:
    monomial, coefficient = term
    names = "*".join(atom.text for atom in monomial)
    return {1: names, -1: f"-{names}"}.get(coefficient, f"{coefficient}*{names}") if names else str(coefficient)


def _make_call(function: str, a: Size, b: Size) -> Expr:
    return Expr({(Atom(f"{function}({a}, {b})", function, (a, b)),): 1})


def _get_arguments(size: Size, function: str) -> tuple[Size, ...]:
    """Return the arguments of `size` if it is exactly one call of `function`, and () otherwise."""
    match list(_get_terms(size).items()):
        case [((atom,), 1)] if atom.function == function:
            return atom.arguments
    return ()


def _is_nonnegative(atom: Atom) -> bool:
    if atom.function in ("div", "min", "max"):
        signs = [is_at_most(0, argument) for argument in atom.arguments]
        return any(signs) if atom.function == "max" else all(signs)
    return True
