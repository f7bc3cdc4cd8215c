"""Finds routed rows: rows that each rank can select from its own tokens, as in an unfused mixture of experts.

NonZero returns the coordinates of a mask's entries. Lookups fetch the rows of those tokens, row-wise ops process them,
and a scatter writes them back. If the token coordinate has no other use, running these ops on a shard of the tokens
gives the same shard of the result. The routed dim is then treated as split like the tokens. However, the row count
differs between ranks and the coordinates are local to each rank, so that dim is never resharded.
"""

import heapq
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autoparallel.ir import Op, Program, TensorInfo, Unknown
from autoparallel.ir.block import get_subgraphs
from autoparallel.ir.inference.registry import get_contents_function
from autoparallel.ir.op import INDEX_TYPES, MAX_TRACKED_ELEMENTS
from autoparallel.rules import FactorKind, Signature
from autoparallel.rules.factors import Operand, RuleFactor
from autoparallel.rules.traits import Primitive, get_traits
from autoparallel.sharding import Array, Expr, Shape, Size
from autoparallel.sharding.sizes import exact_quotient, get_symbols, is_at_most, substitute, symbol

_TOKEN = symbol("token.")  # the trailing dot prevents a collision with an input dim


@dataclass
class Routing:
    sizes: set[Size] = field(default_factory=set)  # the sizes of the routed dims
    signatures: dict[ir.Node, Signature] = field(default_factory=dict)
    """For each op that has both tokens and routed rows, the signature that replaces its rule's."""


class RoutingInput(NamedTuple):
    """The program, with the liveness, annotations and signatures that its `PlanGraph` will have."""

    program: Program
    batch: Size | None
    live: Container[ir.Value]
    annotated: Container[ir.Value]
    get_signature: Callable[[ir.Node], Signature]


def find_routing(source: RoutingInput) -> Routing:
    routing = Routing()
    for block in source.program.blocks:
        indices = {node: index for index, node in enumerate(block)}
        for node in block:
            if get_traits(node).primitive is Primitive.NONZERO and node.outputs[0] in source.live:
                _add_routing(routing, source, node, indices)
    return routing


def _add_routing(routing: Routing, source: RoutingInput, nonzero: ir.Node, indices: Mapping[ir.Node, int]) -> None:
    """Try each dim of the mask as the token dim, and add the first for which the proof succeeds."""
    op = source.program.facts.ops[nonzero]
    for token_dim in range(len(op.input().shape or ())):
        try:
            proof = _RoutingProof(source, nonzero, token_dim)
            routing.signatures |= proof.derive_signatures(indices)
        except Unknown:
            continue
        routing.sizes.add(proof.row_count)
        return


class _RoutingProof:
    """Traces the values that have the routed dim. Raises `Unknown` at any use that would be wrong on a shard."""

    def __init__(self, source: RoutingInput, nonzero: ir.Node, token_dim: int) -> None:
        self._source, self._facts, self._nonzero, self._token_dim = source, source.program.facts, nonzero, token_dim
        op = self._facts.ops[nonzero]
        mask, self.row_count = op.shape(), op.result_shape()[1]
        self._token_count = mask[token_dim]
        is_batch_multiple = source.batch is not None and exact_quotient(self._token_count, source.batch) is not None
        self._major_size = source.batch if source.batch is not None and is_batch_multiple else self._token_count
        coordinates = [_TOKEN if dim == token_dim else symbol(f"coordinate.{dim}") for dim in range(len(mask))]
        self._max_coordinates = {str(coordinate): size - 1 for coordinate, size in zip(coordinates, mask)}
        self._elements: dict[ir.Value | None, Array] = {nonzero.outputs[0]: np.array(coordinates, object)[:, None]}
        """One row of each integer value, as expressions in that row's coordinates. A scalar represents all elements."""

    def derive_signatures(self, node_indices: Mapping[ir.Node, int]) -> dict[ir.Node, Signature]:
        """Return the new signatures. `node_indices` is the program order of the block that contains the NonZero."""
        replicated = Signature.replicated(self._facts.ops[self._nonzero])
        signatures = {self._nonzero: self._link_to_tokens(replicated, self._token_dim)}
        heap, seen = [(node_indices[self._nonzero], self._nonzero)], {self._nonzero}
        while heap:
            _, node = heapq.heappop(heap)
            is_live = any(value in self._source.live for value in node.outputs)
            if is_live and node is not self._nonzero and (linked := self._visit(node)):
                signatures[node] = linked
            for value in filter(self._has_rows, node.outputs):
                if value.is_graph_output() or value in self._source.annotated:
                    raise Unknown("the routed rows are a graph output or are annotated")
                for consumer in (consumer for consumer in value.consumers() if consumer not in seen):
                    if consumer not in node_indices or get_subgraphs(consumer):
                        raise Unknown("the routed rows are used in another block")
                    seen.add(consumer)
                    heapq.heappush(heap, (node_indices[consumer], consumer))
        if len(signatures) == 1:
            raise Unknown("no lookup uses the token coordinate")
        return signatures

    def _has_rows(self, value: ir.Value) -> bool:
        """Return True if the row count occurs in the shape or in the known contents of `value`."""
        info = self._facts.infos.get(value, TensorInfo())
        return self._uses_row_count((*(info.shape or ()), *(info.contents or ())))

    def _uses_row_count(self, sizes: Shape) -> bool:
        return any(str(self.row_count) in get_symbols(size) for size in sizes)

    def _visit(self, node: ir.Node) -> Signature | None:
        """Check `node`. Return its new signature if it is a lookup or a scatter that is indexed by token."""
        op, signature = self._facts.ops[node], self._source.get_signature(node)
        if any(info and self._uses_row_count(info.contents or ()) for info in op.outputs):
            raise Unknown("the routed row count is used as a value")
        operands = [value if is_read else None for value, is_read in zip(node.inputs, signature.inputs)]
        token_operands = [position for position, value in enumerate(operands) if _has_token(self._elements.get(value))]
        addressed_dims = get_traits(node).addressed_dims
        if token_operands == [1] and addressed_dims and not signature.unsupported_reason:
            self._require_rows_only_in_indices(signature)
            token_dim = self._find_token_dim(op, addressed_dims(op), self._elements[operands[1]])
            return self._link_to_tokens(signature, token_dim)
        self._require_row_wise(signature)
        try:
            self._elements |= zip(node.outputs, self._evaluate_row(node, op))
        except Unknown:
            if token_operands:
                raise
        return None

    def _require_rows_only_in_indices(self, signature: Signature) -> None:
        """Reject a routed dim off the axis of GatherElements, which would index the data by a rank-local row index."""
        indices = signature.inputs[1]
        assert indices
        routed = (index for dim, size in zip(indices.dims, indices.shape) if size == self.row_count for index in dim)
        if not all(signature.factors[index].name.partition(".")[0] == "i" for index in routed):
            raise Unknown("the routed dim is not an index dim of the lookup")

    def _require_row_wise(self, signature: Signature) -> None:
        """Require a single factor for the routed dim, which passes to every result and needs no shard offset."""
        tensors = list(filter(None, signature.tensors))
        pairs = (pair for tensor in tensors for pair in zip(tensor.dims, tensor.shape))
        dims = {dim for dim, size in pairs if self._uses_row_count((size,))}
        factors = [signature.factors[index] for dim in dims for index in dim]
        passes_through = factors and factors[0] == RuleFactor(factors[0].name, self.row_count, FactorKind.PASS_THROUGH)
        is_in_all_results = all(self.row_count in result.shape for result in signature.outputs if result)
        if len(factors) != 1 or not passes_through or not is_in_all_results:
            raise Unknown("an op is not row-wise on the routed dim")

    def _evaluate_row(self, node: ir.Node, op: Op) -> list[Array]:
        """Return one row of each result of `node`."""
        primitive, first = get_traits(node).primitive, self._elements.get(node.inputs[0])
        if any(info is None or info.dtype not in INDEX_TYPES for info in op.outputs):
            raise Unknown("a result does not have an index type")
        if primitive is Primitive.BROADCAST and first is not None and len(set(first.flat)) == 1:
            return [np.array(first.flat[0], object)]
        shapes = [self._get_row_shape(op.result_shape(index)) for index in range(len(op.outputs))]
        if primitive is Primitive.SPLIT and first is not None and first.ndim:
            return np.split(first, np.cumsum([shape[op.axis()] for shape in shapes[:-1]]), op.axis())
        operands = tuple(self._to_constant(value, info) for value, info in zip(node.inputs, op.inputs))
        elements = np.asarray(get_contents_function(op)(replace(op, inputs=operands)), object)
        shape = shapes[0]
        return [elements.reshape(shape) if elements.size == np.prod(shape) else np.broadcast_to(elements, shape)]

    def _to_constant(self, value: ir.Value | None, info: TensorInfo | None) -> TensorInfo | None:
        if info is None or value not in self._elements:
            return info
        shape = self._get_row_shape(info.shape or ())
        return TensorInfo(info.dtype, shape, tuple(np.broadcast_to(self._elements[value], shape).flat))

    def _get_row_shape(self, shape: Shape) -> tuple[int, ...]:
        row_shape = (1 if size == self.row_count else size for size in shape)
        sizes = tuple(size for size in row_shape if isinstance(size, int))
        if len(sizes) != len(shape) or np.prod(sizes) > MAX_TRACKED_ELEMENTS:
            raise Unknown("a row of indices is too large to evaluate")
        return sizes

    def _find_token_dim(self, op: Op, addressed: tuple[int, ...], indices: Array) -> int:
        """Return the dim of the data that is indexed by `token * stride + offset`, where `offset < stride`.

        For example, the gates of T tokens and 2 slots may be flattened and read at `2 * token + slot`.
        """
        has_tuples = len(addressed) > 1 and indices.ndim
        columns = [indices[..., index] for index in range(len(addressed))] if has_tuples else [indices]
        by_token = [(dim, column) for dim, column in zip(addressed, columns) if _has_token(column)]
        if len(by_token) != 1 or len(columns) != len(addressed) or self._uses_row_count(op.shape()):
            raise Unknown("tokens do not address exactly one dim")
        ((dim, column),) = by_token
        stride = exact_quotient(op.shape()[dim], self._token_count)
        if stride is None or not all(self._is_below(index - _TOKEN * stride, stride) for index in column.flat):
            raise Unknown("an index may be outside the rows of its token")
        return dim

    def _is_below(self, offset: Size, stride: Size) -> bool:
        atoms = (atom for atoms in offset.terms for atom in atoms) if isinstance(offset, Expr) else ()
        is_monotonic = is_at_most(0, offset) and not any(atom.function for atom in atoms)
        has_no_token = str(_TOKEN) not in get_symbols(offset)
        return has_no_token and is_monotonic and is_at_most(substitute(offset, self._max_coordinates) + 1, stride)

    def _link_to_tokens(self, signature: Signature, token_dim: int) -> Signature:
        """Return `signature` with one factor for the routed rows and the major part of operand 0's `token_dim`.

        For a Gather from tokens, `(t _) d, i -> i d` becomes `(token _) d, token -> token d`.
        """
        data = signature.inputs[0]
        assert data is not None
        (tokens,), minor = data.dims[token_dim], len(signature.factors)
        minor_size = exact_quotient(data.shape[token_dim], self._major_size)
        assert minor_size is not None

        def link_operand(original: Operand | None) -> Operand | None:
            if original is None:
                return None
            is_merged = any(size != self.row_count and self._uses_row_count((size,)) for size in original.shape)
            if is_merged or original.shape.count(self.row_count) > 1:
                raise Unknown("the rows are merged with another dim")
            dims = (
                (tokens,) if size == self.row_count else (tokens, minor) if dim == (tokens,) else dim
                for dim, size in zip(original.dims, original.shape)
            )
            return original._replace(dims=tuple(dims))

        # The op is copied unchanged, so no other factor may depend on a shard offset.
        factors = list(signature.factors)
        for index, factor in enumerate(signature.factors):
            if factor.size == self.row_count or factor.contiguous:
                factors[index] = factor._replace(kind=FactorKind.REPLICATED)
        factors[tokens] = RuleFactor("token", self._major_size, FactorKind.PASS_THROUGH, loose=True)
        inputs, outputs = (tuple(map(link_operand, side)) for side in (signature.inputs, signature.outputs))
        factors.append(RuleFactor("_", minor_size, FactorKind.REPLICATED))
        return replace(signature, factors=tuple(factors), inputs=inputs, outputs=outputs, routes_tokens=True)


def _has_token(elements: Array | None) -> bool:
    return elements is not None and any(str(_TOKEN) in get_symbols(element) for element in elements.flat)
