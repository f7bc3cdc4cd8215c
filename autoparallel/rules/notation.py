"""The einsum-like notation of SPMD rules, such as `*b m k, *b k n -> *b m n`.

An operand is a list of dims. A dim is a factor name, `_` for a dim that is never split, or `(a b)` for a product of
factors. `*b` matches all remaining dims, right-aligned, and `*_` matches them as unsplit dims. Without a starred token,
an input of lower rank lacks the leading dims. `-` marks an input that no rank reads, such as a shape that the dist op
recomputes.

An input dim of size 1 broadcasts. A factor is not split if its sizes are not known to be equal. Neither is a factor
that appears only in the inputs or only in the outputs, unless a keyword of `signature` lists it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.rules.factors import FactorKind, Operand, RuleFactor, Signature
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import exact_quotient, product

_DIM_PATTERN = r"\(\s*\w+(?:\s+\w+)*\s*\)|\*?\w+"
type FactorNames = list[tuple[str, ...]]
type _Operands = list[FactorNames | None]


class _DimUse(NamedTuple):
    """One dim of one operand."""

    factors: tuple[str, ...]
    size: Size
    is_input: bool

    @property
    def may_broadcast(self) -> bool:
        return self.is_input and self.size == 1


def format_dims(rank: int, overrides: Mapping[int, str] | None = None) -> str:
    """Return the notation `d0 d1 ...` for `rank` dims. `overrides` replaces the notation of some axes."""
    return " ".join((overrides or {}).get(axis, f"d{axis}") for axis in range(rank))


def repeat_notation(operands: Sequence[object], text: str) -> str:
    """Return `text` once per element of `operands`, separated by commas."""
    return ", ".join([text] * len(operands))


def signature(
    op: Op,
    text: str,
    *,
    sizes: Mapping[str, Size] | None = None,
    whole: str = "",
    reduces: str = "",
    exchanges: str = "",
    creates: str = "",
    contiguous: str = "",
    loose: str = "",
    dispatches: str = "",
    takes_empty: str = "",
    reduction: str = "sum",
    linear: Iterable[Iterable[int]] | None = None,
    addends: Iterable[int] = (),
    moves: bool = False,
    flops: Size = 0,
    rounds: int = 1,
    width: Size = 1,
) -> Signature:
    """Parse the rule notation `text` and bind it to the shapes of `op`.

    The keywords of type `str`, except `reduction`, are space-separated lists of factor names.

    Args:
        op: The op that the rule received.
        text: The notation, such as `"*b m k, *b k n -> *b m n"`.
        sizes: The sizes of factors that the operand shapes do not determine.
        whole: Factors that are never split.
        reduces: Factors that no output has. Splitting one gives partial outputs.
        exchanges: Factors whose split makes the dist op communicate.
        creates: Factors that no input has, and of which the dist op can produce any shard.
        contiguous: Factors of which each rank must hold one contiguous range.
        loose: Factors whose size differs between operands. Each operand is split contiguously.
        dispatches: Reduced factors whose mesh axes may also split a pass-through factor.
        takes_empty: Factors for which the kernel must also run on an empty shard.
        reduction: How partial outputs are combined: `"sum"`, `"max"`, `"min"` or `"prod"`.
        linear: Groups of input indices. If all inputs of a group are partial, so are the outputs. The default is
            `[[0]]` if `moves` is set, and no groups otherwise.
        addends: Indices of inputs, such as a bias, that must be added only once.
        moves: Whether the op only moves the data of its first input, and so preserves any partial value.
        flops: The number of operations per combination of the named factors.
        rounds: The number of collectives that a split of an exchanged factor needs.
        width: The number of entries along an exchanged factor that each collective sends.

    Returns:
        The signature, which the rule should return.

    Raises:
        InputError: If `text` is malformed, or a factor's size is neither in `sizes` nor determined by the shapes.
        Unknown: If `text` does not fit the operands of `op`. The op then runs replicated.
    """
    if text.count("->") != 1:
        raise InputError(f"The rule notation must contain exactly one '->', got {text!r}.")
    counter = count()
    sides = zip(text.split("->"), (op.inputs, op.outputs), ("input", "output"))
    inputs, outputs = (_parse_operands(*side, counter) for side in sides)
    infos = op.inputs + op.outputs
    factor_sizes, mismatched = _solve_factor_sizes(inputs + outputs, infos, len(inputs), sizes or {}, loose)
    _detach_broadcast_dims(inputs, op.inputs, factor_sizes, loose, counter)

    input_counts, output_counts = (_count_operands_by_factor(side) for side in (inputs, outputs))
    diagonals = {name for operand in inputs + outputs for name, count in _count_factors(operand).items() if count > 1}
    output_count = sum(operand is not None for operand in outputs)
    present_addends = tuple(index for index in addends if op.has(index))
    is_reducible = all(_is_reducible(info) for info in op.outputs if info)

    def build_factor(name: str) -> RuleFactor:
        is_inconsistent = name in mismatched or name in diagonals
        if name[0] == "_" or is_inconsistent or _is_listed(name, whole) or factor_sizes[name] == 0:
            kind = FactorKind.REPLICATED
        elif _is_listed(name, exchanges):
            kind = FactorKind.EXCHANGED
        elif output_counts[name]:
            kind = FactorKind.PASS_THROUGH if input_counts[name] or _is_listed(name, creates) else FactorKind.REPLICATED
        else:
            kind = FactorKind.REDUCED if _is_listed(name, reduces) and is_reducible else FactorKind.REPLICATED
        # A rank skips the op if its shard is empty. Forbid empty shards where skipping would lose data.
        needs_nonempty = False
        if kind == FactorKind.PASS_THROUGH:
            needs_nonempty = output_counts[name] < output_count  # an output without the factor is needed in full
        elif kind == FactorKind.REDUCED:
            needs_nonempty = bool(present_addends or op.introduces_symbols)  # an addend or an output size is needed
        is_contiguous, is_loose, is_dispatched = (_is_listed(name, names) for names in (contiguous, loose, dispatches))
        size, may_be_empty = factor_sizes[name], _is_listed(name, takes_empty)
        needs_nonempty = needs_nonempty and not may_be_empty
        return RuleFactor(name, size, kind, is_contiguous, is_loose, needs_nonempty, may_be_empty, is_dispatched)

    if linear is None:
        linear = [[0]] if moves else []
    factor_indices = {name: index for index, name in enumerate(factor_sizes)}
    tensors = tuple(
        Operand(info.shape or (), tuple(tuple(factor_indices[name] for name in dim) for dim in operand), info.itemsize)
        if operand is not None and info
        else None
        for operand, info in zip(inputs + outputs, infos)
    )
    return Signature(
        factors=tuple(map(build_factor, factor_sizes)),
        inputs=tensors[: len(inputs)],
        outputs=tensors[len(inputs) :],
        reduction=reduction,
        linear=tuple(map(tuple, linear)) if is_reducible else (),
        addends=present_addends,
        moves=moves,
        flops=flops and flops * product(size for name, size in factor_sizes.items() if name[0] != "_"),
        rounds=rounds,
        width=width,
    )


def _count_factors(operand: FactorNames | None) -> Counter[str]:
    return Counter(name for dim in operand or () for name in dim)


def _count_operands_by_factor(operands: _Operands) -> Counter[str]:
    return Counter(name for operand in operands for name in _count_factors(operand))


def _detach_broadcast_dims(
    inputs: _Operands, infos: Sequence[TensorInfo | None], sizes: dict[str, Size], loose: str, counter: count[int]
) -> None:
    """Replace each broadcast input dim by a new factor of size 1, updating `inputs` and `sizes` in place."""
    for operand, info in zip(inputs, infos):
        if operand and info and info.shape:
            for axis, (dim, size) in enumerate(zip(operand, info.shape)):
                if size == 1 and product(sizes[name] for name in dim) != 1 and not _is_listed(dim[0], loose):
                    unit = f"_{next(counter)}"
                    operand[axis], sizes[unit] = (unit,), 1


def _is_listed(name: str, names: str) -> bool:
    """Return True if `name` is in the space-separated `names`, where `*b` matches b.0, b.1 and so on."""
    return not {name, "*" + name.partition(".")[0]}.isdisjoint(names.split())


def _is_reducible(info: TensorInfo) -> bool:
    """Return True if collectives can reduce values of this dtype."""
    dtype = info.dtype
    if dtype is None or dtype == ir.DataType.STRING:
        return False
    return dtype == ir.DataType.BOOL or dtype.bitwidth >= (8 if dtype.is_integer() else 16)


def _parse_operands(text: str, infos: Sequence[TensorInfo | None], side: str, counter: count[int]) -> _Operands:
    texts = [part.strip() for part in text.split(",")]
    operands: _Operands = []
    for index, info in enumerate(infos):
        if info is not None and index >= len(texts):
            raise Unknown(f"its rule does not support {side} {index}")
        if info is None or texts[index] == "-":
            operands.append(None)
        elif info.dtype == ir.DataType.STRING:
            raise Unknown("strings are not split")
        elif info.shape is None and texts[index] != "*_":
            raise Unknown(f"the shape of {side} {index} is not known")
        else:
            operands.append(_parse_operand(texts[index], len(info.shape or ()), side == "input", counter))
    return operands


def _parse_operand(text: str, rank: int, broadcasts: bool, counter: count[int]) -> FactorNames:
    """Return the factor names of each dim. `*b` expands to ..., b.1, b.0. Each `_` gets a unique name."""
    if re.sub(_DIM_PATTERN, "", text).strip() or text.count("*") > 1:
        raise InputError(f"Cannot parse the operand {text!r} in the rule notation.")
    tokens = re.findall(_DIM_PATTERN, text)
    extra_dims = rank - len(tokens)  # a starred token matches extra_dims + 1 dims
    for index, token in enumerate(tokens):
        if token[0] == "*" and extra_dims >= -1:
            suffixes = range(extra_dims, -1, -1)
            tokens[index : index + 1] = ["_" if token == "*_" else f"{token[1:]}.{i}" for i in suffixes]
            break
    else:
        if extra_dims > 0 or (extra_dims < 0 and ("*" in text or not broadcasts)):
            raise Unknown(f"an operand of rank {rank} does not match {text!r} in its rule")
        tokens = tokens[-extra_dims:]
    names = [token.strip("()").split() for token in tokens]
    return [tuple(f"_{next(counter)}" if name == "_" else name for name in dim) for dim in names]


def _solve_factor_sizes(
    operands: _Operands, infos: Sequence[TensorInfo | None], input_count: int, explicit: Mapping[str, Size], loose: str
) -> tuple[dict[str, Size], set[str]]:
    """Return the size of every factor, and the factors whose size is not known to be equal in all operands."""
    uses = [
        _DimUse(dim, size, index < input_count)
        for index, (operand, info) in enumerate(zip(operands, infos))
        if operand and info and info.shape
        for dim, size in zip(operand, info.shape)
    ]
    sizes: dict[str, Size] = dict(explicit)
    # A single-factor dim determines its factor's size. Outputs come first because they never broadcast.
    pending = sorted(uses, key=lambda use: (len(use.factors) > 1, use.may_broadcast, use.is_input))
    while pending:
        use = next((use for use in pending if sum(name not in sizes for name in use.factors) <= 1), None)
        if use is None:
            raise InputError(f"Cannot infer the sizes of the factors {pending[0].factors}. Pass `sizes` to signature.")
        pending.remove(use)
        dim, size, _ = use
        for name in (name for name in dim if name not in sizes):
            factor_size = exact_quotient(size, product(sizes[other] for other in dim if other != name))
            if factor_size is None:
                raise Unknown(f"a dim of size {size} is not known to be divisible into the factors {dim}")
            sizes[name] = factor_size
    unequal = (use for use in uses if product(sizes[name] for name in use.factors) != use.size)
    mismatched = {name for use in unequal if not use.may_broadcast for name in use.factors}
    return sizes, {name for name in mismatched if not _is_listed(name, loose)}
