"""Finds how a model's own loss reduces over the rows of the batch.

A loss can be summed over micro-batches if it is linear in its sums and means over the rows. The exception is a
statistic: a sum that depends on the data alone, such as a count of labels. The trainer computes its total before the
step, so the loss may use it in any way.
"""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto

import onnx_ir as ir

from autoparallel.ir import Op, Program, Unknown
from autoparallel.ir.block import describe_node, get_subgraphs
from autoparallel.ops.reductions import REDUCE_OPS, get_reduced_axes
from autoparallel.rules.traits import get_traits, is_random
from autoparallel.sharding import Expr, Shape, Size
from autoparallel.sharding.sizes import evaluate, get_symbols

LOSS_OPS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
ADDITIVE_OPS = ("Add", "Sub", "Sum", "Mean", "Concat", "Where")
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1")
_LINEAR_OPS = ("Neg", "ReduceSum", "ReduceMean", "CastLike")  # in operand 0, as are the ops that move it


class Scope(Enum):
    """How a value in one micro-batch relates to that value in the whole batch."""

    GLOBAL = auto()  # it does not depend on the rows
    STATISTIC = auto()  # it follows from the totals of statistics
    ROW_COUNT = auto()  # a float that follows from the number of rows in the whole batch
    ROWS = auto()  # it belongs to the micro-batch's rows
    SUM = auto()  # a partial sum: those of all micro-batches add up to the value
    MEAN = auto()  # a partial sum that has been divided by a count over the whole batch

    @property
    def is_partial(self) -> bool:
        return self in (Scope.SUM, Scope.MEAN)


class InseparableLossError(Exception):
    """The loss is not known to be a sum over micro-batches. The message gives the reason."""


class BatchReductions:
    """Infers the `Scope` of each value in the main graph. The constructor raises InseparableLossError if it cannot.

    `batch` is the size of the batch, and `batched_inputs` has its dim in each input. `is_constant` says whether an
    initializer can be part of a statistic.
    """

    def __init__(
        self, program: Program, batch: Size, batched_inputs: Mapping[str, int], is_constant: Callable[[ir.Value], bool]
    ) -> None:
        self._program, self._facts, self._batch = program, program.facts, batch
        main = program.main_block
        self._batch_axes = {
            value: batched_inputs[name] for value in main.inputs if (name := value.name or "") in batched_inputs
        }
        self._scopes = dict.fromkeys(self._batch_axes, Scope.ROWS)
        self._data_only = {*main.inputs, *filter(is_constant, main.graph.initializers.values())}
        self._normalized: set[ir.Value] = set()  # the values in which every term is divided by a statistic
        self.sources: list[ir.Node] = []
        """The nodes that reduce over the rows, or that convert their number to a float."""
        for node in main:
            self._visit_node(node)
        (self.loss,) = main.outputs
        if not self.get_scope(self.loss).is_partial and (self.get_scope(self.loss), batch) != (Scope.ROWS, 1):
            raise InseparableLossError(f"'{self.loss.name}' is not known to be a sum or a mean over the rows")

    @property
    def is_normalized(self) -> bool:
        """Whether every term of the loss is divided by a statistic."""
        return self.loss in self._normalized

    def get_scope(self, value: ir.Value | None) -> Scope:
        return self._scopes.get(value, Scope.GLOBAL) if value else Scope.GLOBAL

    def get_divisor_index(self, node: ir.Node) -> int | None:
        """Return the index of the operand by which `node` divides, if that follows from a statistic."""
        index = {"Div": 1, "Reciprocal": 0}.get(node.op_type)
        return index if index is not None and self.get_scope(node.inputs[index]) is Scope.STATISTIC else None

    def _visit_node(self, node: ir.Node) -> None:
        op, operands = self._facts.ops[node], self._program.main_block.get_used_values(node)
        is_opaque = node.domain or get_subgraphs(node) or is_random(op)
        is_data_only = self._data_only.issuperset(operands) and not is_opaque
        operands = operands[:1] if op.type == "CastLike" else operands  # the second gives only a type
        try:
            scope = self._infer_scope(node, {self.get_scope(value) for value in operands}, is_data_only)
        except Unknown as cause:
            raise InseparableLossError(f"{describe_node(node)} cannot be analyzed: {cause}") from None
        self._scopes |= dict.fromkeys(node.outputs, scope)
        if is_data_only and scope in (Scope.GLOBAL, Scope.ROWS):
            self._data_only.update(node.outputs)
        if scope is Scope.ROWS:
            self._batch_axes |= dict.fromkeys(node.outputs, self._infer_batch_axis(node))
        is_normalized = [value in self._normalized for value in operands if self._is_float(value)]
        keeps_divisor = any(is_normalized) and (node.op_type in ("Mul", "Div") or all(is_normalized))
        is_normalized_source = node in self.sources[-1:] and is_weighted_mean(op)
        if keeps_divisor or is_normalized_source or self.get_divisor_index(node) is not None:
            self._normalized.update(node.outputs)

    def _infer_scope(self, node: ir.Node, scopes: set[Scope], is_data_only: bool) -> Scope:
        result = self._facts.infos.get(node.outputs[0])
        if result and result.contents is not None and not self._is_float(node.outputs[0]):  # arithmetic on sizes
            return Scope.ROWS if self._has_batch(result.contents) else Scope.GLOBAL
        if any(scope.is_partial for scope in scopes):
            return self._infer_partial_scope(node)
        if Scope.ROWS not in scopes:
            if Scope.ROW_COUNT in scopes and not self._is_float(node.outputs[0]):
                raise InseparableLossError(f"{describe_node(node)} computes with the number of rows")
            return next((scope for scope in (Scope.STATISTIC, Scope.ROW_COUNT) if scope in scopes), Scope.GLOBAL)
        if Scope.STATISTIC in scopes and isinstance(self._batch, int):
            raise InseparableLossError(f"{describe_node(node)} combines the rows with a sum over the static batch")
        if scope := self._infer_source_scope(node, is_data_only):
            self.sources.append(node)
            return scope
        if isinstance(self._batch, int) and self._batch > 1 and not is_data_only and self._is_mixing_static_rows(node):
            raise InseparableLossError(f"{describe_node(node)} combines different rows")
        return Scope.ROWS

    def _infer_source_scope(self, node: ir.Node, is_data_only: bool) -> Scope | None:
        """Return the scope of a node that reduces over the rows or counts them, or None for any other node."""
        op, result = self._facts.ops[node], node.outputs[0]
        if op.type in ("Cast", "CastLike") and self._is_float(result) and self._is_row_count(op.input().contents):
            return Scope.ROW_COUNT
        if op.type in LOSS_OPS and op.attributes.get("reduction") != "none":
            axes = tuple(axis for axis in range(op.rank()) if axis != 1)
        elif op.type in (*_SUMS, "ReduceMean"):
            axes = get_reduced_axes(op)
        else:
            return None
        if not self._has_batch_axis(node, axes):
            return None
        if any(value.uses() for value in node.outputs[1:]):
            raise InseparableLossError(f"the loss reads the second result of {describe_node(node)}")
        if is_weighted_mean(op):
            if not self._data_only.issuperset(filter(None, node.inputs[1:])):
                raise InseparableLossError(f"the labels of {describe_node(node)} do not follow from the data alone")
            return Scope.MEAN
        if is_mean(op) and not all(get_symbols(op.shape()[axis]) <= self._facts.declared_names.keys() for axis in axes):
            raise InseparableLossError(f"the number of elements in {describe_node(node)} depends on the data")
        if is_data_only and all(size == 1 for size in op.result_shape()):
            return Scope.STATISTIC
        return Scope.MEAN if is_mean(op) else Scope.SUM

    def _infer_partial_scope(self, node: ir.Node) -> Scope:
        scopes = [self.get_scope(value) for value in node.inputs[: 1 if node.op_type == "CastLike" else None]]
        indices = [index for index, scope in enumerate(scopes) if scope.is_partial]
        scope = Scope.SUM if Scope.SUM in scopes else Scope.MEAN
        if Scope.ROWS not in scopes and not node.domain and self._is_float(node.outputs[0]):
            if node.op_type in ADDITIVE_OPS:
                return scope
            if indices == [0] and (node.op_type in _LINEAR_OPS or 0 in get_traits(node).moved_operands):
                return scope
            if (node.op_type, indices) in (("Mul", [0]), ("Mul", [1]), ("Div", [0])):
                factor_index = 1 - indices[0]
                if scopes[factor_index] is not Scope.GLOBAL:
                    return Scope.MEAN
                if scope is Scope.SUM and self._may_divide_by_static_batch(node, factor_index):
                    raise InseparableLossError(f"{describe_node(node)} may divide a sum by the static batch's size")
                return scope
        raise InseparableLossError(f"{describe_node(node)} is not linear in a sum over the rows")

    def _may_divide_by_static_batch(self, node: ir.Node, factor_index: int) -> bool:
        """Return True if the factor may contain the batch size.

        An exporter folds a static batch size into a constant, after which a mean looks like a scaled sum.
        """
        if not isinstance(self._batch, int):
            return False
        if len(factors := self._facts.ops[node].input(factor_index).floats or ()) != 1 or not factors[0]:
            return True
        divisor = abs(factors[0] if node.op_type == "Div" else 1 / factors[0])
        return divisor > 1 and math.isclose(divisor, round(divisor / self._batch) * self._batch, rel_tol=1e-3)

    def _is_mixing_static_rows(self, node: ir.Node) -> bool:
        """Return True for the common ops that combine rows. A dynamic batch uses a proof of independence instead."""
        op = self._facts.ops[node]
        if op.type in ("MatMul", "Gemm"):
            return self.get_scope(node.inputs[1]) is Scope.ROWS and op.rank(1) <= 2
        if op.type in ("Softmax", "LogSoftmax"):
            return self._has_batch_axis(node, (op.attributes.get("axis", -1) % op.rank(),))
        return op.type in REDUCE_OPS and self._has_batch_axis(node, get_reduced_axes(op))

    def _has_batch_axis(self, node: ir.Node, axes: tuple[int, ...]) -> bool:
        """Return True if the rows of operand 0 lie along `axes`."""
        shape = self._facts.ops[node].shape()
        if isinstance(self._batch, Expr):
            return self._has_batch(tuple(shape[axis] for axis in axes))
        return self._batch_axes.get(node.inputs[0], 0) in axes  # type: ignore[arg-type]

    def _infer_batch_axis(self, node: ir.Node) -> int:
        """Return the batch axis of the node's result.

        A static batch has no symbol, so assume that it keeps its axis, or moves to axis 0 if the rank changes.
        """
        op, result = self._facts.ops[node], self._facts.infos.get(node.outputs[0])
        for value in node.inputs:
            shape = self._facts.infos[value].shape if value in self._batch_axes else None
            if value and shape and result and len(shape) == len(result.shape or ()):
                permutation = op.attributes.get("perm", range(len(shape))[:: -1 if op.type == "Transpose" else 1])
                return list(permutation).index(self._batch_axes[value]) if len(shape) > self._batch_axes[value] else 0
        return 0

    def _has_batch(self, sizes: Shape) -> bool:
        return any(str(self._batch) in get_symbols(size) for size in sizes)

    def _is_row_count(self, contents: Shape | None) -> bool:
        """Return True for a single size that is proportional to the number of rows."""
        if contents is None or len(contents) != 1 or not self._has_batch(contents):
            return False
        sizes = dict.fromkeys(get_symbols(contents[0]), 97)  # an arbitrary size for the other symbols
        counts = [evaluate(contents[0], sizes | {str(self._batch): rows}) for rows in (1, 2, 5)]
        return counts[1:] == [2 * counts[0], 5 * counts[0]]

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._facts.infos[value].dtype if value in self._facts.infos else None
        return dtype is not None and dtype.is_floating_point()


def is_mean(op: Op) -> bool:
    return op.type == "ReduceMean" or (op.type in LOSS_OPS and op.attributes.get("reduction", "mean") == "mean")


def is_weighted_mean(op: Op) -> bool:
    """Return True for a loss op whose divisor depends on the labels."""
    return op.type in LOSS_OPS and is_mean(op) and (op.has(2) or "ignore_index" in op.attributes)
