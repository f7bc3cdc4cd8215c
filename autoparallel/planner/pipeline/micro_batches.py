"""Decides whether a pipeline's step is split into micro-batches, and into how many."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from autoparallel.formats.batching import Batching
from autoparallel.plan import Endpoint, NodeKind, Request, ShardedGraph, Tensor
from autoparallel.plan.prediction import Timing
from autoparallel.plan.stages import Stages
from autoparallel.planner.cost.time import compute_node_seconds, compute_timing
from autoparallel.planner.pipeline.rows import DependentRowsError, find_batch_dims
from autoparallel.sharding import Expr, Size
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.sizes import get_symbols, product, substitute, symbol

LARGE_BATCH_SIZE = 1024
"""A batch size at which the fixed costs of a step are negligible. Untuned."""


@dataclass(frozen=True)
class MicroBatcher:
    request: Request
    sharded: ShardedGraph
    stages: Stages

    def plan_batching(self) -> Batching | str:
        """Return how a step is split into micro-batches, or the reason why it is not."""
        request, batch = self.request, self.request.batch
        if request.micro_batches == 1:
            return "one was asked for"
        if not isinstance(batch, Expr):
            return "the model's inputs have no batch of dynamic size"
        try:
            dims = find_batch_dims(request.program.facts, self.sharded.graph, batch)
        except DependentRowsError as reason:
            return f"the rows of the batch are not known to be independent, since {reason}"
        if not self.stages.transfers:
            return "no stage waits for another"
        if self.stages.sends_backward and request.micro_batches is None:
            hint = ", which --objective throughput avoids where no loop does it"
            return "a stage waits for a later one" + (hint if request.objective == "latency" else "")

        inputs, outputs = self._find_batch_axes(NodeKind.INPUT, dims), self._find_batch_axes(NodeKind.OUTPUT, dims)
        batching = Batching.from_row_axes(request.mesh, str(batch), inputs, outputs)
        if isinstance(batching, str):
            return batching
        work = self._build_work_size(batch)
        return replace(batching, fixed_count=request.micro_batches, work=str(work), grain=self._compute_grain(work))

    def predict(self, batching: Batching, step_timing: Timing) -> tuple[int, float]:
        """Return the number of micro-batches and the step time, at the planned sizes.

        `step_timing` is that of an unsplit step. The first micro-batch passes through all stages, and each later one
        follows one period later.
        """
        count = batching.count_micro_batches({name: self.sharded.sizes(symbol(name)) for name in batching.symbols})
        if count == 1 or not step_timing.latency:
            return count, step_timing.latency
        fixed_fraction = min(self._compute_fixed_seconds() / step_timing.latency, 1)
        micro_batch_fraction = (1 + (count - 1) * fixed_fraction) / count
        return count, (step_timing.latency + (count - 1) * step_timing.period) * micro_batch_fraction

    def _find_batch_axes(self, kind: NodeKind, dims: Mapping[Tensor, int]) -> dict[str, tuple[int, tuple[str, ...]]]:
        """Return, for each input or output (by `kind`) that has the batch, its dim and the mesh axes that split it."""
        batch_axes = {}
        for node in self.sharded.graph.nodes:
            if node.kind is kind and (tensor := node.tensors[0]) in dims:
                layout = self.sharded.get_required_layout(Endpoint(node, 0))
                batch_axes[tensor.value.name or ""] = dims[tensor], get_dim_axes(layout.dims[dims[tensor]])
        return batch_axes

    def _build_work_size(self, batch: Expr) -> Size:
        """Return a symbolic measure of a step's work: the element count of the largest tensor that crosses a cut.

        Unlike the batch size, it distinguishes a long prompt from a single token.
        """
        facts = self.request.program.facts
        largest = max(self.stages.transfers, key=lambda transfer: transfer.bytes)
        elements = product(facts.infos[largest.value].shape or ())
        internal_symbols = get_symbols(elements) - facts.declared_names.keys()
        work = substitute(elements, {name: self.sharded.sizes(symbol(name)) for name in internal_symbols})
        depends_on_batch = str(batch) in get_symbols(work) and self.request.get_batch_sizes(LARGE_BATCH_SIZE)(work) > 0
        return work if depends_on_batch else batch

    def _compute_grain(self, work: Size) -> float:
        """Return the `work`, to three digits, at which the overlap gained by another micro-batch equals its cost."""
        large_graph = self._with_batch_size(LARGE_BATCH_SIZE)
        large_timing = compute_timing(large_graph, self.request.cluster, self.stages)
        # Each extra micro-batch adds the slowest stage's part of the fixed time, but overlaps more of the other stages.
        overlap = max(large_timing.latency - large_timing.period, 1e-9 * large_timing.latency) / large_timing.period
        grain = self._compute_fixed_seconds() * large_graph.sizes(work) / (large_timing.latency * overlap)
        return float(f"{grain:.3g}")

    def _compute_fixed_seconds(self) -> float:
        """Return the time of a step with an empty batch: reading the weights, plus the latency of all transfers."""
        cluster = self.request.cluster
        message_count = sum(transfer.repeats for transfer in self.stages.transfers)
        send_seconds = message_count * cluster.get_stage_route(self.request.mesh).latency
        return sum(compute_node_seconds(self._with_batch_size(0), cluster).values()) + send_seconds

    def _with_batch_size(self, rows: int) -> ShardedGraph:
        return self.sharded.with_sizes(self.request.get_batch_sizes(rows))
