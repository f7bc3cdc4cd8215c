"""Mixture-of-experts dispatch: sends tokens to the ranks that hold their experts, and the results back.

A *pair* is a token with one of its selected experts. Ranks that hold the same tokens each compute the pairs of their
local experts, and the op's result is the sum over those ranks. Ranks that hold different tokens exchange pairs, with
one all-to-all in each direction. Its chunks must have equal lengths, so they are padded to the longest, which a small
all-reduce finds. No token is dropped.

For example, if a rank's pairs a, b and c go to the group members 1, 0 and 1, and the longest chunk has 2 rows, it sends
the rows `b, padding, a, c`. Each row ends with a local expert id: the expert's 1-based index on the receiving member.
Padding has the id 0.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from autoparallel.ir import TensorInfo
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.builder.sizes import SIZE_INFO
from autoparallel.partitioner.context import DistOpContext
from autoparallel.partitioner.meta import PLANNED_SHAPE
from autoparallel.rules import FactorKind
from autoparallel.sharding import Array, TensorDistAttr
from autoparallel.sharding.sizes import evaluate, is_at_most, product, quotient

_ID_BASE = 128
"""A local expert id is sent as two digits in this base, which every floating-point type represents exactly."""

type ExpertKernel = Callable[[ir.Value, ir.Value], ir.Value]
"""Takes rows and a score for each row and local expert. Returns the output of each row's highest-scoring expert."""


def dispatch_to_experts(context: DistOpContext, experts: ir.Value, weights: ir.Value, kernel: ExpertKernel) -> ir.Value:
    """Write a mixture of experts whose rule has the expert factor `e`, and return its local output.

    Args:
        experts: The indices of the selected experts, with one row per token.
        weights: The routing weight of each entry of `experts`.
        kernel: Writes the computation of this rank's experts.
    """
    dispatcher, builder = _ExpertDispatcher(context, kernel), context.build
    token_count, hidden_size = product(context.shape()[:-1]), dispatcher.hidden_size
    k = context.op.attributes.get("k", 1)
    rows = builder.emit("Flatten", context.input(), axis=context.op.rank() - 1)
    pairs = builder.emit("Reshape", experts, builder.constant([-1]))
    token_indices = builder.emit("Div", builder.range(0, token_count * k), builder.constant(k))
    compute = dispatcher.compute_with_exchange if context.dist_attr.dispatch_axes else dispatcher.compute_locally
    pair_outputs = compute(rows, token_indices, pairs)

    def combine() -> list[ir.Value]:
        results = builder.reshape(pair_outputs, (token_count * k, hidden_size), (token_count, k, hidden_size))
        weighted = builder.emit("Mul", builder.cast(results, DataType.FLOAT), builder.unsqueeze(weights, [2]))
        total = builder.cast(builder.reduce("ReduceSum", weighted, [1], keepdims=False), context.dtype())
        return [builder.reshape(total, (token_count, hidden_size), context.shape())]

    # Below opset 14, the target of a Reshape cannot express a dim of size 0.
    may_be_empty = builder.opset < 14 and bool(context.dist_attr.dispatch_axes) and not is_at_most(1, token_count)
    return builder.unless_empty([token_count] * may_be_empty, combine, context.results)[0]


class _ExpertDispatcher:
    def __init__(self, context: DistOpContext, kernel: ExpertKernel) -> None:
        self._context, self._builder, self._kernel, self._dtype = context, context.build, kernel, context.dtype()
        self._axes = context.dist_attr.dispatch_axes
        self.hidden_size, self._local_expert_count = evaluate(context.shape()[-1], {}), len(context.get_indices("e"))
        self._has_no_weights = 0 in context.shape(2)  # no local expert, or an empty shard of their inner dim
        layout = TensorDistAttr(self._builder.mesh, (context.get_layout("e"),))
        members = self._builder.get_group(self._axes)
        all_experts = np.arange(evaluate(layout.shape[0], {}))
        self._group_size = len(members)
        self._owners: Array = np.full(len(all_experts), len(members))  # the group size if no member has it
        self._local_ids: Array = np.zeros(len(all_experts), int)  # 0 if no member has the expert
        for index, member in enumerate(members):
            local_experts = layout.get_shard(all_experts, member)
            self._owners[local_experts], self._local_ids[local_experts] = index, 1 + np.arange(len(local_experts))

    def compute_locally(self, rows: ir.Value, token_indices: ir.Value, experts: ir.Value) -> ir.Value:
        """Return one row per pair: the output of its expert, or zeros if the expert is on another rank."""
        local_ids = self._builder.emit("Gather", self._builder.constant(self._local_ids), experts)
        return self._run_kernel(rows, token_indices, local_ids)

    def compute_with_exchange(self, rows: ir.Value, token_indices: ir.Value, experts: ir.Value) -> ir.Value:
        """Return one row per pair: the output of its expert, or zeros if no member of the group holds the expert."""
        builder, hidden_size = self._builder, self.hidden_size
        slots, capacity = self._assign_slots(builder.emit("Gather", builder.constant(self._owners), experts))
        digits = builder.constant(np.stack(np.divmod(self._local_ids, _ID_BASE), 1), self._dtype)
        tokens = builder.emit("Gather", rows, token_indices)
        pairs = builder.emit("Concat", tokens, builder.emit("Gather", digits, experts), axis=1)
        length = builder.emit("Mul", capacity, builder.constant([self._group_size]))
        send_buffer = self._make_zeros(length, hidden_size + 2)
        sent = builder.emit("ScatterND", send_buffer, builder.unsqueeze(slots, [1]), pairs)
        received = self._exchange_rows(builder.slice(sent, {0: (0, -1)}), capacity, hidden_size + 2)
        received, digits = builder.split(received, 1, [hidden_size, 2])
        id_terms = builder.emit("Mul", builder.emit("Cast", digits, to=DataType.INT64), builder.constant([_ID_BASE, 1]))
        results = self._run_kernel(received, None, builder.reduce("ReduceSum", id_terms, [1], keepdims=False))
        returned = self._exchange_rows(results, capacity, hidden_size)
        return builder.emit("Gather", self._append_zero_row(returned), slots)

    def _assign_slots(self, owners: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return each pair's row index in the send buffer, and the capacity: the number of rows for each member.

        `owners` has the member that holds each pair's expert. A pair with no owner gets the spare row after the buffer.
        """
        builder = self._builder
        is_owner = builder.emit("Equal", builder.unsqueeze(owners, [1]), builder.constant(np.arange(self._group_size)))
        one_hot = builder.emit("Cast", is_owner, to=DataType.INT64)
        counts = builder.reduce("ReduceSum", one_hot, [0], keepdims=False)
        counts = builder.emit("Cast", builder.emit("Concat", counts, builder.constant([1]), axis=0), to=DataType.DOUBLE)
        max_count = builder.emit("Cast", builder.reduce("ReduceMax", counts, [0]), to=DataType.INT64)
        capacity = builder.all_reduce(declare_type(max_count, SIZE_INFO), SIZE_INFO, self._axes, "max")
        preceding = builder.emit("Mul", builder.emit("CumSum", one_hot, builder.constant(0), exclusive=1), one_hot)
        offsets = builder.reduce("ReduceSum", preceding, [1], keepdims=False)
        return builder.emit("Add", builder.emit("Mul", owners, capacity), offsets), capacity

    def _exchange_rows(self, rows: ir.Value, capacity: ir.Value, width: int) -> ir.Value:
        """Send `capacity` of `rows` to each member, and return the rows received, `capacity` from each member."""
        builder, group_size, op = self._builder, self._group_size, self._context.op
        by_member = builder.emit("Reshape", rows, builder.constant([group_size, -1, width]))
        by_member.type = ir.TensorType(self._dtype)
        lengths = builder.emit("Expand", capacity, builder.constant([group_size]))
        sizes = builder.constant([1] * group_size), declare_type(lengths, TensorInfo(DataType.INT64, (group_size,)))
        info = TensorInfo(self._dtype)
        received = builder.emit_collective("AllToAll", self._axes, info, by_member, *sizes, split_axis=0, concat_axis=1)
        received.shape = ir.Shape([1, None, width])
        pair_count = op.attributes.get("k", 1) * product(op.shape()[:-1])
        token_shards = builder.mesh.get_group_size(self._context.dist_attr.get_axes(FactorKind.PASS_THROUGH))
        received.meta[PLANNED_SHAPE] = quotient(pair_count, token_shards), width
        return builder.squeeze(received, [0])

    def _run_kernel(self, rows: ir.Value, row_indices: ir.Value | None, local_ids: ir.Value) -> ir.Value:
        """Run the kernel on the pairs whose local id is not 0, plus one spare pair, because it rejects an empty input.

        `row_indices` has each pair's index in `rows`, or is None if `rows` has one row per pair.
        """
        builder, count = self._builder, self._builder.emit("Shape", local_ids)
        if self._has_no_weights:
            return builder.slice(self._make_zeros(count, self.hidden_size), {0: (0, -1)})
        local_ids = builder.emit("Concat", local_ids, builder.constant([1]), axis=0)
        pairs = builder.squeeze(builder.emit("NonZero", local_ids), [0])
        selected = pairs
        if row_indices is not None:
            row_indices = builder.emit("Concat", row_indices, builder.constant([-1]), axis=0)
            selected = builder.emit("Gather", row_indices, pairs)
        pair_ids = builder.unsqueeze(builder.emit("Gather", local_ids, pairs), [1])
        one_hot = builder.emit("Equal", pair_ids, builder.constant(1 + np.arange(self._local_expert_count)))
        local_rows = builder.emit("Gather", self._append_zero_row(rows), selected)
        results = self._kernel(local_rows, builder.emit("Cast", one_hot, to=self._dtype))
        zeros = self._make_zeros(count, self.hidden_size)
        scattered = builder.emit("ScatterND", zeros, builder.unsqueeze(pairs, [1]), results)
        return builder.slice(scattered, {0: (0, -1)})

    def _append_zero_row(self, rows: ir.Value) -> ir.Value:
        zeros = self._builder.fill_with_identity(TensorInfo(self._dtype, (1, self.hidden_size)))
        return self._builder.emit("Concat", rows, zeros, axis=0)

    def _make_zeros(self, row_count: ir.Value, width: int) -> ir.Value:
        """Return zeros of shape [row_count + 1, width]. `row_count` is a vector of one element."""
        builder = self._builder
        padded_count = builder.emit("Add", row_count, builder.constant([1]))
        shape = builder.emit("Concat", padded_count, builder.constant([width]), axis=0)
        return builder.constant_of_shape(shape, 0, self._dtype)
