"""`DistOpContext` and the registry of dist ops.

A dist op writes the nodes of one rank for an op that would be wrong if it ran unchanged on that rank's shards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import onnx_ir as ir

from autoparallel.formats.metadata import ROUNDING
from autoparallel.ir import Block, Op, TensorInfo
from autoparallel.ir.registry import OpRegistry
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.rules import FactorKind, OperatorDistAttr
from autoparallel.rules.traits import get_traits
from autoparallel.sharding import Array, DimLayout, Shape, Size, TensorDistAttr
from autoparallel.sharding.factors import get_dim_axes, get_dim_size, get_dim_span
from autoparallel.sharding.sizes import evaluate


@dataclass(frozen=True)
class DistOpContext:
    """The argument of a dist op: one node of the source model, on one rank.

    Attributes:
        main_block: The rank's main block.
        startup_block: The block that runs once at load. Any other block can read the values computed in it.
        work_block: The block that is being written: the main block or the body of an If, Loop or Scan.
        src_op: The `onnx_ir` node of the source model.
        rank_id: The rank whose program is being written.
        op: The node's attributes and global shapes, as its SPMD rule saw them.
        dist_attr: The layouts that the planner chose for the node.
        inputs: The local input values, laid out as `dist_attr` says. None for an input that is omitted or that the rule
            does not read.
        build: The builder, which appends nodes to `work_block`.
    """

    main_block: Block
    startup_block: Block
    work_block: Block
    src_op: ir.Node
    rank_id: int
    op: Op
    dist_attr: OperatorDistAttr
    inputs: Sequence[ir.Value | None]
    build: Builder

    def input(self, index: int = 0) -> ir.Value:
        """Return the local value of the input at `index`. The rule must read that input."""
        value = self.inputs[index]
        assert value is not None, f"the rule of {self.op.type} doesn't read input {index}"
        return value

    def dtype(self, index: int = 0) -> ir.DataType:
        """Return the element type of the input at `index`."""
        dtype = self.op.input(index).dtype
        assert dtype is not None, f"the type of input {index} of {self.op.type} is not known"
        return dtype

    def shape(self, index: int = 0) -> Shape:
        """Return the local shape of the input at `index`."""
        return self.dist_attr.attr(index).get_local_shape(self.rank_id)

    def result_shape(self, index: int = 0) -> Shape:
        """Return the local shape of the output at `index`."""
        return self.shape(len(self.inputs) + index)

    @property
    def results(self) -> list[TensorInfo | None]:
        """The element type and the local shape of each output. None for an omitted output."""
        return [
            info and TensorInfo(info.dtype, None if info.shape is None else self.result_shape(index))
            for index, info in enumerate(self.op.outputs)
        ]

    @property
    def exchanges(self) -> bool:
        """True if the dist op must communicate.

        That is so if a factor that the rule `exchanges` is split, or one that it `dispatches` shares its mesh axis.
        """
        return bool(self.dist_attr.get_axes(FactorKind.EXCHANGED) or self.dist_attr.dispatch_axes)

    def get_layout(self, factor: str) -> DimLayout:
        """Return the layout of the rule's factor that is named `factor`."""
        names = [info.name for info in self.dist_attr.signature.factors]
        return self.dist_attr.layouts[names.index(factor)]

    def axes(self, factor: str) -> tuple[str, ...]:
        """Return the mesh axes that split the rule's factor that is named `factor`."""
        return get_dim_axes(self.get_layout(factor))

    def span(self, factor: str) -> tuple[Size, Size]:
        """Return the offset and the length of this rank's shard of the factor that is named `factor`."""
        return get_dim_span(self.get_layout(factor), self.build.mesh, self.rank_id)

    def get_indices(self, factor: str) -> Array:
        """Return the global indices of the entries of `factor` that this rank holds. Its size must be static."""
        layout = self.get_layout(factor)
        indices = np.arange(evaluate(get_dim_size(layout), {}))
        return TensorDistAttr(self.build.mesh, (layout,)).get_shard(indices, self.rank_id)

    def copy(self, inputs: Sequence[ir.Value | None] | None = None, /, **attributes: Any) -> Sequence[ir.Value]:
        """Append a copy of the source node to `work_block`.

        Args:
            inputs: The inputs of the copy. The default is the local inputs.
            **attributes: Attributes to add or replace. One that is set to None is removed.

        Returns:
            The outputs of the copy.
        """
        source = self.src_op
        operands = self._declare_vector_lengths(self.inputs if inputs is None else inputs)
        results = self.build.emit_node(source.op_type, operands, len(source.outputs), source.domain, **attributes)
        node = self.build.block.graph[-1]
        node.name = source.name or node.name
        if rounding := source.metadata_props.get(ROUNDING):
            node.metadata_props[ROUNDING] = rounding
        for name, attribute in source.attributes.items():
            if name not in attributes:
                node.attributes[name] = attribute
        for result, value in zip(results, source.outputs):
            if not value.name:  # an omitted optional output
                result.name = ""
        return results

    def _declare_vector_lengths(self, inputs: Sequence[ir.Value | None]) -> list[ir.Value | None]:
        """Return `inputs` with each computed vector, such as a Slice's `starts`, reshaped to its known length.

        ONNX Runtime's shape inference loses that length at the boundary of a branch or of a segment.
        """
        operands, get_lengths = list(inputs), get_traits(self.op).operand_lengths
        for position, length in get_lengths(self.op).items() if get_lengths else ():
            if (vector := operands[position]) and vector.const_value is None:
                reshaped = self.build.emit("Reshape", vector, self.build.constant([length]))
                operands[position] = declare_type(reshaped, TensorInfo(self.dtype(position), (length,)))
        return operands


type DistOp = Callable[[DistOpContext], Sequence[ir.Value]]
_DIST_OPS = OpRegistry[DistOp]("dist op")


def register_dist_op(*op_types: str, domain: str = "") -> Callable[[DistOp], DistOp]:
    """Return a decorator that registers a dist op.

    A dist op takes a `DistOpContext`, writes the nodes for one rank, and returns the local outputs. It is called
    wherever the op's rule applies, even if nothing is split, and is skipped on ranks whose shard is empty.

    It may communicate only if `context.exchanges` is true. Then every rank calls it, and it must guard its own kernels
    with `build.unless_empty`.

    Args:
        *op_types: The op types that the function implements.
        domain: Their ONNX domain.
    """

    def register(dist_op: DistOp) -> DistOp:
        for op_type in op_types:
            _DIST_OPS.add(domain, op_type, dist_op)
        return dist_op

    return register


def require_split(factors: str | FactorKind) -> Callable[[DistOp], DistOp]:
    """Return a decorator that makes a dist op copy the node unless `factors` is split.

    Args:
        factors: The name of one factor, or a kind, which matches any factor of that kind.
    """

    def decorate(dist_op: DistOp) -> DistOp:
        @wraps(dist_op)
        def write(context: DistOpContext) -> Sequence[ir.Value]:
            axes = context.axes(factors) if isinstance(factors, str) else context.dist_attr.get_axes(factors)
            return dist_op(context) if axes else context.copy()

        return write

    return decorate


def get_dist_op(op: Op, dist_attr: OperatorDistAttr) -> DistOp:
    """Return the registered dist op, or `DistOpContext.copy` if there is none or the op's rule was not used."""
    if dist_attr.signature.unsupported_reason or dist_attr.signature.routes_tokens:
        return DistOpContext.copy
    return _DIST_OPS.get(op.domain, op.type) or DistOpContext.copy
