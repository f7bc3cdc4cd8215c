"""Expresses the planner's memory model as formulas in the input dims, for the manifest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from autoparallel.formats.batching import Batching
from autoparallel.formats.manifest import IOSpec
from autoparallel.formats.memory import ByteFormula, MemoryProfile, StageMemory
from autoparallel.plan import Plan
from autoparallel.planner.cost import memory
from autoparallel.planner.memory_fitting import UNLIMITED_BYTES
from autoparallel.sharding import Size, TensorDistAttr
from autoparallel.sharding.sizes import get_symbols, product, quotient, substitute, symbol

_VALUE_DEPENDENT_OPS = ("Compress", "NonMaxSuppression", "NonZero", "Range", "TopK", "Unique")
"""Ops whose unknown result sizes follow from values, and may be any small number for large inputs."""


def build_memory_profile(plan: Plan, inputs: Sequence[IOSpec], available_bytes: float | None) -> MemoryProfile | None:
    """Return the memory profile of `plan`, or None if it has no memory limit.

    The formulas use only the symbols in the shapes of `inputs`. `available_bytes`, if given, replaces the plan's limit.
    """
    limits = [available_bytes or limit for limit in plan.prediction.memory_limits]
    if min(limits) == math.inf:
        return None
    shapes = (spec.shape or () for spec in inputs if spec.dtype is not None)
    input_symbols = {size for shape in shapes for size in shape if isinstance(size, str)}
    builder = _FormulaBuilder(plan, input_symbols)
    usages = memory.count_memory_usage(plan.sharded, plan.request.cluster, plan.stages)
    stages = tuple(builder.build_stage(usage, min(limit, UNLIMITED_BYTES)) for usage, limit in zip(usages, limits))
    batching = plan.batching if isinstance(plan.batching, Batching) else None
    step = plan.program.training_step
    may_add_micro_batches = bool(step and step.may_add_micro_batches and plan.sharded.accumulates)
    profile = MemoryProfile(stages, builder.get_derived_sizes(), batching, may_add_micro_batches)
    planned_peaks = map(max, zip(*_predict_planned_peaks(plan, profile, input_symbols)))
    stages = tuple(
        replace(stage, planned_bytes=peak, limit_bytes=max(stage.limit_bytes, peak))
        for stage, peak in zip(stages, planned_peaks)
    )
    return replace(profile, stages=stages)


def _predict_planned_peaks(plan: Plan, profile: MemoryProfile, input_symbols: Iterable[str]) -> Iterator[list[float]]:
    """Yield the peaks of the requests that must never be rejected: each workload, also as one replica runs it.

    They exceed the limit only where the planner rounds differently, such as for one row on two replicas.
    """
    request, batch = plan.request, str(plan.request.batch)
    for _, planned in plan.sharded.sizes.workloads or [(1, plan.sharded.sizes)]:
        sizes = {name: planned(symbol(name)) for name in input_symbols}
        row_count = sizes.get(batch, 1)
        if plan.program.training_step:
            count = plan.prediction.micro_batches
            yield profile.predict_training_peaks(sizes | {batch: math.ceil(row_count / count)}, count)
        else:
            replica_count = plan.mesh.get_group_size(request.batch_axes)
            yield profile.predict_inference_peaks(sizes)
            yield profile.predict_inference_peaks(sizes | {batch: math.ceil(row_count / replica_count) * replica_count})


class _FormulaBuilder:
    def __init__(self, plan: Plan, input_symbols: set[str]) -> None:
        self._plan = plan
        self._terms: dict[TensorDistAttr, tuple[Size, int]] = {}
        self._estimates: dict[Size, str] = {}  # the symbol that stands for each distinct estimate
        facts = plan.program.facts
        # A plan that is over its limit only because of guessed sizes was accepted without them.
        planned = plan.sharded.sizes if plan.prediction.fits else plan.sharded.sizes.without_estimates
        self._replacements: dict[str, Size] = {
            name: planned(symbol(name)) for name in {*facts.symbol_origins, *facts.declared_names} - input_symbols
        }
        for name, likely in facts.estimated_sizes.items():
            if _is_value_dependent(plan, name):
                self._replacements[name] = 1  # an estimate must not cause a request to be rejected
            elif name not in input_symbols and (plan.prediction.fits or name in facts.bounded_symbols):
                estimate = substitute(likely, self._replacements)
                if not isinstance(estimate, int):
                    self._replacements[name] = symbol(self._estimates.setdefault(estimate, name))

    def build_stage(self, usage: memory.MemoryUsage, limit_bytes: float) -> StageMemory:
        is_training = self._plan.program.training_step is not None
        update_start = memory.find_update_start(self._plan.graph) if is_training else math.inf
        arena_factor = memory.TRAINING_ARENA_FACTOR if is_training else memory.ARENA_FACTOR
        activations: list[dict[Size, float]] = []
        update_activations: list[dict[Size, float]] = []
        live: dict[Size, float] = {}
        for index in sorted(usage.changes):
            live = self._add_buffers(live, usage.changes[index])
            _insert_if_maximal(activations if index < update_start else update_activations, live)
        return StageMemory(
            limit_bytes=limit_bytes,
            planned_bytes=0,
            resident_bytes=usage.weights + usage.program + usage.arena_slack,
            inputs_and_outputs=_format_formula(self._add_buffers({}, usage.inputs_and_outputs), 1),
            activations=tuple(_format_formula(terms, arena_factor) for terms in activations),
            update_activations=tuple(_format_formula(terms, arena_factor) for terms in update_activations),
        )

    def get_derived_sizes(self) -> dict[str, str]:
        """Return the estimates that the formulas built so far depend on, in the order of evaluation."""
        required = set[str]().union(*(get_symbols(term) for term, _ in self._terms.values()))
        for estimate, name in reversed(self._estimates.items()):
            if name in required:
                required |= get_symbols(estimate)
        return {name: str(estimate) for estimate, name in self._estimates.items() if name in required}

    def _add_buffers(self, terms: Mapping[Size, float], buffers: Iterable[memory.Buffer]) -> dict[Size, float]:
        total = defaultdict(float, terms)
        for layout, element_bytes in buffers:
            term, static_count = self._get_term(layout)
            total[term] += static_count * element_bytes
        return {term: coefficient for term, coefficient in total.items() if coefficient}

    def _get_term(self, layout: TensorDistAttr) -> tuple[Size, int]:
        """Return the element count of the largest shard, as a product of a dynamic and a static factor."""
        if layout not in self._terms:
            lengths = [
                _divide_rounding_up(substitute(size, self._replacements), self._plan.mesh.get_group_size(axes))
                for dim in layout.dims
                for size, axes in dim
            ]
            dynamic_count = product(length for length in lengths if not isinstance(length, int))
            static_count = math.prod(max(length, 0) for length in lengths if isinstance(length, int))
            self._terms[layout] = dynamic_count, static_count
        return self._terms[layout]


def _is_value_dependent(plan: Plan, name: str) -> bool:
    """Return True if tensor values alone determine the symbol `name`. An expert's row count follows the token count."""
    value, _ = plan.program.facts.symbol_origins.get(name, (None, 0))
    producer = value.producer() if value else None
    is_routed = symbol(name) in plan.graph.routed_sizes
    return producer is not None and producer.op_type in _VALUE_DEPENDENT_OPS and not is_routed


def _divide_rounding_up(size: Size, divisor: int) -> Size:
    return quotient(size + (divisor - 1), divisor)


def _insert_if_maximal(candidates: list[dict[Size, float]], live: dict[Size, float]) -> None:
    """Keep in `candidates` only the sums that no other one bounds term by term, since only those can be the peak."""
    if not any(_is_bounded_by(live, candidate) for candidate in candidates):
        candidates[:] = [live, *(candidate for candidate in candidates if not _is_bounded_by(candidate, live))]


def _is_bounded_by(terms: Mapping[Size, float], bound: Mapping[Size, float]) -> bool:
    return all(coefficient <= bound.get(term, 0) for term, coefficient in terms.items())


def _format_formula(terms: Mapping[Size, float], factor: float) -> ByteFormula:
    return dict(sorted((str(term), float(coefficient * factor)) for term, coefficient in terms.items()))
