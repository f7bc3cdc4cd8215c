"""Searches the meshes of a device count by branch and bound, so that most are pruned without being planned."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from autoparallel.formats.training import Phase
from autoparallel.plan import NodeKind, Plan, Request, ShardedGraph
from autoparallel.plan.prediction import Prediction
from autoparallel.planner.cost.memory import HEAP_SLACK, compute_footprints
from autoparallel.planner.cost.model import CostModel
from autoparallel.planner.memory_fitting import plan_within_memory, select_min_utilization
from autoparallel.planner.mesh_candidates import FREE_AXIS, list_candidate_meshes
from autoparallel.planner.search.cache import SearchCache
from autoparallel.rules.traits import CostClass
from autoparallel.sharding import ProcessMesh, roles

# These values were not tuned on measurements.
MIN_RANKED_MESHES = 3
"""The minimum number of meshes to plan, so that the summary can show alternatives."""
EMPTY_STAGE_FACTOR = 1.1
"""Multiplies the score of a mesh that leaves a stage empty. Extra replicas could serve a larger batch instead."""
TIE_BREAK_EXPONENT = 0.02
"""The exponent of the secondary objective. Improving it by a factor of 2 improves the score by 1.4%."""
MIN_MEMORY_TRIALS = 2
"""The number of meshes with the lowest estimated memory that are planned before a device count is rejected."""
RETRY_UTILIZATION, MAX_MEMORY_TRIALS = 1.25, 6
"""Up to `MAX_MEMORY_TRIALS` are planned while the lowest memory utilization is at most `RETRY_UTILIZATION`."""
MAX_PROBES = 4
"""The maximum number of device counts that are planned to find one to suggest in an out-of-memory error."""


class _Parallelism(NamedTuple):
    stages: int
    ranks_per_row: int  # the ranks of a stage that share the computation of one row
    rows_per_rank: int
    expert_ranks: int

    def is_multiple_of(self, other: _Parallelism) -> bool:
        """Return True if the stage and rank counts are multiples of those of `other`, with at least as many rows."""
        are_multiples = self.stages % other.stages == self.ranks_per_row % other.ranks_per_row == 0
        has_enough_rows = self.rows_per_rank >= other.rows_per_rank
        return are_multiples and self.expert_ranks % other.expert_ranks == 0 and has_enough_rows


class _OpTime(NamedTuple):
    """The time of all ops on one device."""

    seconds: float
    expert_seconds: float
    update_seconds: float  # the update of a training step, which is not included in `seconds`


def _count_replicas(mesh: ProcessMesh) -> int:
    return mesh.get_group_size(roles.get_batch_axes(mesh))


class MeshSearch:
    """Plans a request on candidate meshes. The score of a mesh is its objective value, so lower is better."""

    def __init__(self, request: Request, progress: Callable[[str], None] = lambda step: None) -> None:
        self._request, self._progress, self._cache = request, progress, SearchCache()
        single = request.with_mesh(ProcessMesh(dict.fromkeys(request.mesh.axes, 1)))
        graph, _, strategies, _ = self._cache.get_input(single)
        unsplit = ShardedGraph(graph, single.mesh, single.sizes, strategies)
        self._single_request, self._unsplit = single, unsplit
        (self._footprint,) = compute_footprints(unsplit.with_sizes(single.sizes.without_estimates), request.cluster)
        results = (tensor for tensor in graph.tensors if tensor.producer.kind is NodeKind.OP)
        computed = (tensor for tensor in results if not tensor.producer.is_view)
        self._activation_bytes = sum(unsplit.count_bytes(tensor) for tensor in computed if not tensor.is_constant)
        experts = [node for node in graph.nodes if node.traits.cost_class is CostClass.EXPERTS]
        expert_operands = (tensor for node in experts for tensor in node.operands.values())
        self._expert_bytes = sum(unsplit.count_bytes(tensor) for tensor in expert_operands if tensor.is_constant)
        self._largest_weight = max(unsplit.weights.values(), default=0)
        self._training_step = request.program.training_step
        parameters = self._training_step.parameters if self._training_step else []
        self._trained_bytes = sum(unsplit.weights[graph.produced[parameter.weight]] for parameter in parameters)
        self._rows_by_replicas: dict[int, int] = {}
        self._op_time_by_rows = cache(self._compute_op_time)
        self._utilizations: dict[ProcessMesh, float] = {}
        self._plans_over_limit: dict[ProcessMesh, Plan] = {}
        self._overheads: list[tuple[_Parallelism, float]] = []
        """For each planned mesh, its time in seconds beyond that of a perfect division of the computation."""

    def find_best_plan(self, device_count: int) -> Plan:
        """Return the plan on the best mesh or, if none fits in memory, the plan with the lowest utilization."""
        meshes = self._list_meshes(device_count)
        pending = [mesh for mesh in meshes if self._bound_utilization(mesh) <= 1]
        ranking: list[Prediction] = []
        best: Plan | None = None

        def visit(mesh: ProcessMesh) -> None:
            nonlocal best
            pending.remove(mesh)
            plan = self._plan(mesh)
            if plan.prediction.fits:
                insort(ranking, plan.prediction, key=self._compute_score)
                best = plan if ranking[0] is plan.prediction else best

        for mesh in self._sort_for_search(pending):
            if (
                not ranking
                and self._plans_over_limit
                and not self._has_fitting_mesh([*pending, *self._plans_over_limit])
            ):
                break
            if not ranking or self._compute_bound(mesh) < self._compute_score(ranking[0]):
                visit(mesh)
        shows_alternatives = bool(ranking) and not self._training_step  # a training step is slow to plan
        for _ in range(min(len(pending), MIN_RANKED_MESHES) if shows_alternatives else 0):
            if len(ranking) < MIN_RANKED_MESHES:
                visit(min(pending, key=self._compute_bound))
        if best is not None:
            return replace(best, ranking=tuple(ranking))
        self._has_fitting_mesh(meshes)  # plans some meshes even if the memory bound pruned all of them
        return select_min_utilization(self._plans_over_limit.values())

    def _sort_for_search(self, meshes: list[ProcessMesh]) -> list[ProcessMesh]:
        """Sort by ranks per row, because the overhead of a mesh is a lower bound for meshes with more ranks per row.

        That does not hold for a training step, whose meshes are sorted by their score bound alone.
        """
        by_bound = sorted(meshes, key=self._compute_bound)
        return by_bound if self._training_step else sorted(by_bound, key=self._count_row_ranks)

    def find_min_device_count(self, max_count: int) -> int | None:
        """Return the lowest device count up to `max_count` that was found to fit in `MAX_PROBES` plans, or None.

        Each probe uses the count that the memory estimate suggests, after scaling it to match the previous plan.
        """
        lower, upper, scale = 0, max_count + 1, 1.0
        for mesh in self._plans_over_limit:
            lower, scale = mesh.size, self._utilizations[mesh] / self._estimate_utilization(mesh)
        for _ in range(MAX_PROBES):
            count = self._estimate_min_count(range(lower + 1, upper), scale)
            if count is None and (upper > max_count or upper == lower + 1):
                break
            mesh = self._find_min_memory_mesh(upper - 1 if count is None else count)  # the estimate may be too high
            utilization = self._plan(mesh, first_fit=True).prediction.memory_utilization
            lower, upper = (lower, mesh.size) if utilization <= 1 else (mesh.size, upper)
            scale = utilization / self._estimate_utilization(mesh)
        return upper if upper <= max_count else None

    def _estimate_min_count(self, counts: range, scale: float) -> int | None:
        """Return the first of `counts` whose estimate fits. Search by doubling, since large counts have many meshes."""

        def fits(device_count: int) -> bool:
            return scale * self._estimate_utilization(self._find_min_memory_mesh(device_count)) <= 1

        while counts:
            doubled = min(2 * counts.start, counts.stop)
            window, counts = range(counts.start, doubled), range(doubled, counts.stop)
            if fits(window[-1]):
                return window[bisect_left(window, True, key=fits)]
        return None

    def _find_min_memory_mesh(self, device_count: int) -> ProcessMesh:
        return min(self._list_meshes(device_count) or [self._request.mesh], key=self._estimate_utilization)

    def _list_meshes(self, device_count: int) -> list[ProcessMesh]:
        # A free axis makes a training step too slow to plan, and recomputation also reduces its activations.
        activations_dominate = self._activation_bytes > self._footprint.weights and not self._training_step
        return list_candidate_meshes(self._request, device_count, activations_dominate)

    def _has_fitting_mesh(self, meshes: list[ProcessMesh]) -> bool:
        """Return True if one of `meshes` fits. Only those with the lowest estimated memory are planned."""
        lowest = math.inf
        for trial_count, mesh in enumerate(sorted(meshes, key=self._estimate_utilization)[:MAX_MEMORY_TRIALS]):
            if lowest <= 1 or (trial_count >= MIN_MEMORY_TRIALS and lowest > RETRY_UTILIZATION):
                break
            if self._bound_utilization(mesh) < lowest:
                known = self._utilizations.get(mesh)
                lowest = min(lowest, known or self._plan(mesh, first_fit=True).prediction.memory_utilization)
        return lowest <= 1

    def _plan(self, mesh: ProcessMesh, first_fit: bool = False) -> Plan:
        self._progress(f"Planning on {mesh}")
        # A memory penalty on other axes cannot beat a mesh with more ranks on these axes, which is also a candidate.
        weight_axes = [axis for axis in mesh.axes if roles.get_role(axis).divides_weights]
        plan = plan_within_memory(self._request.with_mesh(mesh), self._cache, weight_axes, first_fit)
        prediction = plan.prediction
        self._utilizations[mesh] = prediction.memory_utilization
        if not prediction.fits:
            self._plans_over_limit[mesh] = plan
        is_fastest = prediction.fits and not plan.trades_time_for_memory
        # A training step's overhead is mostly gradient traffic, which decreases with more ranks per row.
        bounds_others = FREE_AXIS not in mesh.axes and not self._training_step
        if is_fastest and bounds_others and len(self._request.cluster.devices) == 1:
            saved_by_micro_batches = prediction.timing.latency - prediction.step_seconds
            overhead = prediction.latency + saved_by_micro_batches - self._compute_ideal_seconds(mesh)
            self._overheads.append((self._get_parallelism(mesh), overhead))
        return plan

    def _compute_score(self, prediction: Prediction) -> float:
        score = self._combine_objectives(prediction.latency, 1 / prediction.throughput)
        has_empty_stage = not all(prediction.peak_bytes)
        return EMPTY_STAGE_FACTOR * score if has_empty_stage else score

    def _combine_objectives(self, latency: float, seconds_per_row: float) -> float:
        is_latency = self._request.objective == "latency"
        primary, secondary = (latency, seconds_per_row) if is_latency else (seconds_per_row, latency)
        return float(max(primary, 0) * max(secondary, 1e-12) ** TIE_BREAK_EXPONENT)

    def _compute_bound(self, mesh: ProcessMesh) -> float:
        """Return a lower bound on the score, assuming that `mesh` has at least the overhead of its planned divisors."""
        parallelism = self._get_parallelism(mesh)
        overheads = [seconds for smaller, seconds in self._overheads if parallelism.is_multiple_of(smaller)]
        overhead = 0 if FREE_AXIS in mesh.axes else max(overheads, default=0)
        busy_stages = min(parallelism.stages, parallelism.rows_per_rank)
        seconds = (self._compute_ideal_seconds(mesh) + overhead) / busy_stages + self._bound_update_seconds(mesh)
        return self._combine_objectives(seconds, seconds / self._count_rows(mesh))

    def _bound_update_seconds(self, mesh: ProcessMesh) -> float:
        """Return the time of a training step's gradient reduction, plus that of its update divided over all ranks."""
        if not self._training_step:
            return 0
        replicas, update = _count_replicas(mesh), self._get_op_time(mesh).update_seconds / mesh.size
        if replicas == 1:
            return update
        gradients = self._trained_bytes * replicas / mesh.size
        link, host_bandwidth = self._request.cluster.get_route(mesh, roles.get_batch_axes(mesh))
        return update + 2 * gradients * ((1 - 1 / replicas) / link.bandwidth + 1 / host_bandwidth)

    def _get_parallelism(self, mesh: ProcessMesh) -> _Parallelism:
        rows = math.ceil(self._count_rows(mesh) / _count_replicas(mesh))
        expert_ranks = mesh.get_group_size(roles.get_expert_axes(mesh))
        return _Parallelism(roles.get_stage_count(mesh), self._count_row_ranks(mesh), rows, expert_ranks)

    def _count_rows(self, mesh: ProcessMesh) -> int:
        replicas = _count_replicas(mesh)
        if replicas not in self._rows_by_replicas:
            self._rows_by_replicas[replicas] = self._request.with_mesh(mesh).rows
        return self._rows_by_replicas[replicas]

    def _count_row_ranks(self, mesh: ProcessMesh) -> int:
        axes = roles.get_intra_stage_axes(mesh) if self._request.batch is None else roles.get_model_parallel_axes(mesh)
        return mesh.get_group_size(axes)

    def _compute_ideal_seconds(self, mesh: ProcessMesh) -> float:
        """Return the op time for one replica's rows, if its ranks divided the computation perfectly.

        With expert parallelism, a rank also reads fewer expert weights.
        """
        parallelism, op_time = self._get_parallelism(mesh), self._get_op_time(mesh)
        saved_seconds = op_time.expert_seconds * (1 - 1 / parallelism.expert_ranks)
        return (op_time.seconds - saved_seconds) / parallelism.ranks_per_row

    def _get_op_time(self, mesh: ProcessMesh) -> _OpTime:
        return self._op_time_by_rows(self._get_parallelism(mesh).rows_per_rank)

    def _compute_op_time(self, rows: int) -> _OpTime:
        """Return the op time for a batch of `rows` rows on one device of the fastest type."""
        request, strategies = self._single_request, self._unsplit.strategies
        ops = [node for node in self._unsplit.graph.nodes if node.kind is NodeKind.OP]
        clusters = (request.cluster.with_device(device) for device, _ in request.cluster.devices)
        models = (CostModel(request.mesh, request.get_batch_sizes(rows), cluster) for cluster in clusters)
        scale = rows / request.batch if isinstance(request.batch, int) else 1

        def sum_op_times(costs: CostModel) -> _OpTime:
            seconds = {node: costs.estimate_node(node, strategies[node]).seconds * node.repeats * scale for node in ops}
            experts = (node for node in ops if node.traits.cost_class is CostClass.EXPERTS)
            update = sum(seconds[node] for node in ops if node.phase in (Phase.REDUCE, Phase.UPDATE))
            return _OpTime(sum(seconds.values()) - update, sum(map(seconds.__getitem__, experts)), update / scale)

        return min(map(sum_op_times, models))

    def _bound_utilization(self, mesh: ProcessMesh) -> float:
        """Return a lower bound on memory utilization, from perfectly divided weights and program alone."""
        memory = sum(device.memory for device in self._request.cluster.get_stage_devices(mesh))
        expert_ranks = mesh.get_group_size(roles.get_expert_axes(mesh))
        weights = self._footprint.weights - self._expert_bytes * (1 - 1 / expert_ranks)
        program_bytes = max(self._footprint.program - HEAP_SLACK * self._footprint.weights, 0)
        replicas = _count_replicas(mesh) if self._training_step and any(self._training_step.zero_stages) else 1
        return (weights / self._count_row_ranks(mesh) / replicas + program_bytes) / memory

    def _estimate_utilization(self, mesh: ProcessMesh) -> float:
        """Estimate memory utilization, including inputs, outputs and activations.

        Each stage has all activations of one layer, and the ranks that share a row divide most of them.
        """
        memory = sum(device.memory for device in self._request.cluster.get_stage_devices(mesh))
        footprint, (stage_count, row_ranks, row_count, _) = self._footprint, self._get_parallelism(mesh)
        micro_batches = row_count if stage_count > 1 else 1
        dynamic_bytes = footprint.inputs_and_outputs + footprint.activations * stage_count / micro_batches
        imbalance = self._largest_weight * (stage_count - 1) / 2  # stages are cut between weights
        extra_bytes = dynamic_bytes * (row_count / self._single_request.rows) + imbalance
        return self._bound_utilization(mesh) + extra_bytes / (row_ranks * memory)
