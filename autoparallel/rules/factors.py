"""Op signatures: the factors that an op's operands share, and how each factor may be split."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from autoparallel.ir import Op, TensorInfo
from autoparallel.sharding import ProcessMesh, Shape, Size
from autoparallel.sharding.roles import get_model_parallel_axes


class FactorKind(Enum):
    """The effect of splitting a factor."""

    PASS_THROUGH = "passes"  # each rank computes its shard of the outputs without communication
    REDUCED = "reduced"  # the outputs do not have the factor, and are partial
    EXCHANGED = "exchanged"  # the dist op communicates, and the outputs are complete
    REPLICATED = "whole"  # the factor is never split


class RuleFactor(NamedTuple):
    """One factor of a signature, with the constraints on its layout."""

    name: str
    size: Size
    kind: FactorKind
    contiguous: bool = False  # the dist op uses an offset, so each shard must be one contiguous range
    loose: bool = False  # the size differs between operands, and each operand is split contiguously
    needs_nonempty: bool = False  # empty shards are invalid, because no rank can skip the op
    takes_empty: bool = False  # the kernel also runs on an empty shard, so no rank skips the op
    dispatched: bool = False  # its mesh axes may also split a pass-through factor; the dist op dispatches the work


class Operand(NamedTuple):
    """An input or output of a signature. `dims` holds the factor indices of each dim, major first."""

    shape: Shape
    dims: tuple[tuple[int, ...], ...]
    itemsize: float

    @property
    def factors(self) -> tuple[int, ...]:
        return tuple(factor for dim in self.dims for factor in dim)


@dataclass(frozen=True, eq=False)
class Signature:
    """An SPMD rule bound to one op.

    `tensors` is `inputs` followed by `outputs`. An operand that is omitted, or that no rank reads, is None.
    """

    factors: tuple[RuleFactor, ...]
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand | None, ...]
    reduction: str = "sum"  # combines the partial results of a reduced factor
    linear: tuple[tuple[int, ...], ...] = ()  # input groups that may all be partial sums, giving partial outputs
    addends: tuple[int, ...] = ()  # inputs added to the output; they must be partial whenever the output is
    moves: bool = False  # the op only moves data, so it preserves partial values of any reduction
    flops: Size = 0
    rounds: int = 1  # number of collectives needed when an exchanged factor is split
    width: Size = 1  # number of entries along that factor that each collective sends
    unsupported_reason: str | None = None  # set if no rule applies and the op runs replicated
    routes_tokens: bool = False  # the op maps tokens to routed rows, and runs unchanged on local indices
    # Given a rank count, returns an alternative signature that splits better over it, or None.
    build_variant: Callable[[int], Signature | None] | None = field(default=None, compare=False)

    @cached_property
    def tensors(self) -> tuple[Operand | None, ...]:
        return self.inputs + self.outputs

    @property
    def ports(self) -> tuple[Operand | None, ...]:
        """Public alias of `tensors`."""
        return self.tensors

    @property
    def structural_key(self) -> Hashable:
        """A key that compares signatures by value. Signatures themselves compare by identity."""
        return tuple(getattr(self, member.name) for member in fields(self) if member.compare)

    def specialize(self, mesh: ProcessMesh) -> Signature:
        """Return the variant for the largest axis of `mesh` that may shard weights, or `self` if there is none."""
        rank_count = max((mesh.sizes[axis] for axis in get_model_parallel_axes(mesh)), default=1)
        return (self.build_variant and self.build_variant(rank_count)) or self

    @classmethod
    def replicated(cls, op: Op, reason: str | None = None) -> Signature:
        """Return a signature in which no dim of `op` can be split. `reason` says why no rule applies."""
        factors: list[RuleFactor] = []

        def build_operand(info: TensorInfo | None) -> Operand | None:
            if info is None:
                return None
            first, shape = len(factors), info.shape or ()
            factors.extend(RuleFactor("_", size, FactorKind.REPLICATED) for size in shape)
            return Operand(shape, tuple((index,) for index in range(first, len(factors))), info.itemsize)

        inputs, outputs = tuple(map(build_operand, op.inputs)), tuple(map(build_operand, op.outputs))
        return cls(tuple(factors), inputs, outputs, unsupported_reason=reason)

    def __str__(self) -> str:
        def format_dim(indices: tuple[int, ...]) -> str:
            names = [self.factors[i].name if self.factors[i].kind != FactorKind.REPLICATED else "_" for i in indices]
            return f"({' '.join(names)})" if len(names) > 1 else names[0]

        def format_operands(operands: tuple[Operand | None, ...]) -> str:
            return ", ".join(" ".join(map(format_dim, operand.dims)) if operand else "-" for operand in operands)

        return f"{format_operands(self.inputs)} -> {format_operands(self.outputs)}"
