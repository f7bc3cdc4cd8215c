"""Proves from the sharding rules that the rows of a batch are independent, so micro-batches give the same results.

The batch is split along a dedicated mesh axis, and each node's strategy is inferred from its operands. The split must
pass through every op that it reaches without communication or a shard offset, and no other value may depend on the
batch size.
"""

from collections.abc import Container, Hashable, Iterable, Mapping

from autoparallel.ir import TensorInfo
from autoparallel.ir.block import describe_node
from autoparallel.ir.inference import Facts
from autoparallel.plan import NodeKind, PlanGraph, PlanNode, Tensor
from autoparallel.plan.graph import Carry
from autoparallel.planner.pipeline.row_indices import RowIndexTracker
from autoparallel.rules import FactorKind, OperatorDistAttr, Signature
from autoparallel.rules.inference import infer_strategy, matches_layouts
from autoparallel.rules.traits import is_random
from autoparallel.sharding import Expr, Factor, ProcessMesh, Shape, Size, TensorDistAttr
from autoparallel.sharding.sizes import get_symbols

_MESH = ProcessMesh({"rows": 2})


class DependentRowsError(Exception):
    """The rows of a batch could not be proved independent. The message is the reason."""


def find_batch_dims(facts: Facts, graph: PlanGraph, batch: Expr, allows_random: bool = False) -> dict[Tensor, int]:
    """Return the index of the `batch` dim in each model input and output that has one.

    With `allows_random`, unseeded random ops are accepted, and each micro-batch draws its own numbers.
    Raise `DependentRowsError` if the rows cannot be proved independent.
    """
    proof = _IndependenceProof(facts, batch, graph.routed_sizes, allows_random)
    for node in graph.nodes:
        proof.visit(node)
    for node in graph.nodes:
        if node.kind is NodeKind.LOOP_CARRY:
            proof.check_loop_carry(node)
    io_tensors = (node.tensors[0] for node in graph.nodes if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT))
    return {tensor: proof.get_batch_dim(tensor) for tensor in io_tensors if tensor in proof.layouts}


class _IndependenceProof:
    def __init__(self, facts: Facts, batch: Expr, routed_sizes: Container[Size], allows_random: bool) -> None:
        self.layouts: dict[Tensor, TensorDistAttr] = {}
        """The tensors that have a batch dim. All others, except sizes, are equal in every micro-batch."""
        self._facts, self._batch, self._batch_factor = facts, batch, Factor(batch, _MESH.axes)
        self._routed_sizes, self._allows_random = routed_sizes, allows_random
        self._row_indices = RowIndexTracker(facts, batch)
        self._strategies: dict[Hashable, OperatorDistAttr | None] = {}

    def visit(self, node: PlanNode) -> None:
        if self._is_size_arithmetic(node):
            return  # its results are known symbolically, and are checked where they are read
        if node.kind is NodeKind.INPUT or self._row_indices.track_range(node):
            self._split_source(*node.results.values())
            return
        op = self._facts.ops[node.op] if node.op else None
        if op and is_random(op) and ("seed" in op.attributes or not self._allows_random):
            raise DependentRowsError(f"{_format_label(node)} draws random numbers")
        operands = dict(node.operands)
        if node.kind is NodeKind.LOOP_CARRY:
            del operands[Carry.NEXT]
        if self._row_indices.is_row_local_lookup(node, self.layouts):
            del operands[0]  # the table: each row reads only the corresponding row of it
        elif not self._row_indices.track_derived(node):
            self._check_operands(node, operands.values())
        self._check_size_operands(node)
        if node.kind is NodeKind.ANNOTATION and node.tensors[0] in self.layouts:
            self.layouts[node.tensors[1]] = self.layouts[node.tensors[0]]
        elif node.kind is NodeKind.OP or node.kind.is_forwarding:
            self._split_results(node, operands)

    def check_loop_carry(self, carry: PlanNode) -> None:
        initial, next_value = carry.tensors[Carry.INITIAL], carry.tensors[Carry.NEXT]
        if self.layouts.get(initial) != self.layouts.get(next_value):
            label = _format_label(carry)
            raise DependentRowsError(f"{label} carries the batch in a dim that changes between iterations")
        self._check_operands(carry, [next_value])

    def get_batch_dim(self, tensor: Tensor) -> int:
        dims = self.layouts[tensor].dims
        if (self._batch_factor,) not in dims:
            raise DependentRowsError(f"the output '{tensor.value.name}' has the batch merged with another dim")
        return dims.index((self._batch_factor,))

    def _is_size_arithmetic(self, node: PlanNode) -> bool:
        infos = [self._facts.infos[tensor.value] for tensor in node.results.values()]
        return node.op is not None and bool(infos) and all(info.contents is not None for info in infos)

    def _check_operands(self, node: PlanNode, operands: Iterable[Tensor]) -> None:
        tensors = list(operands)
        if any(self._contains_batch_size(self._facts.infos[tensor.value]) for tensor in tensors):
            raise DependentRowsError(f"{_format_label(node)} takes the number of rows as an operand")
        if any(tensor in self._row_indices for tensor in tensors):
            raise DependentRowsError(f"{_format_label(node)} depends on the index of each row")

    def _check_size_operands(self, node: PlanNode) -> None:
        """Check the size operands that the partitioner recomputes. They may contain the batch size only as a shape."""
        if node.op and not node.traits.takes_shape:
            inputs = zip(self._facts.ops[node.op].inputs, node.signature.inputs)
            if any(info and not is_read and self._contains_batch_size(info) for info, is_read in inputs):
                raise DependentRowsError(f"{_format_label(node)} takes the number of rows as an operand")

    def _contains_batch_size(self, info: TensorInfo) -> bool:
        return self._has_batch(info.contents or ())

    def _has_batch(self, sizes: Shape) -> bool:
        return any(str(self._batch) in get_symbols(size) for size in sizes)

    def _split_source(self, tensor: Tensor) -> None:
        shape = self._facts.infos[tensor.value].shape or ()
        if self._has_batch(shape):
            if shape.count(self._batch) != 1:
                raise DependentRowsError(f"the input '{tensor.value.name}' has the batch in several dims")
            replicated = TensorDistAttr.replicated(_MESH, shape)
            self.layouts[tensor] = replicated.with_dim(shape.index(self._batch), (self._batch_factor,))

    def _split_results(self, node: PlanNode, operands: Mapping[int, Tensor]) -> None:
        layouts = {position: self.layouts.get(tensor) for position, tensor in operands.items()}
        key = node.signature, *layouts.items()
        if key not in self._strategies:
            self._strategies[key] = self._infer_local_strategy(node.signature, layouts)
        if (strategy := self._strategies[key]) is None:
            reason = f": {node.signature.unsupported_reason}" if node.signature.unsupported_reason else ""
            raise DependentRowsError(f"{_format_label(node)} may combine different rows{reason}")
        for position, tensor in node.results.items():
            if strategy.attr(position).axes:
                self.layouts[tensor] = strategy.attr(position)

    def _infer_local_strategy(
        self, signature: Signature, layouts: Mapping[int, TensorDistAttr | None]
    ) -> OperatorDistAttr | None:
        """Return the strategy for the operand `layouts`, or None if it needs communication or a shard offset."""
        split = {position: layout for position, layout in layouts.items() if layout}
        strategy = infer_strategy(signature, _MESH, split, (FactorKind.PASS_THROUGH,))
        sizes = [factor.size for factor in signature.factors]
        if not split and self._batch in sizes:  # it broadcasts to the batch, so all rows are equal
            strategy = strategy.with_layout(sizes.index(self._batch), (self._batch_factor,)) or strategy
        splits_replicated = any(strategy.attr(position).axes for position in layouts.keys() - split.keys())
        split_factors = (factor for factor, _ in strategy.split_factors)
        is_local = all(factor.kind == FactorKind.PASS_THROUGH and not factor.contiguous for factor in split_factors)
        if splits_replicated or not is_local or not matches_layouts(strategy, split):
            return None
        factors = (factor for layout in strategy.outputs if layout for dim in layout.dims for factor in dim)
        unrouted = (factor for factor in factors if factor.size not in self._routed_sizes)
        others = (factor for factor in unrouted if factor != self._batch_factor)
        return None if any(factor.axes or self._has_batch((factor.size,)) for factor in others) else strategy


def _format_label(node: PlanNode) -> str:
    if op := node.op or node.owner:
        return describe_node(op)
    return f"the value '{node.tensors[0].value.name}'"
